package mpi

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	defaultTTL = 24 * time.Hour
	// fallbackUID is for clusters that assign none. The kubelet would refuse an image whose user is root,
	// and only the kubelet gets to see the image.
	fallbackUID = 65532
)

// Submit creates the job, whole or not at all, and does not wait for it.
func (c *Client) Submit(ctx context.Context, spec *Spec) error {
	assignsUID, err := c.preflight(ctx, spec)
	if err != nil {
		return err
	}
	s := *spec
	s.ttl = cmp.Or(s.ttl, defaultTTL)
	if s.runAsUser == nil && !assignsUID {
		s.runAsUser = new(int64(fallbackUID))
		c.say("this cluster assigns no UID, so the job runs as %d; choose another with --run-as-user", fallbackUID)
	}
	objects, err := s.objects()
	if err != nil {
		return err
	}
	submission := rand.Text()
	if err := c.createAll(ctx, objects, submission); err != nil {
		// By label, since a request that seemed to fail may have been carried out.
		undo, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
		defer cancel()
		if _, undoErr := c.remove(undo, metav1.ListOptions{LabelSelector: submissionLabel + "=" + submission}); undoErr != nil {
			return fmt.Errorf("%w\nundoing the submission failed too, so run \"exa-mpi delete %s\": %w", err, s.name, undoErr)
		}
		return fmt.Errorf("%w; the submission was undone", err)
	}
	c.say("submitted job %s to namespace %s", s.name, c.namespace)
	return nil
}

// createAll makes the leading Job first, and the owner of the rest, so that they go when its TTL removes it.
func (c *Client) createAll(ctx context.Context, objects []object, submission string) error {
	var owners []metav1.OwnerReference
	last := len(objects) - 1
	for _, o := range append([]object{objects[last]}, objects[:last]...) {
		o.GetLabels()[submissionLabel] = submission
		o.SetOwnerReferences(owners)
		created, err := c.create(ctx, o, metav1.CreateOptions{})
		if err != nil {
			return fmt.Errorf("creating %s: %w", describe(o), err)
		}
		if owners == nil {
			owners = []metav1.OwnerReference{{APIVersion: "batch/v1", Kind: "Job", Name: created.GetName(), UID: created.GetUID()}}
		}
	}
	return nil
}
