//! GPUs, their buffers and streams, for programs that have no CUDA layer of their own.
//!
//! A [`DeviceBuffer`] goes wherever a slice does in a descriptor.

pub use ucc_gpu::empty_cache;
pub use ucc_tl_cuda::{DeviceBuffer, Event, Gpu, Graph, MemoryKind, Stream};

use crate::{Buffer, BufferMut, Element, Memory};

// SAFETY: the buffer owns its allocation, and its safe methods write it only through `&mut`.
unsafe impl<T: Element> Buffer for DeviceBuffer<T> {
    type Element = T;

    fn memory(&self) -> Memory {
        match self.kind() {
            MemoryKind::Pinned => Memory::Host,
            _ => Memory::Device,
        }
    }

    fn elements(&self) -> *const [T] {
        std::ptr::slice_from_raw_parts(self.as_ptr(), self.len())
    }
}

// SAFETY: the buffer is the only way to its allocation.
unsafe impl<T: Element> BufferMut for DeviceBuffer<T> {
    fn elements_mut(&mut self) -> *mut [T] {
        std::ptr::slice_from_raw_parts_mut(self.as_mut_ptr(), self.len())
    }
}
