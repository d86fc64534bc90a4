# For scripts that install what they need on Debian or Ubuntu: name each need, and then call install_missing.

missing=()
# Usage: require PROGRAM PACKAGE
require() { command -v "$1" >/dev/null || missing+=("$2"); }
require_package() { [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed ]] || missing+=("$1"); }

install_missing() {
    ((${#missing[@]})) || return 0
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}"
    missing=()
}
