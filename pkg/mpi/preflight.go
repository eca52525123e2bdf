package mpi

import (
	"context"
	"fmt"
	"slices"
	"sync"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/jobkey"
)

const sccAnnotation = "openshift.io/scc"

var dryRun = metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}

// preflight asks the cluster, without changing it, for everything that would keep the job from starting.
// It also reports whether the cluster chooses the pods' UID.
func (c *Client) preflight(ctx context.Context, s *Spec) (assignsUID bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	selector, err := selectJob(s.name)
	if err != nil {
		return false, err
	}
	existing, err := c.list(ctx, selector)
	if err != nil {
		return false, err
	}
	objects, err := s.objects()
	if err != nil {
		return false, err
	}

	var checks []func() error
	if len(existing) > 0 {
		checks = append(checks, func() error {
			return fmt.Errorf("the name is in use, by %s: choose another, or run \"exa-mpi delete %s\"", describe(existing[0]), s.name)
		})
	}
	for _, m := range s.mounts {
		checks = append(checks, func() error { return c.checkMount(ctx, s, m) })
	}
	if s.sshSecret != "" {
		checks = append(checks, func() error { return c.checkKey(ctx, s.sshSecret) })
	}
	// One Job of each role stands for the rest. A Job is accepted even if its pods will not be, so try those too.
	tried := map[string]bool{}
	for _, o := range objects {
		if job, ok := o.(*batchv1.Job); ok {
			role := job.Labels[roleLabel]
			if tried[role] {
				continue
			}
			tried[role] = true
			checks = append(checks, func() error {
				admitted, err := c.tryPod(ctx, job)
				if err == nil && role == workerRole {
					assignsUID = hasUID(admitted)
				}
				return err
			})
		}
		if len(existing) == 0 {
			checks = append(checks, func() error {
				_, err := c.create(ctx, o, dryRun)
				return err
			})
		}
	}
	if faults := runChecks(checks); len(faults) > 0 {
		return false, listFaults(fmt.Sprintf("job %s cannot start in namespace %s", s.name, c.namespace), faults)
	}
	return assignsUID, nil
}

// runChecks runs them side by side, and returns their distinct errors in order.
func runChecks(checks []func() error) (faults []error) {
	results := make([]error, len(checks))
	var wg sync.WaitGroup
	for i, check := range checks {
		wg.Go(func() { results[i] = check() })
	}
	wg.Wait()
	for _, err := range results {
		if err != nil && !slices.ContainsFunc(faults, func(seen error) bool { return seen.Error() == err.Error() }) {
			faults = append(faults, err)
		}
	}
	return faults
}

func (c *Client) tryPod(ctx context.Context, job *batchv1.Job) (*corev1.Pod, error) {
	template := job.Spec.Template.DeepCopy()
	template.Name = job.Name + "-trial"
	admitted, err := c.create(ctx, &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}, dryRun)
	if err != nil {
		return nil, fmt.Errorf("a %s pod would be refused: %w", job.Labels[roleLabel], err)
	}
	return admitted.(*corev1.Pod), nil
}

// hasUID trusts OpenShift even if this pod got no UID. An administrator's trial pod passes under anyuid,
// while the real ones come from the Job controller, under a constraint that refuses a UID of our choosing.
func hasUID(admitted *corev1.Pod) bool {
	container := admitted.Spec.Containers[0].SecurityContext
	return admitted.Annotations[sccAnnotation] != "" ||
		admitted.Spec.SecurityContext != nil && admitted.Spec.SecurityContext.RunAsUser != nil ||
		container != nil && container.RunAsUser != nil
}

func (c *Client) checkMount(ctx context.Context, s *Spec, m mount) (err error) {
	var claim *corev1.PersistentVolumeClaim
	switch m.kind {
	case claimMount:
		claim, err = c.core.PersistentVolumeClaims(c.namespace).Get(ctx, m.name, metav1.GetOptions{})
	case secretMount:
		_, err = c.core.Secrets(c.namespace).Get(ctx, m.name, metav1.GetOptions{})
	case configMapMount:
		_, err = c.core.ConfigMaps(c.namespace).Get(ctx, m.name, metav1.GetOptions{})
	}
	switch {
	case apierrors.IsNotFound(err):
		return fmt.Errorf("%s %s does not exist", m.kind, m.name)
	case err != nil || claim == nil:
		return err
	case claim.DeletionTimestamp != nil:
		return fmt.Errorf("%s %s is being deleted", m.kind, m.name)
	case slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteOncePod) && (s.workers > 1 || !s.standing()):
		return fmt.Errorf("%s %s is ReadWriteOncePod, but every pod of the job mounts it: use ReadWriteMany", m.kind, m.name)
	}
	return nil
}

func (c *Client) checkKey(ctx context.Context, name string) error {
	secret, err := c.core.Secrets(c.namespace).Get(ctx, name, metav1.GetOptions{})
	if err == nil {
		_, err = jobkey.Parse(secret.Data[jobkey.PrivateEntry], secret.Data[jobkey.PublicEntry])
	}
	if err != nil {
		return fmt.Errorf("--ssh-secret %s: %w", name, err)
	}
	return nil
}
