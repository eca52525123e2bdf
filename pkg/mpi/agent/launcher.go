package agent

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

const (
	// mpirunGrace is how long mpirun has to stop the ranks, within the 30 seconds that the kubelet gives a pod.
	mpirunGrace = 15 * time.Second
	// rankGrace is how long mpirun has to end by itself after a rank has failed.
	rankGrace = 10 * time.Second
)

func (a *agent) launch(ctx context.Context) error {
	found, err := findPrograms()
	if err != nil {
		return err
	}
	dial, err := a.dialer()
	if err != nil {
		return err
	}
	c := newCrew(ctx, a.hosts, dial)
	err = a.runProgram(c, found.mpirun)
	if errors.As(err, new(programExit)) {
		c.dismiss(nil) // the workers did their part
	} else {
		c.dismiss(err)
	}
	awaitLogger()
	return err
}

// awaitLogger lets the container runtime catch up with the output. It drops what it has not logged soon after
// a container's end, and once our pipes are empty it may still hold twice as much in its own.
func awaitLogger() {
	const limit = 10 * time.Second
	began := time.Now()
	for unread(os.Stdout)+unread(os.Stderr) > 0 && time.Since(began) < limit {
		time.Sleep(10 * time.Millisecond)
	}
	time.Sleep(2 * time.Since(began))
}

func (a *agent) runProgram(c *crew, path string) error {
	r, err := a.assemble(c)
	if err != nil {
		return err
	}
	if err := a.join(r); err != nil {
		return err
	}
	// The command stays off this line, where mpirun would act on arguments such as ":" and "--mca".
	// Open MPI takes a full path in argv[0] for a --prefix, and would change the ranks' PATH.
	mpirun, err := startChild(path, slices.Concat(
		[]string{filepath.Base(path)}, a.mpirunArgs, []string{"-n", strconv.Itoa(a.ranks), a.path(pod.Agent), "agent", "rank"})...)
	if err != nil {
		return err
	}
	return c.supervise(mpirun)
}

// supervise returns the result of the job. It does not leave that to mpirun: when a rank exits, MPICH's
// may return the code of another rank that it brought down, or may never return.
func (c *crew) supervise(mpirun *child) error {
	var exit programExit
	select {
	case exit = <-c.firstExit:
		select {
		case <-mpirun.done:
		case <-time.After(rankGrace):
		case <-c.ctx.Done():
		}
	case <-mpirun.done:
		if mpirun.code == 0 {
			// Open MPI 5 returns ahead of its ssh clients, which would complain of the workers' going.
			mpirun.awaitOrphans(2 * time.Second)
			return nil
		}
	case <-c.ctx.Done():
	}
	mpirun.stop(mpirunGrace)
	// A worker that died is the cause of whatever its ranks and mpirun did, though they may have noticed first.
	if err := cmp.Or(c.ask(message{Kind: ping}), context.Cause(c.ctx)); err != nil {
		return err
	}
	if exit.Code != 0 {
		return exit
	}
	select {
	case exit = <-c.firstExit:
		return exit
	default:
		return programExit{mpirun.code, "from mpirun"}
	}
}
