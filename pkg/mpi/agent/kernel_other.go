//go:build !linux

package agent

import "os"

// The agent runs only on Linux, but the program that holds it is also a client, for other systems too.

func mayReadProcesses() bool { return false }

func unread(*os.File) int { return 0 }
