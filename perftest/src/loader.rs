//! Loads other libraries. They stay until the process ends, since their threads may outlive a run.

use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::error::{Error, Result};

/// The full path of a file, which the loader will not search for.
pub fn find(path: &Path) -> Result<PathBuf> {
    let missing = |error| Error::Refused(format!("cannot load {}: {error}", path.display()));
    path.canonicalize().map_err(missing)
}

/// Loads a library whose symbols no other can see, so that several may have the same names.
pub fn open(path: &Path) -> Result<&'static Library> {
    // SAFETY: the user has named this library as one to run.
    match unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Err(Error::Refused(format!("cannot load {}: {cause}", path.display())))
        }
    }
}

/// The address of a symbol, as a raw pointer or a pointer to an unsafe function.
pub fn symbol<T: Copy>(library: &'static Library, name: &str) -> Option<T> {
    // SAFETY: the library stays loaded, and any use of the pointer is unsafe itself.
    unsafe { library.get::<T>(name.as_bytes()) }.ok().map(|symbol| *symbol)
}

/// Declares `Functions`, a table of a library's C functions.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case, clippy::type_complexity, reason = "C's names and signatures")]
        #[derive(Clone, Copy)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// Looks them up. An error calls the library by `title`.
            pub fn of(
                library: &'static libloading::os::unix::Library,
                title: &str,
            ) -> $crate::error::Result<Self> {
                let lacks = |name| $crate::error::Error::Refused(format!("{title} has no {name}"));
                Ok(Self {
                    $($name: $crate::loader::symbol(library, stringify!($name))
                        .ok_or_else(|| lacks(stringify!($name)))?,)*
                })
            }
        }
    };
}
pub(crate) use functions;
