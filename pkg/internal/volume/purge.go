package volume

import (
	"context"
	"errors"
	"maps"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/dir"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/tree"
)

// chore is a ticket on one of a root's shelves.
type chore struct {
	ticket
	kind string
}

// dispatch shares a queue among as many workers as are free. A huge purge thus delays no small one.
func (c *Controller) dispatch(ctx context.Context, k *keeper, queue []chore) {
	chores := make(chan chore, len(queue))
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, item := range queue {
		if !k.busy[item.token] && time.Now().After(k.due[item.token]) {
			chores <- item
		}
	}
	close(chores)
	for range min(len(chores), maxPurges-k.workers) {
		k.workers++
		c.working.Go(func() {
			for item := range chores {
				if ctx.Err() == nil && k.take(item.token) {
					k.put(item.token, c.purge(ctx, k, item))
				}
			}
			k.mu.Lock()
			defer k.mu.Unlock()
			k.workers--
		})
	}
}

func (k *keeper) take(token string) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	free := !k.busy[token]
	k.busy[token] = true
	return free
}

// errLingering says that the data is gone, and the project is not yet empty.
var errLingering = errors.New("the project is still in use")

func (k *keeper) put(token string, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.busy, token)
	switch {
	case dir.IgnoreMissing(err) == nil: // done, by us or by another controller
		k.wake()
	case errors.Is(err, errLingering):
		k.due[token] = time.Now().Add(min(max(firstRetry, time.Since(k.lingers[token])/4), sweepEvery))
	case errors.Is(err, errLocked), errors.Is(err, context.Canceled):
		k.due[token] = time.Now().Add(firstRetry)
	default:
		klog.ErrorS(k.site.Source.Explain(err), "A purge failed, and will be tried again", "root", k.site.Source, "token", token)
		k.due[token] = time.Now().Add(10 * firstRetry)
	}
}

func (k *keeper) forgetAllBut(queue []chore) {
	present := map[string]bool{}
	for _, item := range queue {
		present[item.token] = true
	}
	gone := func(token string, _ time.Time) bool { return !present[token] }
	k.mu.Lock()
	defer k.mu.Unlock()
	maps.DeleteFunc(k.lingers, gone)
	maps.DeleteFunc(k.due, gone)
}

// purge takes a ticket to its end: the data first, then the project, and the ticket last.
func (c *Controller) purge(ctx context.Context, k *keeper, item chore) error {
	r, err := c.open(ctx, k.site)
	if err != nil {
		return err
	}
	defer r.close()
	if !r.ready() {
		return nil
	}
	s, t := r.volumes, item.ticket
	if item.kind == r.snapshots.kind {
		s = r.snapshots
	}
	record, err := loadRecord(s.records, t.String())
	if err != nil {
		return err
	}
	if record.Token != t.token {
		return damaged(s.records, t.String(), errors.New("it holds another ticket's token"))
	}
	if err := r.setLock("ticket "+t.token, unix.F_WRLCK); err != nil {
		return err
	}
	if t.stage != trashed {
		if err := s.evict(ctx, &t, record.dirName()); err != nil {
			return err
		}
	}
	if err := tree.Remove(ctx, r.trash.File, t.token); err != nil {
		return err
	}
	remaining, err := r.free(ctx, record)
	if err != nil {
		return err
	}
	if remaining != nil {
		if !k.givesUp(r, record, *remaining) {
			return errLingering
		}
		klog.InfoS("Other files are in a deleted volume's project, so its limit stays", "name", record.Name, "project", record.Project, "inodes", remaining.UsedInodes)
	}
	if err := dir.IgnoreMissing(s.records.Unlink(scratchName(t.token))); err != nil {
		return err
	}
	klog.InfoS("Purged", "kind", s.kind, "name", record.Name, "root", k.site.Source)
	return s.records.Unlink(t.String())
}

// evict clears a ticket's name. That the name's lock is free shows that whoever made the ticket is gone.
func (s shelf) evict(ctx context.Context, t *ticket, name string) error {
	if err := s.root.setLock(s.nameLock(name), unix.F_WRLCK); err != nil {
		return err
	}
	defer s.root.unlock(s.nameLock(name))
	err := s.vacate(t, name)
	if !errors.Is(err, errTombstone) {
		return err
	}
	if err := tree.Remove(ctx, s.data.File, name); err != nil {
		return err
	}
	return s.advance(t, trashed, 0)
}
