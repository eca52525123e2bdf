package volume

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/config"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/lustre"
)

const (
	sweepEvery = 30 * time.Second
	// firstRetry doubles up to sweepEvery while tickets remain. Lustre frees space some seconds after an unlink.
	firstRetry = 500 * time.Millisecond
	// sweepPause gathers a burst of deletions into one pass over the records.
	sweepPause = 100 * time.Millisecond
	maxPurges  = 4
)

// keeper works off one root's tickets. Each root has its own, so that one that hangs holds up no other.
type keeper struct {
	site    config.Site
	woken   chan struct{}
	backlog atomic.Int64
	owned   ownedProjects

	mu      sync.Mutex
	workers int
	busy    map[string]bool      // tokens being worked on
	lingers map[string]time.Time // since when a purged volume's project has been in use
	due     map[string]time.Time // when a ticket that could not be finished is next tried
}

// Start finds and purges the trash in the background, until ctx ends.
func (c *Controller) Start(ctx context.Context) {
	c.mu.Lock()
	c.running = ctx
	c.mu.Unlock()
	c.Refresh()
}

// Wait returns when the work that Start began has ended, which on a dead file system is never.
func (c *Controller) Wait() {
	<-c.running.Done()
	// After this lock, no keeper can start.
	c.mu.Lock()
	clear(c.keepers)
	c.mu.Unlock()
	c.working.Wait()
}

// Refresh starts to look after the config's entries.
func (c *Controller) Refresh() {
	for _, site := range c.homes() {
		c.keep(site)
	}
}

// keep returns a root's keeper, which runs only while the controller does.
func (c *Controller) keep(site config.Site) *keeper {
	c.mu.Lock()
	defer c.mu.Unlock()
	if k := c.keepers[site.Source]; k != nil {
		return k
	}
	k := &keeper{site: site, woken: make(chan struct{}, 1), busy: map[string]bool{}, lingers: map[string]time.Time{}, due: map[string]time.Time{}}
	if ctx := c.running; ctx != nil && ctx.Err() == nil {
		c.keepers[site.Source] = k
		c.working.Go(func() { c.tend(ctx, k) })
	}
	return k
}

func (c *Controller) keeps(source lustre.Source) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.keepers[source] != nil
}

func (c *Controller) allKeepers() []*keeper {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.keepers))
}

// Backlog counts, for each root, the volumes and snapshots that are deleted and not yet purged.
// One whose data is gone, and that only waits for its project to empty, does not count.
func (c *Controller) Backlog() map[string]int64 {
	counts := map[string]int64{}
	for _, k := range c.allKeepers() {
		counts[k.site.Source.String()] = k.backlog.Load()
	}
	return counts
}

func (k *keeper) wake() {
	select {
	case k.woken <- struct{}{}:
	default:
	}
}

func (c *Controller) tend(ctx context.Context, k *keeper) {
	for wait := firstRetry; ctx.Err() == nil; {
		if !c.wanted(k) {
			return
		}
		pending, err := c.sweep(ctx, k)
		if err != nil && ctx.Err() == nil {
			klog.ErrorS(k.site.Source.Explain(err), "Cannot look for trash", "root", k.site.Source)
		}
		if wait = min(2*wait, sweepEvery); pending == 0 && err == nil {
			wait = sweepEvery
		}
		select {
		case <-ctx.Done():
		case <-time.After(wait):
		case <-k.woken:
			wait = firstRetry / 2
			time.Sleep(sweepPause)
		}
	}
}

// wanted retires the keeper of a local: directory that the config no longer lists.
func (c *Controller) wanted(k *keeper) bool {
	if _, err := c.config.Current().Admit(k.site.Source); err == nil {
		return true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.keepers, k.site.Source)
	return false
}

// sweep starts work on the tickets that are due, and returns how many tickets there are.
func (c *Controller) sweep(ctx context.Context, k *keeper) (pending int, err error) {
	r, err := c.open(ctx, k.site)
	if err != nil {
		return 0, err
	}
	defer r.close()
	others, err := c.pointers(r)
	if err != nil {
		return 0, err
	}
	for _, site := range others {
		c.keep(site)
	}
	var queue []chore
	var backlog int64
	for _, s := range []shelf{r.volumes, r.snapshots} {
		tickets, err := s.tickets()
		if err != nil {
			return 0, err
		}
		for _, t := range tickets {
			queue = append(queue, chore{t, s.kind})
			if t.stage != working && !k.lingering(t.token) {
				backlog++
			}
		}
	}
	k.backlog.Store(backlog)
	k.forgetAllBut(queue)
	c.dispatch(ctx, k, queue)
	return len(queue), nil
}
