package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

const lifelineSocket = "lifeline.sock"

// jobDomain returns the DNS domain of the job's pods, from the full name that the kubelet gave this one.
// Asking for full names spares guessing the cluster's domain, and keeps the queries from leaving the cluster.
func jobDomain(etcHosts, hostname string) (string, error) {
	for line := range strings.Lines(etcHosts) {
		if fields := strings.Fields(line); len(fields) == 3 && fields[2] == hostname {
			if domain, ok := strings.CutPrefix(fields[1], hostname+"."); ok {
				return domain, nil
			}
		}
	}
	return "", fmt.Errorf("/etc/hosts has no full name for %s: the pod needs a subdomain, and no host network", hostname)
}

// dialer returns a function that finds a worker in DNS, and reaches its agent through its sshd.
func (a *agent) dialer() (dialFunc, error) {
	etcHosts, err := os.ReadFile(a.path(pod.Hosts))
	if err != nil {
		return nil, err
	}
	domain, err := jobDomain(string(etcHosts), a.hostname)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, host string) (*link, error) {
		addresses, err := net.DefaultResolver.LookupHost(ctx, host+"."+domain+".")
		if dns, ok := errors.AsType[*net.DNSError](err); ok && dns.IsNotFound {
			return nil, errors.New("its name does not resolve: its pod has not started")
		}
		for _, address := range addresses {
			var l *link
			if l, err = a.dial(ctx, host, address); err == nil {
				return l, nil
			}
		}
		return nil, err
	}, nil
}

func (a *agent) dial(ctx context.Context, host, address string) (*link, error) {
	client, err := a.login(ctx, host, address)
	if err != nil {
		return nil, err
	}
	channel, err := client.DialContext(ctx, "unix", a.path(lifelineSocket))
	if err != nil {
		client.Close()
		return nil, err
	}
	// Closing only the channel would wait for an answer from the other end.
	conn := struct {
		io.ReadWriter
		io.Closer
	}{channel, client}
	return &link{conn, client.LocalAddr().(*net.TCPAddr).IP.String(), address}, nil
}
