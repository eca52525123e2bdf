package check

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/dir"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/lustre"
)

const (
	// strangerUID is of the kind that OpenShift assigns.
	strangerUID = 1000650000
	// floodSize is far past what a writer can overshoot the first size by.
	floodSize = 8 * firstSize
	// A server that gets several limits at once can stall on them, and hear of no new one for two minutes.
	limitPatience = 150 * time.Second
	limitInterval = 5 * time.Second
)

// commonUIDs are nobody, and daemon and bin: an MDS that checks identities knows at least one.
var commonUIDs = []int{65534, 1, 2}

// as runs work in the volume with a user's identity and no capability. Only one thread changes, and it then ends.
func (t *trial) as(uid, gid int, work func(dir.Dir) error) error {
	volume, err := dir.At(t.first(), "the volume")
	if err != nil {
		return err
	}
	defer volume.Close()
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		for _, call := range [][2]uintptr{{unix.SYS_SETGROUPS, 0}, {unix.SYS_SETRESGID, uintptr(gid)}, {unix.SYS_SETRESUID, uintptr(uid)}} {
			if _, _, errno := unix.RawSyscall(call[0], call[1], call[1], call[1]); errno != 0 {
				done <- fmt.Errorf("become UID %d: %s", uid, errno.Error()) // not wrapped, or it would pass for the file system's answer
				return
			}
		}
		done <- work(volume)
	}()
	return <-done
}

// knownUser finds a user whom the MDS lets write.
func (t *trial) knownUser() (uid int, err error) {
	for _, uid = range commonUIDs {
		if err = t.as(uid, uid, func(volume dir.Dir) error { return flood(volume, fmt.Sprint("user-", uid), 0) }); err == nil {
			return uid, nil
		}
	}
	return 0, fmt.Errorf("none of the UIDs %v can write, so this cannot be tried: %w", commonUIDs, err)
}

// flood appends, and syncs each MiB so that the servers get their say.
func flood(volume dir.Dir, name string, size int) error {
	file, err := volume.OpenFile(name, unix.O_WRONLY|unix.O_CREAT|unix.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	block := make([]byte, 1<<20)
	for written := 0; written < size && err == nil; written += len(block) {
		_, _ = rand.Read(block) // so that no compression helps; it never fails
		if _, err = file.Write(block); err == nil {
			err = file.Sync()
		}
	}
	return errors.Join(err, file.Close())
}

// stopped turns a flood's result into a verdict.
func stopped(err error, otherwise finding) error {
	if errors.Is(err, unix.EDQUOT) {
		return nil
	} else if err == nil {
		return otherwise
	}
	return err
}

func (t *trial) quotaStopsUser(ctx context.Context) error {
	uid, err := t.knownUser()
	if err != nil {
		return err
	}
	patience := limitPatience
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)*3/4)
	}
	began, name := time.Now(), t.entry.Source.Name
	err = t.as(uid, uid, func(volume dir.Dir) error {
		err := flood(volume, "user-flood", floodSize)
		for err == nil && time.Since(began) < patience {
			time.Sleep(min(limitInterval, patience-time.Since(began)))
			err = flood(volume, "user-flood", 1)
		}
		return err
	})
	return stopped(err, finding{
		problem: fmt.Sprintf("UID %d wrote over %d MiB into a volume of %d MiB, and was not stopped in %s: project quotas are not enforced",
			uid, floodSize>>20, firstSize>>20, time.Since(began).Round(time.Second)),
		mend: fmt.Sprintf("on the MGS, `lctl conf_param %s.quota.ost=p` and `lctl conf_param %s.quota.mdt=p` (ugp, if user and group quotas are in use)", name, name),
	})
}

func (t *trial) quotaStopsRoot(context.Context) error {
	return stopped(t.as(0, 0, func(volume dir.Dir) error { return flood(volume, "root-flood", floodSize/2) }), finding{
		problem: "root wrote past the limit, as a pod that runs as root with CAP_SYS_RESOURCE can",
		mend:    "on the MGS, `lctl set_param -P osd-*.*.quota_slave*.root_prj_enable=1` (Lustre 2.16 or later)",
		warning: true,
	})
}

func (t *trial) strangerWrites(context.Context) error {
	err := t.as(strangerUID, 0, func(volume dir.Dir) error { return flood(volume, "stranger", 1) })
	if errors.Is(err, fs.ErrPermission) {
		return finding{
			problem: fmt.Sprintf("UID %d cannot write in a directory that is open to all, and OpenShift runs pods with such UIDs", strangerUID),
			mend:    "on the MGS, `lctl set_param -P mdt.*.identity_upcall=NONE`",
			warning: true,
		}
	}
	return err
}

func (t *trial) groupZeroStays(context.Context) error {
	uid, err := t.knownUser()
	if err != nil {
		return err
	}
	return t.as(uid, 0, func(volume dir.Dir) error {
		if err := volume.Mkdir("escape", 0o755); err != nil {
			return err
		}
		escape, err := volume.Open("escape")
		if err != nil {
			return err
		}
		defer escape.Close()
		if err := lustre.SetProject(escape.File, lustre.Project{}); errors.Is(err, fs.ErrPermission) {
			return nil
		} else if err != nil {
			return err
		}
		return finding{
			problem: "a user whose primary group is 0, as is usual on OpenShift, took a directory out of its project and so out of the quota",
			mend:    "on the MGS, `lctl set_param -P mdt.*.enable_chprojid_gid=GID`, with an administrators' group that no pod has",
			warning: true,
		}
	})
}

func (t *trial) locksHold(context.Context) error {
	var results [2]error
	for i, target := range []string{t.first(), t.second()} {
		file, err := os.Open(filepath.Join(target, dataFile))
		if err != nil {
			return err
		}
		defer file.Close()
		results[i] = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	}
	mend := "take localflock and noflock out of the mount options, or add flock"
	switch {
	case results[0] != nil:
		return finding{problem: "a file cannot be locked: " + results[0].Error(), mend: mend}
	case results[1] == nil:
		return finding{problem: "two mounts hold the same exclusive lock, so programs on two nodes would too", mend: mend}
	case !errors.Is(results[1], unix.EAGAIN):
		return results[1]
	}
	return nil
}
