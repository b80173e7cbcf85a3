# Installs NVIDIA's own libcuda.so and cuda.h, which tl-cuda's tests compare with. They need no GPU.
# Source it after tools.sh.

install_cuda_driver_and_header() {
    export UCC_TEST_CUDA_PREFIX=$tools/cuda
    local stamp=$UCC_TEST_CUDA_PREFIX/installed platform=linux-64
    [ "$(uname -m)" = x86_64 ] || platform=linux-$(uname -m)
    local packages=(cuda-compat=13.2 "cuda-cudart-dev_$platform=13.2")
    [ "$(cat "$stamp" 2>/dev/null)" != "${packages[*]}" ] || return 0
    rm -rf "$UCC_TEST_CUDA_PREFIX"
    micromamba create --yes --quiet --prefix "$UCC_TEST_CUDA_PREFIX" --channel conda-forge "${packages[@]}"
    echo "${packages[*]}" >"$stamp"
}
