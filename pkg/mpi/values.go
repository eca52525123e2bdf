package mpi

import (
	"errors"
	"fmt"
	"math"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

const (
	maxNameLength = 40               // leaves room in a DNS label for "-worker-1999" and a pod's suffix
	minTTL        = 10 * time.Second // or the result could be gone before run has read it
)

type parser[T any] func(string) (T, error)

func one[T any](field func(*Spec) *T, parse parser[T]) setter {
	return func(s *Spec, text string) error {
		value, err := parse(text)
		if err == nil {
			*field(s) = value
		}
		return err
	}
}

func many[T any](field func(*Spec) *[]T, parse parser[T]) setter {
	return func(s *Spec, text string) error {
		value, err := parse(text)
		if err == nil {
			*field(s) = append(*field(s), value)
		}
		return err
	}
}

func keyed(field func(*Spec) *map[string]string, checkKey, checkValue func(string) []string) setter {
	return func(s *Spec, text string) error {
		key, value, ok := strings.Cut(text, "=")
		if !ok {
			return errors.New("must be KEY=VALUE")
		}
		problems := checkKey(key)
		if checkValue != nil {
			problems = append(problems, checkValue(value)...)
		}
		if _, err := parseText(value); err != nil {
			return err
		}
		if *field(s) == nil {
			*field(s) = map[string]string{}
		}
		(*field(s))[key] = value
		return asError(problems)
	}
}

func limit(field func(*Spec) corev1.ResourceList, name corev1.ResourceName, parse parser[resource.Quantity]) setter {
	return func(s *Spec, text string) (err error) {
		field(s)[name], err = parse(text)
		return err
	}
}

func optional[T any](parse parser[T]) parser[*T] {
	return func(text string) (*T, error) {
		value, err := parse(text)
		return &value, err
	}
}

// asError joins the findings of Kubernetes' validators, without the regular expressions that they quote.
func asError(problems []string) error {
	if len(problems) == 0 {
		return nil
	}
	for i := range problems {
		problems[i], _, _ = strings.Cut(problems[i], " (e.g. ")
	}
	return errors.New(strings.Join(problems, "; "))
}

func integer[T int | int64](least, most T) parser[T] {
	return func(text string) (T, error) {
		n, err := strconv.ParseInt(text, 10, 64)
		if err != nil || n < int64(least) || n > int64(most) {
			return 0, fmt.Errorf("must be a whole number from %d to %d", least, most)
		}
		return T(n), nil
	}
}

func duration(least time.Duration) parser[time.Duration] {
	return func(text string) (time.Duration, error) {
		d, err := time.ParseDuration(text)
		if err != nil || d < least || d%time.Second != 0 || d > math.MaxInt32/2*time.Second {
			return 0, fmt.Errorf("must be a duration such as 90s, 15m or 48h, in whole seconds and at least %s", least)
		}
		return d, nil
	}
}

func oneOf[T ~string](choices ...T) parser[T] {
	return func(text string) (T, error) {
		if !slices.Contains(choices, T(text)) {
			return "", fmt.Errorf("must be one of %v", choices)
		}
		return T(text), nil
	}
}

var parseGID = integer[int64](0, math.MaxInt32)

func parseUID(text string) (int64, error) {
	if text == "0" {
		return 0, errors.New("a job never runs as root")
	}
	return integer[int64](1, math.MaxInt32)(text)
}

func parseText(text string) (string, error) {
	if !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
		return "", errors.New("Kubernetes can only pass on UTF-8 text without NUL") //nolint:staticcheck // a proper name
	}
	return text, nil
}

func parseJobName(text string) (string, error) {
	if len(text) > maxNameLength || len(validation.IsDNS1035Label(text)) > 0 {
		return "", fmt.Errorf("must be up to %d lower-case letters, digits and '-', start with a letter and not end with '-'", maxNameLength)
	}
	return text, nil
}

func parseObjectName(text string) (string, error) {
	if len(validation.IsDNS1123Subdomain(text)) > 0 {
		return "", fmt.Errorf("%q is not a Kubernetes name: those have lower-case letters, digits, '-' and '.'", text)
	}
	return text, nil
}

var (
	imagePattern    = regexp.MustCompile(`^[\w\[][\w.:/@\[\]-]*$`)
	variablePattern = regexp.MustCompile(`^[a-zA-Z_]\w*$`)
	userNamePattern = regexp.MustCompile(`^[a-zA-Z_][\w.-]{0,31}$`)
)

func parseImage(text string) (string, error) {
	if !imagePattern.MatchString(text) || strings.Contains(text, "//") {
		return "", errors.New("must be an image reference, as [REGISTRY/]NAME[:TAG]")
	}
	return text, nil
}

func parseUserName(text string) (string, error) {
	if !userNamePattern.MatchString(text) || text == "root" {
		return "", errors.New("must be a user name other than root: up to 32 letters, digits, '_', '.' and '-'")
	}
	return text, nil
}

func parsePath(text string) (string, error) {
	if !path.IsAbs(text) || strings.ContainsFunc(text, unicode.IsControl) {
		return "", fmt.Errorf("%q is not an absolute path", text)
	}
	return parseText(path.Clean(text))
}

func (kind mountKind) parse(text string) (mount, error) {
	parts := strings.Split(text, ":")
	m := mount{kind: kind, readOnly: kind != claimMount}
	if len(parts) == 3 && (parts[2] == "ro" || parts[2] == "rw" && kind == claimMount) {
		m.readOnly, parts = parts[2] == "ro", parts[:2]
	}
	if len(parts) != 2 {
		return m, fmt.Errorf("must be NAME:PATH or NAME:PATH:ro, with the name of a %s", kind)
	}
	var err error
	if m.name, err = parseObjectName(parts[0]); err != nil {
		return m, err
	}
	if m.path, err = parsePath(parts[1]); err != nil {
		return m, err
	}
	within := func(inner, outer string) bool {
		return strings.HasPrefix(inner+"/", strings.TrimSuffix(outer, "/")+"/")
	}
	for _, own := range []string{pod.Dir, shmPath, "/etc/" + pod.Passwd, "/etc/" + pod.Group, "/etc/" + pod.Hosts} {
		if within(own, m.path) || within(m.path, own) {
			return m, fmt.Errorf("%s clashes with %s, which the job mounts itself", m.path, own)
		}
	}
	return m, nil
}

var parseEffect = oneOf(corev1.TaintEffectNoSchedule, corev1.TaintEffectPreferNoSchedule, corev1.TaintEffectNoExecute)

// parseToleration reads a taint as kubectl writes it. A part that is left out matches anything.
func parseToleration(text string) (corev1.Toleration, error) {
	taint, effect, hasEffect := strings.Cut(text, ":")
	key, value, hasValue := strings.Cut(taint, "=")
	t := corev1.Toleration{Key: key, Value: value, Operator: corev1.TolerationOpExists}
	if hasValue {
		t.Operator = corev1.TolerationOpEqual
	}
	if hasEffect {
		var err error
		if t.Effect, err = parseEffect(effect); err != nil {
			return t, fmt.Errorf("the effect %w", err)
		}
	}
	return t, asError(append(validation.IsQualifiedName(key), validation.IsValidLabelValue(value)...))
}

// isVariableName is stricter than Kubernetes, since the shell on the way to a rank may drop other names.
func isVariableName(name string) []string {
	if !variablePattern.MatchString(name) {
		return []string{"a variable's name has only letters, digits and '_', and starts with no digit"}
	}
	return nil
}

// isFreeKey checks the key of a label or an annotation.
func isFreeKey(key string) []string {
	if strings.HasPrefix(key, keyPrefix) || strings.HasPrefix(key, "batch.kubernetes.io/") || key == "job-name" || key == "controller-uid" {
		return []string{"exa-mpi or Kubernetes sets this key"}
	}
	return validation.IsQualifiedName(key)
}

func parseCPU(text string) (resource.Quantity, error) {
	q, err := resource.ParseQuantity(text)
	if err != nil || q.Cmp(resource.MustParse("1m")) < 0 || q.CmpInt64(1<<16) > 0 {
		return q, errors.New("must be a number of CPUs, such as 8, 0.5 or 500m")
	}
	return q, nil
}

// parseSize refuses "512m" and "8", which Kubernetes takes for half a byte and eight bytes.
func parseSize(text string) (resource.Quantity, error) {
	q, err := resource.ParseQuantity(text)
	if err != nil || q.CmpInt64(1e6) < 0 {
		return q, errors.New("must be a size of at least 1M, such as 512Mi or 8Gi")
	}
	return q, nil
}

func setExtendedResource(s *Spec, text string) error {
	name, amount, _ := strings.Cut(text, "=")
	q, err := resource.ParseQuantity(amount)
	switch {
	case name == string(corev1.ResourceEphemeralStorage) || strings.HasPrefix(name, corev1.ResourceHugePagesPrefix):
		q, err = parseSize(amount)
	case !strings.Contains(name, "/") || len(validation.IsQualifiedName(name)) > 0:
		err = errors.New("the name must be like nvidia.com/gpu or hugepages-2Mi, or ephemeral-storage; CPU and memory have settings of their own")
	case err != nil || q.Sign() < 0 || q.MilliValue()%1000 != 0:
		err = errors.New("must be NAME=AMOUNT, with a whole number")
	}
	s.worker[corev1.ResourceName(name)] = q
	return err
}
