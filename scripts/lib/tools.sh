# Installs what the tests need. Source it from the repository's root.

tools=$(readlink -m "${UCC_TEST_TOOLS:-target/test-tools}")
export UCC_TEST_TOOLS=$tools

debian_packages=(g++ gfortran iproute2 libclang-dev libopenmpi-dev libucx-dev openmpi-bin pkg-config python3-venv valgrind)
# UCC's headers, a newer UCX, and an Open MPI that was built with coll/ucc.
conda_packages=(ucc=1.8 openmpi=5 ucx=1.22)

missing_debian_packages() {
    local package missing=()
    for package in "${debian_packages[@]}"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    echo "${missing[*]}"
}

# Without apt-get, the user has installed their equivalents.
can_install_debian_packages() {
    [ "$(id -u)" = 0 ] || [ -z "$(missing_debian_packages)" ] || ! command -v apt-get >/dev/null ||
        sudo true 2>/dev/null
}

has_micromamba() {
    command -v micromamba >/dev/null
}

install_debian_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "$0: no apt-get here; install the equivalents of: ${debian_packages[*]}" >&2
        return
    fi
    local missing root=()
    read -ra missing < <(missing_debian_packages)
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "$0: installing ${missing[*]}" >&2
    [ "$(id -u)" = 0 ] || root=(sudo)
    "${root[@]}" apt-get update -qq
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
}

# Takes a prefix, and the packages that it is to hold.
install_from_conda() {
    local prefix=$1
    shift
    [ "$(cat "$prefix/installed" 2>/dev/null)" != "$*" ] || return 0
    if ! has_micromamba; then
        echo "$0: micromamba is needed to install $*" >&2
        exit 2
    fi
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$@"
    echo "$*" >"$prefix/installed"
}

install_open_mpi_with_ucc() {
    export UCC_TEST_OPENMPI_PREFIX=$tools/openmpi
    install_from_conda "$UCC_TEST_OPENMPI_PREFIX" "${conda_packages[@]}"
}

install_mpich() {
    export UCC_TEST_MPICH_PREFIX=$tools/mpich
    install_from_conda "$UCC_TEST_MPICH_PREFIX" mpich=5
}

# Its wheel runs on both families of MPI, and its source has its tests.
install_mpi4py() {
    export UCC_TEST_MPI4PY=$tools/mpi4py
    local release=mpi4py==4.1.2 pip=$UCC_TEST_MPI4PY/bin/pip
    [ "$(cat "$UCC_TEST_MPI4PY/installed" 2>/dev/null)" != $release ] || return 0
    python3 -m venv --clear "$UCC_TEST_MPI4PY"
    "$pip" install --quiet --only-binary mpi4py $release
    "$pip" download --quiet --no-deps --no-binary mpi4py --dest "$UCC_TEST_MPI4PY" $release
    tar -xzf "$UCC_TEST_MPI4PY"/mpi4py-*.tar.gz -C "$UCC_TEST_MPI4PY" --strip-components=1 --wildcards '*/test'
    echo $release >"$UCC_TEST_MPI4PY/installed"
}

# Debian's Slurm is only unpacked, since installing it would start its services.
install_slurm() {
    export UCC_TEST_SLURM_PREFIX=$tools/slurm
    local package packages=(libmunge2 munge slurm-client slurm-wlm-basic-plugins slurmctld slurmd)
    [ "$(cat "$UCC_TEST_SLURM_PREFIX/installed" 2>/dev/null)" != "${packages[*]}" ] || return 0
    [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || return 0
    rm -rf "$UCC_TEST_SLURM_PREFIX"
    mkdir -p "$UCC_TEST_SLURM_PREFIX"
    apt-get update -qq
    (cd "$UCC_TEST_SLURM_PREFIX" && apt-get download -qq "${packages[@]}")
    for package in "$UCC_TEST_SLURM_PREFIX"/*.deb; do
        dpkg-deb --extract "$package" "$UCC_TEST_SLURM_PREFIX"
    done
    echo "${packages[*]}" >"$UCC_TEST_SLURM_PREFIX/installed"
}
