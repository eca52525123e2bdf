package agent

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
)

const exitsPipe = "exits"

// rankScript stays with a rank, at a fraction of the agent's memory, and reports if the rank fails by itself.
// mpirun signals a whole process group, so the script passes nothing on and only has to survive.
const rankScript = `exa_pipe=$1 exa_rank=$2
shift 2
trap exa_pipe=/dev/null HUP INT TERM
trap : QUIT ABRT ALRM USR1 USR2
"$@" && exit
exa_code=$?
echo $exa_code "$exa_rank" >"$exa_pipe"
exit $exa_code`

// rank is what mpirun starts. It runs the job's command.
func (a *agent) rank() error {
	saved, err := os.ReadFile(a.path(commandFile))
	if err != nil {
		return err
	}
	var argv []string
	if err := json.Unmarshal(saved, &argv); err != nil || len(argv) == 0 {
		return fmt.Errorf("%s holds no command", a.path(commandFile))
	}
	if argv[0], err = findCommand(argv[0]); err != nil {
		dir, _ := os.Getwd()
		logger.Printf("on %s, in directory %s: %v", a.hostname, dir, err) // the shell goes on to give it an exit code
	}
	rank := cmp.Or(os.Getenv("OMPI_COMM_WORLD_RANK"), os.Getenv("PMI_RANK"), os.Getenv("PMIX_RANK"), "?")
	return syscall.Exec(shell, append([]string{"sh", "-c", rankScript, "sh", a.path(exitsPipe), rank}, argv...), os.Environ())
}

// findCommand looks in PATH and then, as Open MPI would, in the working directory.
func findCommand(name string) (string, error) {
	path, err := exec.LookPath(name)
	if err == nil {
		return path, nil
	}
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, exec.ErrDot) {
		if local, err := exec.LookPath("./" + name); err == nil {
			return local, nil
		}
	}
	if errors.Is(err, exec.ErrDot) {
		return path, nil
	}
	return name, err
}

// watchRanks returns what rankScript reports on this worker.
func (a *agent) watchRanks() (<-chan programExit, error) {
	if err := syscall.Mkfifo(a.path(exitsPipe), 0o600); err != nil {
		return nil, fmt.Errorf("making %s: %w", a.path(exitsPipe), err)
	}
	pipe, err := os.OpenFile(a.path(exitsPipe), os.O_RDWR, 0) // with a writer of its own, it never ends
	if err != nil {
		return nil, err
	}
	exits := make(chan programExit)
	go func() {
		for lines := bufio.NewScanner(pipe); lines.Scan(); {
			var code int
			var rank string
			if _, err := fmt.Sscan(lines.Text(), &code, &rank); err == nil {
				exits <- programExit{code, fmt.Sprintf("rank %s, on %s", rank, a.hostname)}
			}
		}
	}()
	return exits, nil
}
