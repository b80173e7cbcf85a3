//! Device memory as frameworks allocate it: from the driver's pool, or as mapped virtual memory.

use std::ffi::c_int;
use std::path::Path;

use ucc::cuda::{Gpu, Stream};

use crate::error::{Result, refuse};
use crate::loader;

/// A multiple of every GPU's granularity of mappings.
const GRANULE: usize = 2 << 20;
/// `CU_MEM_LOCATION_TYPE_DEVICE`, `CU_MEM_ALLOCATION_TYPE_PINNED` and `..._PROT_READWRITE`.
const ON_DEVICE: c_int = 1;
const PINNED: c_int = 1;
const READ_WRITE: c_int = 3;

loader::functions! {
    cuCtxGetDevice(&mut c_int) -> c_int;
    cuMemAllocAsync(&mut usize, usize, usize) -> c_int;
    cuMemFreeAsync(usize, usize) -> c_int;
    cuMemAddressReserve(&mut usize, usize, usize, usize, u64) -> c_int;
    cuMemAddressFree(usize, usize) -> c_int;
    cuMemCreate(&mut u64, usize, &Properties, u64) -> c_int;
    cuMemRelease(u64) -> c_int;
    cuMemMap(usize, usize, usize, u64, u64) -> c_int;
    cuMemUnmap(usize, usize) -> c_int;
    cuMemSetAccess(usize, usize, &[c_int; 3], usize) -> c_int;
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: [c_int; 2],
    unused: [u64; 2],
}

/// Zeroed bytes of such memory. The GPU is the current one for as long as they live.
pub struct Allocation {
    driver: Functions,
    pub address: usize,
    /// The length of the range, if it is virtual memory.
    reserved: Option<usize>,
    stream: Stream,
}

impl Allocation {
    /// From `cuMemAllocAsync`, or else from `cuMemCreate` as PyTorch's `expandable_segments` are.
    pub fn new(gpu: &Gpu, bytes: usize, is_pooled: bool) -> Result<Self> {
        let driver = Functions::of(loader::open(Path::new("libcuda.so.1"))?, "the CUDA driver")?;
        let check = |call: &str, status| match status {
            0 => Ok(()),
            _ => refuse!("cannot allocate {bytes} bytes: {call} gives CUDA error {status}"),
        };
        let (stream, size) = (Stream::new(gpu)?, bytes.max(1).next_multiple_of(GRANULE));
        let (mut address, mut device, mut memory) = (0, 0, 0);
        // SAFETY: the calls follow `cuda.h`. After a failure the run ends, so nothing is undone.
        unsafe {
            if is_pooled {
                let status = (driver.cuMemAllocAsync)(&mut address, bytes.max(1), stream.raw().0);
                check("cuMemAllocAsync", status)?;
            } else {
                check("cuCtxGetDevice", (driver.cuCtxGetDevice)(&mut device))?;
                let location = [ON_DEVICE, device];
                let kind = Properties { kind: PINNED, handle_types: 0, location, unused: [0; _] };
                check("cuMemCreate", (driver.cuMemCreate)(&mut memory, size, &kind, 0))?;
                let status = (driver.cuMemAddressReserve)(&mut address, size, 0, 0, 0);
                check("cuMemAddressReserve", status)?;
                check("cuMemMap", (driver.cuMemMap)(address, size, 0, memory, 0))?;
                check("cuMemRelease", (driver.cuMemRelease)(memory))?;
                let access = [ON_DEVICE, device, READ_WRITE];
                check("cuMemSetAccess", (driver.cuMemSetAccess)(address, size, &access, 1))?;
            }
            stream.fill(address as *mut u8, 0, bytes)?;
        }
        stream.synchronize()?;
        Ok(Self { driver, address, reserved: (!is_pooled).then_some(size), stream })
    }

    /// Copies to or from the memory, and waits.
    ///
    /// # Safety
    /// Both ranges are valid, and nothing else uses them.
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result {
        // SAFETY: the caller's contract, and the copy is awaited.
        unsafe { self.stream.copy(to, from, bytes) }?;
        Ok(self.stream.synchronize()?)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and whoever used it has waited for that work.
        unsafe {
            if let Some(size) = self.reserved {
                (self.driver.cuMemUnmap)(self.address, size);
                (self.driver.cuMemAddressFree)(self.address, size);
            } else {
                (self.driver.cuMemFreeAsync)(self.address, self.stream.raw().0);
                let _ = self.stream.synchronize();
            }
        }
    }
}
