//! The transport's settings. Ranks may differ in them.

use std::time::Duration;

use ucc_base::config::Bytes;

ucc_base::settings! {
    LIBRARY: String = "TL_UCP_LIBRARY", "",
        "The path of libucp.so.0, or of the prefix that UCX is installed under. If it is empty, \
         the loader searches. A copy that the process has loaded already is used in either case.";
    NET_DEVICES: String = "NET_DEVICES", "all",
        "The network devices that UCX may use, such as mlx5_0:1 or eth0,eth1. Any value but all \
         overrides UCX_NET_DEVICES.";
    EAGER_MAX: Bytes = "TL_UCP_EAGER_MAX", "128K",
        "The largest message that is copied out before its receiver is ready. Larger ones go \
         from buffer to buffer.";
    PEER_TIMEOUT: Duration = "TL_UCP_PEER_TIMEOUT", "4s",
        "How long a peer's machine may leave keepalives unanswered before the peer counts as \
         lost. It is at least 2s. A rank that is slow or stopped still answers.";
    CUDA_DIRECT: Option<bool> = "TL_UCP_CUDA_DIRECT", "auto",
        "Give large device buffers to a CUDA-aware UCX, rather than stage them in pinned memory. \
         With auto that is done if UCX has an RDMA adapter, since over TCP it would stage them \
         itself.";
}
