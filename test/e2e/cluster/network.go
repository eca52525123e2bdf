//go:build e2e

package cluster

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	controlIP    = "10.250.0.1"
	apiAddress   = controlIP + ":6443"
	serviceRange = "10.96.0.0/24"
	apiServiceIP = "10.96.0.1"
)

// connectHosts joins the nodes to a bridge in the control host. No host gets a default route.
func (c *Cluster) connectHosts(ctx context.Context) error {
	commands := []string{
		"link add switch type bridge",
		"address add " + controlIP + "/24 dev switch",
		"link set switch up",
	}
	for _, node := range c.Nodes {
		commands = append(commands,
			fmt.Sprintf("link add %s type veth peer name eth0 netns %d", node.Name, node.pid),
			fmt.Sprintf("link set %s master switch up", node.Name),
			fmt.Sprintf("route add %s via %s", node.podRange, node.IP))
	}
	if err := c.control.configureNetwork(ctx, commands); err != nil {
		return err
	}
	return c.eachNode(func(node *Host) error {
		commands := []string{
			"address add " + node.IP + "/24 dev eth0",
			"link set eth0 up",
			"route add " + serviceRange + " dev eth0", // a packet needs a route before kube-proxy's rules see it
		}
		for _, other := range c.Nodes {
			if other != node {
				commands = append(commands, fmt.Sprintf("route add %s via %s", other.podRange, other.IP))
			}
		}
		return node.configureNetwork(ctx, commands)
	})
}

// configureNetwork enters only the network namespace, so that process IDs are still this machine's.
func (h *Host) configureNetwork(ctx context.Context, commands []string) error {
	cmd := command(ctx, "nsenter", "--net="+h.networkNamespace(), "ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	_, err := output(cmd)
	return err
}

func (h *Host) networkNamespace() string { return fmt.Sprintf("/proc/%d/ns/net", h.pid) }

// Dial connects to a node's or a pod's IP address from inside the cluster's network.
func (c *Cluster) Dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	namespace, err := os.Open(c.control.networkNamespace())
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // never unlocked, so the thread ends here and serves no other goroutine
		if err = unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err == nil {
			conn, err = new(net.Dialer).DialContext(ctx, network, address)
		}
	}()
	<-done
	return conn, err
}

// forwardToAPI serves the API on the listener until that is closed.
func (c *Cluster) forwardToAPI() {
	for {
		outside, err := c.listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer outside.Close()
			inside, err := c.Dial(context.Background(), "tcp", apiAddress)
			if err != nil {
				return
			}
			go func() {
				defer inside.Close()
				_, _ = io.Copy(inside, outside)
			}()
			_, _ = io.Copy(outside, inside)
		}()
	}
}
