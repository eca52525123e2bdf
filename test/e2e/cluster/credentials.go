//go:build e2e

package cluster

import (
	"crypto/rand"
	"fmt"
	"net"
	"path/filepath"
	"strings"

	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
)

const admin = "admin"

// credentials are the API server's certificate and the tokens that it knows, made anew for each cluster.
type credentials struct {
	certFile, keyFile, tokenFile string
	tokens                       map[string]string // by user name
}

func (c *Cluster) makeCredentials() (*credentials, error) {
	addresses := []net.IP{net.ParseIP(controlIP), net.ParseIP(apiServiceIP)}
	certificate, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", addresses, []string{"kubernetes.default.svc"})
	if err != nil {
		return nil, err
	}
	groups := map[string]string{admin: "system:masters"}
	for _, node := range c.Nodes {
		groups[nodeUser(node)] = "system:nodes"
	}
	s := &credentials{tokens: map[string]string{}}
	var table strings.Builder
	for user, group := range groups {
		s.tokens[user] = rand.Text()
		fmt.Fprintf(&table, "%s,%s,%s,%s\n", s.tokens[user], user, user, group)
	}
	if s.certFile, err = c.control.writeFile("api.crt", string(certificate)); err != nil {
		return nil, err
	}
	if s.keyFile, err = c.control.writeFile("api.key", string(key)); err != nil {
		return nil, err
	}
	s.tokenFile, err = c.control.writeFile("tokens.csv", table.String())
	return s, err
}

func nodeUser(node *Host) string { return "system:node:" + node.Name }

// writeKubeconfig returns the path of a file in dir with which user reaches the API at address.
func (s *credentials) writeKubeconfig(dir, address, user string) (string, error) {
	path := filepath.Join(dir, strings.ReplaceAll(user, ":", "-")+".kubeconfig")
	return path, clientcmd.WriteToFile(api.Config{
		Clusters:       map[string]*api.Cluster{"e2e": {Server: "https://" + address, CertificateAuthority: s.certFile}},
		AuthInfos:      map[string]*api.AuthInfo{user: {Token: s.tokens[user]}},
		Contexts:       map[string]*api.Context{"e2e": {Cluster: "e2e", AuthInfo: user}},
		CurrentContext: "e2e",
	}, path)
}
