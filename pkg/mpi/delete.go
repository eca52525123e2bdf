package mpi

import (
	"context"
	"errors"
	"fmt"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

const deleteTimeout = 2 * time.Minute

// Delete removes every object of a job, submitted or rendered, and waits until its pods are gone.
func (c *Client) Delete(ctx context.Context, name string) error {
	selector, err := selectJob(name)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, deleteTimeout)
	defer cancel()
	left, err := c.remove(ctx, selector)
	if err == nil && len(left) == 0 {
		return c.notFound(name)
	}
	for err == nil && len(left) > 0 {
		last := left[0]
		if err = sleep(ctx, 500*time.Millisecond); err == nil {
			left, err = c.remove(ctx, selector)
		}
		if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
			return fmt.Errorf("job %s is being deleted, but %s is still there after %s: is its node down?", name, describe(last), deleteTimeout)
		}
	}
	if err == nil {
		c.say("deleted job %s", name)
	}
	return err
}

// list returns the objects of all the kinds that a job has, with Jobs ahead of their pods.
func (c *Client) list(ctx context.Context, selector metav1.ListOptions) (objects []object, err error) {
	add := func(list runtime.Object, listErr error) {
		if err = listErr; err == nil {
			err = meta.EachListItem(list, func(o runtime.Object) error {
				objects = append(objects, o.(object))
				return nil
			})
		}
	}
	if add(c.jobs().List(ctx, selector)); err == nil {
		add(c.core.Services(c.namespace).List(ctx, selector))
	}
	if err == nil {
		add(c.core.Secrets(c.namespace).List(ctx, selector))
	}
	if err == nil {
		add(c.pods().List(ctx, selector))
	}
	return objects, err
}

// remove deletes what the selector matches, and returns what that was.
func (c *Client) remove(ctx context.Context, selector metav1.ListOptions) ([]object, error) {
	objects, err := c.list(ctx, selector)
	for _, o := range objects {
		if o.GetDeletionTimestamp() != nil {
			continue
		}
		remove := c.pods().Delete
		switch o.(type) {
		case *batchv1.Job:
			remove = c.jobs().Delete
		case *corev1.Service:
			remove = c.core.Services(c.namespace).Delete
		case *corev1.Secret:
			remove = c.core.Secrets(c.namespace).Delete
		}
		failure := remove(ctx, o.GetName(), metav1.DeleteOptions{
			Preconditions:     metav1.NewUIDPreconditions(string(o.GetUID())),
			PropagationPolicy: new(metav1.DeletePropagationBackground),
		})
		// A conflict means that the name now belongs to another object.
		if failure != nil && !apierrors.IsNotFound(failure) && !apierrors.IsConflict(failure) {
			err = errors.Join(err, fmt.Errorf("deleting %s: %w", describe(o), failure))
		}
	}
	return objects, err
}
