package agent

import (
	"os"

	"golang.org/x/sys/unix"
)

func mayReadProcesses() bool {
	_, err := unix.ProcessVMReadv(os.Getpid(), nil, nil, 0)
	return err == nil
}
