package mpi

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

// Logs copies what a job has printed so far to out.
func (c *Client) Logs(ctx context.Context, name string, out io.Writer) error {
	v, err := c.lookAt(ctx, name)
	if err != nil {
		return err
	}
	leader := v.leader()
	if leader == nil || !hasStarted(leader) {
		return fmt.Errorf("job %s has no output, since its pod has not started or is gone: see \"exa-mpi status %[1]s\"", name)
	}
	return c.newOutput(out).read(ctx, leader, false)
}

// output copies a pod's log over as many connections as it takes, and writes each line once.
//
// A log can only be resumed from a whole second, and its two streams are not quite in order. So it is
// read again from a little way back, and the lines that were written are known by their timestamps.
type output struct {
	*Client
	out      io.Writer
	writeErr error
	since    time.Time
	written  map[int64]int // lines, by their timestamp in nanoseconds

	streaming chan struct{} // closed when the stream has ended; nil if there is none
	cancel    context.CancelFunc
}

func (c *Client) newOutput(out io.Writer) *output {
	return &output{Client: c, out: out, written: map[int64]int{}}
}

// stream sees to it that the log is being copied in the background. The channel closes when that ends.
func (o *output) stream(ctx context.Context, p *corev1.Pod) <-chan struct{} {
	if o.streaming == nil && p != nil && hasStarted(p) {
		ctx, o.cancel = context.WithCancel(ctx)
		done := make(chan struct{})
		o.streaming = done
		go func() {
			defer close(done)
			// A stream ends for many reasons. The job's state tells whether there is more, and the next one gets it.
			pause := 100 * time.Millisecond
			if o.read(ctx, p, true) != nil {
				pause = time.Second
			}
			_ = sleep(ctx, pause)
		}()
	}
	return o.streaming
}

// broken clears away a stream that has ended, and returns an error if out takes no more.
func (o *output) broken() error {
	select {
	case <-o.streaming:
		o.stopStreaming()
		return o.writeErr
	default:
		return nil
	}
}

func (o *output) stopStreaming() {
	if o.streaming != nil {
		o.cancel()
		<-o.streaming
		o.streaming = nil
	}
}

// finish copies the rest of the log of a job that is over. Failing that it warns, since the result still counts.
func (o *output) finish(ctx context.Context, p *corev1.Pod) error {
	// A stream that lags may be reading a file that the kubelet has rotated away, and that a new one would not find.
	if o.streaming != nil && p != nil && mainStatus(p).State.Terminated != nil {
		<-o.streaming
	}
	o.stopStreaming()
	if p == nil || !hasStarted(p) {
		return o.writeErr
	}
	for attempt := 1; ; attempt++ {
		err := o.read(ctx, p, false)
		if err == nil || o.writeErr != nil || apierrors.IsNotFound(err) || p.DeletionTimestamp != nil {
			return o.writeErr
		}
		if attempt == 5 {
			o.say("the end of the output may be missing: %v", err)
			return nil
		}
		if err := sleep(ctx, time.Second); err != nil {
			return err
		}
	}
}

func (o *output) read(ctx context.Context, p *corev1.Pod, follow bool) error {
	options := &corev1.PodLogOptions{Container: mainContainer, Timestamps: true, Follow: follow}
	if !o.since.IsZero() {
		options.SinceTime = &metav1.Time{Time: o.since}
	}
	log, err := o.pods().GetLogs(p.Name, options).Stream(ctx)
	if err != nil {
		return err
	}
	defer log.Close()
	return o.copy(log, !follow)
}

// copy writes the new lines of a log. Only in a whole log does an unfinished last line count.
func (o *output) copy(log io.Reader, whole bool) error {
	repeats := maps.Clone(o.written)
	for lines := bufio.NewReader(log); o.writeErr == nil; {
		line, err := lines.ReadString('\n')
		atEnd := errors.Is(err, io.EOF)
		if err == nil || atEnd && whole && line != "" {
			o.write(line, repeats)
		}
		if atEnd {
			break
		}
		if err != nil {
			return err
		}
	}
	return o.writeErr
}

func (o *output) write(line string, repeats map[int64]int) {
	stamp, text, _ := strings.Cut(line, " ")
	at, err := time.Parse(time.RFC3339Nano, stamp)
	if err != nil {
		o.say("%s", strings.TrimSpace(line)) // the kubelet's own words
		return
	}
	if repeats[at.UnixNano()] > 0 {
		repeats[at.UnixNano()]--
		return
	}
	o.written[at.UnixNano()]++
	if since := at.Truncate(time.Second).Add(-time.Second); since.After(o.since) {
		o.since = since
		maps.DeleteFunc(o.written, func(at int64, _ int) bool { return at < since.UnixNano() })
	}
	if strings.HasPrefix(text, pod.LogPrefix) {
		fmt.Fprint(o.progress, text)
	} else if _, err := io.WriteString(o.out, text); err != nil {
		o.writeErr = fmt.Errorf("writing the job's output: %w", err)
	}
}
