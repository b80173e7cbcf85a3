//! The user's allocations that other processes have been told about.
//!
//! Their mappings stay open while the allocation lives, since that costs its owner nothing. But a
//! mapping keeps the memory in use after it is freed, and the driver tells nobody of a free. So the
//! owner looks for freed allocations and revokes their leases, of which each mapping is a reader.

use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use ucc_base::Result;
use ucc_base::lock::{LEAF, Mutex, POOL};

use crate::flags::{FlagPool, Flags, FlagsHandle};
use crate::hal::{Allocation, DeviceDriver};
use crate::memory_lease;

#[derive(Default)]
pub struct Exports {
    flags: FlagPool,
    leases: Mutex<Leases, POOL>,
}

#[derive(Default)]
struct Leases {
    /// With its address, by the allocation's id.
    live: FxHashMap<u64, (usize, Flags)>,
    /// Those of freed allocations that may still be mapped.
    revoked: Vec<Flags>,
}

impl Exports {
    /// All contexts of a process share them, as their peers share the mappings.
    pub fn of_process() -> Arc<Self> {
        static SHARED: Mutex<Weak<Exports>, LEAF> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock();
        let exports = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&exports);
        exports
    }

    pub fn lease(&self, of: &Allocation) -> Result<FlagsHandle> {
        let live = &mut self.leases.lock().live;
        if let Some((_, lease)) = live.get(&of.id) {
            return Ok(lease.handle());
        }
        let lease = memory_lease::take(&self.flags)?;
        Ok(live.entry(of.id).or_insert((of.start, lease)).1.handle())
    }

    /// Asks the driver about each allocation, and revokes the leases of those that are gone.
    pub fn revoke_freed(&self, driver: &dyn DeviceDriver) {
        let mut freed = Vec::from_iter(self.leases.lock().live.iter().map(|(&id, it)| (id, it.0)));
        freed.retain(|&(id, at)| driver.locate(at).is_ok_and(|it| it.is_none_or(|it| it.id != id)));
        let Leases { live, revoked } = &mut *self.leases.lock();
        revoked.extract_if(.., |it| !it.has_readers()).for_each(|it| self.flags.recycle(it));
        let leases = freed.iter().filter_map(|(id, _)| Some(live.remove(id)?.1));
        revoked.extend(leases.inspect(Flags::revoke));
        memory_lease::forget_ended_readers(revoked.iter());
    }

    /// Whether a peer still maps memory that is known to be freed.
    pub fn are_freed_ones_mapped(&self) -> bool {
        self.leases.lock().revoked.iter().any(Flags::has_readers)
    }
}
