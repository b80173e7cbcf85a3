# Puts a Python with PyTorch's CPU build, the wheel builder and the linters first on the PATH.
# Source it from the repository's root. It installs them the first time.

python_packages=(python=3.12 pytorch-cpu=2.13 numpy pip pytest maturin ruff=0.16 mypy=1.20)
python_prefix=$(readlink -m "${UCC_TEST_TOOLS:-target/test-tools}")/python

if [ "$(cat "$python_prefix/installed" 2>/dev/null)" != "${python_packages[*]}" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "$0: micromamba is needed to install PyTorch" >&2
        exit 2
    fi
    rm -rf "$python_prefix"
    micromamba create --yes --quiet --prefix "$python_prefix" --channel conda-forge "${python_packages[@]}"
    echo "${python_packages[*]}" >"$python_prefix/installed"
fi
export PATH=$python_prefix/bin:$PATH
