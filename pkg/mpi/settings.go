package mpi

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"
)

// shape is how many values a setting takes, and how they are written.
type shape int

const (
	single shape = iota
	list         // the flag repeats; a list in the job file
	commas       // a list whose values may also be joined by commas
	pairs        // KEY=VALUE, the flag repeats; a mapping in the job file
)

// setting is one thing that a flag and a key of the job file can both say, in the same words.
type setting struct {
	flag, key string
	shape     shape
	initial   string
	usage     string // a word in back quotes names the value
	set       setter
}

// setter checks one value, and puts it into a spec.
type setter func(s *Spec, value string) error

const (
	maxWorkers = 2000 // their host names must fit into one argument of 128 KiB
	maxRanks   = 1 << 24
)

var (
	nameSetting = setting{key: "name", set: one(func(s *Spec) *string { return &s.name }, parseJobName)}

	commandSetting = setting{key: "command", shape: list,
		set: many(func(s *Spec) *[]string { return &s.command }, parseText)}
)

var settings = []*setting{
	&nameSetting,
	&commandSetting,
	{"image", "image", single, "", "`IMAGE` with the program, MPI and OpenSSH",
		one(func(s *Spec) *string { return &s.image }, parseImage)},
	{"workers", "workers", single, "", "start `N` worker pods (default 1, or one for each of --nodes)",
		one(func(s *Spec) *int { return &s.workers }, integer[int](1, maxWorkers))},
	{"nodes", "nodes", commas, "", "put one worker on each of the nodes `A,B`",
		many(func(s *Spec) *[]string { return &s.nodes }, parseObjectName)},
	{"slots", "slots", single, "1", "each worker takes `N` ranks",
		one(func(s *Spec) *int { return &s.slots }, integer[int](1, maxRanks/maxWorkers))},
	{"ranks", "ranks", single, "", "start `N` ranks (default all slots)",
		one(func(s *Spec) *int { return &s.ranks }, integer[int](1, maxRanks))},
	{"mpirun-arg", "mpirunArgs", list, "", "pass one more `ARGUMENT` to mpirun",
		many(func(s *Spec) *[]string { return &s.mpirunArgs }, parseText)},

	{"volume", "volumes", list, "", "mount a claim, as `PVC:PATH[:ro]`",
		many(func(s *Spec) *[]mount { return &s.mounts }, claimMount.parse)},
	{"secret", "secrets", list, "", "mount a Secret, as `NAME:PATH`",
		many(func(s *Spec) *[]mount { return &s.mounts }, secretMount.parse)},
	{"configmap", "configMaps", list, "", "mount a ConfigMap, as `NAME:PATH`",
		many(func(s *Spec) *[]mount { return &s.mounts }, configMapMount.parse)},
	{"workdir", "workdir", single, "", "working `DIRECTORY` (default the image's)",
		one(func(s *Spec) *string { return &s.workdir }, parsePath)},
	{"env", "env", pairs, "", "set a variable, as `NAME=VALUE`",
		keyed(func(s *Spec) *map[string]string { return &s.env }, isVariableName, nil)},

	{"cpu", "cpu", single, "", "request and limit of `CPUS` for each worker",
		limit(func(s *Spec) corev1.ResourceList { return s.worker }, corev1.ResourceCPU, parseCPU)},
	{"memory", "memory", single, "", "request and limit of memory for each worker, a `SIZE` such as 8Gi",
		limit(func(s *Spec) corev1.ResourceList { return s.worker }, corev1.ResourceMemory, parseSize)},
	{"resource", "resources", pairs, "", "give each worker an extended resource, as `NAME=AMOUNT`", setExtendedResource},
	{"shm-size", "shmSize", single, "", "`SIZE` of /dev/shm (default the memory limit)",
		one(func(s *Spec) **resource.Quantity { return &s.shmSize }, optional(parseSize))},
	{"launcher-cpu", "launcherCPU", single, "", "request and limit of `CPUS` for the launcher (default 100m, up to 1)",
		limit(func(s *Spec) corev1.ResourceList { return s.launcher }, corev1.ResourceCPU, parseCPU)},
	{"launcher-memory", "launcherMemory", single, "", "`SIZE` of the launcher's memory (default 256Mi, plus 4Mi a worker)",
		limit(func(s *Spec) corev1.ResourceList { return s.launcher }, corev1.ResourceMemory, parseSize)},

	{"run-as-user", "runAsUser", single, "", "run as this `UID`",
		one(func(s *Spec) **int64 { return &s.runAsUser }, optional(parseUID))},
	{"run-as-group", "runAsGroup", single, "", "run with this primary `GID`",
		one(func(s *Spec) **int64 { return &s.runAsGroup }, optional(parseGID))},
	{"fs-group", "fsGroup", single, "", "give the volumes to this `GID`",
		one(func(s *Spec) **int64 { return &s.fsGroup }, optional(parseGID))},
	{"supplemental-groups", "supplementalGroups", commas, "", "also be in the groups `GID,GID`",
		many(func(s *Spec) *[]int64 { return &s.supplementalGroups }, parseGID)},
	{"user-name", "userName", single, "mpiuser", "`NAME` of the UID in /etc/passwd",
		one(func(s *Spec) *string { return &s.user }, parseUserName)},
	{"service-account", "serviceAccount", single, "", "`NAME` of the pods' service account",
		one(func(s *Spec) *string { return &s.serviceAccount }, parseObjectName)},

	{"toleration", "tolerations", list, "", "tolerate a taint, as `KEY[=VALUE][:EFFECT]`",
		many(func(s *Spec) *[]corev1.Toleration { return &s.tolerations }, parseToleration)},
	{"node-selector", "nodeSelector", pairs, "", "use only nodes with the label `KEY=VALUE`",
		keyed(func(s *Spec) *map[string]string { return &s.nodeSelector }, validation.IsQualifiedName, validation.IsValidLabelValue)},
	{"label", "labels", pairs, "", "label every object and pod with `KEY=VALUE`",
		keyed(func(s *Spec) *map[string]string { return &s.labels }, isFreeKey, validation.IsValidLabelValue)},
	{"annotation", "annotations", pairs, "", "annotate every object and pod with `KEY=VALUE`",
		keyed(func(s *Spec) *map[string]string { return &s.annotations }, isFreeKey, nil)},
	{"worker-annotation", "workerAnnotations", pairs, "", "annotate only the worker pods with `KEY=VALUE`",
		keyed(func(s *Spec) *map[string]string { return &s.workerAnnotations }, isFreeKey, nil)},

	{"agent-image", "agentImage", single, "", "`IMAGE` that holds exa-mpi",
		one(func(s *Spec) *string { return &s.agentImage }, parseImage)},
	{"pull-secret", "pullSecrets", commas, "", "pull images with the Secrets `A,B`",
		many(func(s *Spec) *[]string { return &s.pullSecrets }, parseObjectName)},
	{"pull-policy", "pullPolicy", single, "", "`POLICY` for pulling --image: Always, IfNotPresent or Never",
		one(func(s *Spec) *corev1.PullPolicy { return &s.pullPolicy }, oneOf(corev1.PullAlways, corev1.PullIfNotPresent, corev1.PullNever))},
	{"ssh-secret", "sshSecret", single, "", "`NAME` of a Secret with ssh-privatekey and ssh-publickey (default a new key)",
		one(func(s *Spec) *string { return &s.sshSecret }, parseObjectName)},
	{"ssh-port", "sshPort", single, "2222", "`PORT` of the workers' sshd",
		one(func(s *Spec) *int { return &s.sshPort }, integer[int](1024, 65535))},

	{"deadline", "deadline", single, "", "stop the job after this `DURATION` on its nodes",
		one(func(s *Spec) *time.Duration { return &s.deadline }, duration(time.Second))},
	{"start-timeout", "startTimeout", single, "10m", "give up if the pods have not all started within this `DURATION`",
		one(func(s *Spec) *time.Duration { return &s.startTimeout }, duration(time.Second))},
	{"ttl", "ttl", single, "", "remove the job and its output this `DURATION` after it ends (default 24h under run)",
		one(func(s *Spec) *time.Duration { return &s.ttl }, duration(minTTL))},
}
