//! Who may read this process's memory. Yama's default allows that only to its ancestors, and to one
//! more process with its descendants. A kernel without Yama refuses to name one, and needs none.

use std::sync::OnceLock;

use crate::{host, logging};

/// Libraries that admit every process where Yama is active: Open MPI's and UCX's.
const ADMIT_ALL: [&str; 2] = ["/libopen-pal.", "/libuct_cma."];

/// Admits the launcher and its descendants, unless the program's MPI has made its own choice.
pub fn admit_launcher() {
    if let Some(pid) = launcher() {
        logging::emit!(Debug, "process {pid} and its descendants may read this one's memory");
        admit(pid);
    }
}

/// Runs what may start UCX, and narrows its choice to the launcher, which its own copies need.
pub fn narrow_after<T>(start: impl FnOnce() -> T) -> T {
    let (launcher, started) = (launcher(), start());
    launcher.filter(|_| may_admit_all()).into_iter().for_each(admit);
    started
}

/// The kernel keeps only the last choice, and the copies of an MPI that was there first could fail
/// with a narrower one.
fn launcher() -> Option<u32> {
    static LAUNCHER: OnceLock<Option<u32>> = OnceLock::new();
    *LAUNCHER.get_or_init(|| host::launcher_pid().filter(|_| !may_admit_all()))
}

fn may_admit_all() -> bool {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    read("/proc/sys/kernel/yama/ptrace_scope").trim() == "1" && {
        let libraries = read("/proc/self/maps");
        ADMIT_ALL.iter().any(|name| libraries.contains(name))
    }
}

fn admit(pid: u32) {
    // SAFETY: takes no pointer.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(pid), 0u64, 0u64, 0u64) };
}
