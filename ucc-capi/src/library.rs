//! The library handle and its version.

use std::ffi::{c_char, c_uint};
use std::path::Path;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use ucc::internals::logging;

use crate::abi::*;
use crate::config::{Settings, optional};
use crate::policy::offered_collectives;
use crate::status::{
    IS_LOG_SET_UP, behind, guard, hand_out, invalid, required, take_back, unsupported,
};

const ALL_REDUCTIONS: u64 = ((1 << UCC_OP_LAST) - 1) & !(1 << UCC_OP_MAXLOC | 1 << UCC_OP_MINLOC);

pub struct Library {
    pub settings: Settings,
    thread_mode: ucc_thread_mode_t,
}

/// UCC takes a wish for synchronous collectives and does not meet it, so programs rely on the first.
pub fn note_sync_type(wish: Option<ucc_coll_sync_type_t>) {
    static WARNING: Once = Once::new();
    if wish == Some(UCC_SYNC_COLLECTIVES) {
        WARNING.call_once(|| {
            logging::emit!(
                Warn,
                "UCC_SYNC_COLLECTIVES has no effect: a call may end before all ranks have made it"
            );
        });
    }
}

/// Reads the settings again for a context, with the library's prefix and modified values. filename,
/// if that file exists, takes the place of the library's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_context_config_read(
    lib: ucc_lib_h,
    filename: *const c_char,
    config: *mut ucc_context_config_h,
) -> ucc_status_t {
    guard("ucc_context_config_read", || {
        let handle = required(config, "config")?;
        // SAFETY: the C contract.
        let (library, file) = unsafe { (behind::<Library>(lib, "lib")?, optional(filename)) };
        let settings = library.settings.read_again(file.map(Path::new))?;
        // SAFETY: the C contract.
        Ok(unsafe { hand_out(settings, handle) })
    })
}

/// Gives the release of UCC whose interface this is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_get_version(
    major: *mut c_uint,
    minor: *mut c_uint,
    release: *mut c_uint,
) {
    for (place, number) in [(major, UCC_API_MAJOR), (minor, UCC_API_MINOR), (release, 0)] {
        if !place.is_null() {
            // SAFETY: the C contract.
            unsafe { place.write(number) };
        }
    }
}

/// Gives UCC_VERSION_STRING, as the library was built.
#[unsafe(no_mangle)]
pub extern "C" fn ucc_get_version_string() -> *const c_char {
    UCC_VERSION_STRING.as_ptr()
}

/// Does the work of ucc_init, for a client that was built for this version of the interface.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_init_version(
    api_major: c_uint,
    api_minor: c_uint,
    params: *const ucc_lib_params_t,
    config: ucc_lib_config_h,
    lib: *mut ucc_lib_h,
) -> ucc_status_t {
    guard("ucc_init", || {
        let handle = required(lib, "lib")?;
        required(params, "params")?;
        let difference = || {
            format!(
                "the program is built for UCC {api_major}.{api_minor}, but this library has the \
                 interface of {UCC_API_MAJOR}.{UCC_API_MINOR}"
            )
        };
        if api_major != UCC_API_MAJOR {
            return Err(unsupported(difference()));
        }
        // SAFETY: the C contract.
        let (settings, thread_mode, sync_type) = unsafe {
            (
                config.cast::<Settings>().as_ref(),
                given!(params.thread_mode, UCC_LIB_PARAM_FIELD_THREAD_MODE),
                given!(params.sync_type, UCC_LIB_PARAM_FIELD_SYNC_TYPE),
            )
        };
        let thread_mode = thread_mode.unwrap_or(UCC_THREAD_SINGLE);
        if thread_mode > UCC_THREAD_MULTIPLE {
            return Err(invalid(format!("{thread_mode} is no thread mode")));
        }
        let settings = settings.cloned().map_or_else(|| Settings::read(None, None), Ok)?;
        settings.config.init_logging()?;
        IS_LOG_SET_UP.store(true, Relaxed);
        logging::emit!(Info, "ucc-rs {} serves UCC's interface", env!("CARGO_PKG_VERSION"));
        if api_minor > UCC_API_MINOR {
            logging::emit!(Warn, "{}, and ignores newer fields and flags", difference());
        }
        note_sync_type(sync_type);
        // SAFETY: the C contract.
        Ok(unsafe { hand_out(Library { settings, thread_mode }, handle) })
    })
}

/// Fills the attributes that attr's mask names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_lib_get_attr(
    lib: ucc_lib_h,
    attr: *mut ucc_lib_attr_t,
) -> ucc_status_t {
    guard("ucc_lib_get_attr", || {
        required(attr, "attr")?;
        // SAFETY: the C contract.
        let library: &Library = unsafe { behind(lib, "lib") }?;
        // SAFETY: the C contract.
        unsafe {
            fill!(attr,
                UCC_LIB_ATTR_FIELD_THREAD_MODE => thread_mode = library.thread_mode,
                UCC_LIB_ATTR_FIELD_COLL_TYPES => coll_types = offered_collectives(&library.settings),
                UCC_LIB_ATTR_FIELD_REDUCTION_TYPES => reduction_types = ALL_REDUCTIONS,
                UCC_LIB_ATTR_FIELD_SYNC_TYPE => sync_type = UCC_NO_SYNC_COLLECTIVES,
            );
        }
        Ok(UCC_OK)
    })
}

/// Frees a library. Its contexts do not depend on it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_finalize(lib: ucc_lib_h) -> ucc_status_t {
    guard("ucc_finalize", || {
        required(lib, "lib")?;
        // SAFETY: the C contract.
        unsafe { take_back(lib.cast::<Library>()) };
        Ok(UCC_OK)
    })
}
