package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/jobkey"
	"github.com/exascaler-csi/exascaler-csi/pkg/mpi/internal/pod"
)

const loginTimeout = 10 * time.Second

// StrictModes would refuse any file below an emptyDir, which is open to all.
// Local forwarding carries the lifeline, and gives the key's holder nothing that its shell does not.
const sshdConfig = `Port %[1]d
HostKey %[2]s/host_key
HostCertificate %[2]s/host_key-cert.pub
AuthorizedKeysFile %[2]s/job_key.pub
AuthenticationMethods publickey
PasswordAuthentication no
AllowUsers %[3]s
StrictModes no
PidFile none
PermitUserRC no
AllowAgentForwarding no
AllowTcpForwarding local
AllowStreamLocalForwarding local
MaxStartups 1000
ForceCommand exec %[4]s agent session
`

const sshConfig = `Host %[1]s
  Port %[2]d
  User %[3]s
  IdentityFile %[4]s/job_key
  IdentitiesOnly yes
  UserKnownHostsFile %[4]s/known_hosts
  GlobalKnownHostsFile /dev/null
  StrictHostKeyChecking yes
  CheckHostIP no
  BatchMode yes
  ConnectionAttempts 5
`

// sshWrapper gives ssh pipes of its own. Open MPI shares its output with ssh, which makes that non-blocking,
// and Open MPI then drops whatever a slow reader has not taken when the job ends.
const sshWrapper = `#!/bin/sh
[ -p /dev/stdout ] && [ -w /dev/stdout ] && exec >/dev/stdout
[ -p /dev/stderr ] && [ -w /dev/stderr ] && exec 2>/dev/stderr
exec ssh "$@"
`

func (a *agent) sshPath(names ...string) string {
	return a.path(pod.Home, ".ssh", filepath.Join(names...))
}

func readKey(private, public string) (*jobkey.Key, error) {
	privateKey, privateErr := os.ReadFile(private)
	publicKey, publicErr := os.ReadFile(public)
	if err := errors.Join(privateErr, publicErr); err != nil {
		return nil, err
	}
	return jobkey.Parse(privateKey, publicKey)
}

// setUpSSH makes this pod's host key, and copies the job's key into a file that the user owns, as ssh demands.
func (a *agent) setUpSSH() error {
	key, err := readKey(filepath.Join(a.keyDir, jobkey.PrivateEntry), filepath.Join(a.keyDir, jobkey.PublicEntry))
	if err != nil {
		return fmt.Errorf("the job's SSH Secret: %w", err)
	}
	hostKey, err := jobkey.Generate()
	if err != nil {
		return err
	}
	certificate, err := key.Certify(hostKey, a.hostname)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(a.sshPath(), 0o700); err != nil {
		return err
	}
	for name, content := range map[string][]byte{
		"job_key":           key.Private,
		"job_key.pub":       key.Public,
		"host_key":          hostKey.Private,
		"host_key-cert.pub": certificate,
		"known_hosts":       fmt.Appendf(nil, "@cert-authority * %s", key.Public),
		"sshd_config":       fmt.Appendf(nil, sshdConfig, a.port, a.sshPath(), a.user, a.path(pod.Agent)),
	} {
		if err := os.WriteFile(a.sshPath(name), content, 0o600); err != nil {
			return err
		}
	}
	return os.WriteFile(a.path(pod.SSH), []byte(sshWrapper), 0o755)
}

// login logs in to the worker called host, at the given address.
func (a *agent) login(ctx context.Context, host, address string) (*ssh.Client, error) {
	key, err := readKey(a.sshPath("job_key"), a.sshPath("job_key.pub"))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(address, strconv.Itoa(a.port)))
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	return key.Login(conn, a.user, host, a.port)
}

// probe passes when this pod's sshd runs a command for the job's key and, with no launcher to wait
// for the other workers, when they are in the hostfile too.
func (a *agent) probe() error {
	if _, err := os.Stat(a.path(pod.Hostfile)); a.standing && err != nil {
		return errors.New("waiting for the other workers")
	}
	client, err := a.login(context.Background(), a.hostname, "localhost")
	if err != nil {
		return fmt.Errorf("sshd does not answer: %w", err)
	}
	defer client.Close()
	session, err := client.NewSession()
	if err != nil {
		return err
	}
	if output, err := session.CombinedOutput("exit 0"); err != nil {
		return fmt.Errorf("sshd does not run commands: %w: %s", err, output)
	}
	return nil
}
