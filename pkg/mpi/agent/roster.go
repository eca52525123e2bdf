package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

const commandFile = "command.json"

type host struct {
	Name    string `json:"name"`
	Address string `json:"address"`
}

// roster is what every pod is told once all workers have answered.
type roster struct {
	Leader  host     `json:"leader"`
	Workers []host   `json:"workers"`
	Slots   int      `json:"slots"`
	Command []string `json:"command"`
}

// assemble waits for the crew and hands every worker the roster.
func (a *agent) assemble(c *crew) (*roster, error) {
	if err := c.gather(a.startTimeout); err != nil {
		return nil, err
	}
	workers, address := c.addresses()
	r := &roster{Leader: host{a.hostname, address}, Workers: workers, Slots: a.slots, Command: a.command}
	return r, c.ask(message{Kind: join, Roster: r})
}

// join makes this pod ready for mpirun. The hosts go into /etc/hosts, since a replica of the cluster's DNS
// may go on denying a name that another has just given out, and since MPICH calls back by the short name.
func (a *agent) join(r *roster) error {
	var etcHosts, openMPI, mpich strings.Builder
	var config []byte
	listed := map[string]bool{a.hostname: true}
	for _, h := range append([]host{r.Leader}, r.Workers...) {
		if !listed[h.Name] {
			fmt.Fprintf(&etcHosts, "%s\t%s\n", h.Address, h.Name)
		}
		listed[h.Name] = true
	}
	for _, h := range r.Workers {
		config = fmt.Appendf(config, sshConfig, h.Name, a.port, a.user, a.sshPath())
		fmt.Fprintf(&openMPI, "%s slots=%d\n", h.Name, r.Slots)
		fmt.Fprintf(&mpich, "%s:%d\n", h.Name, r.Slots)
	}
	command, err := json.Marshal(r.Command)
	if err != nil {
		return err
	}
	return errors.Join(
		appendTo(a.path(pod.Hosts), "\n"+etcHosts.String()),
		os.WriteFile(a.sshPath("config"), config, 0o600),
		os.WriteFile(a.path(commandFile), command, 0o600),
		os.WriteFile(a.path(pod.MPICHHostfile), []byte(mpich.String()), 0o644),
		os.WriteFile(a.path(pod.Hostfile), []byte(openMPI.String()), 0o644), // last: the probe looks for it
	)
}

// appendTo keeps the file's inode, which is what a mount of it shows.
func appendTo(path, text string) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(text)
	return errors.Join(err, f.Close())
}
