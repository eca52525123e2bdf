// Package agent is what runs in the pods of an MPI job. It uses no Kubernetes API.
//
// Two init steps, install and prepare, set a pod up. A worker then runs sshd. The launcher, or the first
// worker if there is no launcher, holds a lifeline through SSH to every worker: either end stops when it breaks.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

const terminationLog = "/dev/termination-log"

var logger = log.New(os.Stderr, pod.LogPrefix, 0)

// agent holds the arguments of one step.
type agent struct {
	dir, etc, keyDir string
	hostname         string

	user         string
	port         int
	hosts        []string
	slots, ranks int
	startTimeout time.Duration
	standing     bool
	mpirunArgs   []string
	command      []string

	exits <-chan programExit // on a worker, its ranks that fail
}

// programExit is a failure of the user's program, rather than of the job around it.
type programExit struct {
	Code  int    `json:"code"`
	Where string `json:"where"`
}

func (e programExit) Error() string {
	return fmt.Sprintf("%s %d (%s)", pod.ProgramExited, e.Code, e.Where)
}

// Main runs the step that args name, and returns the exit code of the process.
func Main(args []string) int {
	a := &agent{dir: pod.Dir, etc: "/etc", keyDir: pod.KeyDir}
	step, err := a.parse(args)
	if err == nil {
		err = a.run(step)
	}
	if exit, ok := errors.AsType[programExit](err); ok {
		return exit.Code
	}
	if err != nil {
		logger.Print(err)
		return pod.ExitFailure
	}
	return 0
}

func (a *agent) parse(args []string) (step string, err error) {
	flags := pflag.NewFlagSet("agent", pflag.ContinueOnError)
	flags.StringVar(&a.user, "user", "", "name for the running UID")
	flags.IntVar(&a.port, "port", 0, "sshd's port")
	flags.StringSliceVar(&a.hosts, "hosts", nil, "the workers' host names")
	flags.IntVar(&a.slots, "slots", 1, "ranks that each worker can take")
	flags.IntVar(&a.ranks, "ranks", 1, "ranks to start")
	flags.DurationVar(&a.startTimeout, "start-timeout", 0, "how long to wait for the other pods")
	flags.BoolVar(&a.standing, "standing", false, "there is no launcher")
	flags.StringArrayVar(&a.mpirunArgs, "mpirun-arg", nil, "an argument for mpirun")
	if err := flags.Parse(args); err != nil {
		return "", fmt.Errorf("%w: is --agent-image older than the exa-mpi that made this job?", err)
	}
	if flags.NArg() == 0 {
		return "", errors.New("no step given: this command is for the pods of a job")
	}
	a.command = flags.Args()[1:]
	a.hostname, err = os.Hostname()
	return flags.Arg(0), err
}

func (a *agent) run(step string) error {
	switch step {
	case "install":
		return explain(a.install())
	case "prepare":
		return explain(a.prepare())
	case "worker":
		return explain(a.work(untilSignal("worker " + a.hostname)))
	case "launcher":
		return explain(a.launch(untilSignal("the launcher")))
	case "probe":
		return a.probe()
	case "session":
		return a.session()
	case "rank":
		return a.rank()
	}
	return fmt.Errorf("unknown step %q", step)
}

// explain leaves the reason why a container ends where Kubernetes shows it in the pod's status.
func explain(err error) error {
	if err != nil {
		if f, openErr := os.OpenFile(terminationLog, os.O_WRONLY|os.O_TRUNC, 0); openErr == nil {
			fmt.Fprint(f, err)
			f.Close()
		}
	}
	return err
}

func untilSignal(who string) context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT)
	go func() {
		<-signals
		cancel(fmt.Errorf("%s was told to stop: its pod was deleted or evicted, or reached its deadline", who))
	}()
	return ctx
}

func (a *agent) path(names ...string) string {
	return filepath.Join(a.dir, filepath.Join(names...))
}
