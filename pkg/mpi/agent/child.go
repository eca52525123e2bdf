package agent

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
)

// child is the one process that the agent starts.
type child struct {
	pid   int
	done  chan struct{}
	code  int           // as a shell would report it; valid once done is closed
	alone chan struct{} // closed once the processes that it left behind have ended too
}

func startChild(path string, argv ...string) (*child, error) {
	pid, err := syscall.ForkExec(path, argv, &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}})
	if err != nil {
		return nil, fmt.Errorf("starting %s: %w", path, err)
	}
	c := &child{pid: pid, done: make(chan struct{}), alone: make(chan struct{})}
	go c.reap()
	return c, nil
}

// reap waits for any process, not just the child: as PID 1 the agent inherits every orphan in its container.
func (c *child) reap() {
	defer close(c.alone)
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if err != nil && !errors.Is(err, syscall.EINTR) {
			return
		}
		if pid == c.pid && !c.hasEnded() {
			if c.code = status.ExitStatus(); status.Signaled() {
				c.code = 128 + int(status.Signal())
			}
			close(c.done)
		}
	}
}

func (c *child) hasEnded() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

func awaitAtMost(event <-chan struct{}, limit time.Duration) {
	select {
	case <-event:
	case <-time.After(limit):
	}
}

func (c *child) awaitOrphans(limit time.Duration) { awaitAtMost(c.alone, limit) }

// stop asks the child to end, and gives it a while. What is left dies with the container.
func (c *child) stop(grace time.Duration) {
	if !c.hasEnded() {
		_ = syscall.Kill(c.pid, syscall.SIGTERM) // it may just have ended
		awaitAtMost(c.done, grace)
	}
}
