//! Loading PTX and launching its kernels.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUmodule;
use ucc_base::{Error, Result};
use ucc_gpu::hal::RawStream;

use crate::Gpu;
use crate::driver::fetch;

/// Kernels that the driver has compiled for one GPU.
#[derive(Clone, Debug)]
pub struct Module(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    gpu: Gpu,
    handle: usize,
}

impl Module {
    /// Compiles PTX text.
    pub fn from_ptx(gpu: &Gpu, ptx: &str) -> Result<Self> {
        let (text, _current) = (c_string(ptx)?, gpu.enter_beside_capture()?);
        // SAFETY: the text ends in a zero.
        let module = unsafe { fetch!(gpu.driver, cuModuleLoadData(_, text.as_ptr())) }?;
        Ok(Self(Arc::new(Loaded { gpu: *gpu, handle: module as usize })))
    }

    /// Finds a kernel and loads it, so that its first launch does not stall.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let Loaded { gpu, handle } = &*self.0;
        let (text, _current) = (c_string(name)?, gpu.enter_beside_capture()?);
        // SAFETY: the module is live, and the name ends in a zero.
        let function = unsafe {
            fetch!(gpu.driver, cuModuleGetFunction(_, *handle as CUmodule, text.as_ptr()))
        }
        .map_err(|error| Error::new(error.kind(), format!("kernel {name}: {error}")))?;
        Ok(Kernel { module: self.clone(), function: function as usize })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and whoever launched a kernel held it until that had ended.
        self.gpu.release(|driver| unsafe { driver.cuModuleUnload(self.handle as CUmodule) });
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid("PTX and its names hold no zero byte"))
}

/// A kernel that takes one parameter, usually a struct.
#[derive(Clone, Debug)]
pub struct Kernel {
    module: Module,
    function: usize,
}

impl Kernel {
    /// Enqueues `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    /// The stream is live, `P` has the layout of the kernel's parameter, the kernel is sound with
    /// this value, and it or its module is kept until the launch has ended.
    pub unsafe fn launch<P>(
        &self,
        stream: RawStream,
        blocks: u32,
        threads: u32,
        parameter: &P,
    ) -> Result<()> {
        let mut list = [std::ptr::from_ref(parameter).cast_mut().cast::<c_void>()];
        let (kernel, on, list) = (self.function as _, stream.0 as _, list.as_mut_ptr());
        // SAFETY: the driver copies the parameter before it returns; the caller vouches for it.
        self.module.0.gpu.call(|it| unsafe {
            it.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, on, list, null_mut())
        })
    }
}
