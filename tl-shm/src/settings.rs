//! The transport's settings. Ranks may differ in them: each message says how it travels.

use ucc_core::config::{AnySetting, Bytes, Setting};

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
    "The largest message that is copied out before its receiver is ready. With auto it follows \
     the size of the core's cache.",
);

/// Whether cells are written past the cache.
pub static STREAMING_STORES: Setting<Option<bool>> = Setting::new(
    "TL_SHM_STREAMING_STORES",
    "auto",
    "Write pipelined messages past the cache, which is faster between cores that share none. With \
     auto it follows the processor and the distance, which is measured as the job runs.",
);

/// All of the above.
pub static SETTINGS: &[&dyn AnySetting] = &[&SINGLE_COPY, &EAGER_MAX, &STREAMING_STORES];
