// Package mpi turns the description of an MPI job into plain Kubernetes objects, submits them and follows the job.
package mpi

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"
)

// Spec describes one job. It comes from [Flags.Spec], and so is valid.
type Spec struct {
	name    string
	command []string // none for standing workers

	image, agentImage string
	pullPolicy        corev1.PullPolicy
	pullSecrets       []string
	serviceAccount    string

	workers, slots, ranks int
	mpirunArgs            []string
	nodes                 []string
	nodeSelector          map[string]string
	tolerations           []corev1.Toleration

	mounts  []mount
	workdir string
	env     map[string]string

	labels, annotations, workerAnnotations map[string]string

	worker, launcher corev1.ResourceList
	shmSize          *resource.Quantity

	user                           string
	runAsUser, runAsGroup, fsGroup *int64
	supplementalGroups             []int64

	sshSecret string
	sshPort   int

	deadline, startTimeout, ttl time.Duration
}

type mountKind string

const (
	claimMount     mountKind = "PersistentVolumeClaim"
	secretMount    mountKind = "Secret"
	configMapMount mountKind = "ConfigMap"
)

type mount struct {
	kind       mountKind
	name, path string
	readOnly   bool
}

// Name returns the job's name.
func (s *Spec) Name() string { return s.name }

func (s *Spec) standing() bool { return len(s.command) == 0 }

func (s *Spec) launcherName() string { return s.name + "-launcher" }
func (s *Spec) workersName() string  { return s.name + "-worker" }

// workerName is the host name that an Indexed Job gives its pod i, and the name of the Job for node i.
func (s *Spec) workerName(i int) string { return fmt.Sprintf("%s-%d", s.workersName(), i) }

func (s *Spec) keySecretName() string {
	if s.sshSecret != "" {
		return s.sshSecret
	}
	return s.name + "-ssh"
}

// hosts returns the workers' host names, in the order of their ranks.
func (s *Spec) hosts() []string {
	hosts := make([]string, s.workers)
	for i := range hosts {
		if hosts[i] = s.workerName(i); len(s.nodes) > 0 {
			hosts[i] = nodeHostname(s.nodes[i])
		}
	}
	return hosts
}

// resolvesItself matches the names that a resolver answers without looking at the job's hosts.
var resolvesItself = regexp.MustCompile(`^([0-9]+|0x[0-9a-f]+|localhost)$`)

// nodeHostname returns the node's name, or a DNS label that stands for it alone.
func nodeHostname(node string) string {
	if len(validation.IsDNS1123Label(node)) == 0 && !resolvesItself.MatchString(node) {
		return node
	}
	sum := sha256.Sum256([]byte(node))
	first, _, _ := strings.Cut(node, ".")
	return fmt.Sprintf("%.50s-%x", first, sum[:4])
}
