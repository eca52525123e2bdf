package volume

import (
	"context"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/tree"
)

// The entries of a snapshot's directory. The size is kept apart because the record is written before it is known.
const (
	snapshotData = "data"
	snapshotSize = "size"
)

type storedSize struct {
	stamp
	Bytes  int64 `json:"bytes"`
	Inodes int64 `json:"inodes"`
}

// Snapshot is a whole copy of a volume.
type Snapshot struct {
	Record
	Size tree.Usage
}

// CreateSnapshot copies a volume. It succeeds only when the copy is whole and durable.
func (c *Controller) CreateSnapshot(ctx context.Context, q Request) (Snapshot, error) {
	return change(ctx, c, q.Ref, q.String(), func(ctx context.Context, r *root) (Snapshot, error) {
		record, err := c.provide(ctx, &r.snapshots, q, func(from *origin) (Record, error) {
			a, err := r.snapshots.begin(q.record())
			if err != nil {
				return Record{}, err
			}
			return a.finish(c.fillSnapshot(ctx, a, from, q.Settings.VerifySnapshot))
		})
		if err != nil {
			return Snapshot{}, err
		}
		return r.snapshot(record)
	})
}

func (c *Controller) fillSnapshot(ctx context.Context, a *attempt, from *origin, verify bool) error {
	if err := a.willFill(); err != nil {
		return err
	}
	if err := a.dir.Mkdir(snapshotData, 0o700); err != nil {
		return err
	}
	data, err := a.dir.Open(snapshotData)
	if err != nil {
		return err
	}
	defer data.Close()
	size, err := c.copy(ctx, a, data, from, tree.Options{Verify: verify})
	if err != nil {
		return err
	}
	return store(a.dir, snapshotSize, storedSize{stamp{format}, size.Bytes, size.Inodes})
}

func (r *root) snapshotSize(name string) (tree.Usage, error) {
	size, err := load[storedSize](r.snapshots.data, name+"/"+snapshotSize)
	return tree.Usage{Bytes: size.Bytes, Inodes: size.Inodes}, err
}

func (r *root) snapshot(record Record) (Snapshot, error) {
	size, err := r.snapshotSize(record.dirName())
	return Snapshot{record, size}, err
}

// GetSnapshot returns a snapshot.
func (c *Controller) GetSnapshot(ctx context.Context, ref Ref) (Snapshot, error) {
	return inspect(ctx, c, ref, "get", func(_ context.Context, r *root, record Record) (Snapshot, error) { return r.snapshot(record) })
}
