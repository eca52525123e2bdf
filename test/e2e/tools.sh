#!/usr/bin/env bash
# Installs what the test cluster is made of. The first run compiles containerd and the CSI sidecars, which is slow.
set -euo pipefail
cd "$(dirname "$0")"

../tools.sh debian runc containernetworking-plugins iptables iproute2 busybox-static
../tools.sh conda kubernetes kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 coredns=1.8.4 openshift-cli=4.20.2

cd sidecars
CGO_ENABLED=0 go build -ldflags '-s -w' -tags no_devmapper,no_zfs,no_tracing -o "$TOOLS/bin/" tool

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
