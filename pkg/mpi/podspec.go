package mpi

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/jobkey"
	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

const (
	agentInImage  = "/usr/local/bin/exa-mpi"
	agentInPod    = pod.Dir + "/" + pod.Agent
	shmPath       = "/dev/shm"
	mainContainer = "mpi"
	installStep   = "install"

	sharedVolume = "exa-mpi"
	keyVolume    = "ssh-key"
	shmVolume    = "shm"
)

// environment sets up every MPI at once, since each ignores the others' variables.
// It is in the pod's spec, so that mpirun also works from kubectl exec.
var environment = map[string]string{
	"HOME": path.Join(pod.Dir, pod.Home),

	// Open MPI 4. It would bind ranks to the cores it sees, which are the node's and the same for every pod.
	"OMPI_MCA_orte_default_hostfile":     path.Join(pod.Dir, pod.Hostfile),
	"OMPI_MCA_plm_rsh_agent":             path.Join(pod.Dir, pod.SSH),
	"OMPI_MCA_hwloc_base_binding_policy": "none",

	// Open MPI 5.
	"PRTE_MCA_prte_default_hostfile":        path.Join(pod.Dir, pod.Hostfile),
	"PRTE_MCA_plm_ssh_agent":                path.Join(pod.Dir, pod.SSH),
	"PRTE_MCA_hwloc_default_binding_policy": "none",

	// MPICH. It would lay the launcher's environment over the workers' own, which names their devices.
	"HYDRA_HOST_FILE": path.Join(pod.Dir, pod.MPICHHostfile),
	"HYDRA_ENV":       "none",
	// It would also abort where seccomp or Yama keeps one rank from reading another's memory.
	"MPIR_CVAR_CH4_CMA_ENABLE": "0",
}

// literal keeps Kubernetes from expanding $(NAME), and from halving $$, in an argument or a variable.
func literal(text string) string { return strings.ReplaceAll(text, "$", "$$") }

func (s *Spec) workerPod() corev1.PodTemplateSpec {
	template := s.pod(workerRole, corev1.ResourceRequirements{Requests: s.worker.DeepCopy(), Limits: s.worker.DeepCopy()}, nil)
	maps.Copy(template.Annotations, s.workerAnnotations)
	main := &template.Spec.Containers[0]
	main.StartupProbe = &corev1.Probe{
		ProbeHandler:   corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: append([]string{agentInPod, "agent", "probe"}, s.sshArgs()...)}},
		PeriodSeconds:  1,
		TimeoutSeconds: 20,
		// The agent gives up first, and can say why.
		FailureThreshold: int32(seconds(s.startTimeout)) + 60,
	}
	if s.standing() {
		main.Args = append(main.Args, "--standing")
		main.StartupProbe.Exec.Command = append(main.StartupProbe.Exec.Command, "--standing")
		if len(s.nodes) == 0 {
			main.Args = append(main.Args, s.leaderArgs()...)
		}
	}
	return template
}

func (s *Spec) launcherPod() corev1.PodTemplateSpec {
	memory := resource.MustParse(fmt.Sprintf("%dMi", 256+4*s.workers)) // an ssh for each worker
	size := corev1.ResourceRequirements{
		Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m"), corev1.ResourceMemory: memory},
		Limits:   corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("1"), corev1.ResourceMemory: memory},
	}
	maps.Copy(size.Requests, s.launcher)
	maps.Copy(size.Limits, s.launcher)
	template := s.pod(launcherRole, size, noGPU)
	template.Spec.Hostname = s.launcherName()
	if len(s.nodes) > 0 {
		template.Spec.Affinity = preferablyOn(s.nodes[0])
	}
	args := append(s.leaderArgs(), fmt.Sprintf("--ranks=%d", s.ranks))
	for _, arg := range s.mpirunArgs {
		args = append(args, "--mpirun-arg="+arg)
	}
	main := &template.Spec.Containers[0]
	for _, arg := range slices.Concat(args, []string{"--"}, s.command) {
		main.Args = append(main.Args, literal(arg))
	}
	return template
}

// noGPU overrides CUDA images, which ask for all of a node's GPUs and get them if the container was granted none.
var noGPU = map[string]string{"NVIDIA_VISIBLE_DEVICES": "void"}

func (s *Spec) sshArgs() []string {
	return []string{"--user=" + s.user, fmt.Sprintf("--port=%d", s.sshPort)}
}

func (s *Spec) leaderArgs() []string {
	return []string{"--hosts=" + strings.Join(s.hosts(), ","), fmt.Sprintf("--slots=%d", s.slots)}
}

func envVars(env map[string]string) (vars []corev1.EnvVar) {
	for _, name := range slices.Sorted(maps.Keys(env)) {
		vars = append(vars, corev1.EnvVar{Name: name, Value: literal(env[name])})
	}
	return vars
}

func (s *Spec) pod(role string, size corev1.ResourceRequirements, env map[string]string) corev1.PodTemplateSpec {
	volumes, mounts := s.volumes()
	template := corev1.PodTemplateSpec{
		ObjectMeta: s.meta("", role),
		Spec: corev1.PodSpec{
			RestartPolicy:                corev1.RestartPolicyNever,
			Subdomain:                    s.name,
			ServiceAccountName:           s.serviceAccount,
			AutomountServiceAccountToken: new(false),
			EnableServiceLinks:           new(false),
			NodeSelector:                 s.nodeSelector,
			Tolerations:                  s.tolerations,
			SecurityContext: &corev1.PodSecurityContext{
				RunAsNonRoot:       new(true),
				RunAsUser:          s.runAsUser,
				RunAsGroup:         s.runAsGroup,
				FSGroup:            s.fsGroup,
				SupplementalGroups: s.supplementalGroups,
				// Or a driver that leaves fsGroup to the kubelet has it walk the whole volume for every pod.
				FSGroupChangePolicy: new(corev1.FSGroupChangeOnRootMismatch),
				SeccompProfile:      &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
			},
			Volumes:        volumes,
			InitContainers: s.initSteps(size),
			Containers: []corev1.Container{{
				Name:            mainContainer,
				Image:           s.image,
				ImagePullPolicy: s.pullPolicy,
				Command:         []string{agentInPod, "agent", role},
				Args:            append(s.sshArgs(), "--start-timeout="+s.startTimeout.String()),
				WorkingDir:      s.workdir,
				Env:             envVars(merged(environment, s.env, env)),
				Resources:       size,
				VolumeMounts:    mounts,
				SecurityContext: unprivileged(),
			}},
		},
	}
	for _, name := range s.pullSecrets {
		template.Spec.ImagePullSecrets = append(template.Spec.ImagePullSecrets, corev1.LocalObjectReference{Name: name})
	}
	return template
}

func unprivileged() *corev1.SecurityContext {
	return &corev1.SecurityContext{
		AllowPrivilegeEscalation: new(false),
		Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
	}
}

// initSteps take the main container's CPU and memory: that costs nothing, and meets any quota that it meets.
func (s *Spec) initSteps(size corev1.ResourceRequirements) []corev1.Container {
	size = *size.DeepCopy()
	for _, list := range []corev1.ResourceList{size.Requests, size.Limits} {
		maps.DeleteFunc(list, func(name corev1.ResourceName, _ resource.Quantity) bool {
			return name != corev1.ResourceCPU && name != corev1.ResourceMemory
		})
	}
	shared := corev1.VolumeMount{Name: sharedVolume, MountPath: pod.Dir}
	return []corev1.Container{{
		Name:            installStep,
		Image:           s.agentImage,
		Command:         []string{agentInImage, "agent", "install"},
		Resources:       size,
		VolumeMounts:    []corev1.VolumeMount{shared},
		SecurityContext: unprivileged(),
	}, {
		Name:            "prepare",
		Image:           s.image,
		ImagePullPolicy: s.pullPolicy,
		Command:         []string{agentInPod, "agent", "prepare"},
		Args:            s.sshArgs(),
		Env:             envVars(noGPU),
		Resources:       size,
		VolumeMounts:    []corev1.VolumeMount{shared, {Name: keyVolume, MountPath: pod.KeyDir, ReadOnly: true}},
		SecurityContext: unprivileged(),
	}}
}

func (s *Spec) volumes() ([]corev1.Volume, []corev1.VolumeMount) {
	volumes := []corev1.Volume{
		{Name: sharedVolume, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}},
		{Name: shmVolume, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{
			Medium: corev1.StorageMediumMemory, SizeLimit: s.shmSize,
		}}},
		{Name: keyVolume, VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{
			SecretName: s.keySecretName(),
			Items:      []corev1.KeyToPath{{Key: jobkey.PrivateEntry, Path: jobkey.PrivateEntry}, {Key: jobkey.PublicEntry, Path: jobkey.PublicEntry}},
		}}},
	}
	mounts := []corev1.VolumeMount{{Name: sharedVolume, MountPath: pod.Dir}, {Name: shmVolume, MountPath: shmPath}}
	for _, file := range []string{pod.Passwd, pod.Group, pod.Hosts} {
		mounts = append(mounts, corev1.VolumeMount{Name: sharedVolume, SubPath: file, MountPath: "/etc/" + file, ReadOnly: true})
	}
	// A claim that is mounted twice is still one volume: the kubelet would wait for ever for the second.
	index := map[mount]int{}
	for _, m := range s.mounts {
		source := mount{kind: m.kind, name: m.name}
		if _, ok := index[source]; !ok {
			index[source] = len(volumes)
			volumes = append(volumes, corev1.Volume{Name: fmt.Sprintf("volume-%d", len(index)), VolumeSource: m.source()})
		}
		volume := volumes[index[source]]
		if !m.readOnly {
			volume.PersistentVolumeClaim.ReadOnly = false
		}
		mounts = append(mounts, corev1.VolumeMount{Name: volume.Name, MountPath: m.path, ReadOnly: m.readOnly})
	}
	return volumes, mounts
}

func (m mount) source() corev1.VolumeSource {
	switch m.kind {
	case secretMount:
		return corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: m.name}}
	case configMapMount:
		return corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: m.name}}}
	default:
		return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: m.name, ReadOnly: m.readOnly}}
	}
}
