#!/usr/bin/env bash
# Tries the two ways in which the programs reach a site: the tarball, unpacked elsewhere, and a build from a clone.
#
#   dist.sh TARBALL IMAGE
set -euo pipefail
tarball=$1 image=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git clone --quiet "file://$PWD" "$work/clone"
tar -C "$work" -xzf "$tarball"

cd "$work"/exascaler-csi-*
bin/exascaler-csi check
bin/exa-mpi run --help | grep -F "$image"
grep -F "image: $image" deploy/kubernetes/exascaler-csi-file-driver.yaml
grep -F "image: $image" openshift/exascaler-csi-file-driver.yaml
helm template deploy/helm/exascaler-csi | grep -F "image: $image"

cd "$work/clone"
GOBIN=$work/installed go install ./cmd/...
"$work/installed/exascaler-csi" check
