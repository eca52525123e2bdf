package lustre

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

const (
	stripeUnit     = 64 << 10
	maxStripeCount = 2000
	maxComponents  = 8
)

var (
	sizePattern = regexp.MustCompile(`^([0-9]+) ?(?:([KMGT])(?:I|IB|B)?)?$`)
	poolPattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,15}$`)
)

// parseSize reads a size as lfs does, where M is 1024 KiB.
func parseSize(text string) (int64, bool) {
	parts := sizePattern.FindStringSubmatch(strings.ToUpper(text))
	if parts == nil {
		return 0, false
	}
	shift := 10 * strings.Index(" KMGT", cmp.Or(parts[2], " "))
	number, err := strconv.ParseInt(parts[1], 10, 64)
	return number << shift, err == nil && number <= math.MaxInt64>>shift
}

// ParseStripeCount reads a number of stripes.
func ParseStripeCount(text string) (int, error) {
	count, err := strconv.Atoi(text)
	if err != nil || count < -1 || count > maxStripeCount {
		return 0, fmt.Errorf("want 1 to %d stripes, -1 for every OST, or 0 for the default", maxStripeCount)
	}
	return count, nil
}

// ParseStripeSize reads the size of a stripe.
func ParseStripeSize(text string) (int64, error) {
	size, ok := parseSize(text)
	if !ok || size%stripeUnit != 0 || size >= 4<<30 {
		return 0, errors.New("want a multiple of 64K below 4G, such as 4M")
	}
	return size, nil
}

// ParsePool reads the name of an OST pool.
func ParsePool(text string) (string, error) {
	if !poolPattern.MatchString(text) {
		return "", errors.New("want a pool's name without the file system's: 1 to 15 letters, digits, '-' or '_'")
	}
	return text, nil
}

// ParseComponents reads a progressive layout from the -E, -c, -S and -p options of `lfs setstripe`.
func ParseComponents(text string) ([]Component, error) {
	var list []Component
	for words := strings.Fields(text); len(words) > 0; {
		var option, value string
		switch {
		case len(words[0]) > 2 && words[0][0] == '-' && words[0][1] != '-':
			option, value, words = words[0][:2], words[0][2:], words[1:]
		case len(words) > 1:
			option, value, words = words[0], words[1], words[2:]
		default:
			return nil, fmt.Errorf("%s has no value", words[0])
		}
		var err error
		if list, err = applyLayoutOption(list, option, value); err != nil {
			return nil, fmt.Errorf("%s %s: %w", option, value, err)
		}
	}
	return list, checkComponents(list)
}

func applyLayoutOption(list []Component, option, value string) ([]Component, error) {
	if option == "-E" {
		next := Component{End: -1}
		if len(list) > 0 {
			next.Striping = list[len(list)-1].Striping // as lfs does
		}
		if value != "-1" && !strings.EqualFold(value, "eof") {
			var ok bool
			if next.End, ok = parseSize(value); !ok {
				return nil, errors.New("want an offset such as 64M, or -1 for the end of the file")
			}
		}
		return append(list, next), nil
	}
	if len(list) == 0 {
		return nil, errors.New("a progressive layout starts with -E")
	}
	var err error
	switch last := &list[len(list)-1]; option {
	case "-c":
		last.Count, err = ParseStripeCount(value)
	case "-S":
		last.Size, err = ParseStripeSize(value)
	case "-p":
		last.Pool, err = ParsePool(value)
	default:
		err = errors.New("only -E, -c, -S and -p are supported")
	}
	return list, err
}

func checkComponents(list []Component) error {
	if len(list) == 0 || list[len(list)-1].End != -1 {
		return errors.New("the last component must be -E -1, or files could not grow past it")
	}
	if len(list) > maxComponents {
		return fmt.Errorf("more than %d components", maxComponents)
	}
	var start int64
	for i, c := range list[:len(list)-1] {
		if c.End <= start {
			return fmt.Errorf("component %d does not end after it starts", i+1)
		}
		if unit := cmp.Or(c.Size, stripeUnit); c.End%unit != 0 {
			return fmt.Errorf("component %d does not end on a multiple of its stripe size, %d", i+1, unit)
		}
		start = c.End
	}
	return nil
}
