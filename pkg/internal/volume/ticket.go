package volume

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/dir"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/lustre"
)

// A ticket is a record under a name that says what is being done with it:
//
//	.work.T.0 ─▶ .work.T.INODE ─▶ <name>          being made; being filled; committed
//	    │              │            │
//	    └──────────────┴────────────┴─▶ .doomed.T.INODE ─▶ .trash.T.0 ─▶ gone
//
// Each arrow is one rename, which only one controller can win. So an attempt that was
// revoked cannot commit, even if it never learned that it had lost its lock.
type ticket struct {
	stage stage
	token string
	// inode is the directory at the record's name that the ticket may remove. Zero allows only an empty one.
	inode uint64
}

type stage string

const (
	working stage = "work"
	doomed  stage = "doomed" // its directory may still be at its name
	trashed stage = "trash"  // its directory is in the trash, or gone
)

var ticketPattern = regexp.MustCompile(`^\.(work|doomed|trash)\.(` + tokenForm + `)\.([0-9]{1,20})$`)

func (t ticket) String() string { return fmt.Sprintf(".%s.%s.%d", t.stage, t.token, t.inode) }

func (s shelf) tickets() ([]ticket, error) {
	if !s.root.ready() {
		return nil, nil
	}
	names, err := s.records.Names("")
	var tickets []ticket
	for _, name := range names {
		if name[0] != '.' {
			continue
		}
		if parts := ticketPattern.FindStringSubmatch(name); parts != nil {
			inode, _ := strconv.ParseUint(parts[3], 10, 64)
			tickets = append(tickets, ticket{stage(parts[1]), parts[2], inode})
		}
	}
	return tickets, err
}

// holders lists the tickets whose directory may be at a name.
func (s shelf) holders(name string) ([]ticket, error) {
	tickets, err := s.tickets()
	var holders []ticket
	for _, t := range tickets {
		if t.stage == trashed {
			continue
		}
		record, err := loadRecord(s.records, t.String())
		if lustre.Disconnected(err) {
			return nil, err
		}
		if err == nil && record.dirName() == name {
			holders = append(holders, t)
		}
	}
	return holders, err
}

func (s shelf) advance(t *ticket, to stage, inode uint64) error {
	next := ticket{to, t.token, inode}
	if err := s.records.Rename(t.String(), s.records, next.String()); err != nil {
		return err
	}
	*t = next
	return nil
}

// reissue writes a ticket again, for what its holder did after another controller had purged it.
func (s shelf) reissue(t ticket, record Record) error {
	return ignoreExisting(store(s.records, t.String(), record))
}

// errTombstone says that a directory could not be moved, and has to be purged where it is.
var errTombstone = errors.New("the directory cannot be moved to the trash")

// vacate revokes a ticket and frees its name. The caller holds the name's lock.
func (s shelf) vacate(t *ticket, name string) error {
	if t.stage == working {
		if err := s.advance(t, doomed, t.inode); err != nil {
			return err
		}
	}
	occupied, err := s.occupies(*t, name)
	if err != nil {
		return err
	}
	if occupied && t.inode == 0 {
		if err = s.data.Rmdir(name); errors.Is(err, unix.ENOTEMPTY) {
			klog.InfoS("Leaving alone a directory that a failed attempt cannot have filled", "root", s.data.Name(), "name", name)
			err = nil
		}
	} else if occupied {
		if err = s.data.Rename(name, s.root.trash, t.token); dir.IgnoreMissing(err) != nil && !lustre.Disconnected(err) {
			return fmt.Errorf("%w: %w", errTombstone, err)
		}
	}
	if dir.IgnoreMissing(err) != nil {
		return err
	}
	return s.advance(t, trashed, 0)
}

// occupies reports whether what is at a name is the ticket's, and not a later volume or someone else's.
func (s shelf) occupies(t ticket, name string) (bool, error) {
	if reborn, err := s.records.Has(name); reborn || err != nil {
		return false, err
	}
	if moved, err := s.root.trash.Has(t.token); moved || err != nil {
		return false, err
	}
	stat, err := s.data.Lstat(name)
	return err == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR && (t.inode == 0 || t.inode == stat.Ino), dir.IgnoreMissing(err)
}
