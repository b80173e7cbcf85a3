//! A GPU, as one CUDA context sees it.

use std::ffi::{CStr, c_int, c_uint};
use std::fmt;
use std::marker::PhantomData;

use cudarc::driver::sys::{CUcontext, CUdevice_attribute, CUstreamCaptureMode};
use ucc_base::lock::{DRIVER, Mutex};
use ucc_base::{Error, ErrorKind, Result};
use ucc_gpu::hal::DeviceId;

use crate::driver::{self, Driver, fetch};
use crate::status::Status;

/// One GPU. Everything made from it works on any thread, whatever context is current there.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub(crate) driver: &'static Driver,
    pub(crate) id: DeviceId,
    pub(crate) device: c_int,
}

impl Gpu {
    /// The number of visible GPUs, or why there is none. This makes no context.
    pub fn count() -> Result<usize> {
        let driver = driver::initialised()?;
        // SAFETY: the call writes one integer.
        match unsafe { fetch!(driver, cuDeviceGetCount(_)) }? {
            0 => Err(Error::new(ErrorKind::NotSupported, "no GPU is visible")),
            count => Ok(count as usize),
        }
    }

    /// The names of the visible GPUs. This makes no context.
    pub fn names() -> Result<Vec<String>> {
        let driver = driver::initialised()?;
        (0..Self::count()?).map(|ordinal| name_of(driver, device_at(driver, ordinal)?)).collect()
    }

    /// Opens a GPU's primary context, which the CUDA runtime, PyTorch and cudarc use too. It stays
    /// open until the process ends.
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::invalid(format!("there is no GPU {ordinal}: {count} are visible")));
        }
        let driver = driver::initialised()?;
        Self::primary(driver, device_at(driver, ordinal)?)
    }

    pub(crate) fn primary(driver: &'static Driver, device: c_int) -> Result<Self> {
        static OPENED: Mutex<Vec<Gpu>, DRIVER> = Mutex::new(Vec::new());
        let mut opened = OPENED.lock();
        if let Some(gpu) = opened.iter().find(|gpu| gpu.device == device) {
            return Ok(*gpu);
        }
        // SAFETY: the call writes one handle.
        let context = unsafe { fetch!(driver, cuDevicePrimaryCtxRetain(_, device)) }?;
        let gpu = Self { driver, id: DeviceId(context as usize), device };
        opened.push(gpu);
        Ok(gpu)
    }

    /// The GPU of a context that the driver has named.
    pub(crate) fn of_context(driver: &'static Driver, id: DeviceId) -> Result<Self> {
        let unknown = Self { driver, id, device: 0 };
        let _current = unknown.enter()?;
        // SAFETY: the call writes one integer.
        Ok(Self { device: unsafe { fetch!(driver, cuCtxGetDevice(_)) }?, ..unknown })
    }

    /// Keeps the GPU's primary context if the program uses it. The program's last release would
    /// otherwise destroy the streams and the memory that the library has there.
    pub(crate) fn retain_if_primary(&self) -> Result<()> {
        let mut is_active = 0;
        // SAFETY: the call writes the two integers.
        unsafe { self.driver.cuDevicePrimaryCtxGetState(self.device, &mut 0, &mut is_active) }
            .check()?;
        if is_active == 0 { Ok(()) } else { Self::primary(self.driver, self.device).map(drop) }
    }

    /// Makes the GPU current on this thread, for other CUDA code and for the default stream.
    pub fn select(&self) -> Result<()> {
        // SAFETY: the context is live.
        unsafe { self.driver.cuCtxSetCurrent(self.context()) }.check()
    }

    /// The product name.
    pub fn name(&self) -> Result<String> {
        name_of(self.driver, self.device)
    }

    /// The number of streaming multiprocessors.
    pub fn multiprocessors(&self) -> Result<usize> {
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        // SAFETY: the call writes one integer.
        let count = unsafe { fetch!(self.driver, cuDeviceGetAttribute(_, attribute, self.device)) };
        Ok(count? as usize)
    }

    /// The free and the total bytes of memory.
    pub fn free_and_total_bytes(&self) -> Result<(usize, usize)> {
        let _current = self.enter_beside_capture()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes the two integers.
        unsafe { self.driver.cuMemGetInfo_v2(&mut free, &mut total) }.check()?;
        Ok((free, total))
    }

    /// Waits for all work of this process on the GPU.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the call takes no argument.
        self.call(|it| unsafe { it.cuCtxSynchronize() })
    }

    pub(crate) fn context(&self) -> CUcontext {
        self.id.0 as CUcontext
    }

    /// Makes the context current until the guard is dropped.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Current> {
        // SAFETY: the call writes one handle.
        let pushed = unsafe { fetch!(self.driver, cuCtxGetCurrent(_)) }? != self.context();
        if pushed {
            // SAFETY: the context is live.
            unsafe { self.driver.cuCtxPushCurrent_v2(self.context()) }.check()?;
        }
        Ok(Current { driver: self.driver, pushed, capture_mode: None, _thread: PhantomData })
    }

    /// As `enter`, for calls such as allocation that would otherwise spoil a capture in progress.
    pub(crate) fn enter_beside_capture(&self) -> Result<Current> {
        let mut current = self.enter()?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: the call swaps one integer.
        let status = unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut mode) };
        current.capture_mode = status.is_ok().then_some(mode);
        Ok(current)
    }

    /// Makes one driver call with the context current.
    pub(crate) fn call(&self, call: impl FnOnce(&Driver) -> Status) -> Result<()> {
        self.enter().and_then(|_current| call(self.driver).check())
    }

    /// Runs the call that releases a resource.
    pub(crate) fn release(&self, call: impl FnOnce(&Driver) -> Status) {
        if let Ok(_current) = self.enter_beside_capture() {
            call(self.driver).ignore();
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Gpu({})", self.device)
    }
}

/// What names a GPU in every process, whatever `CUDA_VISIBLE_DEVICES` says.
pub(crate) fn uuid_of(driver: &Driver, device: c_int) -> Result<[u8; 16]> {
    // SAFETY: the call writes 16 bytes.
    unsafe { fetch!(driver, cuDeviceGetUuid_v2(_, device)) }
}

pub(crate) fn device_at(driver: &Driver, ordinal: usize) -> Result<c_int> {
    // SAFETY: the call writes one integer.
    unsafe { fetch!(driver, cuDeviceGet(_, ordinal as c_int)) }
}

fn name_of(driver: &Driver, device: c_int) -> Result<String> {
    let mut name = [0; 256];
    // SAFETY: the call writes at most 255 bytes.
    unsafe { driver.cuDeviceGetName(name.as_mut_ptr(), 255, device) }.check()?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

/// Puts the thread's CUDA state back when it is dropped.
pub(crate) struct Current {
    driver: &'static Driver,
    pushed: bool,
    capture_mode: Option<c_uint>,
    _thread: PhantomData<*const ()>,
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            // SAFETY: the call swaps one integer.
            unsafe { self.driver.cuThreadExchangeStreamCaptureMode(mode) }.ignore();
        }
        if self.pushed {
            // SAFETY: this pops what `enter` pushed on this thread.
            unsafe { self.driver.cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) }.ignore();
        }
    }
}
