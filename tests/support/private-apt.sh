# For scripts that fetch Debian packages without installing them. They set $work to a directory.

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# Runs an apt program on the suites of private_apt_start, as if nothing were installed.
private_apt() {
    "$1" -qq -o Dir::Etc::SourceList="$work/apt/sources.list" -o Dir::Etc::SourceParts=/dev/null \
        -o Dir::State="$work/apt" -o Dir::State::Status="$work/apt/status" \
        -o Dir::Cache="$work/apt" -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=true \
        -o Acquire::Languages=none -o Acquire::Retries=3 "${@:2}"
}

# The mirror that serves this machine's own Debian release.
debian_mirror() {
    # shellcheck disable=SC2016
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Identifier: Packages' |
        sed -n 1p | grep . || die "apt knows no Debian mirror: run apt-get update"
}

# Names suites on that mirror.
private_apt_start() {
    local mirror suite
    mirror=$(debian_mirror) || exit
    mkdir -p "$work"/apt/{lists,archives}/partial
    touch "$work/apt/status"
    for suite; do
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main"
    done >"$work/apt/sources.list"
}
