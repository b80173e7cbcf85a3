# Installs NVIDIA's own libcuda.so and cuda.h, which tl-cuda's tests compare with. They need no GPU.
# Source it after tools.sh.

install_cuda_driver_and_header() {
    export UCC_TEST_CUDA_PREFIX=$tools/cuda
    local platform=linux-64
    [ "$(uname -m)" = x86_64 ] || platform=linux-$(uname -m)
    install_from_conda "$UCC_TEST_CUDA_PREFIX" cuda-compat=13.2 "cuda-cudart-dev_$platform=13.2"
}
