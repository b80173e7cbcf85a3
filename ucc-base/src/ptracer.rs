//! Who may read this process's memory. Yama's default allows that only to its ancestors, and to one
//! more process with its descendants. A kernel without Yama refuses to name one, and needs none.

use std::sync::OnceLock;

use crate::{host, logging};

/// Libraries that admit every process where Yama is active: Open MPI's and UCX's.
const ADMIT_ALL: [&str; 2] = ["/libopen-pal.", "/libuct_cma."];

static ADMITTED: OnceLock<Option<u32>> = OnceLock::new();

/// Admits the launcher and its descendants, unless the program's MPI has made its own choice.
pub fn admit_launcher() {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    // The kernel keeps only the last choice, and MPI's copies would fail with a narrower one.
    let is_taken = || {
        read("/proc/sys/kernel/yama/ptrace_scope").trim() == "1" && {
            let libraries = read("/proc/self/maps");
            ADMIT_ALL.iter().any(|name| libraries.contains(name))
        }
    };
    if let Some(pid) = ADMITTED.get_or_init(|| host::launcher_pid().filter(|_| !is_taken())) {
        logging::emit!(Debug, "process {pid} and its descendants may read this one's memory");
        restore();
    }
}

/// Repeats that choice, if it was made. UCX admits every process whenever it starts.
pub fn restore() {
    if let Some(&Some(pid)) = ADMITTED.get() {
        // SAFETY: takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(pid), 0u64, 0u64, 0u64) };
    }
}
