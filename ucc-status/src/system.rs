//! What the kernel says about this process and others.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;

use rustix::process::{self, DumpableBehavior, Resource};
use ucc_base::host;
use ucc_base::process::Process;

/// A failed connection gives its descriptors back, so a process that has run out has a few free.
const SPARE_DESCRIPTORS: usize = 4;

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

pub(crate) fn descriptor_limit() -> u64 {
    process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(i32::MAX as u64)
}

/// This process's limit on descriptors, if it has reached it.
pub fn exhausted_descriptors() -> Option<u64> {
    let limit = descriptor_limit();
    // SAFETY: the call only reads a descriptor's flags.
    let is_free = |&fd: &u64| unsafe { libc::fcntl(fd as i32, libc::F_GETFD) } < 0;
    (0..limit).rev().filter(is_free).nth(SPARE_DESCRIPTORS).is_none().then_some(limit)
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
