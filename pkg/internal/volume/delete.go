package volume

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/dir"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/handle"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/lustre"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/problem"
)

// Delete takes a volume or a snapshot out of existence at once, and leaves the purge to the keeper.
func (c *Controller) Delete(ctx context.Context, ref Ref) error {
	if ref.Kind == handle.Static {
		klog.Warningf("Keeping the data of %s: a static volume is never deleted", ref.ID)
		return nil
	}
	_, err := change(ctx, c, ref, "delete", func(ctx context.Context, r *root) (Record, error) {
		err := c.delete(ctx, r, ref)
		if problem.Of(err) == problem.NotFound {
			err = nil
		}
		if err != nil || !r.ready() {
			return Record{}, err
		}
		defer c.keep(r.site).wake()
		return Record{}, r.flush(r.shelfOf(ref).records)
	})
	return err
}

func (c *Controller) delete(ctx context.Context, r *root, ref Ref) error {
	record, err := r.hold(ctx, ref)
	if err != nil {
		return err
	}
	s, name := r.shelfOf(ref), ref.name()
	if err := r.setLock(s.pinLock(name), unix.F_WRLCK); errors.Is(err, errLocked) {
		return problem.Refused.Errorf("%s %s is being copied, and can be deleted when the copy ends", s.kind, name)
	} else if err != nil {
		return err
	}
	t := ticket{stage: trashed, token: record.Token}
	if inode, err := c.prove(r, ref, record); err == nil {
		t.stage, t.inode = doomed, inode
	} else if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	// Or an update whose controller has lost its lock could bring the record back.
	if err := dir.IgnoreMissing(s.records.Unlink(scratchName(record.Token))); err != nil {
		return err
	}
	if err := s.records.Rename(name, s.records, t.String()); err != nil || t.stage == trashed {
		return dir.IgnoreMissing(err)
	}
	if err := s.vacate(&t, name); err != nil {
		klog.InfoS("The directory will be purged where it is", "root", s.data.Name(), "name", name, "reason", err)
	}
	return nil
}

// prove returns the inode of a directory that is safe to delete.
func (c *Controller) prove(r *root, ref Ref, record Record) (uint64, error) {
	d, err := r.shelfOf(ref).data.Walk(ref.name())
	if err != nil {
		return 0, err
	}
	defer d.Close()
	if record.Tenure == Adopted {
		if _, err := r.proveDDN(ref); err != nil {
			return 0, err
		}
	}
	if ref.Kind != handle.Snapshot {
		if err := c.refuseHolder(ref, d); err != nil {
			return 0, err
		}
	}
	stat, err := d.Lstat("")
	return stat.Ino, err
}

// refuseHolder refuses to delete or copy a volume that has a directory of volumes in it.
func (c *Controller) refuseHolder(ref Ref, d dir.Dir, others ...lustre.Source) error {
	// What a user of the volume has put there under that name is only data.
	stat, err := d.Lstat(handle.StateDir)
	if err == nil && int(stat.Uid) == os.Geteuid() && stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		return problem.Refused.Errorf("%s holds %s, and so other volumes or snapshots; it is left alone", d.Name(), handle.StateDir)
	} else if dir.IgnoreMissing(err) != nil {
		return err
	}
	for _, entry := range c.config.Current().Entries {
		others = append(others, entry.Source)
	}
	for _, k := range c.allKeepers() {
		others = append(others, k.site.Source)
	}
	for _, other := range others {
		if ref.Site.Source.Join(ref.Path).Holds(other) || ref.Public.Join(ref.Path).Holds(other) {
			return problem.Refused.Errorf("%s holds %s, which is a directory of volumes or snapshots; it is left alone", d.Name(), other)
		}
	}
	return nil
}
