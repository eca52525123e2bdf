package mpi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// How long the pods of a failed job get to end and report. The first to do so is seldom the cause.
const (
	settleStarting = 3 * time.Second
	settleRunning  = 30 * time.Second // mpirun has to stop the ranks first
)

// follower watches a job by polling, which has no state to lose when the connection drops.
type follower struct {
	*Client
	name    string
	began   time.Time
	reached bool      // the cluster has answered at least once
	known   types.UID // of one of its Jobs, to tell it from a later namesake
	wasUp   bool
	said    map[string]bool
}

func (c *Client) newFollower(name string) *follower {
	return &follower{Client: c, name: name, began: time.Now(), said: map[string]bool{}}
}

// Attach follows a job that was just submitted. It copies the program's output to out and returns its result
// (see [ExitCode]); for standing workers it returns once they are ready. It stops a job that has failed or
// cannot start, and no other: if ctx ends or the connection drops, the job goes on.
func (c *Client) Attach(ctx context.Context, s *Spec, out io.Writer) error {
	f := c.newFollower(s.name)
	f.reached = true
	v, err := f.awaitStart(ctx, s.startTimeout)
	if err != nil {
		return err
	}
	if over, _ := v.result(); s.standing() && !over {
		c.say("the workers are ready: use them with \"exa-mpi exec %[1]s -- mpirun ...\", free them with \"exa-mpi delete %[1]s\"", s.name)
		return nil
	}
	if v, err = f.awaitEnd(ctx, v, out); err != nil {
		return err
	}
	// If it was the program that failed, the launcher has dismissed the workers.
	if _, failure := v.result(); failure != nil && !errors.As(failure, new(exitError)) {
		f.stop(ctx, v, failure.Error())
	}
	return v.verdict()
}

// Follow copies a job's output to out until it ends, and returns its result (see [ExitCode]). It changes nothing.
func (c *Client) Follow(ctx context.Context, name string, out io.Writer) error {
	f := c.newFollower(name)
	v, err := f.awaitStart(ctx, 0)
	if err == nil {
		v, err = f.awaitEnd(ctx, v, out)
	}
	if err != nil {
		return err
	}
	return v.verdict()
}

func (v *view) verdict() error {
	if _, err := v.result(); err != nil {
		return fmt.Errorf("job %s failed: %w", v.name, err)
	}
	return nil
}

func (f *follower) sayOnce(text string) {
	if !f.said[text] {
		f.said[text] = true
		f.say("%s", text)
	}
}

// pause grows with the time spent, so that a short job feels quick and a long one is no load.
func (f *follower) pause() time.Duration {
	return min(100*time.Millisecond+time.Since(f.began)/30, 10*time.Second)
}

func (f *follower) refresh(ctx context.Context) (*view, error) {
	v, err := f.lookAt(ctx, f.name)
	if err != nil {
		return nil, err
	}
	if f.known != "" && !slices.ContainsFunc(v.jobs, func(job *batchv1.Job) bool { return job.UID == f.known }) {
		return nil, f.notFound(f.name)
	}
	f.known, f.wasUp = v.jobs[0].UID, f.wasUp || v.isUp()
	return v, nil
}

// next returns the job's present state, and outwaits a lost connection.
func (f *follower) next(ctx context.Context) (*view, error) {
	for lost := false; ; lost = true {
		v, err := f.refresh(ctx)
		switch {
		case err == nil:
			if f.reached = true; lost {
				f.say("connected again")
			}
			return v, nil
		case !f.reached || ctx.Err() != nil:
			return nil, err
		case errors.Is(err, errNoJob):
			return nil, fmt.Errorf("job %s was deleted", f.name)
		case apierrors.IsUnauthorized(err):
			return nil, fmt.Errorf("%w: the job goes on; log in again, then run \"exa-mpi logs -f %s\"", err, f.name)
		case !lost:
			f.say("lost the cluster and will keep trying; the job goes on: %v", err)
		}
		if err := sleep(ctx, time.Second); err != nil {
			return nil, err
		}
	}
}

// isUp tells whether the agents have taken over. From then on their own timeouts bound the job.
func (v *view) isUp() bool {
	if v.standing() {
		return v.all(isReady)
	}
	return v.all(hasStarted)
}

// awaitStart reports progress until the job is up or over. Given a timeout, it stops a job that cannot start.
func (f *follower) awaitStart(ctx context.Context, timeout time.Duration) (*view, error) {
	var warnings map[types.UID]corev1.Event
	for warned := time.Now(); ; {
		v, err := f.next(ctx)
		if err != nil {
			return nil, err
		}
		if over, _ := v.result(); over || v.isUp() {
			return v, nil
		}
		overdue := timeout > 0 && time.Since(f.began) > timeout && !v.all(hasStarted)
		if v.warnings = warnings; overdue || time.Since(warned) > 3*time.Second {
			f.addWarnings(ctx, v)
			warnings, warned = v.warnings, time.Now()
		}
		started, want := v.count(hasStarted)
		f.sayOnce(fmt.Sprintf("%d of %d pods have started", started, want))
		obstacles := v.obstacles()
		if overdue || timeout > 0 && slices.ContainsFunc(obstacles, func(o obstacle) bool { return o.final }) {
			cause := "it cannot start"
			if overdue {
				cause = fmt.Sprintf("only %d of %d pods started within %s (--start-timeout)", started, want, timeout)
			}
			for _, o := range obstacles {
				cause += "\n  " + o.String()
			}
			f.stop(ctx, v, cause)
			return nil, fmt.Errorf("job %s failed: %s", f.name, cause)
		}
		for _, o := range obstacles {
			f.sayOnce(o.String())
		}
		if err := sleep(ctx, min(f.pause(), 2*time.Second)); err != nil {
			return nil, err
		}
	}
}

// awaitEnd copies the job's output until the job is over, and returns its last state.
func (f *follower) awaitEnd(ctx context.Context, v *view, out io.Writer) (*view, error) {
	output := f.newOutput(out)
	defer output.stopStreaming()
	for {
		if over, _ := v.result(); over {
			break
		}
		select {
		case <-output.stream(ctx, v.leader()):
			f.began = time.Now() // the end is probably near
		case <-time.After(f.pause()):
		case <-ctx.Done():
		}
		err := output.broken()
		if err == nil {
			v, err = f.next(ctx)
		}
		if err != nil {
			return nil, err
		}
	}
	v = f.settle(ctx, v)
	return v, output.finish(ctx, v.leader())
}

// settle returns the most telling state of a failed job. Its pods are being removed, and their reports with them.
func (f *follower) settle(ctx context.Context, v *view) *view {
	limit := settleStarting
	if f.wasUp {
		limit = settleRunning
	}
	for began := time.Now(); time.Since(began) < limit; {
		_, err := v.result()
		running := slices.ContainsFunc(v.pods, func(p *corev1.Pod) bool { return hasStarted(p) && !hasEnded(p) })
		if err == nil || errors.As(err, new(exitError)) || !running || sleep(ctx, 250*time.Millisecond) != nil {
			break
		}
		if later, err := f.refresh(ctx); err == nil {
			v = later.remembering(v)
		}
	}
	return v
}

// remembering adds the failed pods of an earlier view that are gone from this one.
func (v *view) remembering(earlier *view) *view {
	for i, p := range earlier.pods {
		if failedContainer(p) != nil && !slices.ContainsFunc(v.pods, func(q *corev1.Pod) bool { return q.UID == p.UID }) {
			v.pods = slices.Insert(v.pods, min(i, len(v.pods)), p)
		}
	}
	return v
}

// stop notes the cause for status, and ends the Jobs that would otherwise hold nodes until they time out.
// A deadline does that and lets the TTL run, which suspending would not.
func (f *follower) stop(ctx context.Context, v *view, cause string) {
	ctx, cancel := context.WithTimeout(ctx, 4*requestTimeout)
	defer cancel()
	for _, job := range v.jobs {
		var patch struct {
			Metadata metav1.ObjectMeta `json:"metadata"`
			Spec     struct {
				Deadline int `json:"activeDeadlineSeconds,omitempty"`
			} `json:"spec"`
		}
		patch.Metadata = metav1.ObjectMeta{UID: job.UID, Annotations: map[string]string{causeAnnotation: cause}}
		if v.holdsNodes(job) {
			patch.Spec.Deadline = 1
		}
		body, err := json.Marshal(patch)
		if err == nil {
			_, err = f.jobs().Patch(ctx, job.Name, types.MergePatchType, body, metav1.PatchOptions{})
		}
		if err != nil && !apierrors.IsNotFound(err) {
			f.say("could not stop Job %s, so run \"exa-mpi delete %s\": %v", job.Name, f.name, err)
		}
	}
}

func (v *view) holdsNodes(job *batchv1.Job) bool {
	ended, _ := v.count(func(p *corev1.Pod) bool { return metav1.IsControlledBy(p, job) && hasEnded(p) })
	return ended < wanted(job) && failureOf(job) == nil
}
