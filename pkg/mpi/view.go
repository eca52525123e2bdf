package mpi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

var errNoJob = errors.New("there is no job")

func (c *Client) notFound(name string) error {
	return fmt.Errorf("%w %s in namespace %s", errNoJob, name, c.namespace)
}

// view is what the cluster holds of one job at one moment.
type view struct {
	name     string
	jobs     []*batchv1.Job // the launcher's first, then the workers' in the order of the hostfile
	pods     []*corev1.Pod  // in the same order
	warnings map[types.UID]corev1.Event
}

// look returns the views of the jobs that the selector matches, by name.
func (c *Client) look(ctx context.Context, selector metav1.ListOptions) ([]*view, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// In this order the pods are never older than what their Jobs have concluded from them.
	jobs, err := c.jobs().List(ctx, selector)
	if err != nil {
		return nil, err
	}
	pods, err := c.pods().List(ctx, selector)
	if err != nil {
		return nil, err
	}
	return newViews(jobs.Items, pods.Items), nil
}

func (c *Client) lookAt(ctx context.Context, name string) (*view, error) {
	selector, err := selectJob(name)
	if err != nil {
		return nil, err
	}
	views, err := c.look(ctx, selector)
	if err != nil {
		return nil, err
	}
	if len(views) == 0 {
		return nil, c.notFound(name)
	}
	return views[0], nil
}

// byNumber orders names that differ only in a final number.
func byNumber(a, b string) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) }

func newViews(jobs []batchv1.Job, pods []corev1.Pod) (views []*view) {
	slices.SortFunc(jobs, func(a, b batchv1.Job) int {
		return cmp.Or(cmp.Compare(a.Labels[jobLabel], b.Labels[jobLabel]), cmp.Compare(a.Labels[roleLabel], b.Labels[roleLabel]), byNumber(a.Name, b.Name))
	})
	slices.SortFunc(pods, func(a, b corev1.Pod) int { return byNumber(a.Spec.Hostname, b.Spec.Hostname) })
	// By owner, since the pods of an earlier job of the same name may still be on their way out.
	owned := map[types.UID][]*corev1.Pod{}
	for i := range pods {
		if owner := metav1.GetControllerOf(&pods[i]); owner != nil {
			owned[owner.UID] = append(owned[owner.UID], &pods[i])
		}
	}
	for i := range jobs {
		if name := jobs[i].Labels[jobLabel]; len(views) == 0 || views[len(views)-1].name != name {
			views = append(views, &view{name: name})
		}
		v := views[len(views)-1]
		v.jobs, v.pods = append(v.jobs, &jobs[i]), append(v.pods, owned[jobs[i].UID]...)
	}
	return views
}

// addWarnings fetches the latest warning about each object. They only explain, so it does without if it must.
func (c *Client) addWarnings(ctx context.Context, v *view) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	events, err := c.core.Events(c.namespace).List(ctx, metav1.ListOptions{FieldSelector: "type=" + corev1.EventTypeWarning})
	if err != nil {
		return
	}
	when := func(e corev1.Event) time.Time {
		return slices.MaxFunc([]time.Time{e.LastTimestamp.Time, e.EventTime.Time}, time.Time.Compare)
	}
	v.warnings = map[types.UID]corev1.Event{}
	for _, e := range events.Items {
		if !when(e).Before(when(v.warnings[e.InvolvedObject.UID])) {
			v.warnings[e.InvolvedObject.UID] = e
		}
	}
}

// standing looks at a worker's arguments, since a launcher's Job may be missing for other reasons.
func (v *view) standing() bool {
	first := v.jobs[0]
	return first.Labels[roleLabel] == workerRole && slices.Contains(first.Spec.Template.Spec.Containers[0].Args, "--standing")
}

// first returns the first pod of a role, if there is one.
func (v *view) first(role string) *corev1.Pod {
	if i := slices.IndexFunc(v.pods, func(p *corev1.Pod) bool { return p.Labels[roleLabel] == role }); i >= 0 {
		return v.pods[i]
	}
	return nil
}

// leader returns the pod whose log is the job's output, if it exists.
func (v *view) leader() *corev1.Pod {
	if v.standing() {
		return v.first(workerRole)
	}
	return v.first(launcherRole)
}

func wanted(job *batchv1.Job) int {
	if job.Spec.Completions == nil {
		return 1
	}
	return int(*job.Spec.Completions)
}

// count returns how many pods of the job pass the test, and how many pods it should have.
func (v *view) count(test func(*corev1.Pod) bool) (have, want int) {
	for _, job := range v.jobs {
		want += wanted(job)
	}
	for _, p := range v.pods {
		if test(p) {
			have++
		}
	}
	return have, want
}

func (v *view) all(test func(*corev1.Pod) bool) bool {
	have, want := v.count(test)
	return have >= want
}

func mainStatus(p *corev1.Pod) corev1.ContainerStatus {
	for _, status := range p.Status.ContainerStatuses {
		if status.Name == mainContainer {
			return status
		}
	}
	return corev1.ContainerStatus{}
}

func hasStarted(p *corev1.Pod) bool {
	status := mainStatus(p)
	return status.State.Running != nil || status.State.Terminated != nil && status.ContainerID != ""
}

func isReady(p *corev1.Pod) bool { return mainStatus(p).Ready }

func hasEnded(p *corev1.Pod) bool {
	return p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed
}

func title(p *corev1.Pod) string {
	if p.Labels[roleLabel] == launcherRole {
		return "the launcher"
	}
	return "worker " + p.Spec.Hostname
}
