//! Allocations, and telling what a pointer is.

use std::ffi::c_uint;
use std::marker::PhantomData;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute};
use ucc_core::device::{Allocation, DeviceId, Space};
use ucc_core::{Error, ErrorKind, Result};

use crate::driver::{Driver, fetch};
use crate::{Gpu, Stream};

/// What a [`DeviceBuffer`] is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// The GPU's own memory, from `cuMemAlloc`. Other processes read it in place.
    Device,
    /// Managed memory, which moves between the GPU and the host.
    Managed,
    /// Page-locked host memory.
    Pinned,
}

/// Memory from the driver, with no promise about its contents.
#[derive(Debug)]
pub(crate) struct Block {
    gpu: Gpu,
    memory: Memory,
    pub address: usize,
}

impl Block {
    pub fn new(gpu: &Gpu, memory: Memory, bytes: usize) -> Result<Self> {
        let (driver, _current) = (gpu.driver, gpu.enter_beside_capture()?);
        let everywhere = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as c_uint;
        let mapped = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // The driver refuses an empty allocation.
        let size = bytes.max(1);
        // SAFETY: each call writes one address.
        let address = unsafe {
            match memory {
                Memory::Device => fetch!(driver, cuMemAlloc_v2(_, size)),
                Memory::Managed => fetch!(driver, cuMemAllocManaged(_, size, everywhere)),
                Memory::Pinned => fetch!(driver, cuMemHostAlloc(_, size, mapped)),
            }
        };
        let address = address.map_err(|error| {
            Error::new(error.kind(), format!("cannot allocate {bytes} bytes: {error}"))
        })?;
        Ok(Self { gpu: *gpu, memory, address })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and the driver waits for work that uses it.
        self.gpu.release(|driver| unsafe {
            match self.memory {
                Memory::Pinned => driver.cuMemFreeHost(self.address),
                _ => driver.cuMemFree_v2(self.address),
            }
        });
    }
}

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
        Self::zeroed_in(gpu, Memory::Device, len)
    }

    /// Allocates `len` zeros in the given kind of memory.
    pub fn zeroed_in(gpu: &Gpu, memory: Memory, len: usize) -> Result<Self> {
        let buffer = Self::allocate(gpu, memory, len)?;
        let start = buffer.as_ptr().cast_mut().cast::<u8>();
        // SAFETY: the memory is new, and pinned memory is the host's.
        unsafe {
            match memory {
                Memory::Pinned => start.write_bytes(0, buffer.bytes()),
                _ => buffer.blocking(|stream| stream.fill(start, 0, buffer.bytes()))?,
            }
        }
        Ok(buffer)
    }

    /// Copies `values` into the GPU's own memory.
    pub fn from_slice(gpu: &Gpu, values: &[T]) -> Result<Self> {
        Self::from_slice_in(gpu, Memory::Device, values)
    }

    /// Copies `values` into the given kind of memory.
    pub fn from_slice_in(gpu: &Gpu, memory: Memory, values: &[T]) -> Result<Self> {
        let mut buffer = Self::allocate(gpu, memory, values.len())?;
        buffer.upload(0, values)?;
        Ok(buffer)
    }

    fn allocate(gpu: &Gpu, memory: Memory, len: usize) -> Result<Self> {
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(|| {
            Error::new(ErrorKind::NoResource, format!("{len} elements are beyond any memory"))
        })?;
        Ok(Self { block: Block::new(gpu, memory, bytes)?, len, _elements: PhantomData })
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
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok((self.block.address + at * size_of::<T>()) as *mut u8)
    }

    fn blocking(&self, enqueue: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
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
    pub fn memory(&self) -> Memory {
        self.block.memory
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

/// Asks the driver about a pointer, in one call that needs no context.
pub(crate) fn locate(driver: &'static Driver, address: usize) -> Result<Option<Allocation>> {
    use CUpointer_attribute::*;
    const ATTRIBUTES: [CUpointer_attribute; 8] = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_BUFFER_ID,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
    ];
    // The answers have various widths. Every CUDA host is little-endian, so each fits a zeroed word.
    let mut values = [0_u64; ATTRIBUTES.len()];
    let slots = values.each_mut().map(std::ptr::from_mut);
    let count = ATTRIBUTES.len() as c_uint;
    // SAFETY: there is a slot of 8 bytes for each attribute.
    let status = unsafe {
        driver.cuPointerGetAttributes(count, ATTRIBUTES.as_ptr(), slots.as_ptr(), address)
    };
    let [memory_type, managed, context, ordinal, start, bytes, id, ipc] = values;
    // After a fault, a device's pointer must not pass for the host's.
    if status.is_fault() {
        return status.check().map(|()| None);
    }
    // The call also fails in a program that has loaded the driver and not initialised it.
    if !status.is_ok() || memory_type == 0 {
        return Ok(None);
    }
    let pinned = memory_type == CUmemorytype::CU_MEMORYTYPE_HOST as u64 && managed == 0;
    let device = match context {
        // Pool and virtual memory belong to no context.
        0 if !pinned => Gpu::primary(driver, ordinal as usize)?.id,
        context => DeviceId(context as usize),
    };
    Ok(Some(Allocation {
        space: if pinned { Space::Pinned } else { Space::Device },
        device,
        start: start as usize,
        bytes: bytes as usize,
        id,
        shareable: ipc != 0 && managed == 0 && !pinned,
    }))
}

/// Host pages that streams can signal through.
pub(crate) struct Registration {
    gpu: Gpu,
    host: usize,
}

impl Registration {
    /// Registers the pages, unless that was done for another GPU, and gives their address for this
    /// one.
    ///
    /// # Safety
    /// The pages stay mapped while the registration lives.
    pub unsafe fn new(gpu: &Gpu, host: usize, bytes: usize) -> Result<(Option<Self>, usize)> {
        let _current = gpu.enter_beside_capture()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller vouches for the pages.
        let registration = match unsafe { gpu.driver.cuMemHostRegister_v2(host, bytes, flags) } {
            status if status.is(sys::CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) => None,
            status => Some(status.check().map(|()| Self { gpu: *gpu, host })?),
        };
        // SAFETY: the call writes one address.
        let address = unsafe { fetch!(gpu.driver, cuMemHostGetDevicePointer_v2(_, host, 0)) }?;
        Ok((registration, address))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the pages are registered.
        self.gpu.release(|driver| unsafe { driver.cuMemHostUnregister(self.host) });
    }
}
