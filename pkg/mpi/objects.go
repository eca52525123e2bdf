package mpi

import (
	"maps"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/jobkey"
)

const (
	keyPrefix = "mpi.exa.csi.ddn.com/"

	jobLabel        = keyPrefix + "job"
	roleLabel       = keyPrefix + "role"
	submissionLabel = keyPrefix + "submission" // tells one attempt's objects from a namesake's
	causeAnnotation = keyPrefix + "cause"      // on a Job that run had to stop

	launcherRole = "launcher"
	workerRole   = "worker"
)

type object interface {
	metav1.Object
	runtime.Object
}

// objects returns all that a job consists of. The last one is the Job that leads:
// the launcher's, or that of the first standing worker.
func (s *Spec) objects() ([]object, error) {
	var objects []object
	if s.sshSecret == "" {
		key, err := jobkey.Generate()
		if err != nil {
			return nil, err
		}
		objects = append(objects, s.secret(key))
	}
	objects = append(objects, s.service())
	workers := s.workerJobs()
	if s.standing() {
		workers = append(workers[1:], workers[0])
	}
	for _, job := range workers {
		objects = append(objects, job)
	}
	if !s.standing() {
		objects = append(objects, s.job(s.launcherName(), launcherRole, s.launcherPod()))
	}
	return objects, nil
}

func merged(all ...map[string]string) map[string]string {
	sum := map[string]string{}
	for _, m := range all {
		maps.Copy(sum, m)
	}
	return sum
}

func (s *Spec) meta(name, role string) metav1.ObjectMeta {
	labels := merged(map[string]string{"app.kubernetes.io/managed-by": "exa-mpi", jobLabel: s.name}, s.labels)
	if role != "" {
		labels[roleLabel] = role
	}
	return metav1.ObjectMeta{Name: name, Labels: labels, Annotations: merged(s.annotations)}
}

func (s *Spec) secret(key *jobkey.Key) *corev1.Secret {
	return &corev1.Secret{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"},
		ObjectMeta: s.meta(s.keySecretName(), ""),
		Type:       corev1.SecretTypeSSHAuth,
		Immutable:  new(true), // applying a second rendering must not change the key under a job that is starting
		Data:       map[string][]byte{jobkey.PrivateEntry: key.Private, jobkey.PublicEntry: key.Public},
	}
}

func (s *Spec) service() *corev1.Service {
	return &corev1.Service{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Service"},
		ObjectMeta: s.meta(s.name, ""),
		Spec: corev1.ServiceSpec{
			ClusterIP: corev1.ClusterIPNone,
			Selector:  map[string]string{jobLabel: s.name},
			// The names are then in DNS before anyone asks, and no denial gets cached.
			PublishNotReadyAddresses: true,
		},
	}
}

func (s *Spec) workerJobs() []*batchv1.Job {
	if len(s.nodes) == 0 {
		template := s.workerPod()
		template.Spec.Affinity = s.apartFromOtherWorkers()
		job := s.job(s.workersName(), workerRole, template)
		job.Spec.CompletionMode = new(batchv1.IndexedCompletion)
		job.Spec.Completions, job.Spec.Parallelism = new(int32(s.workers)), new(int32(s.workers))
		return []*batchv1.Job{job}
	}
	var jobs []*batchv1.Job
	for i, node := range s.nodes {
		template := s.workerPod()
		template.Spec.Hostname = nodeHostname(node)
		template.Spec.Affinity = onlyOn(node)
		if i == 0 && s.standing() {
			template.Spec.Containers[0].Args = append(template.Spec.Containers[0].Args, s.leaderArgs()...)
		}
		jobs = append(jobs, s.job(s.workerName(i), workerRole, template))
	}
	return jobs
}

func (s *Spec) job(name, role string, template corev1.PodTemplateSpec) *batchv1.Job {
	job := &batchv1.Job{
		TypeMeta:   metav1.TypeMeta{APIVersion: "batch/v1", Kind: "Job"},
		ObjectMeta: s.meta(name, role),
		Spec: batchv1.JobSpec{
			BackoffLimit: new(int32(0)),
			// Or deleting one worker would stop the others in the same instant, and hide which was the cause.
			PodReplacementPolicy: new(batchv1.Failed),
			Template:             template,
		},
	}
	if s.deadline > 0 {
		// A Job's deadline deletes its pods, and their output with them; a pod's own keeps it.
		// So the Job's is only there for pods that never reach a node.
		job.Spec.Template.Spec.ActiveDeadlineSeconds = new(seconds(s.deadline))
		job.Spec.ActiveDeadlineSeconds = new(seconds(s.deadline + s.startTimeout + time.Minute))
	}
	if s.ttl > 0 {
		job.Spec.TTLSecondsAfterFinished = new(int32(seconds(s.ttl)))
	}
	return job
}

func seconds(d time.Duration) int64 { return int64(d / time.Second) }
