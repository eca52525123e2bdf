package agent

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

// install copies this program to where the user's image can run it.
func (a *agent) install() error {
	self, err := os.Open("/proc/self/exe")
	if err != nil {
		return err
	}
	defer self.Close()
	out, err := os.Create(a.path(pod.Agent))
	if err != nil {
		return err
	}
	_, err = io.Copy(out, self)
	// The next step may run as another UID, so the umask must have no say.
	return errors.Join(err, out.Chmod(0o755), out.Close())
}

// prepare runs in the user's image, while its own files are still to be seen in /etc.
func (a *agent) prepare() error {
	groups, err := os.Getgroups()
	if err != nil {
		return err
	}
	me := account{name: a.user, uid: os.Getuid(), gid: os.Getgid(), groups: groups, home: a.path(pod.Home)}
	for name, edit := range map[string]func(string) string{
		pod.Passwd: me.addToPasswd,
		pod.Group:  me.addToGroup,
		pod.Hosts:  func(hosts string) string { return hosts }, // the job's hosts follow, once they are known
	} {
		original, err := os.ReadFile(filepath.Join(a.etc, name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("reading the image's own file: %w", err)
		}
		if err := os.WriteFile(a.path(name), []byte(edit(string(original))), 0o644); err != nil {
			return err
		}
	}
	if err := a.setUpSSH(); err != nil {
		return err
	}
	return a.setUpSharedMemory()
}

// setUpSharedMemory keeps Open MPI from copying between ranks with process_vm_readv, if the runtime's
// seccomp profile forbids that call. It would try for every large message, and print an error each time.
func (a *agent) setUpSharedMemory() error {
	if mayReadProcesses() {
		return nil
	}
	dir := a.path(pod.Home, ".openmpi")
	return errors.Join(os.Mkdir(dir, 0o755),
		os.WriteFile(filepath.Join(dir, "mca-params.conf"), []byte("btl_vader_single_copy_mechanism = none\nsmsc = ^cma\n"), 0o644))
}
