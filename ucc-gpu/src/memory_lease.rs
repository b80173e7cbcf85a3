//! The lease on an allocation that other processes map. Each mapping is one of its readers.
//!
//! A process that ends cannot count itself out, so each reader also writes its pid into a flag.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use rustc_hash::FxHashMap;
use ucc_base::Result;
use ucc_base::process::Process;

use crate::flags::{FlagPool, Flags, Reader};
use crate::hal::MappingRef;

/// With the header, two cache lines. Further readers are only counted.
const PIDS: usize = 29;

pub fn take(pool: &FlagPool) -> Result<Flags> {
    pool.take(PIDS)
}

pub struct MappingReader {
    lease: Reader,
    pid: u32,
    index: Option<usize>,
}

impl MappingReader {
    /// `None` if the lease is revoked.
    pub fn new(lease: &Flags) -> Option<Self> {
        let (lease, pid) = (lease.add_reader()?, std::process::id());
        let index = (0..lease.len()).find(|&index| replace(lease.get(index), 0, pid));
        Some(Self { lease, pid, index })
    }
}

impl MappingRef for MappingReader {
    fn is_dead(&self) -> bool {
        self.lease.is_revoked() || self.lease.is_orphaned()
    }
}

impl Drop for MappingReader {
    fn drop(&mut self) {
        if let Some(index) = self.index {
            replace(self.lease.get(index), self.pid, 0);
        }
    }
}

/// Counts out the readers whose processes have ended, and their mappings with them.
pub fn forget_ended_readers<'a>(leases: impl Iterator<Item = &'a Flags>) {
    let mut has_ended = FxHashMap::default();
    for lease in leases.filter(|lease| lease.has_readers()) {
        for flag in (0..PIDS).map(|index| lease.get(index)) {
            let pid = flag.load(SeqCst);
            if pid != 0
                && *has_ended.entry(pid).or_insert_with(|| Process::new(pid).has_ended())
                && replace(flag, pid, 0)
            {
                lease.remove_reader();
            }
        }
    }
}

fn replace(flag: &AtomicU32, old: u32, new: u32) -> bool {
    flag.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
}

#[test]
fn only_readers_whose_process_has_ended_are_forgotten() {
    let lease = take(&FlagPool::default()).unwrap();
    let mut readers = Vec::from_iter((0..=PIDS).map(|_| MappingReader::new(&lease).unwrap()));
    std::mem::forget(readers.swap_remove(0));
    // No process has this number.
    lease.get(0).store(i32::MAX as u32, SeqCst);
    for _ in 0..PIDS {
        forget_ended_readers([&lease].into_iter());
        assert!(lease.has_readers());
        readers.pop();
    }
    assert!(!lease.has_readers());
}
