//! Arrays in memory that a GPU can reach.

use std::marker::PhantomData;

use bytemuck::Pod;
use ucc_base::{Error, ErrorKind, Result};

use crate::memory::Block;
use crate::{Gpu, MemoryKind, Stream};

/// An array that a GPU can reach. The host reads and writes it only by copying.
///
/// Its copies block, and run on a stream of their own: they do not wait for other streams.
#[derive(Debug)]
pub struct DeviceBuffer<T> {
    block: Block,
    len: usize,
    _elements: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// Allocates `len` zeros in the GPU's own memory.
    pub fn zeroed(gpu: &Gpu, len: usize) -> Result<Self> {
        Self::zeroed_in(gpu, MemoryKind::Device, len)
    }

    /// Allocates `len` zeros in the given kind of memory.
    pub fn zeroed_in(gpu: &Gpu, kind: MemoryKind, len: usize) -> Result<Self> {
        let buffer = Self::allocate(gpu, kind, len)?;
        let start = buffer.as_ptr().cast_mut().cast::<u8>();
        match kind {
            // SAFETY: the memory is new, and the host's.
            MemoryKind::Pinned => unsafe { start.write_bytes(0, buffer.bytes()) },
            // SAFETY: the memory is new.
            _ => buffer.blocking(|stream| unsafe { stream.fill(start, 0, buffer.bytes()) })?,
        }
        Ok(buffer)
    }

    /// Copies `values` into the GPU's own memory.
    pub fn from_slice(gpu: &Gpu, values: &[T]) -> Result<Self> {
        Self::from_slice_in(gpu, MemoryKind::Device, values)
    }

    /// Copies `values` into the given kind of memory.
    pub fn from_slice_in(gpu: &Gpu, kind: MemoryKind, values: &[T]) -> Result<Self> {
        let mut buffer = Self::allocate(gpu, kind, values.len())?;
        buffer.upload(0, values)?;
        Ok(buffer)
    }

    fn allocate(gpu: &Gpu, kind: MemoryKind, len: usize) -> Result<Self> {
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(|| {
            Error::new(ErrorKind::NoResource, format!("{len} elements are beyond any memory"))
        })?;
        Ok(Self { block: Block::new(gpu, kind, bytes)?, len, _elements: PhantomData })
    }

    /// Overwrites the elements from index `at` on with `values`.
    pub fn upload(&mut self, at: usize, values: &[T]) -> Result<()> {
        let (to, from) = (self.range(at, values.len())?, values.as_ptr().cast());
        // SAFETY: both ranges are borrowed until the copy is done.
        self.blocking(|stream| unsafe { stream.copy(to, from, size_of_val(values)) })
    }

    /// Fills `values` with the elements from index `at` on.
    pub fn download(&self, at: usize, values: &mut [T]) -> Result<()> {
        let (from, bytes) = (self.range(at, values.len())?, size_of_val(values));
        // SAFETY: both ranges are borrowed until the copy is done.
        self.blocking(|stream| unsafe { stream.copy(values.as_mut_ptr().cast(), from, bytes) })
    }

    /// Overwrites the first elements with all those of `other`.
    pub fn copy_from(&mut self, other: &Self) -> Result<()> {
        let to = self.range(0, other.len)?;
        // SAFETY: both ranges are borrowed until the copy is done.
        self.blocking(|stream| unsafe { stream.copy(to, other.as_ptr().cast(), other.bytes()) })
    }

    /// Copies all elements to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len];
        self.download(0, &mut values)?;
        Ok(values)
    }

    fn range(&self, at: usize, count: usize) -> Result<*mut u8> {
        if at > self.len || count > self.len - at {
            let len = self.len;
            let message = format!("{count} elements at index {at} overrun a buffer of {len}");
            return Err(Error::invalid(message));
        }
        Ok((self.block.address + at * size_of::<T>()) as *mut u8)
    }

    fn blocking(&self, enqueue: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        // The wait would otherwise spoil a capture, even that of another thread.
        let _current = self.gpu().enter_beside_capture()?;
        let stream = Stream::new(self.gpu())?;
        enqueue(&stream)?;
        stream.synchronize()
    }
}

impl<T> DeviceBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no element.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// What it is made of.
    pub fn kind(&self) -> MemoryKind {
        self.block.kind
    }

    /// The GPU that it was allocated on.
    pub fn gpu(&self) -> &Gpu {
        &self.block.gpu
    }

    /// The address of the first element, for kernels and raw calls.
    pub fn as_ptr(&self) -> *const T {
        self.block.address as *const T
    }

    /// As [`as_ptr`](Self::as_ptr), for writing.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.block.address as *mut T
    }
}
