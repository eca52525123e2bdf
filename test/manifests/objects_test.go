// Package manifests tests the chart and the shipped manifests, as far as that needs no cluster.
package manifests

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/yaml"
)

const (
	repo           = "../.."
	kubernetesFile = "deploy/kubernetes/exascaler-csi-file-driver.yaml"
	openshiftFile  = "openshift/exascaler-csi-file-driver.yaml"
)

type objects []unstructured.Unstructured

func load(t *testing.T, path string) objects {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(repo, path))
	require.NoError(t, err)
	return parse(t, text)
}

func parse(t *testing.T, text []byte) (all objects) {
	t.Helper()
	decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(text))
	for {
		var object unstructured.Unstructured
		err := decoder.Decode(&object.Object)
		if errors.Is(err, io.EOF) {
			return all
		}
		require.NoError(t, err)
		if object.Object != nil {
			all = append(all, object)
		}
	}
}

// ofKind returns the objects of a kind, of which there must be some.
func ofKind[T any](t *testing.T, all objects, kind string) (typed []T) {
	t.Helper()
	for _, object := range all {
		if object.GetKind() == kind {
			var value T
			require.NoError(t, runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &value))
			typed = append(typed, value)
		}
	}
	require.NotEmpty(t, typed, "no %s", kind)
	return typed
}

// driverPods returns the controller's pod and the node's.
func driverPods(t *testing.T, all objects) []corev1.PodSpec {
	t.Helper()
	return []corev1.PodSpec{
		ofKind[appsv1.Deployment](t, all, "Deployment")[0].Spec.Template.Spec,
		ofKind[appsv1.DaemonSet](t, all, "DaemonSet")[0].Spec.Template.Spec,
	}
}
