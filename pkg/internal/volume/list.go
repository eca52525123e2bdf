package volume

import (
	"context"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"

	"k8s.io/klog/v2"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/dir"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/problem"
)

// Page asks for a part of a list. Its token names the last entry given, so it stays good while entries come and go.
type Page struct {
	Token string
	Size  int // zero for all
}

type position struct{ root, name string }

const tokenPrefix = "after-"

func (p position) token() string {
	return tokenPrefix + base64.RawURLEncoding.EncodeToString([]byte(p.root+"\n"+p.name))
}

func (p Page) start() (position, error) {
	if p.Size < 0 {
		return position{}, problem.Invalid.Errorf("max_entries %d may not be negative", p.Size)
	}
	encoded, prefixed := strings.CutPrefix(p.Token, tokenPrefix)
	text, err := base64.RawURLEncoding.DecodeString(encoded)
	root, name, whole := strings.Cut(string(text), "\n")
	if p.Token != "" && (!prefixed || err != nil || !whole) {
		return position{}, problem.Busy.Errorf("starting_token %.100q is not one that this driver gave: list from the start", p.Token)
	}
	return position{root, name}, nil
}

// Volumes lists the volumes that have a record.
func (c *Controller) Volumes(ctx context.Context, page Page) ([]Record, string, error) {
	volumes := func(r *root) shelf { return r.volumes }
	return list(ctx, c, page, "volumes", volumes, func(_ *root, record Record) (Record, bool, error) { return record, true, nil })
}

// Snapshots lists the snapshots, of one volume if its handle is given.
func (c *Controller) Snapshots(ctx context.Context, page Page, of string) ([]Snapshot, string, error) {
	snapshots := func(r *root) shelf { return r.snapshots }
	return list(ctx, c, page, "snapshots of "+of, snapshots, func(r *root, record Record) (Snapshot, bool, error) {
		if of != "" && record.Origin != of {
			return Snapshot{}, false, nil
		}
		snapshot, err := r.snapshot(record)
		return snapshot, err == nil, err
	})
}

type listed[T any] struct {
	value T
	at    position
}

func list[T any](ctx context.Context, c *Controller, page Page, what string, shelfOf func(*root) shelf, read func(*root, Record) (T, bool, error)) ([]T, string, error) {
	start, err := page.start()
	if err != nil {
		return nil, "", err
	}
	sites, err := c.sites(ctx)
	if err != nil {
		return nil, "", err
	}
	var values []T
	var last position
	for _, site := range sites {
		from := position{root: site.Source.String()}
		if from.root < start.root {
			continue
		} else if from.root == start.root {
			from = start
		}
		items, err := look(ctx, c, site, fmt.Sprintf("list %d %s after %q", page.Size, what, from.name), func(_ context.Context, r *root) ([]listed[T], error) {
			return scan(shelfOf(r), from, page.Size, read)
		})
		if err != nil {
			return nil, "", err
		}
		for _, item := range items {
			if len(values) == page.Size && page.Size > 0 {
				return values, last.token(), nil
			}
			values, last = append(values, item.value), item.at
		}
	}
	return values, "", nil
}

// scan reads one more than a page, which shows whether another follows.
func scan[T any](s shelf, after position, size int, read func(*root, Record) (T, bool, error)) ([]listed[T], error) {
	names, err := s.names()
	if err != nil {
		return nil, err
	}
	var items []listed[T]
	for _, name := range names {
		if name <= after.name {
			continue
		}
		if size > 0 && len(items) > size {
			break
		}
		var value T
		record, wanted, err := s.get(name)
		if wanted {
			value, wanted, err = read(s.root, record)
		}
		switch {
		case problem.Of(err) == problem.Refused:
			klog.ErrorS(err, "Leaving an entry out of a list") // a damaged record is that volume's trouble alone
		case dir.IgnoreMissing(err) != nil:
			return nil, err
		case wanted:
			items = append(items, listed[T]{value, position{after.root, name}})
		}
	}
	return items, nil
}

// names lists the committed records, in order.
func (s shelf) names() ([]string, error) {
	if !s.root.ready() {
		return nil, nil
	}
	names, err := s.records.Names("")
	names = slices.DeleteFunc(names, func(name string) bool { return name[0] == '.' })
	slices.Sort(names)
	return names, err
}
