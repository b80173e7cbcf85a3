//! What a driver call has returned.

use std::ffi::{CStr, c_char, c_int};

use cudarc::driver::sys;
use ucc_base::{Error, ErrorKind, Result, logging};

/// The outcome of a driver call.
#[must_use]
pub(crate) struct Status {
    pub code: c_int,
    pub call: &'static str,
    /// The driver's `cuGetErrorName`.
    pub get_name: Option<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>,
}

/// Our own code for a function that the driver does not have.
pub(crate) const MISSING: c_int = -1;
/// cudarc names it only under some of its version features.
pub(crate) const CALL_REQUIRES_NEWER_DRIVER: c_int = 36;

impl Status {
    pub fn is(&self, code: sys::CUresult) -> bool {
        self.code == code as c_int
    }

    pub fn is_ok(&self) -> bool {
        self.code == 0
    }

    /// Whether the driver cannot do what was asked. A library for forward compatibility has symbols
    /// that the older kernel driver below it cannot serve.
    pub fn is_unsupported(&self) -> bool {
        matches!(self.code, MISSING | CALL_REQUIRES_NEWER_DRIVER)
            || self.is(sys::CUresult::CUDA_ERROR_NOT_SUPPORTED)
    }

    /// Whether it reports a fault of the GPU, which any later call on that context may do.
    pub fn is_fault(&self) -> bool {
        // Uncorrectable ECC and NVLink errors, a contained error, an illegal address, a watchdog,
        // an assertion, a kernel's other exceptions, a client that MPS has ended, and an external
        // device's error.
        matches!(self.code, 214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_ok() { Ok(()) } else { Err(self.error()) }
    }

    /// For a query: whether the work is done.
    pub fn ready(self) -> Result<bool> {
        if self.is(sys::CUresult::CUDA_ERROR_NOT_READY) {
            return Ok(false);
        }
        self.check().map(|()| true)
    }

    /// For clean-up, which fails harmlessly once the device has faulted or the process is exiting.
    pub fn ignore(self) {
        if !self.is_ok() {
            logging::defer!(Debug, "{} failed with CUDA error {}", self.call, self.code);
        }
    }

    #[cold]
    fn error(self) -> Error {
        let Self { code, call, get_name } = self;
        if code == MISSING {
            return Error::new(ErrorKind::NotSupported, format!("the CUDA driver has no {call}"));
        }
        let kind = if self.is(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY) {
            ErrorKind::NoResource
        } else if self.is_unsupported() {
            ErrorKind::NotSupported
        } else {
            ErrorKind::Transport
        };
        let mut found = std::ptr::null();
        // SAFETY: the call writes one pointer.
        let is_named = get_name.is_some_and(|get_name| unsafe { get_name(code, &mut found) } == 0);
        let name = if is_named && !found.is_null() { found } else { c"an unknown error".as_ptr() };
        // SAFETY: both choices are static C strings.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        Error::new(kind, format!("{call} failed with {name} ({code})"))
    }
}
