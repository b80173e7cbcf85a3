//! Facts about the machine and process that a rank runs in.

mod launcher;
mod quota;

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Once, OnceLock};
use std::time::Duration;

pub use launcher::{launcher_pid, launchers_library};
pub use quota::{CpuQuota, CpuQuotas, cpu_quotas};

/// A set of up to 1,024 cores.
pub type CoreSet = [u64; 16];

/// A hash that every rank computes alike: SipHash-1-3 with a key of zeros. The standard hasher may
/// differ between compilers.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = siphasher::sip::SipHasher13::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A number that no other context or team has, even in a forked process.
pub fn unique_token() -> u64 {
    RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
}

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A number that differs in every child forked from now on, and costs no system call to read.
pub fn watch_forks() -> u32 {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    static REGISTRATION: Once = Once::new();
    // SAFETY: the handler only changes an atomic.
    REGISTRATION.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    forks()
}

/// The present value of [`watch_forks`].
#[inline(always)]
pub fn forks() -> u32 {
    FORKS.load(Relaxed)
}

/// Tells running kernels apart.
pub fn machine_id() -> u64 {
    let read = |path| std::fs::read(path).ok();
    digest(read("/proc/sys/kernel/random/boot_id").or_else(|| read("/etc/hostname")))
}

/// Tells apart the groups of processes that can see each other. Containers count as nodes.
pub fn node_id() -> u64 {
    let compute = || {
        let namespace = || std::fs::metadata("/proc/self/ns/pid").map(|file| file.ino()).ok();
        digest((machine_id(), if_steady(namespace)))
    };
    static FIRST: OnceLock<(u32, u64)> = OnceLock::new();
    let &(process, id) = FIRST.get_or_init(|| (std::process::id(), compute()));
    // A forked child may be in another namespace.
    if process == std::process::id() { id } else { compute() }
}

/// An inode that two looks agree on. Before July 2025, gVisor made up a new one for each.
fn if_steady(mut look: impl FnMut() -> Option<u64>) -> Option<u64> {
    look().filter(|&first| look() == Some(first))
}

/// The cores that this thread may run on.
pub fn allowed_cores() -> CoreSet {
    let mut cores = CoreSet::default();
    // SAFETY: the kernel writes at most the given number of bytes.
    let failed =
        unsafe { libc::sched_getaffinity(0, size_of::<CoreSet>(), cores.as_mut_ptr().cast()) };
    if failed == 0 { cores } else { [u64::MAX; 16] }
}

/// Who holds the other end of a Unix socket.
pub fn socket_peer(socket: std::os::fd::RawFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (value, mut length) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `value` has room for `length` bytes, and a wrong descriptor only fails the call.
    let status = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut length)
    };
    (status == 0 && peer.pid >= 0).then_some(peer)
}

/// The limit on a file's size (`ulimit -f`). Growing one past it kills the process with a signal.
pub fn max_file_bytes() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// The size of a core's private cache (L2).
pub fn private_cache_bytes() -> usize {
    static BYTES: OnceLock<usize> = OnceLock::new();
    *BYTES.get_or_init(|| cache_bytes(2).unwrap_or(512 << 10).clamp(256 << 10, 4 << 20))
}

/// The size of the cache that a core shares with its neighbours (L3).
pub fn shared_cache_bytes() -> usize {
    static BYTES: OnceLock<usize> = OnceLock::new();
    *BYTES.get_or_init(|| cache_bytes(3).unwrap_or(32 << 20))
}

fn cache_bytes(level: usize) -> Option<usize> {
    let path = format!("/sys/devices/system/cpu/cpu0/cache/index{level}/size");
    let kib: usize = std::fs::read_to_string(path).ok()?.trim().strip_suffix('K')?.parse().ok()?;
    Some(kib << 10)
}

/// A clock that moves in steps of a few milliseconds and costs a few nanoseconds.
#[inline]
pub fn coarse_clock() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

#[test]
fn digests_are_the_same_in_every_build() {
    assert_eq!(
        [digest("ucc"), digest([1u64, 2]), digest((7usize, Some(&b"x"[..])))],
        [0x7817a2bc73eec7e, 0x6f77229684637857, 0x49770ead0df05f7]
    );
}

#[test]
fn an_inode_that_changes_between_looks_is_left_out() {
    let mut inodes = 124..;
    assert_eq!([if_steady(|| inodes.next()), if_steady(|| Some(7))], [None, Some(7)]);
}
