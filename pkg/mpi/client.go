package mpi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	batchclient "k8s.io/client-go/kubernetes/typed/batch/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

const requestTimeout = 30 * time.Second

// Client runs jobs in one namespace. The edit role there is all it needs.
type Client struct {
	config    *rest.Config
	core      coreclient.CoreV1Interface
	batch     batchclient.BatchV1Interface
	namespace string
	progress  io.Writer
}

// NewClient returns a client that writes its progress, but never a job's output, to progress.
func NewClient(config *rest.Config, namespace string, progress io.Writer) (*Client, error) {
	config = rest.CopyConfig(config)
	config.QPS, config.Burst = 100, 200 // a job may have a Job for each of its nodes
	config.WarningHandler = rest.NewWarningWriter(progress, rest.WarningWriterOptions{Deduplicate: true})
	core, coreErr := coreclient.NewForConfig(config)
	batch, batchErr := batchclient.NewForConfig(config)
	if err := errors.Join(coreErr, batchErr); err != nil {
		return nil, err
	}
	return &Client{config, core, batch, namespace, progress}, nil
}

// exitError is an error with an exit code of the user's program.
type exitError struct {
	error
	code int
}

// ExitCode returns the exit code that stands for err: the program's own if that is what failed, and otherwise 125.
func ExitCode(err error) int {
	if exit, ok := errors.AsType[exitError](err); ok {
		return exit.code
	}
	if err != nil {
		return pod.ExitFailure
	}
	return 0
}

func (c *Client) say(format string, args ...any) {
	fmt.Fprintf(c.progress, "exa-mpi: "+format+"\n", args...)
}

func (c *Client) jobs() batchclient.JobInterface { return c.batch.Jobs(c.namespace) }
func (c *Client) pods() coreclient.PodInterface  { return c.core.Pods(c.namespace) }

// selectJob checks the name, which as part of a selector could otherwise match other jobs or none.
func selectJob(name string) (metav1.ListOptions, error) {
	if _, err := parseJobName(name); err != nil {
		return metav1.ListOptions{}, fmt.Errorf("the job's name %q %w", name, err)
	}
	return metav1.ListOptions{LabelSelector: jobLabel + "=" + name}, nil
}

func describe(o object) string {
	kind := fmt.Sprintf("%T", o) // objects that come from a list carry no kind
	return kind[strings.LastIndex(kind, ".")+1:] + " " + o.GetName()
}

func (c *Client) create(ctx context.Context, o object, options metav1.CreateOptions) (object, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	switch o := o.(type) {
	case *corev1.Secret:
		return c.core.Secrets(c.namespace).Create(ctx, o, options)
	case *corev1.Service:
		return c.core.Services(c.namespace).Create(ctx, o, options)
	case *corev1.Pod:
		return c.pods().Create(ctx, o, options)
	default:
		return c.jobs().Create(ctx, o.(*batchv1.Job), options)
	}
}

// sleep returns early, with an error, if ctx ends.
func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
