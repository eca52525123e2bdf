package lustre

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/problem"
)

// Disconnected reports whether err comes from a client that is evicted or shut down.
// ENODEV is its answer for an MDT that it has not yet reconnected to.
func Disconnected(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return errno == unix.ESHUTDOWN || errno == unix.ENOTCONN || errno == unix.EIO ||
		errno == unix.ESTALE || errno == unix.ECONNABORTED || errno == unix.ENODEV
}

// Explain gives a bare errno from this file system its kind, and says what to check.
func (f Filesystem) Explain(err error) error {
	switch {
	case err == nil || problem.Of(err) != problem.Unknown:
		return err
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT):
		return problem.Exhausted.Errorf("%w: %s is full, or the quota above the volumes is", err, f)
	case errors.Is(err, unix.EROFS):
		return problem.Refused.Errorf("%w: %s is read-only for this node", err, f)
	case errors.Is(err, fs.ErrPermission) && !f.Local():
		return problem.Refused.Errorf("%w: root seems to be squashed on %s: list this node in mdt.*.nosquash_nids, or give its nodemap admin=1", err, f)
	case errors.Is(err, fs.ErrPermission):
		return problem.Refused.Errorf("%w: the driver must be root, with full access to %s", err, f)
	case Disconnected(err), errors.Is(err, unix.ETIMEDOUT):
		return problem.Unavailable.Errorf("%w: this node lost its connection to %s, or was evicted; it reconnects by itself", err, f)
	}
	return err
}

func explainProjects(err error) error {
	errno, _ := errors.AsType[unix.Errno](err)
	if errno == unix.EOPNOTSUPP || errno == unix.ESRCH || errno == unix.ENOTTY {
		return problem.Refused.Errorf("%w: %s", err, ProjectsDisabled)
	}
	return err
}

// ProjectsDisabled is the advice for a file system that does not count by project.
const ProjectsDisabled = "project quotas are not enabled on this file system: run `tune2fs -O project` on every MDT and OST"
