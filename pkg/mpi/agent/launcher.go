package agent

import (
	"context"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

// mpirunGrace is how long mpirun has to stop the ranks, within the 30 seconds that the kubelet gives a pod.
const mpirunGrace = 15 * time.Second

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
	code, err := a.runProgram(c, found.mpirun)
	c.dismiss(err)
	if err == nil && code != 0 {
		return programExit(code)
	}
	return err
}

// runProgram returns mpirun's exit code, or an error if the job broke under it.
func (a *agent) runProgram(c *crew, path string) (int, error) {
	r, err := a.assemble(c)
	if err != nil {
		return 0, err
	}
	if err := a.join(r); err != nil {
		return 0, err
	}
	// The command stays off this line, where mpirun would act on arguments such as ":" and "--mca".
	// Open MPI takes a full path in argv[0] for a --prefix, and would change the ranks' PATH.
	mpirun, err := startChild(path, slices.Concat(
		[]string{filepath.Base(path)}, a.mpirunArgs, []string{"-n", strconv.Itoa(a.ranks), a.path(pod.Agent), "agent", "rank"})...)
	if err != nil {
		return 0, err
	}
	select {
	case <-c.ctx.Done():
		mpirun.stop(mpirunGrace)
		return 0, context.Cause(c.ctx)
	case <-mpirun.done:
	}
	if mpirun.code == 0 {
		return 0, nil
	}
	// mpirun may have noticed a dead worker before its lifeline did.
	return mpirun.code, c.ask(message{Kind: ping})
}
