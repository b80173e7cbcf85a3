//! Watching and disturbing the stand-in that this process has loaded.
//!
//! A test links its own, unused copy of the driver's code, so these go through `libcuda.so`.

use crate::driver::LEAKABLE;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::{fs, io, mem};

fn symbol(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: both names are C strings, and the library is never closed.
    let found = unsafe {
        let library = libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW);
        (!library.is_null()).then(|| libc::dlsym(library, name.as_ptr()))
    };
    found.filter(|symbol| !symbol.is_null())
}

/// Every control entry point takes a name and two numbers.
fn control(entry: &CStr, name: &str, a: u64, b: u64) -> u64 {
    let entry = symbol(entry).expect("this process does not run on the stand-in CUDA driver");
    let name = CString::new(name).expect("a name without NUL");
    // SAFETY: the signature is that of the control entry points in driver/calls.rs.
    let entry: extern "C" fn(*const c_char, u64, u64) -> u64 = unsafe { mem::transmute(entry) };
    entry(name.as_ptr(), a, b)
}

/// Whether `libcuda.so` is the stand-in. The other functions panic if it is not.
pub fn is_active() -> bool {
    symbol(c"fake_cuda_marker").is_some()
}

/// How often this process has called `name`, written without a suffix such as `_v2`.
///
/// There are also `"calls"`, `"submissions"` (calls that queue work on a stream), `"contexts"`
/// (ever created), `"device bytes"` (in use now, with what peers keep alive), `"peak device
/// bytes"`, `"imported bytes"`, `"stream writes"`, `"stream waits"`, `"hinted copies"`, `"peer bytes from N"` (copied
/// from GPU `N` to another), and one name for each kind of object that [`leaks`] lists.
pub fn count(name: &str) -> u64 {
    control(c"fake_cuda_count", name, 0, 0)
}

/// As [`count`], for the calls of this thread alone.
pub fn thread_count(name: &str) -> u64 {
    control(c"fake_cuda_count", name, 1, 0)
}

/// The kinds of driver objects that are alive in this process, each with its number.
pub fn leaks() -> Vec<(&'static str, u64)> {
    LEAKABLE.iter().map(|&(kind, _)| (kind, count(kind))).filter(|&(_, n)| n > 0).collect()
}

/// Makes the `nth` call of `name` from now (1 is the next) return `code`.
pub fn fail(name: &str, nth: u64, code: u32) {
    control(c"fake_cuda_fail", name, nth, code.into());
}

/// Makes the GPU fault when it reaches this process's next submission. The error is sticky.
pub fn fault_gpu() {
    fail("gpu", 1, 700);
}

/// The counters of each process that has exited under [`crate::FakeCuda::report_to`].
/// Counters that stayed at 0 are absent.
pub fn read_reports(folder: &Path) -> io::Result<Vec<BTreeMap<String, u64>>> {
    let parse = |line: &str| {
        let (name, value) = line.split_once('=')?;
        Some((name.to_owned(), value.parse().ok()?))
    };
    let mut reports = Vec::new();
    for file in fs::read_dir(folder)? {
        let path = file?.path();
        if path.extension().is_some_and(|extension| extension == "cuda-counters") {
            reports.push(fs::read_to_string(path)?.lines().filter_map(parse).collect());
        }
    }
    Ok(reports)
}
