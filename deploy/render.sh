#!/usr/bin/env bash
# Renders the two manifests from the chart, into their usual places below DIR. "make manifests" runs it.
#
#   render.sh DIR IMAGE NAMESPACE [HELM FLAG...]
set -euo pipefail
out=$1 image=$2 namespace=$3
shift 3
chart=$(dirname "$0")/helm/exascaler-csi

render() {
	local dir=$out/$1 manifest
	shift
	manifest=$(helm template exascaler-csi "$chart" --set-string "image=$image" "$@")
	mkdir -p "$dir"
	{
		echo '# Rendered from deploy/helm/exascaler-csi by "make manifests". Change the chart, not this file.'
		grep -v -e '^# Source: ' -e '^$' <<<"$manifest"
	} >"$dir/exascaler-csi-file-driver.yaml"
}

render deploy/kubernetes --namespace "$namespace" "$@"
render openshift --namespace openshift-kmm --set openshift.enabled=true "$@"
