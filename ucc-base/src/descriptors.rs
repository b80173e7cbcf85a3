//! This process's limit on open files.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::host;

/// A failed connection gives its descriptors back, so a process that has run out has a few free.
const SPARE_DESCRIPTORS: usize = 4;
/// By the time that a shortage is reported, many more connections may have failed.
const REMEMBERED_MS: u64 = 2000;

/// The soft limit (`ulimit -n`).
pub fn limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(i32::MAX as u64)
}

/// Raises the soft limit, where it must and may, to leave room for `count` more.
/// Returns the limit.
pub fn make_room_for(count: usize) -> usize {
    const USUAL_NEED: u64 = 512;
    let (mut limit, wanted) = (getrlimit(Resource::Nofile), count as u64 + USUAL_NEED);
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted.min(limit.maximum.unwrap_or(u64::MAX)));
        let _ = setrlimit(Resource::Nofile, limit);
    }
    limit.current.unwrap_or(u64::MAX) as usize
}

/// The limit, if the process has reached it now, or had when this was asked a moment ago.
pub fn exhausted() -> Option<u64> {
    static UNTIL_MS: AtomicU64 = AtomicU64::new(0);
    let (limit, now) = (limit(), host::coarse_clock().as_millis() as u64);
    // SAFETY: the call only reads a descriptor's flags.
    let is_free = |&fd: &u64| unsafe { libc::fcntl(fd as i32, libc::F_GETFD) } < 0;
    if (0..limit).rev().filter(is_free).nth(SPARE_DESCRIPTORS).is_none() {
        UNTIL_MS.store(now + REMEMBERED_MS, Relaxed);
    }
    (now < UNTIL_MS.load(Relaxed)).then_some(limit)
}
