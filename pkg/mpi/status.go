package mpi

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"text/tabwriter"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	humantime "k8s.io/apimachinery/pkg/util/duration"
)

// Status writes a job's state, what holds it up or why it failed, and its pods.
func (c *Client) Status(ctx context.Context, name string, out io.Writer) error {
	v, err := c.lookAt(ctx, name)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "%s: %s\n", name, v.state())
	if _, cause := v.result(); cause != nil {
		fmt.Fprintf(out, "  %v\n", cause)
	}
	if v.state() != "Succeeded" && !v.isUp() && v.jobs[0].Annotations[causeAnnotation] == "" {
		c.addWarnings(ctx, v)
		for _, o := range v.obstacles() {
			fmt.Fprintf(out, "  %s\n", o)
		}
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	if len(v.pods) > 0 {
		fmt.Fprintln(table, "\nPOD\tHOST\tNODE\tPHASE")
	}
	for _, p := range v.pods {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", p.Name, p.Spec.Hostname, cmp.Or(p.Spec.NodeName, "-"), p.Status.Phase)
	}
	return table.Flush()
}

// List writes a line about each job in the namespace.
func (c *Client) List(ctx context.Context, out io.Writer) error {
	views, err := c.look(ctx, metav1.ListOptions{LabelSelector: jobLabel})
	if err != nil {
		return err
	}
	if len(views) == 0 {
		c.say("there are no jobs in namespace %s", c.namespace)
		return nil
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	fmt.Fprintln(table, "NAME\tSTATE\tPODS\tAGE")
	for _, v := range views {
		running, want := v.count(func(p *corev1.Pod) bool { return p.Status.Phase == corev1.PodRunning })
		fmt.Fprintf(table, "%s\t%s\t%d/%d\t%s\n", v.name, v.state(), running, want, humantime.HumanDuration(time.Since(v.jobs[0].CreationTimestamp.Time)))
	}
	return table.Flush()
}

func (v *view) state() string {
	switch over, err := v.result(); {
	case err != nil:
		return "Failed"
	case over:
		return "Succeeded"
	case !v.isUp():
		return "Starting"
	case v.standing():
		return "Ready"
	default:
		return "Running"
	}
}
