//! Takes leave of the launcher when the process exits. A launcher ends the job if a client of its
//! service goes without that.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// With the process that owes it, which its forked children do not.
static FAREWELL: OnceLock<(u32, fn(bool))> = OnceLock::new();
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// `farewell` is told whether the last meeting has failed.
pub(super) fn at_exit(farewell: fn(bool)) {
    extern "C" fn on_exit() {
        if let Some(&(process, farewell)) = FAREWELL.get()
            && process == std::process::id()
        {
            farewell(HAS_FAILED.load(Relaxed));
        }
    }
    if FAREWELL.set((std::process::id(), farewell)).is_ok() {
        // SAFETY: the function is sound at any time.
        unsafe { libc::atexit(on_exit) };
    }
}

pub(in crate::bootstrap) fn note_meeting(has_failed: bool) {
    HAS_FAILED.store(has_failed, Relaxed);
}
