package volume

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/config"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/handle"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/lustre"
)

// notePatience is short, because the note may belong on another file system, which may hang.
const notePatience = 3 * time.Second

// pointer names a root that the config does not, so that a restarted controller finds its trash and lists its volumes.
type pointer struct {
	stamp
	Source string `json:"exaFS,omitempty"`  // a class's exaFS, noted under its config entry
	Folder string `json:"folder,omitempty"` // a snapshotFolder, noted under its exaFS
}

type note struct {
	in config.Site
	pointer
}

// noteRoot writes down the way from the config to a root that is in use. If it fails, the next call tries again.
func (c *Controller) noteRoot(ctx context.Context, ref Ref) {
	if !c.keeps(ref.root().Source) {
		return
	}
	var notes []note
	if home, found := c.config.Current().Home(ref.Entry); found && home.Source != ref.Site.Source && !ref.Site.Secret {
		notes = append(notes, note{home, pointer{stamp: stamp{format}, Source: ref.Site.Source.String()}})
	}
	if ref.root() != ref.Site {
		notes = append(notes, note{ref.Site, pointer{stamp: stamp{format}, Folder: path.Dir(ref.Path)}})
	}
	for _, n := range notes {
		if err := c.write(ctx, n); err != nil {
			klog.ErrorS(err, "Cannot note a directory of volumes; after a restart, its next call resumes its purge", "directory", ref.root().Source)
		}
	}
}

func (c *Controller) write(ctx context.Context, n note) error {
	c.mu.Lock()
	done := c.noted[n]
	c.mu.Unlock()
	if done || c.calls.Stuck()[n.in.Source.Filesystem.String()] > 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, notePatience)
	defer cancel()
	sum := sha256.Sum256([]byte(n.Source + "\n" + n.Folder))
	name := fmt.Sprintf("%s/%x", rootsDir, sum[:8])
	_, err := look(ctx, c, n.in, "write "+name, func(_ context.Context, r *root) (bool, error) {
		if err := r.prepare(); err != nil {
			return false, err
		}
		if err := ignoreExisting(store(r.state, name, n.pointer)); err != nil {
			return false, err
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.noted[n] = true
		return true, nil
	})
	return err
}

// pointers reads a root's notes. One that is damaged, or that the config no longer admits, is passed over.
func (c *Controller) pointers(r *root) ([]config.Site, error) {
	if !r.ready() {
		return nil, nil
	}
	names, err := r.state.Names(rootsDir)
	var sites []config.Site
	for _, name := range names {
		site, err := c.follow(r, name)
		if err != nil {
			klog.V(2).InfoS("Passing over a note", "root", r.site.Source, "note", name, "reason", err)
			continue
		}
		sites = append(sites, site)
	}
	return sites, err
}

func (c *Controller) follow(r *root, name string) (config.Site, error) {
	site := r.site
	p, err := load[pointer](r.state, rootsDir+"/"+name)
	if err != nil {
		return site, err
	}
	if p.Source != "" {
		if site.Source, err = lustre.ParseSource(p.Source); err != nil {
			return site, err
		}
	}
	folder, err := handle.CleanPath(p.Folder)
	if err == nil && folder != "" {
		site.Source = site.Source.Join(folder)
	}
	if err == nil {
		site.Source, err = c.config.Current().Admit(site.Source)
	}
	return site, err
}

func (c *Controller) homes() []config.Site {
	current := c.config.Current()
	var sites []config.Site
	for _, entry := range current.Entries {
		if site, found := current.Home(entry.Entry); found {
			sites = append(sites, site)
		}
	}
	return sites
}

// sites lists every root that can be found, in a fixed order, with the errors of those that could not be read.
func (c *Controller) sites(ctx context.Context) ([]config.Site, error) {
	queue := c.homes()
	for _, k := range c.allKeepers() {
		queue = append(queue, k.site)
	}
	seen, found := map[lustre.Source]bool{}, map[lustre.Source]config.Site{}
	var faults []error
	for ; len(queue) > 0; queue = queue[1:] {
		site := queue[0]
		if seen[site.Source] {
			continue
		}
		seen[site.Source] = true
		more, err := look(ctx, c, site, "read the notes", func(_ context.Context, r *root) ([]config.Site, error) { return c.pointers(r) })
		if err == nil {
			found[site.Source] = site
		}
		queue, faults = append(queue, more...), append(faults, err)
	}
	sorted := slices.SortedFunc(maps.Values(found), func(a, b config.Site) int { return strings.Compare(a.Source.String(), b.Source.String()) })
	return sorted, errors.Join(faults...)
}
