//! `CUresult` values, each with the broken rule that led to it.

use super::abi::Out;
use std::ffi::{CStr, c_char};

macro_rules! codes {
    ($($variant:ident = $value:literal, $name:literal, $text:literal;)*) => {
        #[derive(Clone, Copy)]
        pub enum Code { $($variant = $value),* }

        const TEXTS: &[(Code, &CStr, &CStr)] = &[$((Code::$variant, $name, $text)),*];
    };
}

codes! {
    Success = 0, c"CUDA_SUCCESS", c"no error";
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"initialization error";
    Deinitialized = 4, c"CUDA_ERROR_DEINITIALIZED", c"driver shutting down";
    StubLibrary = 34, c"CUDA_ERROR_STUB_LIBRARY", c"the driver is a stub library";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE", c"invalid kernel image";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context";
    MapFailed = 205, c"CUDA_ERROR_MAP_FAILED", c"mapping failed";
    AlreadyMapped = 208, c"CUDA_ERROR_ALREADY_MAPPED", c"resource already mapped";
    EccUncorrectable = 214, c"CUDA_ERROR_ECC_UNCORRECTABLE", c"uncorrectable ECC error";
    PeerAccessUnsupported = 217, c"CUDA_ERROR_PEER_ACCESS_UNSUPPORTED", c"no peer access between these devices";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"PTX compilation failed";
    UnsupportedPtxVersion = 222, c"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", c"the PTX is newer than the driver";
    OperatingSystem = 304, c"CUDA_ERROR_OPERATING_SYSTEM", c"a system call failed";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"not possible in the present state";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"named symbol not found";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"device not ready";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal memory access was encountered";
    PeerAccessAlreadyEnabled = 704, c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", c"peer access is already enabled";
    PeerAccessNotEnabled = 705, c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED", c"peer access is not enabled";
    ContextIsDestroyed = 709, c"CUDA_ERROR_CONTEXT_IS_DESTROYED", c"context is destroyed";
    HostMemoryAlreadyRegistered = 712, c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED", c"the range is already registered";
    HostMemoryNotRegistered = 713, c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED", c"the range is not registered";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"misaligned address";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"unspecified launch failure";
    NotPermitted = 800, c"CUDA_ERROR_NOT_PERMITTED", c"operation not permitted";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"operation not supported";
    StreamCaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"not permitted during capture";
    StreamCaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"an earlier error ended the capture";
    StreamCaptureMerge = 902, c"CUDA_ERROR_STREAM_CAPTURE_MERGE", c"two captures would merge";
    StreamCaptureUnmatched = 903, c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED", c"the capture began on another stream";
    StreamCaptureUnjoined = 904, c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED", c"the capture has unjoined work";
    StreamCaptureIsolation = 905, c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION", c"a dependency crosses the capture";
    StreamCaptureImplicit = 906, c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", c"the legacy stream would join a capture";
    CapturedEvent = 907, c"CUDA_ERROR_CAPTURED_EVENT", c"the event was recorded in a capture";
    StreamCaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", c"another thread began the capture";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN", c"unknown error";
}

pub struct Error {
    pub code: u32,
    pub why: &'static str,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl Code {
    pub fn because(self, why: &'static str) -> Error {
        Error { code: self as u32, why }
    }
}

pub fn ensure(rule_holds: bool, code: Code, otherwise: &'static str) -> Result {
    if rule_holds { Ok(()) } else { Err(code.because(otherwise)) }
}

/// [`ensure`] for the commonest error.
pub fn valid(rule_holds: bool, otherwise: &'static str) -> Result {
    ensure(rule_holds, Code::InvalidValue, otherwise)
}

pub fn invalid(why: &'static str) -> Error {
    Code::InvalidValue.because(why)
}

fn describe(code: u32, out: Out<*const c_char>, as_name: bool) -> u32 {
    let found = TEXTS.iter().find(|row| row.0 as u32 == code);
    let text = found.map(|&(_, name, text)| if as_name { name } else { text });
    out.set_optional(text.map_or(std::ptr::null(), CStr::as_ptr));
    text.map_or(Code::InvalidValue, |_| Code::Success) as u32
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, out: Out<*const c_char>) -> u32 {
    describe(code, out, true)
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, out: Out<*const c_char>) -> u32 {
    describe(code, out, false)
}
