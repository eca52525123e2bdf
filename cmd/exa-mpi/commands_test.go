package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// execute runs a command line, with no kubeconfig but one that it names.
func execute(t *testing.T, args ...string) (string, error) {
	t.Setenv("KUBECONFIG", filepath.Join(t.TempDir(), "absent"))
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	t.Setenv("EXA_MPI_AGENT_IMAGE", "localhost/site-agent:1")
	var out strings.Builder
	cmd := newCommand()
	cmd.SetArgs(args)
	cmd.SetOut(&out)
	cmd.SetErr(&out)
	err := cmd.ExecuteContext(t.Context())
	return out.String(), err
}

func TestRenderNeedsNoCluster(t *testing.T) {
	out, err := execute(t, "render", "train", "-n", "lab", "--image", "solver:1", "--", "./solver", "-n", "--image")
	require.NoError(t, err)
	assert.Equal(t, 4, strings.Count(out, "\n  namespace: lab\n"))
	assert.Contains(t, out, "image: localhost/site-agent:1\n")
	assert.Regexp(t, `- ./solver\n +- -n\n +- --image\n`, out)
}

func TestMisuseIsExplained(t *testing.T) {
	for line, want := range map[string]string{
		"run train --image i ./solver": `unexpected argument "./solver": the command goes after "--"`,
		"run train --image i --":       `no command follows "--"`,
		"run train --imag i":           `unknown flag: --imag; see "exa-mpi run --help"`,
		"run train":                    "--image is required",
		"run train --image i":          "no cluster is configured",
	} {
		_, err := execute(t, strings.Fields(line)...)
		assert.ErrorContains(t, err, want, line)
	}
}

func TestClusterAndNamespaceAreChosenAsInKubectl(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, "{}")
	}))
	defer server.Close()
	kubeconfig := filepath.Join(t.TempDir(), "config")
	require.NoError(t, os.WriteFile(kubeconfig, fmt.Appendf(nil, `
current-context: a
clusters: [{name: c, cluster: {server: %q}}]
contexts:
  - {name: a, context: {cluster: c, namespace: of-a}}
  - {name: b, context: {cluster: c, namespace: of-b}}
`, server.URL), 0o600))
	for flags, namespace := range map[string]string{"": "of-a", "--context b": "of-b", "--context b -n given": "given"} {
		out, err := execute(t, append([]string{"status", "--kubeconfig", kubeconfig}, strings.Fields(flags)...)...)
		require.NoError(t, err)
		assert.Equal(t, "exa-mpi: there are no jobs in namespace "+namespace+"\n", out)
	}
}
