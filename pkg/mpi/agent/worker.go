package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"
)

func (a *agent) work(ctx context.Context) error {
	found, err := findPrograms()
	if err != nil {
		return err
	}
	if err := a.saveContainer(); err != nil {
		return err
	}
	if a.exits, err = a.watchRanks(); err != nil {
		return err
	}
	listener, err := net.Listen("unix", a.path(lifelineSocket))
	if err != nil {
		return err
	}
	defer listener.Close()
	sshd, err := startChild(found.sshd, found.sshd, "-D", "-e", "-f", a.sshPath("sshd_config"))
	if err != nil {
		return err
	}
	defer sshd.stop(time.Second)

	var leading sync.WaitGroup
	defer leading.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	go func() {
		<-sshd.done
		stop(fmt.Errorf("sshd on worker %s exited with code %d: see that pod's log", a.hostname, sshd.code))
	}()
	if len(a.hosts) > 0 && a.hosts[0] == a.hostname {
		leading.Go(func() { stop(a.stand(ctx)) })
	}
	err = a.serve(ctx, listener)
	stop(err)
	return err
}

// stand is the first standing worker's part: it leads the others, and itself, as a launcher would.
func (a *agent) stand(ctx context.Context) error {
	dial, err := a.dialer()
	if err != nil {
		return err
	}
	c := newCrew(ctx, a.hosts, dial)
	if _, err = a.assemble(c); err == nil {
		logger.Print("all workers are ready")
		<-c.ctx.Done()
		err = context.Cause(c.ctx)
	}
	c.dismiss(err)
	return err
}

func (a *agent) leader() string {
	if a.standing {
		return "the first worker"
	}
	return "the launcher"
}

// serve waits for the leader's lifeline, and follows it to the end of the job.
func (a *agent) serve(ctx context.Context, listener net.Listener) error {
	waiting, cancel := context.WithTimeoutCause(ctx, a.startTimeout,
		fmt.Errorf("worker %s gave up after %s waiting for %s", a.hostname, a.startTimeout, a.leader()))
	defer cancel()
	context.AfterFunc(waiting, func() { listener.Close() })
	conn, err := listener.Accept()
	if err != nil && waiting.Err() != nil {
		return context.Cause(waiting)
	}
	if err != nil {
		return err
	}
	listener.Close()
	return a.follow(ctx, newLifeline(conn))
}

func (a *agent) follow(ctx context.Context, line *lifeline) error {
	defer line.hangUp()
	for {
		select {
		case m := <-line.inbox:
			switch m.Kind {
			case join:
				if err := a.join(m.Roster); err != nil {
					return leave(line, fmt.Errorf("worker %s: %w", a.hostname, err))
				}
				line.send(message{Kind: ack})
			case ping:
				line.send(message{Kind: ack})
			case end:
				if m.Cause != "" {
					return errors.New(m.Cause)
				}
				return nil
			}
		case exit := <-a.exits:
			line.send(message{Kind: exited, Exit: &exit})
		case <-line.broken:
			return fmt.Errorf("%s died or was cut off: %w", a.leader(), line.err)
		case <-ctx.Done():
			return leave(line, context.Cause(ctx))
		}
	}
}

// leave tells the leader why this worker must stop, and stays while mpirun lets the ranks wind up.
func leave(line *lifeline, cause error) error {
	go line.send(message{Kind: leaving, Cause: cause.Error()})
	for expired := time.After(mpirunGrace + farewell); ; {
		select {
		case m := <-line.inbox:
			if m.Kind == end {
				return cause
			}
		case <-line.broken:
			return cause
		case <-expired:
			return cause
		}
	}
}
