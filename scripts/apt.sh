# Sourced by the scripts beside it.

die() {
    echo "${0##*/}: $*" >&2
    exit 125
}

apt_as_root() {
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 "$@" >&2
}

apt_update() {
    [ -n "${apt_is_fresh:-}" ] || apt_as_root update || die "apt-get update failed"
    apt_is_fresh=1
}

# Install those of the packages that are missing.
apt_install() {
    local package missing=()
    command -v apt-get >/dev/null || die "this needs Debian, for the packages $*"
    for package; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} != 0 ] || return 0
    echo "${0##*/}: installing ${missing[*]}" >&2
    apt_update
    apt_as_root install -y --no-install-recommends "${missing[@]}" || die "could not install ${missing[*]}"
}
