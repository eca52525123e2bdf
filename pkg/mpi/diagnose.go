package mpi

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

// result tells whether the job is over, and if it failed, why. One failure brings down every pod,
// so the evidence is taken in the order of how near it is to the first cause.
func (v *view) result() (over bool, err error) {
	var exit *corev1.ContainerStateTerminated
	if launcher := v.first(launcherRole); launcher != nil {
		exit = mainStatus(launcher).State.Terminated
	}
	switch {
	case exit != nil && exit.Reason == "Completed", v.jobs[0].Labels[roleLabel] == launcherRole && v.jobs[0].Status.Succeeded > 0:
		return true, nil
	case exit != nil && strings.HasPrefix(exit.Message, pod.ProgramExited):
		return true, exitError{errors.New(exit.Message), int(exit.ExitCode)}
	}
	if cause := v.cause(); cause != "" {
		return true, errors.New(cause)
	}
	return false, nil
}

func (v *view) cause() string {
	for _, job := range v.jobs {
		if cause := job.Annotations[causeAnnotation]; cause != "" {
			return cause
		}
	}
	for _, evidence := range []func(*corev1.Pod) string{killedByNode, agentsWord, silentDeath} {
		for _, p := range v.pods {
			if cause := evidence(p); cause != "" {
				return cause
			}
		}
	}
	for _, job := range v.jobs {
		switch failure := failureOf(job); {
		case failure == nil:
		case failure.Reason == batchv1.JobReasonDeadlineExceeded:
			return fmt.Sprintf("Job %s reached its deadline", job.Name)
		default:
			return fmt.Sprintf("a %s pod, of Job %s, was deleted or lost", job.Labels[roleLabel], job.Name)
		}
	}
	if v.jobs[0].Labels[roleLabel] == workerRole && !v.standing() && v.all(hasEnded) {
		return "the launcher's Job is gone, and the result with it"
	}
	return ""
}

func failureOf(job *batchv1.Job) *batchv1.JobCondition {
	for _, c := range job.Status.Conditions {
		if (c.Type == batchv1.JobFailed || c.Type == batchv1.JobFailureTarget) && c.Status == corev1.ConditionTrue {
			return &c
		}
	}
	return nil
}

func containers(p *corev1.Pod) []corev1.ContainerStatus {
	return slices.Concat(p.Status.InitContainerStatuses, p.Status.ContainerStatuses)
}

// failedContainer returns the state of the first container that has failed.
func failedContainer(p *corev1.Pod) *corev1.ContainerStateTerminated {
	for _, status := range containers(p) {
		// The kubelet makes up an unknown status for the containers of a deleted pod that never ran.
		if exit := status.State.Terminated; exit != nil && exit.ExitCode != 0 && exit.Reason != "ContainerStatusUnknown" {
			return exit
		}
	}
	return nil
}

// killedByNode reports what the agent cannot know, or had no chance to say.
func killedByNode(p *corev1.Pod) string {
	exit := failedContainer(p)
	switch {
	case p.Status.Reason == "DeadlineExceeded" && p.Spec.ActiveDeadlineSeconds != nil:
		return fmt.Sprintf("it reached its deadline of %s", time.Duration(*p.Spec.ActiveDeadlineSeconds)*time.Second)
	case p.Status.Phase == corev1.PodFailed && p.Status.Reason != "":
		return fmt.Sprintf("%s: %s: %s", title(p), p.Status.Reason, p.Status.Message)
	case exit != nil && exit.Reason == "OOMKilled" && p.Labels[roleLabel] == launcherRole:
		return "the launcher ran out of memory (OOMKilled): raise --launcher-memory"
	case exit != nil && exit.Reason == "OOMKilled":
		return title(p) + " ran out of memory (OOMKilled): raise --memory"
	case exit != nil && exit.Reason != "Error":
		return fmt.Sprintf("%s could not start: %s: %s", title(p), exit.Reason, exit.Message)
	}
	for _, c := range p.Status.Conditions {
		if c.Type == corev1.DisruptionTarget && c.Status == corev1.ConditionTrue && (exit != nil || p.Status.Phase == corev1.PodFailed) {
			return fmt.Sprintf("%s: %s: %s", title(p), c.Reason, c.Message)
		}
	}
	return ""
}

func agentsWord(p *corev1.Pod) string {
	if exit := failedContainer(p); exit != nil {
		return exit.Message
	}
	return ""
}

func silentDeath(p *corev1.Pod) string {
	switch exit := failedContainer(p); {
	case exit == nil:
		return ""
	case exit.ExitCode > 128:
		return fmt.Sprintf("%s was killed by signal %d", title(p), exit.ExitCode-128)
	default:
		return fmt.Sprintf("%s exited with code %d: see the logs of pod %s", title(p), exit.ExitCode, p.Name)
	}
}

// obstacle is why a pod has not started.
type obstacle struct {
	who, why string
	final    bool // waiting will not help
}

// obstacles lists each reason once, however many pods it holds up.
func (v *view) obstacles() (all []obstacle) {
	add := func(o obstacle) {
		if o.why != "" && !slices.ContainsFunc(all, func(seen obstacle) bool { return seen.why == o.why }) {
			all = append(all, o)
		}
	}
	for _, job := range v.jobs {
		have, _ := v.count(func(p *corev1.Pod) bool { return metav1.IsControlledBy(p, job) })
		if warning := v.warnings[job.UID]; have < wanted(job) && warning.Reason == "FailedCreate" {
			// Each attempt has another pod name.
			_, why, found := strings.Cut(warning.Message, " is forbidden: ")
			if !found {
				why = warning.Message
			}
			add(obstacle{who: "Job " + job.Name, why: "its pods are refused: " + why})
		}
	}
	for _, p := range v.pods {
		add(v.obstacleOf(p))
	}
	return all
}

func (v *view) obstacleOf(p *corev1.Pod) obstacle {
	o := obstacle{who: title(p)}
	if hasStarted(p) || hasEnded(p) {
		return o
	}
	for _, c := range p.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Status == corev1.ConditionFalse {
			why, _, _ := strings.Cut(c.Message, " preemption: ")
			o.why = "not scheduled: " + why
			return o
		}
	}
	for _, status := range containers(p) {
		waiting := status.State.Waiting
		if waiting == nil || waiting.Message == "" {
			continue
		}
		o.why = waiting.Reason + ": " + waiting.Message
		o.final = waiting.Reason == "InvalidImageName" || waiting.Reason == "ErrImageNeverPull"
		if strings.Contains(waiting.Message, "runAsNonRoot") {
			o.why, o.final = fmt.Sprintf("the user of image %s is root or has no number: give --run-as-user", status.Image), true
		} else if status.Name == installStep && strings.Contains(waiting.Reason, "Image") {
			o.why += " (that is --agent-image)"
		}
		return o
	}
	// "Failed" is about to show in a container's status. A kubelet often needs a second try for a new pod's Secret.
	warning, ok := v.warnings[p.UID]
	passing := warning.Count <= 1 && strings.Contains(warning.Message, "failed to sync")
	if ok && !passing && warning.Reason != "FailedScheduling" && warning.Reason != "Failed" {
		o.why = warning.Reason + ": " + warning.Message
	}
	return o
}

func (o obstacle) String() string { return o.who + ": " + o.why }
