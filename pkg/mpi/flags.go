package mpi

import (
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
)

// value is one value of a setting, as it was written.
type value struct {
	text  string
	where string // for messages: the flag, or the file, line and key
}

type values map[*setting][]value

// Flags gathers the description of a job from a command line and a job file.
type Flags struct {
	file       string
	agentImage string
	given      values
}

// flagValue only records. Checking comes later, so that all faults are reported together.
type flagValue struct {
	*setting
	given values
}

func (f flagValue) String() string { return f.initial }
func (f flagValue) Type() string   { return "value" }
func (f flagValue) Set(text string) error {
	if f.shape == single {
		f.given[f.setting] = nil
	}
	f.given[f.setting] = append(f.given[f.setting], value{text, "--" + f.flag})
	return nil
}

// AddFlags adds the flags that describe a job to set. agentImage is the default of --agent-image.
func AddFlags(set *pflag.FlagSet, agentImage string) *Flags {
	f := &Flags{agentImage: agentImage, given: values{}}
	set.StringVarP(&f.file, "file", "f", "", "read the job from this YAML `FILE`, or - for standard input; flags override it")
	for _, s := range settings {
		if s.flag != "" {
			set.Var(flagValue{s, f.given}, s.flag, s.usage)
		}
	}
	set.Lookup("agent-image").DefValue = agentImage
	return f
}

// Spec returns the job that the parsed flags describe, or an error that lists all that is wrong with it.
// The name and the command may be left to the job file, which is read from stdin if it is called "-".
func (f *Flags) Spec(name string, command []string, stdin io.Reader) (*Spec, error) {
	all, faults := values{}, []error(nil)
	if f.file != "" {
		file, err := readJobFile(f.file, stdin)
		if err != nil {
			return nil, err
		}
		all, faults = file.values, file.faults
	}
	for s, given := range f.given {
		if s.shape == pairs {
			given = slices.Concat(all[s], given)
		}
		all[s] = given
	}
	if name != "" {
		all[&nameSetting] = []value{{name, "name"}}
	}
	if len(command) > 0 {
		all[&commandSetting] = nil
		for _, arg := range command {
			all[&commandSetting] = append(all[&commandSetting], value{arg, "command"})
		}
	}

	spec := &Spec{agentImage: f.agentImage, worker: corev1.ResourceList{}, launcher: corev1.ResourceList{}}
	// state tells the checks across settings which were left out, and which are already reported as faulty.
	state := map[string]outcome{}
	for _, s := range settings {
		problems := s.apply(spec, all[s])
		if faults = append(faults, problems...); len(problems) > 0 {
			state[s.key] = faulty
		} else if len(all[s]) > 0 {
			state[s.key] = accepted
		}
	}
	if faults = append(faults, spec.complete(state)...); len(faults) > 0 {
		return nil, listFaults("the job is not valid", faults)
	}
	return spec, nil
}

type outcome int

const (
	leftOut outcome = iota
	accepted
	faulty
)

func (s *setting) apply(spec *Spec, given []value) (faults []error) {
	if len(given) == 0 && s.initial != "" {
		given = []value{{s.initial, "default of --" + s.flag}}
	}
	for _, v := range given {
		texts := []string{v.text}
		if s.shape == commas {
			texts = strings.Split(v.text, ",")
		}
		for _, text := range texts {
			if s.shape == commas || s.shape == single {
				text = strings.TrimSpace(text)
			}
			if err := s.set(spec, text); err != nil {
				faults = append(faults, fmt.Errorf("%s %q: %w", v.where, text, err))
			}
		}
	}
	return faults
}

// complete works out what follows from several settings, and returns the ways in which they disagree.
func (s *Spec) complete(state map[string]outcome) (faults []error) {
	refuse := func(wrong bool, format string, args ...any) {
		if wrong {
			faults = append(faults, fmt.Errorf(format, args...))
		}
	}
	refuse(state["name"] == leftOut, "the job needs a name")
	refuse(state["image"] == leftOut, "--image is required")
	refuse(state["agentImage"] == leftOut && s.agentImage == "", "--agent-image is required, since this build of exa-mpi has no default")

	if state["nodes"] == accepted {
		refuse(s.workers != 0 && s.workers != len(s.nodes), "--workers is %d, but --nodes names %d: give only one of the two", s.workers, len(s.nodes))
		refuse(len(s.nodes) > maxWorkers, "--nodes names more than %d nodes", maxWorkers)
		s.workers = len(s.nodes)
		taken := map[string]bool{s.launcherName(): true}
		for i, host := range s.hosts() {
			refuse(taken[host], "--nodes %q: another pod of this job already has the host name %s", s.nodes[i], host)
			taken[host] = true
		}
	}
	s.workers = max(s.workers, 1)
	if slots := s.workers * s.slots; s.ranks == 0 {
		s.ranks = slots
	} else if !slices.Contains([]outcome{state["workers"], state["nodes"], state["slots"]}, faulty) {
		refuse(s.ranks > slots, "--ranks is %d, but the workers have only %d slots: raise --slots or --workers", s.ranks, slots)
	}

	switch state["command"] {
	case leftOut:
		for _, t := range settings {
			forLauncher := slices.Contains([]string{"ranks", "mpirunArgs", "launcherCPU", "launcherMemory"}, t.key)
			refuse(forLauncher && state[t.key] != leftOut, "--%s needs a command: standing workers have no launcher", t.flag)
		}
	case accepted:
		program := path.Base(s.command[0])
		refuse(s.command[0] == "", "the command's first word is empty")
		refuse(program == "mpirun" || program == "mpiexec",
			"the command starts with %s, which the launcher runs itself: give only the program, and use --ranks and --mpirun-arg", program)
	}

	mounted := map[string]bool{}
	for _, m := range s.mounts {
		refuse(mounted[m.path], "two things are mounted at %s", m.path)
		mounted[m.path] = true
	}
	if memory, ok := s.worker[corev1.ResourceMemory]; ok && s.shmSize != nil && state["memory"] == accepted {
		refuse(s.shmSize.Cmp(memory) > 0, "--shm-size is %s, but counts against --memory, which is %s", s.shmSize, &memory)
	}
	return faults
}

func listFaults(heading string, faults []error) error {
	if len(faults) == 1 {
		return fmt.Errorf("%s: %w", heading, faults[0])
	}
	return errors.New(heading + ":\n  " + strings.ReplaceAll(errors.Join(faults...).Error(), "\n", "\n  "))
}
