//! The transport's settings. Ranks may differ in them: each message says how it travels.

use ucc_base::config::{AnySetting, Bytes, Setting};

use crate::Way;

/// Whether receivers read large messages directly.
pub static SINGLE_COPY: Setting<bool> = Setting::new(
    "TL_SHM_SINGLE_COPY",
    "y",
    "Let a receiver read a large message straight from the sender's memory (process_vm_readv).",
);

/// The largest message that leaves before its receiver is ready.
pub static EAGER_MAX: Setting<Option<Bytes>> = Setting::new(
    "TL_SHM_EAGER_MAX",
    "auto",
    "The largest message that is copied out before its receiver is ready. With auto, one that \
     fits the sender's pool may be, if that is the fastest way or its receiver is late.",
);

/// Whether cells are written past the cache.
pub static STREAMING_STORES: Setting<Option<bool>> = Setting::new(
    "TL_SHM_STREAMING_STORES",
    "auto",
    "Write pipelined messages past the cache, which is faster between cores that share none. With \
     auto it is measured as the job runs.",
);

/// Forces one way.
pub static WAY: Setting<Option<Way>> = Setting::new(
    "TL_SHM_WAY",
    "auto",
    "How messages from 1 KiB travel: by the single copy, or in cells with a method to fill them and, \
     after a +, another to drain them. With auto it is measured for each peer and size as the job runs.",
);

/// All of the above.
pub static SETTINGS: &[&dyn AnySetting] = &[&SINGLE_COPY, &EAGER_MAX, &STREAMING_STORES, &WAY];
