//go:build e2e

package cluster

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"time"
)

const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - {level: Metadata, userGroups: ["system:serviceaccounts"]}
  - {level: None}
`

// Denial is a service account's request that the API server refused to authorize.
type Denial struct {
	Time    time.Time
	User    string
	Message string
}

func (c *Cluster) auditLog() string { return filepath.Join(c.control.dir, "audit.json") }

// Denials reads the API server's audit log, which unlike a pod's log outlives the pod
// and does not depend on the client to report the error.
func (c *Cluster) Denials() ([]Denial, error) {
	log, err := os.ReadFile(c.auditLog())
	if err != nil {
		return nil, err
	}
	var denials []Denial
	complete := log[:bytes.LastIndexByte(log, '\n')+1]
	for line := range bytes.Lines(complete) {
		var event struct {
			RequestReceivedTimestamp time.Time
			User                     struct{ Username string }
			ResponseStatus           struct {
				Code    int
				Message string
			}
		}
		if err := json.Unmarshal(line, &event); err != nil {
			return nil, fmt.Errorf("reading the audit log: %w", err)
		}
		if event.ResponseStatus.Code == http.StatusForbidden {
			denials = append(denials, Denial{event.RequestReceivedTimestamp, event.User.Username, event.ResponseStatus.Message})
		}
	}
	return denials, nil
}
