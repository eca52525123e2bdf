//go:build e2e

package cluster

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

const (
	// Patience is how long Await waits. It is generous, as only a failing test spends it.
	Patience = 2 * time.Minute

	pollInterval = 500 * time.Millisecond
	waitDelay    = 5 * time.Second // for the output of a program that was cancelled
)

// Await calls check until it returns nil. If it never does, the error holds its last answer.
func Await(ctx context.Context, what string, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	var last error
	for {
		err := check(ctx)
		if err == nil {
			return nil
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("gave up waiting for %s: %w", what, last)
		case <-time.After(pollInterval):
		}
	}
}

// Command prepares a program, such as oc, helm or bin/exa-mpi, to run in the checkout against the cluster.
func (c *Cluster) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := command(ctx, program, args...)
	cmd.Dir = c.Repo
	cmd.Env = append(os.Environ(), "KUBECONFIG="+c.Kubeconfig, "KUBECACHEDIR="+filepath.Join(c.dir, "oc-cache"))
	return cmd
}

// Run runs Command and returns its standard output. An error includes all that the program printed.
func (c *Cluster) Run(ctx context.Context, program string, args ...string) (string, error) {
	return output(c.Command(ctx, program, args...))
}

// Apply gives a YAML manifest to "oc apply", with further flags such as --namespace.
func (c *Cluster) Apply(ctx context.Context, manifest string, flags ...string) error {
	cmd := c.Command(ctx, "oc", append([]string{"apply", "--validate=strict", "--filename=-"}, flags...)...)
	cmd.Stdin = strings.NewReader(manifest)
	_, err := output(cmd)
	return err
}

func command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.WaitDelay = waitDelay
	return cmd
}

func output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w\n%s%s", strings.Join(cmd.Args, " "), err, &stdout, &stderr)
	}
	return stdout.String(), nil
}

func findRepo(ctx context.Context) (string, error) {
	goMod, err := output(command(ctx, "go", "env", "GOMOD"))
	return filepath.Dir(strings.TrimSpace(goMod)), err
}
