//! Libraries that the program has loaded, whether or not their symbols are global.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::NonNull;

/// A shared library, which stays loaded from here on.
pub struct LoadedLibrary {
    handle: NonNull<c_void>,
    path: CString,
}

// SAFETY: the loader's functions are thread-safe.
unsafe impl Send for LoadedLibrary {}
// SAFETY: as above.
unsafe impl Sync for LoadedLibrary {}

impl LoadedLibrary {
    /// The library that holds this code or variable. The program itself is none.
    pub fn around(address: NonNull<c_void>) -> Option<Self> {
        // SAFETY: the loader only compares the address, and names the file in a C string.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            let is_found = libc::dladdr(address.as_ptr(), &mut found) != 0;
            Self::named(is_found.then(|| CStr::from_ptr(found.dli_fname))?.into())
        }
    }

    fn named(path: CString) -> Option<Self> {
        // SAFETY: it loads nothing.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        Some(Self { handle: NonNull::new(handle)?, path })
    }

    /// The MPI that the first user of one has got. Python, for one, keeps its symbols local.
    pub fn of_mpi() -> Option<Self> {
        unsafe extern "C" fn note(
            it: *mut libc::dl_phdr_info,
            _: usize,
            paths: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader names each library, and passes the list on.
            unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*it).dlpi_name).into()) };
            0
        }
        let mut paths: Vec<CString> = Vec::new();
        // SAFETY: `note` gets the list that it expects.
        unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
        // The first has no name, and stands for all global symbols.
        Self::around(
            paths.into_iter().find_map(|path| Self::named(path)?.symbol("PMPI_Initialized"))?,
        )
    }

    /// Its file.
    pub fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(self.path.to_bytes()))
    }

    /// A symbol of this library, or of one that it needs.
    pub fn symbol(&self, name: &str) -> Option<NonNull<c_void>> {
        find(self.handle.as_ptr(), name)
    }

    /// As [`symbol`](Self::symbol), for a variable, which the program may have taken over.
    pub fn variable(&self, name: &str) -> Option<NonNull<c_void>> {
        find(libc::RTLD_DEFAULT, name).or_else(|| self.symbol(name))
    }

    /// A global symbol, among the libraries that follow the one with this code.
    pub fn next_symbol(name: &str) -> Option<NonNull<c_void>> {
        find(libc::RTLD_NEXT, name)
    }
}

fn find(scope: *mut c_void, name: &str) -> Option<NonNull<c_void>> {
    // SAFETY: the scope is a handle that is never closed, or one of the loader's constants.
    NonNull::new(unsafe { libc::dlsym(scope, CString::new(name).ok()?.as_ptr()) })
}
