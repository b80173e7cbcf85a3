//! Raw calls by exact name. This suite breaks the driver's rules on purpose, so nothing here checks
//! an argument: each call site answers for its own, and runs in a process that may crash.

use std::ffi::{CStr, CString, c_char};
use std::sync::LazyLock;

/// `CUipcMemHandle`.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct IpcHandle(pub [usize; 8]);

/// What can be passed in an integer register.
pub trait Argument {
    /// The register's content.
    fn word(self) -> usize;
}

macro_rules! integers {
    ($($type:ty),*) => {$(impl Argument for $type {
        fn word(self) -> usize { self as usize }
    })*};
}
integers!(usize, i32, u32, u8);

impl<T: ?Sized> Argument for &T {
    fn word(self) -> usize {
        std::ptr::from_ref(self).cast::<u8>() as usize
    }
}

impl<T: ?Sized> Argument for &mut T {
    fn word(self) -> usize {
        std::ptr::from_mut(self).cast::<u8>() as usize
    }
}

static LIBRARY: LazyLock<usize> = LazyLock::new(|| {
    // SAFETY: the name is a C string.
    unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW) as usize }
});

/// The address of a symbol of the driver.
pub fn symbol(name: &str) -> Option<usize> {
    if *LIBRARY == 0 {
        quit("no CUDA driver (libcuda.so.1) was found");
    }
    let name = CString::new(name).ok()?;
    // SAFETY: the library is open and the name is a C string.
    Some(unsafe { libc::dlsym(*LIBRARY as *mut _, name.as_ptr()) } as usize).filter(|&at| at != 0)
}

/// As [`symbol`], for one that every supported driver has.
pub fn required(name: &str) -> usize {
    symbol(name).unwrap_or_else(|| quit(&format!("the driver has no {name}")))
}

/// The exit status after a driver error that no case expected.
pub const DRIVER_ERROR: i32 = 4;

fn quit(why: &str) -> ! {
    eprintln!("cuda-contract: {why}");
    std::process::exit(DRIVER_ERROR)
}

/// Calls a function of up to 11 integers or pointers. On 64-bit Linux, spare ones do no harm.
///
/// # Safety
/// The arguments must suit the function.
pub unsafe fn invoke(function: usize, arguments: &[usize]) -> u32 {
    type W = usize;
    let mut all = [0; 11];
    all[..arguments.len()].copy_from_slice(arguments);
    let [a, b, c, d, e, f, g, h, i, j, k] = all;
    // SAFETY: the caller's promise.
    let function: extern "C" fn(W, W, W, W, W, W, W, W, W, W, W) -> u32 =
        unsafe { std::mem::transmute(function) };
    function(a, b, c, d, e, f, g, h, i, j, k)
}

/// Calls the driver and returns the `CUresult`.
#[macro_export]
macro_rules! code {
    ($name:ident($($argument:expr),*)) => {{
        static ADDRESS: std::sync::LazyLock<usize> =
            std::sync::LazyLock::new(|| $crate::driver::required(stringify!($name)));
        match [$($crate::driver::Argument::word($argument)),*] {
            // SAFETY: see the module.
            arguments => unsafe { $crate::driver::invoke(*ADDRESS, &arguments) },
        }
    }};
}

/// Calls the driver, and ends the process if that fails. A first argument `_` is a result, which
/// is returned.
#[macro_export]
macro_rules! cu {
    ($name:ident(_ $(, $argument:expr)*)) => {{
        let mut result = 0_usize;
        $crate::cu!($name(&mut result $(, $argument)*));
        result
    }};
    ($name:ident($($argument:expr),*)) => {
        $crate::driver::check(stringify!($name), $crate::code!($name($($argument),*)))
    };
}

/// Ends the process unless `code` is success.
pub fn check(call: &str, code: u32) {
    if code != 0 {
        let mut found: *const c_char = std::ptr::null();
        let mut name = c"an unknown error";
        if code!(cuGetErrorName(code, &mut found)) == 0 {
            // SAFETY: the driver has given a static C string.
            name = unsafe { CStr::from_ptr(found) };
        }
        quit(&format!("{call} failed with {} ({code})", name.to_string_lossy()));
    }
}

/// `cuIpcOpenMemHandle`, the one call that takes a struct by value: its code and the address.
pub fn ipc_open(handle: IpcHandle, flags: u32) -> (u32, usize) {
    type Open = extern "C" fn(&mut usize, IpcHandle, u32) -> u32;
    // SAFETY: this is its signature in cuda.h.
    let open: Open = unsafe { std::mem::transmute(required("cuIpcOpenMemHandle_v2")) };
    let mut address = 0;
    (open(&mut address, handle, flags), address)
}

/// The `CUresult` values that cases expect.
#[allow(missing_docs)]
pub mod codes {
    pub const SUCCESS: u32 = 0;
    pub const INVALID_VALUE: u32 = 1;
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const NOT_INITIALIZED: u32 = 3;
    pub const INVALID_DEVICE: u32 = 101;
    pub const INVALID_CONTEXT: u32 = 201;
    pub const ALREADY_MAPPED: u32 = 208;
    pub const PEER_ACCESS_UNSUPPORTED: u32 = 217;
    pub const UNSUPPORTED_PTX_VERSION: u32 = 222;
    pub const INVALID_HANDLE: u32 = 400;
    pub const NOT_FOUND: u32 = 500;
    pub const NOT_READY: u32 = 600;
    pub const ILLEGAL_ADDRESS: u32 = 700;
    pub const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
    pub const ALREADY_REGISTERED: u32 = 712;
    pub const NOT_REGISTERED: u32 = 713;
    pub const MISALIGNED_ADDRESS: u32 = 716;
    pub const NOT_SUPPORTED: u32 = 801;
    pub const CAPTURE_UNSUPPORTED: u32 = 900;
    pub const CAPTURE_INVALIDATED: u32 = 901;
    pub const CAPTURE_UNJOINED: u32 = 904;
    pub const CAPTURE_ISOLATION: u32 = 905;
}
