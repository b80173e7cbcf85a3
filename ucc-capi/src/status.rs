//! The boundary: errors become statuses and log lines, and panics stop here.

use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ucc::internals::logging;
use ucc::{Error, ErrorKind, Result};

use crate::abi::*;

pub static IS_LOG_SET_UP: AtomicBool = AtomicBool::new(false);

/// Runs the body of an exported function, and logs its error.
#[inline(always)]
pub fn guard(function: &str, body: impl FnOnce() -> Result<ucc_status_t>) -> ucc_status_t {
    let outcome = || body().unwrap_or_else(|error| report(function, &error));
    // The panic hook has printed the cause.
    catch_unwind(AssertUnwindSafe(outcome)).unwrap_or(UCC_ERR_NO_MESSAGE)
}

/// Logs an error, and gives its status.
#[cold]
pub fn report(function: &str, error: &Error) -> ucc_status_t {
    // A call can fail before any library has set up the log. The default settings are valid.
    if log::max_level() == log::LevelFilter::Off && !IS_LOG_SET_UP.load(Relaxed) {
        let _ = ucc::Config::default().init_logging();
    }
    logging::emit!(Error, "{function}: {error}");
    match error.kind() {
        ErrorKind::InvalidArgument | ErrorKind::Config | ErrorKind::Mismatch => {
            UCC_ERR_INVALID_PARAM
        }
        ErrorKind::NotSupported => UCC_ERR_NOT_SUPPORTED,
        ErrorKind::NoResource => UCC_ERR_NO_RESOURCE,
        ErrorKind::TimedOut | ErrorKind::Deadlock => UCC_ERR_TIMED_OUT,
        ErrorKind::PeerLost | ErrorKind::Transport => UCC_ERR_IO_ERROR,
        _ => UCC_ERR_NO_MESSAGE,
    }
}

#[cold]
pub fn invalid(message: impl Into<String>) -> Error {
    Error::invalid(message)
}

#[cold]
pub fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::NotSupported, message)
}

/// Refuses a null pointer by its name.
#[inline(always)]
pub fn required<T>(pointer: *const T, name: &str) -> Result<NonNull<T>> {
    #[cold]
    fn missing(name: &str) -> Error {
        invalid(format!("{name} is NULL"))
    }
    NonNull::new(pointer.cast_mut()).ok_or_else(|| missing(name))
}

/// The `T` behind a handle.
///
/// # Safety
/// The handle is null, or that of a `T` which outlives the result.
#[inline(always)]
pub unsafe fn behind<'a, T>(handle: *mut impl Sized, name: &str) -> Result<&'a T> {
    let object = required(handle, name)?.cast();
    // SAFETY: the caller's contract.
    Ok(unsafe { object.as_ref() })
}

/// Gives `object` to the client as a handle.
///
/// # Safety
/// `handle` can be written.
pub unsafe fn hand_out<T, H>(object: T, handle: NonNull<*mut H>) -> ucc_status_t {
    // SAFETY: the caller's contract.
    unsafe { handle.write(Box::into_raw(Box::new(object)).cast()) };
    UCC_OK
}

/// Frees the `T` behind a handle, unless it is null.
///
/// # Safety
/// The handle came from [`hand_out`] with a `T`, and is not used again.
pub unsafe fn take_back<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: the caller's contract.
        drop(unsafe { Box::from_raw(handle) });
    }
}

/// Describes any status, in text that lives for ever.
#[unsafe(no_mangle)]
pub extern "C" fn ucc_status_string(status: ucc_status_t) -> *const c_char {
    let text = match status {
        UCC_OK => c"Success",
        UCC_INPROGRESS => c"In progress",
        UCC_OPERATION_INITIALIZED => c"Not posted yet",
        UCC_ERR_NOT_SUPPORTED => c"Not supported",
        UCC_ERR_NOT_IMPLEMENTED => c"Not implemented",
        UCC_ERR_INVALID_PARAM => c"Invalid parameter",
        UCC_ERR_NO_MEMORY => c"Out of memory",
        UCC_ERR_NO_RESOURCE => c"Out of resources",
        UCC_ERR_NO_MESSAGE => c"Aborted, or an internal error",
        UCC_ERR_NOT_FOUND => c"Not found",
        UCC_ERR_TIMED_OUT => c"Timed out",
        UCC_ERR_IO_ERROR => c"A rank or a transport has failed",
        _ => c"Unknown status",
    };
    text.as_ptr()
}
