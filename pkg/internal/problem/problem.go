// Package problem marks errors with their kind, which the driver's edge turns into a gRPC code.
package problem

import (
	"errors"
	"fmt"
)

// Kind says what a caller can do about an error.
type Kind int

// The kinds of error.
const (
	Unknown     Kind = iota
	Invalid          // the request is wrong, and always will be
	NotFound         // the volume, snapshot or mount does not exist
	Exists           // the name is taken by something else
	Refused          // someone has to mend something first
	OutOfRange       // the size does not fit
	Exhausted        // nothing is left to allocate
	Busy             // other work is under way: try again
	Unavailable      // the file system cannot be reached: try again
	Late             // the deadline came, and the work goes on
)

type marked struct {
	error
	kind Kind
}

func (m marked) Unwrap() error { return m.error }

// Errorf is fmt.Errorf for an error of this kind.
func (k Kind) Errorf(format string, args ...any) error {
	return marked{fmt.Errorf(format, args...), k}
}

// Of returns the outermost kind that err is marked with.
func Of(err error) Kind {
	m, _ := errors.AsType[marked](err)
	return m.kind
}
