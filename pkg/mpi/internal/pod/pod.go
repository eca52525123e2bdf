// Package pod is what the objects of a job and the agent inside its pods agree on.
package pod

// Dir is an emptyDir that every container of a pod shares.
//
//	/exa-mpi/exa-mpi                 the agent
//	/exa-mpi/ssh                     what Open MPI calls in place of ssh
//	/exa-mpi/{passwd,group,hosts}    mounted over their namesakes in /etc
//	/exa-mpi/hostfile{,.mpich}       the workers, once all of them have answered
//	/exa-mpi/home                    the user's home, with .ssh
const Dir = "/exa-mpi"

// Names under Dir.
const (
	Agent         = "exa-mpi"
	SSH           = "ssh"
	Passwd        = "passwd"
	Group         = "group"
	Hosts         = "hosts"
	Hostfile      = "hostfile"
	MPICHHostfile = "hostfile.mpich"
	Home          = "home"
)

// KeyDir is where the job's SSH Secret is mounted, in the prepare step only.
const KeyDir = "/exa-mpi-key"

// ExitFailure is the exit code of a job that failed for a reason other than its program's own exit.
const ExitFailure = 125

// ProgramExited starts the launcher's termination message when its exit code is mpirun's.
const ProgramExited = "the MPI program exited with code"

// LogPrefix marks the agent's own lines among the program's output.
const LogPrefix = "exa-mpi agent: "
