package volume

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"time"

	"golang.org/x/sys/unix"

	"github.com/exascaler-csi/exascaler-csi/pkg/internal/dir"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/handle"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/lustre"
	"github.com/exascaler-csi/exascaler-csi/pkg/internal/problem"
)

// format is the version of all that the driver stores. A newer one is refused, and never rewritten.
const format = 1

// Record is what the driver knows of a volume or a snapshot. It is stored as JSON in a symbolic link, which
// is written whole or not at all, in one round trip, and needs no OST: deletion works on a full file system.
type Record struct {
	Format int `json:"format"`
	// Token tells this volume from an earlier or later one of the same name.
	Token     string    `json:"token"`
	Name      string    `json:"name"`
	ID        string    `json:"id"`
	Created   time.Time `json:"created,omitzero"`
	Namespace string    `json:"namespace,omitempty"`
	Claim     string    `json:"claim,omitempty"` // the PVC or VolumeSnapshot
	// Origin is the handle of what this is a copy of.
	Origin     string           `json:"origin,omitempty"`
	Parameters string           `json:"parameters,omitempty"` // a digest
	Zone       string           `json:"zone,omitempty"`
	Project    lustre.ProjectID `json:"project,omitempty"`
	Tenure     Tenure           `json:"tenure,omitempty"`
	Limits     lustre.Limits    `json:"limits,omitzero"`
	Layout     lustre.Layout    `json:"layout,omitzero"`
}

// Tenure is how a volume holds its project, and so what the driver may do to the limits.
type Tenure string

// The tenures.
const (
	Own     Tenure = "own"     // generated for this volume alone
	Shared  Tenure = "shared"  // the site chose it unused: its limit is the sum of its volumes
	Joined  Tenure = "joined"  // the site chose it in use: its limits stay the site's
	Adopted Tenure = "adopted" // DDN's driver chose it, maybe for several volumes: its limits only rise
)

const tokenForm = `[A-Z2-7]{16}`

var tokenPattern = regexp.MustCompile(`^` + tokenForm + `$`)

func newToken() string { return rand.Text()[:16] }

// dirName is safe whatever the record holds.
func (r Record) dirName() string { return handle.DirName(r.Name) }

// store writes a value under a name that must not exist.
func store[T any](d dir.Dir, name string, value T) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return d.Symlink(name, string(text))
}

// replace swaps in a new value at once. A kill may leave the scratch name, which the next call reuses.
func replace[T any](d dir.Dir, name, scratch string, value T) error {
	if err := draft(d, scratch, value); err != nil {
		return err
	}
	return d.Rename(scratch, d, name)
}

func draft[T any](d dir.Dir, scratch string, value T) error {
	if err := dir.IgnoreMissing(d.Unlink(scratch)); err != nil {
		return err
	}
	return store(d, scratch, value)
}

// stamp is the part that every version of a stored value has.
type stamp struct {
	Format int `json:"format"`
}

func load[T any](d dir.Dir, name string) (value T, err error) {
	text, err := d.Readlink(name)
	if errors.Is(err, unix.EINVAL) {
		return value, damaged(d, name, errors.New("it is not a symbolic link"))
	} else if err != nil {
		return value, err
	}
	var version stamp
	if err := json.Unmarshal([]byte(text), &version); err != nil {
		return value, damaged(d, name, err)
	}
	if version.Format > format {
		return value, problem.Refused.Errorf("%s/%s has format %d, and this release reads up to %d: upgrade the driver", d.Name(), name, version.Format, format)
	}
	if version.Format < 1 {
		return value, damaged(d, name, errors.New("it has no format version"))
	}
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		return value, damaged(d, name, err)
	}
	return value, nil
}

func loadRecord(d dir.Dir, name string) (Record, error) {
	r, err := load[Record](d, name)
	if err != nil {
		return Record{}, err
	}
	knownTenure := r.Tenure == Own || r.Tenure == Shared || r.Tenure == Joined || r.Tenure == Adopted
	if !tokenPattern.MatchString(r.Token) || r.Name == "" || r.Limits.Bytes < 0 || r.Limits.Inodes < 0 || knownTenure != (r.Project != 0) {
		return Record{}, damaged(d, name, errors.New("a field is missing or out of range"))
	}
	if name[0] != '.' && r.dirName() != name {
		return Record{}, damaged(d, name, fmt.Errorf("it is the record of %q", r.Name))
	}
	return r, nil
}

func damaged(d dir.Dir, name string, cause error) error {
	return problem.Refused.Errorf("the record %s/%s is damaged (%w); its data is left alone: restore the record from a backup", d.Name(), name, cause)
}
