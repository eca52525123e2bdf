#!/usr/bin/env bash
# Fails if an exported package under pkg/ has changed in a way that breaks a program written for the last release.
set -euo pipefail
cd "$(dirname "$0")/.."

release=43798d79b9a1b10e43d4cfdb8f3a609ca8c67291
tool=golang.org/x/exp/cmd/apidiff@v0.0.0-20261014143641-f0251eb4aa3e

bin=${TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/exascaler-csi}/bin
[[ $(go version -m "$bin/apidiff" 2>/dev/null) == *"${tool#*@}"* ]] || GOBIN=$bin go install "$tool"

git cat-file -e "$release^{commit}" 2>/dev/null || {
	echo "This clone lacks the last release, commit $release. If it is shallow, run: git fetch --unshallow" >&2
	exit 2
}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/release"
git archive "$release" go.mod go.sum pkg | tar -x -C "$work/release"

(cd "$work/release" && "$bin/apidiff" -m -w "$work/old" ./pkg)
"$bin/apidiff" -m -w "$work/new" ./pkg

# apidiff exits with 0 whatever it finds, and names each internal package that it skips on standard error.
report=$("$bin/apidiff" -m "$work/old" "$work/new" 2> >(sed '/^Ignoring internal package/d' >&2))
echo "${report:-The exported API is that of the last release.}"
[[ $report != *'Incompatible changes:'* ]]
