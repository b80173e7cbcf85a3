//! The component's settings.

use ucc_base::config::Bytes;

use crate::distance::Distance;

ucc_base::settings! {
    ALLTOALL_USE_COPY_ENGINE: bool = "TL_CUDA_ALLTOALL_USE_COPY_ENGINE", "y",
        "Whether alltoall and alltoallv use the driver's copies (y) or one kernel (n).";
    USE_COPY_ENGINE: bool = "TL_CUDA_USE_COPY_ENGINE", "y",
        "The same choice for the copies of every other call. Reductions always use a kernel.";
    LOCAL_COPY_USE_SMS: Option<bool> = "TL_CUDA_LOCAL_COPY_USE_SMS", "auto",
        "Whether the driver may use SMs for a copy within one GPU in the copy-engine flow. With auto \
         it may above 128K, since a copy engine takes many times as long.";
    PEER_DISTANCE: Distance = "TL_CUDA_PEER_DISTANCE", "sys",
        "The farthest GPU whose memory is read in place, as nvidia-smi topo names it: over NVLink, \
         one PCIe switch, several, a host bridge, a NUMA node, or anywhere. Data from farther away \
         goes through the host.";
    MAX_SMS: usize = "TL_CUDA_MAX_SMS", "inf", "The most SMs that one kernel of the library takes.";
    IPC_CACHE_SIZE: Option<Bytes> = "TL_CUDA_IPC_CACHE_SIZE", "auto",
        "How much of each peer's memory stays mapped between calls, apart from its last four \
         allocations. With auto, all does until the peer frees it.";
    HOST_STAGING_CHUNK: Bytes = "TL_CUDA_HOST_STAGING_CHUNK", "1M",
        "The size of the pieces in which data goes through pinned memory, rounded up to 4K.", agreed;
    DEVICE_STAGING_CHUNK: Bytes = "TL_CUDA_DEVICE_STAGING_CHUNK", "8M",
        "The size of the pieces in which a larger send goes through shareable device memory, rounded \
         up to 4K.", agreed;
}
