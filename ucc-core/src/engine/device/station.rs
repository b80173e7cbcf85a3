//! A context's hold on its devices. It has locks of its own, so that the driver is called without
//! the engine's.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::lender::Lender;
use super::pool::{Loan, Pool, claim};
use super::queue::Queue;
use super::words::{WordStore, Words};
use crate::device::{
    Descriptor, Device, DeviceDriver, DeviceId, Owner, Policy, Region, Space, Target,
};
use crate::{Error, ErrorKind, Result};

/// Held to read while a rank checks a lease and enqueues reads of the memory behind it. A rank in
/// the same process could otherwise give up, and free that memory, in between.
pub(super) static ENQUEUING: RwLock<()> = RwLock::new(());

/// Tells readers that a call's buffers are no longer theirs to read.
pub(super) fn revoke(words: &Words) {
    words.revoke();
    // A reader may itself be blocked behind the stream that this failure is about to release.
    drop(ENQUEUING.try_write_for(std::time::Duration::from_millis(100)));
}

/// What all devices of a context share.
pub(super) struct Fleet {
    pub driver: Arc<dyn DeviceDriver>,
    pub policy: Policy,
    pub words: Mutex<WordStore>,
    pub lender: Lender,
    stations: Mutex<Vec<Arc<Station>>>,
}

impl Fleet {
    pub fn new(driver: Arc<dyn DeviceDriver>) -> Self {
        Self {
            policy: driver.policy(),
            driver,
            words: Mutex::default(),
            lender: Lender::default(),
            stations: Mutex::default(),
        }
    }

    /// Opens a device when a call first uses it.
    pub fn station(&self, id: DeviceId) -> Result<Arc<Station>> {
        if let Some(station) = self.stations.lock().iter().find(|station| station.id == id) {
            return Ok(station.clone());
        }
        let device = self.driver.open(id)?;
        let queues = Queues { main: Queue::new(&device)?, download: Queue::new(&device)? };
        let station = Arc::new(Station {
            id,
            main_stream: queues.main.target,
            queues: Mutex::new(queues),
            device,
            pool: Mutex::default(),
            retired: Mutex::default(),
        });
        self.stations.lock().push(station.clone());
        Ok(station)
    }
}

pub(super) struct Queues {
    pub main: Queue,
    /// Copies that stage sends, so that they overlap with those that receive.
    pub download: Queue,
}

/// One device.
pub(super) struct Station {
    pub id: DeviceId,
    pub device: Arc<dyn Device>,
    pub queues: Mutex<Queues>,
    /// The stream of [`Queues::main`].
    pub main_stream: Target,
    /// Mappings and blocks that wait for a moment when freeing them may block.
    retired: Mutex<Vec<Owner>>,
    /// Dropped last: it waits for peers, which wait for this rank's mappings to close.
    pool: Mutex<Pool>,
}

impl Station {
    /// `readers` are the words of memory from a peer's pool.
    pub fn import(
        &self,
        descriptor: &Descriptor,
        bytes: usize,
        readers: Option<Words>,
        may_block: bool,
    ) -> Result<Region> {
        let recalled = || Error::new(ErrorKind::Aborted, "its owner has taken it back");
        self.with_retries(may_block, |retired| {
            let claim = readers.clone().map(|readers| claim(readers).ok_or_else(recalled));
            self.device.import(descriptor, bytes, claim.transpose()?, retired)
        })
    }

    pub fn borrow(
        &self,
        fleet: &Fleet,
        space: Space,
        bytes: usize,
        may_block: bool,
    ) -> Result<Loan> {
        self.with_retries(may_block, |retired| {
            self.pool.lock().borrow(&*self.device, &fleet.words, (space, bytes), retired)
        })
    }

    /// Tries again for as long as a failure frees something.
    fn with_retries<T>(
        &self,
        may_block: bool,
        attempt: impl Fn(&mut Vec<Owner>) -> Result<T>,
    ) -> Result<T> {
        loop {
            let mut retired = Vec::new();
            let outcome = attempt(&mut retired);
            if outcome.is_ok() && retired.is_empty() {
                return outcome;
            }
            if !may_block {
                self.retired.lock().append(&mut retired);
                return outcome;
            }
            retired.append(&mut self.take_retired());
            if outcome.is_ok() || retired.is_empty() {
                return outcome;
            }
        }
    }

    pub fn take_retired(&self) -> Vec<Owner> {
        std::mem::take(&mut self.retired.lock())
    }

    /// Fails if the device has faulted.
    pub fn check_health(&self) -> Result<()> {
        self.device.is_idle(&self.main_stream).map(drop)
    }
}
