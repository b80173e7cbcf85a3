//! CUDA for ucc-rs.
//!
//! [`Cuda`] implements the GPU runtime's hardware layer, [`ucc_gpu::hal`], and [`entry`] plugs both
//! into a context. The rest is a small safe layer for programs that have none of their own.
//!
//! The driver loads at run time, and nothing here panics without one.
//!
//! ```no_run
//! use ucc_tl_cuda::{DeviceBuffer, Gpu};
//!
//! let gpu = Gpu::open(0)?;
//! let buffer = DeviceBuffer::from_slice(&gpu, &[1.0_f32, 2.0])?;
//! assert_eq!(buffer.to_vec()?, [1.0, 2.0]);
//! # Ok::<(), ucc_base::Error>(())
//! ```

mod batch;
mod buffer;
mod device;
mod distance;
mod driver;
mod gpu;
mod kernels;
mod memory;
mod module;
mod settings;
mod sharing;
mod signal;
mod status;
mod stream;
mod target;
#[cfg(test)]
mod tests;

pub use buffer::DeviceBuffer;
pub use device::{Cuda, entry};
pub use gpu::Gpu;
pub use memory::MemoryKind;
pub use module::{Kernel, Module};
pub use settings::SETTINGS;
pub use stream::{Event, Graph, Stream};
