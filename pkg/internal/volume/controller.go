// Package volume is the controller's work: volumes, snapshots, their projects, and the trash.
//
// The file system is the only database. Below an exaFS:
//
//	<name>/                      a volume
//	.exa-csi/
//	  format                     the version of this layout
//	  lock                       byte-range locks, one for each name
//	  volumes/<name>             a volume's record
//	  snapshots/<name>           a snapshot's record
//	  {volumes,snapshots}/.*     tickets: the same records, while being made or purged
//	  copies/<name>/{data,size}  a snapshot
//	  trash/<token>/             a directory that is being purged
//	  shared/<project>/<token>   a volume's share of a project that the site chose
//	  roots/<digest>             another directory of volumes or snapshots
//
// Every step can be killed and retried, and two controllers may work at once.
package volume

import (
	"context"
	"fmt"
	"sync"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/backend"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/config"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/handle"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/inflight"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/lustre"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/tree"
)

// Controller makes, changes and deletes volumes and snapshots.
type Controller struct {
	config *config.Store
	pool   *backend.Pool
	calls  *inflight.Group

	mu      sync.Mutex
	running context.Context // set by Start, and ends the keepers
	keepers map[lustre.Source]*keeper
	working sync.WaitGroup
	noted   map[note]bool
	copies  map[*tree.Progress]string
}

// NewController returns a controller. It purges nothing until Start is called.
func NewController(store *config.Store, pool *backend.Pool, calls *inflight.Group) *Controller {
	return &Controller{
		config: store, pool: pool, calls: calls,
		keepers: map[lustre.Source]*keeper{}, noted: map[note]bool{}, copies: map[*tree.Progress]string{},
	}
}

// Ref locates a volume or a snapshot for the controller.
type Ref struct {
	ID   string // the handle
	Kind handle.Kind
	Site config.Site
	Path string // below the site; for a snapshot, its folder and then its name
	// OtherPath is the second reading of an old handle.
	OtherPath string
	// Public is the site as the nodes name it.
	Public lustre.Source
	Entry  string
}

// operation is work on an opened root. It may hang, and its context outlives the caller's.
type operation[T any] = func(context.Context, *root) (T, error)

// change runs work that writes. One runs for each volume or snapshot, and equal requests join it.
func change[T any](ctx context.Context, c *Controller, ref Ref, request string, work operation[T]) (T, error) {
	key := "volume "
	if ref.Kind == handle.Snapshot {
		key = "snapshot "
	}
	value, err := run(ctx, c, ref.root(), inflight.Call{Key: key + ref.Site.Source.Join(ref.Path).String(), Request: request}, work)
	if err == nil {
		c.noteRoot(ctx, ref)
	}
	return value, err
}

// look runs work that conflicts with nothing.
func look[T any](ctx context.Context, c *Controller, site config.Site, question string, work operation[T]) (T, error) {
	return run(ctx, c, site, inflight.Call{Key: fmt.Sprintf("%s in %s", question, site.Source)}, work)
}

func run[T any](ctx context.Context, c *Controller, site config.Site, call inflight.Call, work operation[T]) (T, error) {
	call.Filesystem = site.Source.Filesystem.String()
	value, err := inflight.Do(ctx, c.calls, call, func(ctx context.Context) (none T, err error) {
		r, err := c.open(ctx, site)
		if err != nil {
			return none, err
		}
		defer r.close()
		return work(ctx, r)
	})
	return value, site.Source.Explain(err)
}
