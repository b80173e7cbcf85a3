//! Allocations, and telling what a pointer is.

use std::ffi::c_uint;

use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute};
use ucc_base::{Error, Result};
use ucc_gpu::hal::{Allocation, DeviceId, Space};

use crate::driver::{Driver, fetch};
use crate::gpu::{Gpu, device_at};

/// What a [`DeviceBuffer`](crate::DeviceBuffer) is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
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
    pub gpu: Gpu,
    pub kind: MemoryKind,
    pub address: usize,
}

impl Block {
    pub fn new(gpu: &Gpu, kind: MemoryKind, bytes: usize) -> Result<Self> {
        let (driver, _current) = (gpu.driver, gpu.enter_beside_capture()?);
        let everywhere = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as c_uint;
        let mapped = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // The driver refuses an empty allocation.
        let size = bytes.max(1);
        // SAFETY: each call writes one address.
        let address = unsafe {
            match kind {
                MemoryKind::Device => fetch!(driver, cuMemAlloc_v2(_, size)),
                MemoryKind::Managed => fetch!(driver, cuMemAllocManaged(_, size, everywhere)),
                MemoryKind::Pinned => fetch!(driver, cuMemHostAlloc(_, size, mapped)),
            }
        };
        let address = address.map_err(|error| {
            Error::new(error.kind(), format!("cannot allocate {bytes} bytes: {error}"))
        })?;
        Ok(Self { gpu: *gpu, kind, address })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and whoever enqueued work on it held it until that was done.
        self.gpu.release(|driver| unsafe {
            match self.kind {
                MemoryKind::Pinned => driver.cuMemFreeHost(self.address),
                _ => driver.cuMemFree_v2(self.address),
            }
        });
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
        0 if !pinned => Gpu::primary(driver, device_at(driver, ordinal as usize)?)?.id,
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
