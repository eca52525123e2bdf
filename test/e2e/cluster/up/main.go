//go:build e2e

// Up runs the test cluster with the driver installed until it is interrupted, for a person to try.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/exascaler-csi/exascaler-csi/test/e2e/cluster"
)

const instructions = `The cluster is up, with the driver in %s. In another terminal, as root:

  export KUBECONFIG=%s PATH=%s/bin:$PATH
  oc apply -f deploy/examples/dynamic.yaml

Volumes appear in %s. Ctrl-C removes everything.
`

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	c, err := cluster.Start(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Stop()) }()
	if err := c.InstallDriver(ctx); err != nil {
		return err
	}
	fmt.Printf(instructions, cluster.DriverNamespace, c.Kubeconfig, os.Getenv("TOOLS"), c.SharedDir)
	<-ctx.Done()
	return nil
}
