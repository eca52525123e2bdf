package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	reportEvery = 30 * time.Second
	farewell    = 5 * time.Second // for the workers to hang up, which shows that they heard the end
)

// link is a connection to the agent of a worker.
type link struct {
	io.ReadWriteCloser
	local, remote string // IP addresses
}

type dialFunc func(ctx context.Context, host string) (*link, error)

type member struct {
	host string

	mu      sync.Mutex
	link    *link
	line    *lifeline
	problem error // why there is no link yet
}

// crew is the leading end of the lifelines to all workers.
type crew struct {
	// ctx ends, with the cause, when a worker is lost or the leader has to stop.
	ctx     context.Context
	fail    context.CancelCauseFunc
	members []*member
	acks    chan struct{}
	// firstExit holds the first rank to fail. The others tend to fail because of it.
	firstExit chan programExit
}

// newCrew starts calling every host, and keeps trying until each has answered or the crew has failed.
func newCrew(ctx context.Context, hosts []string, dial dialFunc) *crew {
	c := &crew{acks: make(chan struct{}, len(hosts)), firstExit: make(chan programExit, 1)}
	c.ctx, c.fail = context.WithCancelCause(ctx)
	for _, host := range hosts {
		m := &member{host: host, problem: errors.New("no answer yet")}
		c.members = append(c.members, m)
		go func() {
			if c.call(m, dial) {
				c.acks <- struct{}{}
				c.listen(m)
			}
		}()
	}
	return c
}

func (c *crew) call(m *member, dial dialFunc) bool {
	for start := time.Now(); ; {
		link, err := dial(c.ctx, m.host)
		m.mu.Lock()
		if m.problem = err; err == nil {
			m.link, m.line = link, newLifeline(link)
		}
		m.mu.Unlock()
		if err == nil {
			return true
		}
		// Brisk while the pods are likely to be starting, then easy on the cluster's DNS.
		pause := min(50*time.Millisecond+time.Since(start)/20, 3*time.Second)
		select {
		case <-time.After(pause):
		case <-c.ctx.Done():
			return false
		}
	}
}

func (c *crew) listen(m *member) {
	for {
		select {
		case got := <-m.line.inbox:
			switch got.Kind {
			case ack:
				c.acks <- struct{}{}
			case exited:
				select {
				case c.firstExit <- *got.Exit:
				default:
				}
			case leaving:
				c.fail(errors.New(got.Cause))
			}
		case <-m.line.broken:
			c.fail(fmt.Errorf("worker %s died or was cut off: %w", m.host, m.line.err))
			return
		}
	}
}

// gather waits until every worker has answered.
func (c *crew) gather(timeout time.Duration) error {
	expired, report := time.After(timeout), time.Tick(reportEvery)
	for waiting := len(c.members); waiting > 0; {
		select {
		case <-c.acks:
			waiting--
		case <-report:
			logger.Printf("waiting for %s", c.absent())
		case <-expired:
			c.fail(fmt.Errorf("gave up after %s waiting for %s", timeout, c.absent()))
			return context.Cause(c.ctx)
		case <-c.ctx.Done():
			return context.Cause(c.ctx)
		}
	}
	return nil
}

func (c *crew) absent() string {
	const most = 5 // a termination message holds 4 KiB
	var absent []string
	for _, m := range c.members {
		m.mu.Lock()
		if m.problem != nil {
			absent = append(absent, fmt.Sprintf("worker %s (%v)", m.host, m.problem))
		}
		m.mu.Unlock()
	}
	if more := len(absent) - most; more > 0 {
		absent = append(absent[:most], fmt.Sprintf("and %d more", more))
	}
	return strings.Join(absent, ", ")
}

// addresses returns where the workers of a gathered crew were found, and where they see the leader.
func (c *crew) addresses() (workers []host, leader string) {
	for _, m := range c.members {
		workers = append(workers, host{m.host, m.link.remote})
	}
	return workers, c.members[0].link.local
}

// ask sends a message to a gathered crew, and waits until every worker has acknowledged it.
func (c *crew) ask(request message) error {
	for _, m := range c.members {
		go m.line.send(request)
	}
	for range c.members {
		select {
		case <-c.acks:
		case <-c.ctx.Done():
			return context.Cause(c.ctx)
		}
	}
	return nil
}

// dismiss ends the workers. With a cause they fail, which makes their Job remove those that never started.
func (c *crew) dismiss(cause error) {
	last := message{Kind: end}
	if cause != nil {
		last.Cause = cause.Error()
	}
	c.fail(cause)
	var lines []*lifeline
	for _, m := range c.members {
		m.mu.Lock()
		lines = append(lines, m.line)
		m.mu.Unlock()
	}
	lines = slices.DeleteFunc(lines, func(l *lifeline) bool { return l == nil })
	for _, line := range lines {
		go line.send(last)
	}
	expired := time.After(farewell)
	for _, line := range lines {
		select {
		case <-line.broken:
		case <-expired:
			return
		}
	}
}
