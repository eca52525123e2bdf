//go:build e2e

package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
)

const corefile = `.:53 {
	bind %s
	kubernetes cluster.local in-addr.arpa {
		kubeconfig %s e2e
		pods insecure
		ttl 1
	}
}
`

func (c *Cluster) startAPI(ctx context.Context) (err error) {
	if c.secrets, err = c.makeCredentials(); err != nil {
		return err
	}
	policy, err := c.control.writeFile("audit-policy.yaml", auditPolicy)
	if err != nil {
		return err
	}
	err = errors.Join(
		c.control.daemon("etcd", "--data-dir=/var/lib/etcd"),
		c.control.daemon("kube-apiserver",
			"--etcd-servers=http://127.0.0.1:2379",
			"--advertise-address="+controlIP,
			"--service-cluster-ip-range="+serviceRange,
			"--tls-cert-file="+c.secrets.certFile,
			"--tls-private-key-file="+c.secrets.keyFile,
			"--token-auth-file="+c.secrets.tokenFile,
			"--service-account-issuer=https://kubernetes.default.svc",
			"--service-account-key-file="+c.secrets.keyFile,
			"--service-account-signing-key-file="+c.secrets.keyFile,
			"--authorization-mode=Node,RBAC",
			"--allow-privileged",
			"--feature-gates=ImageVolume=true",
			"--request-timeout="+Stretch(time.Minute).String(),
			"--etcd-healthcheck-timeout="+Stretch(2*time.Second).String(),
			"--etcd-readycheck-timeout="+Stretch(2*time.Second).String(),
			"--kubelet-preferred-address-types=InternalIP",
			"--audit-policy-file="+policy,
			"--audit-log-path="+c.auditLog()))
	if err != nil {
		return err
	}
	if err := c.connect(ctx); err != nil {
		return err
	}
	return Await(ctx, "the API server", func(ctx context.Context) error {
		return c.Client.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
	})
}

// connect makes the API reachable from outside the cluster's network, on a loopback port.
func (c *Cluster) connect(ctx context.Context) (err error) {
	if c.listener, err = new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0"); err != nil {
		return err
	}
	go c.forwardToAPI()
	if c.Kubeconfig, err = c.secrets.writeKubeconfig(c.dir, c.listener.Addr().String(), admin); err != nil {
		return err
	}
	if c.Config, err = clientcmd.BuildConfigFromFlags("", c.Kubeconfig); err != nil {
		return err
	}
	c.Config.QPS = -1 // no throttling: parallel tests poll through one client
	c.Client, err = kubernetes.NewForConfig(c.Config)
	return err
}

func (c *Cluster) startControllers(ctx context.Context) error {
	if _, err := c.Run(ctx, "oc", "create", "-f", filepath.Join(c.tools, "crds")); err != nil {
		return err
	}
	kubeconfig, err := c.secrets.writeKubeconfig(c.control.dir, apiAddress, admin)
	if err != nil {
		return err
	}
	dns, err := c.control.writeFile("Corefile", fmt.Sprintf(corefile, controlIP, kubeconfig))
	if err != nil {
		return err
	}
	return errors.Join(
		c.control.daemon("kube-controller-manager",
			"--kubeconfig="+kubeconfig, "--leader-elect=false", "--secure-port=0",
			"--kube-api-qps=200", "--kube-api-burst=400",
			"--node-monitor-grace-period="+Stretch(50*time.Second).String(),
			"--root-ca-file="+c.secrets.certFile,
			"--service-account-private-key-file="+c.secrets.keyFile,
			"--flex-volume-plugin-dir=/var/lib/flexvolume"),
		c.control.daemon("kube-scheduler", "--kubeconfig="+kubeconfig, "--leader-elect=false", "--secure-port=0"),
		c.control.daemon("snapshot-controller", "--kubeconfig="+kubeconfig),
		c.control.daemon("coredns", "-conf", dns))
}
