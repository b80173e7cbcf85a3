# Installs what the tests need. Source it from the repository's root.

tools=$(readlink -m "${UCC_TEST_TOOLS:-target/test-tools}")
export UCC_TEST_TOOLS=$tools

debian_packages=(g++ iproute2 libclang-dev libopenmpi-dev libucx-dev openmpi-bin pkg-config python3-venv valgrind)
# UCC's headers, a newer UCX, and an Open MPI that was built with coll/ucc.
conda_packages=(ucc=1.8 openmpi=5 ucx=1.22)

install_debian_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "$0: no apt-get here; install the equivalents of: ${debian_packages[*]}" >&2
        return
    fi
    local package missing=() root=()
    for package in "${debian_packages[@]}"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "$0: installing ${missing[*]}" >&2
    [ "$(id -u)" = 0 ] || root=(sudo)
    "${root[@]}" apt-get update -qq
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
}

install_open_mpi_with_ucc() {
    export UCC_TEST_OPENMPI_PREFIX=$tools/openmpi
    local stamp=$UCC_TEST_OPENMPI_PREFIX/installed
    [ "$(cat "$stamp" 2>/dev/null)" != "${conda_packages[*]}" ] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "$0: micromamba is needed to install ${conda_packages[*]}" >&2
        exit 2
    fi
    rm -rf "$UCC_TEST_OPENMPI_PREFIX"
    micromamba create --yes --quiet --prefix "$UCC_TEST_OPENMPI_PREFIX" --channel conda-forge "${conda_packages[@]}"
    echo "${conda_packages[*]}" >"$stamp"
}
