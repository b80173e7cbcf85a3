//! The transport's settings. Ranks may differ in all but the peer-failure mode.

use std::time::Duration;

use ucc_base::config::Bytes;

ucc_base::settings! {
    LIBRARY: String = "TL_UCP_LIBRARY", "",
        "The path of libucp.so.0, or of the prefix that UCX is installed under. If it is empty, \
         the loader searches. A copy that the process has loaded already is used in either case.";
    NET_DEVICES: String = "NET_DEVICES", "all",
        "The network devices that UCX may use, such as mlx5_0:1 or eth0,eth1. Any value but all \
         overrides UCX_NET_DEVICES.";
    EAGER_MAX: Option<Bytes> = "TL_UCP_EAGER_MAX", "auto",
        "The largest message that is copied out before its receiver is ready. With auto it is \
         128K. For a collective's message with zero copy it is 16K, or in shared memory 32K.";
    ZERO_COPY: Option<bool> = "TL_UCP_ZERO_COPY", "auto",
        "Give UCX the buffers of larger messages, for its rendezvous. With auto that is done if \
         it has an RDMA adapter or can read the peer's memory, and never over TCP alone.";
    PEER_FAILURE: Option<bool> = "TL_UCP_PEER_FAILURE", "auto",
        "Use UCX's peer-failure mode, in which a transfer can be stopped without the peer's help. \
         With auto it is on except with EFA, which has no RDMA in that mode.";
    PEER_TIMEOUT: Duration = "TL_UCP_PEER_TIMEOUT", "4s",
        "How long a peer's machine may be silent over TCP before the peer counts as lost. It is \
         at least 2s. A rank that is slow or stopped still answers.";
    CUDA_DIRECT: Option<bool> = "TL_UCP_CUDA_DIRECT", "auto",
        "Give large device buffers to a CUDA-aware UCX, rather than stage them in pinned memory. \
         With auto that is done if UCX has an RDMA adapter, since over TCP it would stage them \
         itself.";
}
