//! What the kernel says about this process and others.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use rustix::process::{self, DumpableBehavior};
use ucc_base::host;
use ucc_base::process::Process;

/// The clock of all records, in milliseconds.
#[inline]
pub fn clock() -> u64 {
    let now = host::coarse_clock();
    now.as_secs() * 1000 + u64::from(now.subsec_millis())
}

fn namespace(kind: &str) -> Option<u64> {
    std::fs::metadata(format!("/proc/self/ns/{kind}")).map(|file| file.ino()).ok()
}

/// Equal for processes that share a loopback device.
pub fn network_id() -> u64 {
    host::digest((host::machine_id(), namespace("net")))
}

/// Equal for processes on `node` that may open each other's descriptors.
pub fn access_id(node: u64) -> u64 {
    let is_open = process::dumpable_behavior() == Ok(DumpableBehavior::Dumpable);
    let own = (!is_open).then(std::process::id);
    host::digest((node, namespace("user"), process::geteuid().as_raw(), own))
}

/// How many processes the kernel has killed for lack of memory, on the machine or in a cgroup.
pub(crate) fn memory_kills() -> Option<u64> {
    // It is read during calls, which allocate nothing. The line comes in the first page or two.
    let (mut bytes, mut file) = ([0; 16 << 10], File::open("/proc/vmstat").ok()?);
    let first = file.read(&mut bytes).ok()?;
    let length = first + file.read(&mut bytes[first..]).ok()?;
    let text = str::from_utf8(&bytes[..length]).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill "))?.parse().ok()
}

pub(crate) fn has_ended(pid: u32) -> bool {
    Process::new(pid).has_ended()
}
