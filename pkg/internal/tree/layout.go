package tree

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	layoutXattr = "lustre.lov"
	// ownLayoutXattr is listed only if a directory has a default layout of its
	// own. layoutXattr falls back to that of the file system.
	ownLayoutXattr = "trusted.lov"

	// delayLayout (O_LOV_DELAY_CREATE) creates a file that has no layout yet.
	delayLayout = unix.O_NOCTTY | unix.O_ASYNC

	magicPlain     = 0x0BD10BD0
	magicPool      = 0x0BD30BD0
	magicComposite = 0x0BD60BD0

	// Sizes of lov_user_md_v1, lov_user_md_v3, lov_comp_md_v1 and lov_comp_md_entry_v1.
	plainSize, poolSize, compositeSize, componentSize = 32, 48, 32, 48

	patternState    = 0xffff0000
	patternReleased = 0x80000000
	// componentState is what has happened to a component, as opposed to what
	// was asked of it: stale, offline, instantiated, partly compressed.
	componentState = 0x1 | 0x8 | 0x10 | 0x200
)

var (
	le = binary.LittleEndian

	errLayout = errors.New("unknown kind of stripe layout")
)

func composite(layout []byte) bool {
	return len(layout) >= compositeSize && le.Uint32(layout) == magicComposite
}

// parts gives the plain layouts that a layout is made of, or nil if it is malformed.
func parts(layout []byte) [][]byte {
	if len(layout) < plainSize {
		return nil
	}
	if !composite(layout) {
		return [][]byte{layout}
	}
	list := make([][]byte, le.Uint16(layout[14:]))
	if len(layout) < compositeSize+len(list)*componentSize {
		return nil
	}
	for i := range list {
		offset := int(le.Uint32(layout[compositeSize+i*componentSize+24:]))
		if offset+plainSize > len(layout) {
			return nil
		}
		list[i] = layout[offset:]
	}
	return list
}

func inPool(part []byte) bool {
	return le.Uint32(part) != magicPlain && len(part) >= poolSize && part[plainSize] != 0
}

// template turns a file's layout into a request for one like it, by leaving out
// its objects and its history. Files that are striped alike have equal templates.
func template(layout []byte) ([]byte, error) {
	list := parts(layout)
	if len(list) == 0 {
		return nil, errLayout
	}
	if !composite(layout) {
		return plainTemplate(layout)
	}
	out := make([]byte, compositeSize+len(list)*componentSize)
	le.PutUint32(out, magicComposite)
	copy(out[14:18], layout[14:]) // counts of components and mirrors
	for i := range list {
		part, err := plainTemplate(list[i])
		if err != nil {
			return nil, err
		}
		at := compositeSize + i*componentSize
		from, to := layout[at:at+componentSize], out[at:at+componentSize]
		le.PutUint32(to[4:], le.Uint32(from[4:])&^componentState)
		copy(to[8:24], from[8:]) // extent
		le.PutUint32(to[24:], uint32(len(out)))
		le.PutUint32(to[28:], uint32(len(part)))
		copy(to[44:], from[44:]) // parity and compression
		out = append(out, part...)
	}
	le.PutUint32(out[4:], uint32(len(out)))
	return out, nil
}

func plainTemplate(layout []byte) ([]byte, error) {
	var out []byte
	switch {
	case le.Uint32(layout) == magicPlain:
		out = slices.Clone(layout[:plainSize])
	case len(layout) >= poolSize && le.Uint32(layout) == magicPool:
		out = slices.Clone(layout[:poolSize])
	default:
		return nil, fmt.Errorf("%w (%x)", errLayout, layout[:4])
	}
	le.PutUint32(out[4:], le.Uint32(out[4:])&^patternState)
	clear(out[8:24])               // the file's own ID
	le.PutUint16(out[30:], 0xffff) // start on any OST
	return out, nil
}

// fileTemplate gives nil for a file without a layout.
func fileTemplate(fd int) ([]byte, error) {
	layout, err := file{fd: fd}.xattr(layoutXattr)
	if errors.Is(err, unix.ENODATA) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return template(layout)
}

// released tells whether HSM has moved a file's data to its archive.
func released(pinned int) bool {
	layout, _ := file{fd: pinned, pinned: true}.xattr(layoutXattr)
	return slices.ContainsFunc(parts(layout), func(part []byte) bool { return le.Uint32(part[4:])&patternReleased != 0 })
}

// striping is the default layout of a directory in the copy, shared with the
// subdirectories that inherit it.
type striping struct {
	layout []byte // nil for the file system's default
	// yields is the template of the last file that was made without asking for
	// a layout. Only the servers know how they fill in a default.
	yields atomic.Pointer[[]byte]
}

// copyStriping gives dst the default layout of src, whose attributes are
// listed. inherited is what dst has now, or nil if that is not known.
func copyStriping(dst, src int, xattrs []string, inherited *striping) (*striping, error) {
	var layout []byte
	if slices.Contains(xattrs, ownLayoutXattr) {
		var err error
		layout, err = file{fd: src}.xattr(layoutXattr)
		if err != nil && !errors.Is(err, unix.ENODATA) && !vanished(err) {
			return nil, err
		}
	}
	if inherited != nil && bytes.Equal(layout, inherited.layout) {
		return inherited, nil
	}
	// Setting a layout over another would keep the old one's pool.
	if inherited == nil || inherited.layout != nil {
		if err := dropXattr(dst, layoutXattr); err != nil {
			return nil, err
		}
	}
	if layout == nil {
		return &striping{}, nil
	}
	return &striping{layout: layout}, file{fd: dst}.setXattr(layoutXattr, layout)
}

// imposesPool tells whether a file that asks for want would be put in the
// directory's pool, which Lustre does to each part that names none.
func (s *striping) imposesPool(want []byte) bool {
	return s != nil && slices.ContainsFunc(parts(s.layout), inPool) &&
		slices.ContainsFunc(parts(want), func(part []byte) bool { return !inPool(part) })
}

func create(dir int, name string, flags int, mode uint32) (int, error) {
	return openAt(dir, name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL|flags, mode)
}

// create makes a file with the layout want. Asking for a layout takes three more
// round trips, so it first tries the directory's default, if that may fit. A
// nil striping never does.
func (s *striping) create(dir int, name string, mode uint32, want []byte) (int, error) {
	if want == nil {
		return create(dir, name, 0, mode)
	}
	if s != nil {
		if fd, err := s.tryDefault(dir, name, mode, want); fd != noFD || err != nil {
			return fd, err
		}
	}
	fd, err := create(dir, name, delayLayout, mode)
	if err != nil {
		return noFD, err
	}
	if err := (file{fd: fd}).setXattr(layoutXattr, want); err != nil {
		release(fd)
		return noFD, err
	}
	return fd, nil
}

// tryDefault gives noFD, and leaves no file, if the default is not what is wanted.
func (s *striping) tryDefault(dir int, name string, mode uint32, want []byte) (int, error) {
	if last := s.yields.Load(); last != nil && !bytes.Equal(*last, want) {
		return noFD, nil
	}
	fd, err := create(dir, name, 0, mode)
	if err != nil {
		return noFD, err
	}
	got, err := fileTemplate(fd)
	if err != nil {
		release(fd)
		return noFD, err
	}
	s.yields.Store(&got)
	if bytes.Equal(got, want) {
		return fd, nil
	}
	release(fd)
	return noFD, unlink(dir, name, 0)
}
