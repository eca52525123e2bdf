#!/usr/bin/env bash
# Installs the programs that the checks need, and skips those it finds.
#
#   tools.sh debian PACKAGE...     Debian packages, into the system
#   tools.sh unpack PACKAGE NAME   one program of a Debian package, into $TOOLS/bin, so that no service gets started
#   tools.sh conda NAME SPEC...    conda-forge packages, into $TOOLS/NAME, with their programs linked in $TOOLS/bin
set -euo pipefail

debian() {
	local missing=() package
	for package; do
		[[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
	done
	((${#missing[@]})) || return 0
	command -v apt-get >/dev/null || {
		echo "Not a Debian system: going on as if it had these packages' programs: ${missing[*]}" >&2
		return 0
	}
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}"
}

unpack() {
	command -v "$2" >/dev/null && return
	local work
	work=$(mktemp -d)
	apt-get update -qq
	(cd "$work" && apt-get download -qq -o APT::Sandbox::User=root "$1" && dpkg-deb --extract ./*.deb .)
	install -D -t "${TOOLS:?is set by make}/bin" "$work/usr/bin/$2"
	rm -rf "$work"
}

conda() {
	local prefix=${TOOLS:?is set by make}/$1
	shift
	[[ $(cat "$prefix/.installed" 2>/dev/null) == "$*" ]] && return
	command -v micromamba >/dev/null || {
		echo "micromamba is needed to install $*" >&2
		return 1
	}
	rm -rf "$prefix"
	micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
	mkdir -p "$TOOLS/bin"
	ln -sf "$prefix"/bin/* "$TOOLS/bin/"
	echo "$*" >"$prefix/.installed"
}

case ${1-} in
debian | unpack | conda) "$@" ;;
*)
	echo "usage: $0 debian PACKAGE... | unpack PACKAGE NAME | conda NAME SPEC..." >&2
	exit 2
	;;
esac
