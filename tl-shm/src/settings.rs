//! The transport's settings. Ranks may differ in them: each message says how it travels.

use ucc_base::config::Bytes;

use crate::Way;

ucc_base::settings! {
    SINGLE_COPY: bool = "TL_SHM_SINGLE_COPY", "y",
        "Let a receiver read a large message straight from the sender's memory \
         (process_vm_readv).";
    ALLOW_PTRACE: bool = "TL_SHM_ALLOW_PTRACE", "y",
        "Where Yama keeps ranks from reading each other's memory, let the launcher's process on \
         this node and its descendants read and trace this one, which the single copy needs.";
    EAGER_MAX: Option<Bytes> = "TL_SHM_EAGER_MAX", "auto",
        "The largest message that is copied out before its receiver is ready. With auto, one \
         that fits the sender's pool may be, if that is the fastest way or its receiver is late.";
    STREAMING_STORES: Option<bool> = "TL_SHM_STREAMING_STORES", "auto",
        "Write pipelined messages past the cache, which is faster between cores that share none. \
         With auto it is measured as the job runs.";
    WAY: Option<Way> = "TL_SHM_WAY", "auto",
        "How messages from 1 KiB travel: by the single copy, or through shared memory, with a \
         method to fill it and, after a +, another to drain it. With auto it is measured for \
         each peer and size as the job runs.";
}
