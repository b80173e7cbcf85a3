//! Runs plans on device memory, for any GPU that implements the hardware layer, [`hal`].
//!
//! [`GpuRuntime`] is a context's accelerator. It has two ways to post. In a host-driven post the host
//! starts each round and sees it end. A stream-ordered post agrees on every message with its peer
//! first, and then enqueues the whole plan. Both read a peer's memory in place where they can, and
//! otherwise stage it.

mod batch;
mod chunks;
mod cost;
mod device;
mod exports;
mod flags;
pub mod hal;
mod host_driven;
mod memory_lease;
mod negotiate;
mod pool;
mod resources;
mod round;
mod runtime;
mod stream;
mod stream_ordered;
mod tasks;

pub use cost::DeviceCost;
pub use device::empty_cache;
pub use runtime::GpuRuntime;
pub use ucc_core::accelerator::Accelerator;
