package agent

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

// programs are the paths of what a job needs from the user's image.
type programs struct{ sshd, mpirun string }

// findPrograms runs in the main container, not an init step, since MPI may be on one of the job's volumes.
func findPrograms() (programs, error) {
	var missing []string
	find := func(what string, candidates ...string) string {
		for _, name := range candidates {
			if path, err := exec.LookPath(name); err == nil && filepath.IsAbs(path) {
				return path
			}
		}
		missing = append(missing, what)
		return ""
	}
	found := programs{
		sshd:   find("sshd (install the OpenSSH server)", "sshd", "/usr/sbin/sshd", "/usr/local/sbin/sshd"),
		mpirun: find("mpirun (install Open MPI or MPICH, or add its directory to PATH)", "mpirun", "mpiexec"),
	}
	find("ssh (install the OpenSSH client)", "ssh")
	find(shell, shell)
	if missing != nil {
		return found, fmt.Errorf("the image has no %s; PATH is %s", strings.Join(missing, " and no "), os.Getenv("PATH"))
	}
	return found, nil
}

// child is the one process that the agent starts.
type child struct {
	pid  int
	done chan struct{}
	code int // as a shell would report it; valid once done is closed
}

func startChild(path string, argv ...string) (*child, error) {
	pid, err := syscall.ForkExec(path, argv, &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}})
	if err != nil {
		return nil, fmt.Errorf("starting %s: %w", path, err)
	}
	c := &child{pid: pid, done: make(chan struct{})}
	go c.reap()
	return c, nil
}

// reap waits for any process, not just the child: as PID 1 the agent inherits every orphan in its container.
func (c *child) reap() {
	defer close(c.done)
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		switch {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			c.code = 1
			return
		case pid == c.pid && status.Signaled():
			c.code = 128 + int(status.Signal())
			return
		case pid == c.pid:
			c.code = status.ExitStatus()
			return
		}
	}
}

// stop asks the child to end, and gives it a while. What is left dies with the container.
func (c *child) stop(grace time.Duration) {
	select {
	case <-c.done:
		return
	default:
	}
	_ = syscall.Kill(c.pid, syscall.SIGTERM) // it may just have ended
	select {
	case <-c.done:
	case <-time.After(grace):
	}
}
