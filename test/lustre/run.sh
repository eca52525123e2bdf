#!/bin/sh
# Runs the test binaries beside this script on a Lustre client, as root. Further arguments go to each of them.
set -eu
export LUSTRE_SOURCE="${1:?usage: run NIDS:/fs[/dir] [test flags]}"
shift
cd "$(dirname "$0")"
status=0
for suite in sanity driver lustre; do
	echo "== $suite"
	"./$suite.test" -test.v -test.timeout 2h "$@" || status=1
done
exit $status
