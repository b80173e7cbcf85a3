# Puts a Python with PyTorch 2.13's CPU build, the wheel builder and the linters first on the PATH.
# Source it from the repository's root. It installs them the first time.

python_tools=$(readlink -m "${UCC_TEST_TOOLS:-target/test-tools}")

# install_python FOLDER CONDA_PACKAGES [PIP_PACKAGES] sets python_prefix.
install_python() {
    python_prefix=$python_tools/$1
    local wanted="$2${3:+ $3}"
    [ "$(cat "$python_prefix/installed" 2>/dev/null)" != "$wanted" ] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "$0: micromamba is needed to install PyTorch" >&2
        exit 2
    fi
    rm -rf "$python_prefix"
    micromamba create --yes --quiet --prefix "$python_prefix" --channel conda-forge $2
    [ -z "${3:-}" ] || "$python_prefix/bin/pip" install --quiet --no-compile --root-user-action ignore $3
    echo "$wanted" >"$python_prefix/installed"
}

# install_pytorch RELEASE: the oldest that the package allows, 2.13, or conda-forge's newest.
install_pytorch() {
    case $1 in
    oldest) install_python python-oldest 'python=3.10 pytorch-cpu=2.8 numpy pip pytest' ;;
    2.13) install_python python 'python=3.12 pytorch-cpu=2.13 numpy pip pytest maturin ruff=0.16 mypy=1.20' ;;
    newest)
        install_python python-newest 'python=3.13 pytorch-cpu=2.14 numpy pip pytest' \
            'expecttest transformers==5.27.* accelerate==1.16.*'
        ;;
    *)
        echo "$0: the releases of PyTorch are oldest, 2.13 and newest, and not $1" >&2
        exit 2
        ;;
    esac
}

install_pytorch 2.13
export PATH=$python_prefix/bin:$PATH
