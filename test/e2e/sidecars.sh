#!/usr/bin/env bash
# Builds containerd and the CSI sidecars, and puts the test cluster's CRDs in $TOOLS/crds. The first run is slow.
set -euo pipefail
cd "$(dirname "$0")/sidecars"

CGO_ENABLED=0 go build -ldflags '-s -w' -tags no_devmapper,no_zfs,no_tracing -o "${TOOLS:?is set by make}/bin/" tool

# module_dir MODULE[@VERSION] downloads a Go module and prints where it is.
module_dir() {
	go mod download "$1"
	go list -m -f '{{.Dir}}' "$1"
}
snapshots=$(module_dir github.com/kubernetes-csi/external-snapshotter/client/v8)
openshift=$(module_dir github.com/openshift/api@v0.0.0-20260213204242-d34f11c515b3)
install -D -m 644 -t "$TOOLS/crds" \
	"$snapshots"/config/crd/snapshot.storage.k8s.io_*.yaml \
	"$openshift"/security/v1/zz_generated.crd-manifests/*_securitycontextconstraints.crd.yaml
