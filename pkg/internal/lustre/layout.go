package lustre

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Striping spreads a file, or a part of one, over OSTs. A zero field takes the file system's default.
type Striping struct {
	Count int    `json:"count,omitempty"` // -1 is every OST
	Size  int64  `json:"size,omitempty"`
	Pool  string `json:"pool,omitempty"`
}

// Component is the striping of a progressive layout up to an offset.
type Component struct {
	End int64 `json:"end"` // -1 is the end of the file
	Striping
}

// Layout is what new files in a directory get. With components, Striping gives only their default pool.
type Layout struct {
	Striping
	Components []Component `json:"components,omitempty"`
}

// IsZero reports whether the layout asks for nothing.
func (l Layout) IsZero() bool { return l.Striping == Striping{} && len(l.Components) == 0 }

// noPool asks for no pool, as it does of lfs. An empty name keeps the pool that a directory has.
const noPool = "none"

func (l Layout) poolNames() []string {
	names := []string{l.Pool}
	for _, c := range l.Components {
		names = append(names, c.Pool)
	}
	return names
}

// Pools lists the OST pools that the layout names.
func (l Layout) Pools() []string {
	return slices.DeleteFunc(l.poolNames(), func(name string) bool { return name == "" || name == noPool })
}

// String gives the layout as the options of `lfs setstripe`.
func (l Layout) String() string {
	if len(l.Components) == 0 {
		return strings.TrimSpace(l.options())
	}
	var text string
	for _, c := range l.Components {
		c.Pool = cmp.Or(c.Pool, l.Pool)
		text += fmt.Sprintf(" -E %d%s", c.End, c.options())
	}
	return text[1:]
}

func (s Striping) options() string {
	var text string
	if s.Count != 0 {
		text += fmt.Sprintf(" -c %d", s.Count)
	}
	if s.Size != 0 {
		text += fmt.Sprintf(" -S %d", s.Size)
	}
	if s.Pool != "" {
		text += " -p " + s.Pool
	}
	return text
}

// SetLayout sets a directory's default layout. Lustre accepts a pool that does not exist: see Client.Pools.
func SetLayout(dir *os.File, layout Layout) error {
	const attribute = "lustre.lov"
	var err error
	if slices.Contains(layout.poolNames(), noPool) {
		err = unix.Fremovexattr(int(dir.Fd()), attribute)
	}
	if err == nil || errors.Is(err, unix.ENODATA) {
		err = unix.Fsetxattr(int(dir.Fd()), attribute, layout.encode(), 0)
	}
	if err != nil {
		return fmt.Errorf("give %s the layout %q: %w", dir.Name(), layout, err)
	}
	return nil
}

const (
	magicPlain       = 0x0BD10BD0
	magicPool        = 0x0BD30BD0
	magicProgressive = 0x0BD60BD0
	patternRAID0     = 1
	anyOST           = 0xffff
)

// The wire forms of struct lov_user_md, lov_comp_md_v1 and lov_comp_md_entry_v1.
type (
	plainHeader struct {
		Magic, Pattern uint32
		_              [16]byte
		Size           uint32
		Count, First   uint16
	}
	progressiveHeader struct {
		Magic, Size uint32
		_           [6]byte
		Count       uint16
		_           [16]byte
	}
	componentHeader struct {
		_            [8]byte
		Start, End   int64
		Offset, Size uint32
		_            [16]byte
	}
)

func appendWire[T plainHeader | progressiveHeader | componentHeader](to []byte, header T) []byte {
	out, _ := binary.Append(to, binary.LittleEndian, header) // fails only for types of no fixed size
	return out
}

func (s Striping) encode() []byte {
	header := plainHeader{Magic: magicPlain, Pattern: patternRAID0, Size: uint32(s.Size), Count: uint16(s.Count), First: anyOST}
	if s.Pool == "" || s.Pool == noPool {
		return appendWire(nil, header)
	}
	header.Magic = magicPool
	var pool [16]byte
	copy(pool[:], s.Pool)
	return append(appendWire(nil, header), pool[:]...)
}

func (l Layout) encode() []byte {
	if len(l.Components) == 0 {
		return l.Striping.encode()
	}
	var headers, bodies []byte
	var start int64
	offset := binary.Size(progressiveHeader{}) + len(l.Components)*binary.Size(componentHeader{})
	for _, c := range l.Components {
		c.Pool = cmp.Or(c.Pool, l.Pool)
		body := c.encode()
		headers = appendWire(headers, componentHeader{Start: start, End: c.End, Offset: uint32(offset + len(bodies)), Size: uint32(len(body))})
		bodies = append(bodies, body...)
		start = c.End
	}
	top := progressiveHeader{Magic: magicProgressive, Size: uint32(offset + len(bodies)), Count: uint16(len(l.Components))}
	return bytes.Join([][]byte{appendWire(nil, top), headers, bodies}, nil)
}
