//! The component's settings.

use ucc_base::config::{AnySetting, Bytes, Setting};

pub static ALLTOALL_USE_COPY_ENGINE: Setting<bool> = Setting::new(
    "TL_CUDA_ALLTOALL_USE_COPY_ENGINE",
    "y",
    "Whether alltoall and alltoallv use the driver's copies (y) or one kernel (n).",
);

pub static USE_COPY_ENGINE: Setting<bool> = Setting::new(
    "TL_CUDA_USE_COPY_ENGINE",
    "y",
    "The same choice for the copies of every other call. Reductions always use a kernel.",
);

pub static LOCAL_COPY_USE_SMS: Setting<bool> = Setting::new(
    "TL_CUDA_LOCAL_COPY_USE_SMS",
    "n",
    "Whether the driver may copy a rank's own block with SMs in the copy-engine flow.",
);

pub static MAX_SMS: Setting<usize> =
    Setting::new("TL_CUDA_MAX_SMS", "inf", "The most SMs that one kernel of the library takes.");

pub static IPC_CACHE_SIZE: Setting<Option<Bytes>> = Setting::new(
    "TL_CUDA_IPC_CACHE_SIZE",
    "auto",
    "How much of each peer's memory stays mapped between calls; auto is an eighth of the GPU's. \
     Its last four allocations always do.",
);

pub static HOST_STAGING_CHUNK: Setting<Bytes> = Setting::new(
    "TL_CUDA_HOST_STAGING_CHUNK",
    "1M",
    "The size of the pieces in which data goes through pinned memory, rounded up to 4K.",
)
.agreed();

pub static DEVICE_STAGING_CHUNK: Setting<Bytes> = Setting::new(
    "TL_CUDA_DEVICE_STAGING_CHUNK",
    "8M",
    "The size of the pieces in which a larger send goes through shareable device memory, rounded \
     up to 4K.",
)
.agreed();

/// Every setting of the CUDA component.
pub static SETTINGS: &[&dyn AnySetting] = &[
    &ALLTOALL_USE_COPY_ENGINE,
    &USE_COPY_ENGINE,
    &LOCAL_COPY_USE_SMS,
    &MAX_SMS,
    &IPC_CACHE_SIZE,
    &HOST_STAGING_CHUNK,
    &DEVICE_STAGING_CHUNK,
];
