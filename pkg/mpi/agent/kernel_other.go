//go:build !linux

package agent

// The agent runs only on Linux, but the program that holds it is also a client, for other systems too.
func mayReadProcesses() bool { return false }
