//! Finds the library, once for the process.

use std::error::Error;
use std::ffi::{CStr, OsStr};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};

use crate::{Functions, ucs_status_t};

const SONAME: &str = "libucp.so.0";

/// The oldest release whose peer-failure mode can be relied on.
pub const OLDEST_VERSION: [u32; 2] = [1, 13];

/// UCP, loaded. It is never unloaded, because it patches the C library and starts a thread.
#[non_exhaustive]
pub struct Library {
    /// Its functions.
    pub functions: Functions,
    /// Major, minor and release.
    pub version: [u32; 3],
    /// The file that it came from.
    pub path: PathBuf,
}

impl Library {
    /// UCX's words for a status.
    pub fn describe(&self, status: ucs_status_t) -> String {
        // SAFETY: UCX returns a static string for any value.
        let text = unsafe { CStr::from_ptr((self.functions.ucs_status_string)(status)) };
        text.to_string_lossy().into_owned()
    }
}

/// Returns the copy of UCP that the process has already, since two copies would share their
/// dependencies by name. Failing that it loads `path`, or the one on the loader's search path.
pub fn load(path: Option<&Path>) -> Result<&'static Library, String> {
    static LOADED: Mutex<Option<&'static Library>> = Mutex::new(None);
    let mut loaded = LOADED.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    if let Some(library) = *loaded {
        return Ok(library);
    }
    let path = path.unwrap_or(Path::new(SONAME));
    // SAFETY: this loads nothing.
    let present = unsafe { Handle::open(Some(SONAME), RTLD_NOW | libc::RTLD_NOLOAD) };
    let handle = present.or_else(|_| open(path)).map_err(|error| match error.source() {
        Some(cause) => cause.to_string(),
        None => error.to_string(),
    })?;
    let handle = Box::leak(Box::new(handle));
    // SAFETY: a library with all these names is UCP, and it has just been leaked.
    let functions = unsafe { Functions::find(handle) }.map_err(|missing| {
        let [major, minor] = OLDEST_VERSION;
        format!("{} is not UCX {major}.{minor} or later: it has no {missing}", path.display())
    })?;
    let [mut major, mut minor, mut release] = [0; 3];
    // SAFETY: the call writes three integers.
    unsafe { (functions.ucp_get_version)(&mut major, &mut minor, &mut release) };
    let path = file_of(&functions).unwrap_or_else(|| path.to_owned());
    if [major, minor] < OLDEST_VERSION {
        let (path, [oldest_major, oldest_minor]) = (path.display(), OLDEST_VERSION);
        return Err(format!(
            "{path} is UCX {major}.{minor}, and {oldest_major}.{oldest_minor} or later is needed"
        ));
    }
    let library = Library { functions, version: [major, minor, release], path };
    Ok(loaded.insert(Box::leak(Box::new(library))))
}

/// As it loads, UCX takes over the signals of faults and SIGHUP. The program gets them back,
/// unless the user has asked for UCX's handlers.
fn open(path: &Path) -> Result<Handle, libloading::Error> {
    let is_wanted = ["UCX_HANDLE_ERRORS", "UCX_ERROR_SIGNALS", "UCX_DEBUG_SIGNO"]
        .iter()
        .any(|name| std::env::var_os(name).is_some());
    let signals = [libc::SIGILL, libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGHUP];
    let actions = signals.map(|signal| {
        let mut action = MaybeUninit::zeroed();
        // SAFETY: the call writes one structure.
        unsafe { libc::sigaction(signal, null(), action.as_mut_ptr()) };
        (signal, action)
    });
    // SAFETY: the library's initialisers are trusted as the rest of it is.
    let handle = unsafe { Handle::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    for (signal, action) in actions.iter().filter(|_| !is_wanted) {
        // SAFETY: it is the action that the program had.
        unsafe { libc::sigaction(*signal, action.as_ptr(), null_mut()) };
    }
    handle
}

fn file_of(functions: &Functions) -> Option<PathBuf> {
    let mut place = MaybeUninit::uninit();
    // SAFETY: the call only compares the address, and writes one structure.
    let found = unsafe { libc::dladdr(functions.ucp_get_version as *const _, place.as_mut_ptr()) };
    // SAFETY: on success it is filled, with a name that lives as long as the library.
    let name = (found != 0).then(|| unsafe { CStr::from_ptr(place.assume_init().dli_fname) })?;
    Some(OsStr::from_bytes(name.to_bytes()).into())
}
