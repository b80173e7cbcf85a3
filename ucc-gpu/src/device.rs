//! What a context holds on its GPUs.

use std::sync::Arc;

use ucc_base::Result;
use ucc_base::lock::{Guard, LEAF, Mutex, POOL, STREAMS};

use crate::flags::FlagPool;
use crate::hal::{Device, DeviceDriver, DeviceId, KeepAlive, Space, StreamInfo};
use crate::pool::{Pool, PoolBlock};
use crate::stream::InternalStream;
use crate::tasks::TaskTable;

/// A context's GPUs, and what they share.
pub struct Devices {
    pub driver: Arc<dyn DeviceDriver>,
    pub tasks: Arc<TaskTable>,
    flags: Arc<FlagPool>,
    opened: Mutex<Vec<Arc<DeviceContext>>, LEAF>,
}

impl Devices {
    pub fn new(driver: Arc<dyn DeviceDriver>) -> Self {
        Self { driver, tasks: Arc::default(), flags: Arc::default(), opened: Mutex::default() }
    }

    /// Opens a device when a call first uses it.
    ///
    /// # Safety
    /// As for [`DeviceDriver::open`].
    pub unsafe fn get(&self, id: DeviceId) -> Result<Arc<DeviceContext>> {
        if let Some(device) = self.opened.lock().iter().find(|device| device.id == id) {
            return Ok(device.clone());
        }
        // SAFETY: the caller's contract.
        let hal = unsafe { self.driver.open(id) }?;
        let (main, download) = (InternalStream::new(&hal)?, InternalStream::new(&hal)?);
        let (main_stream, streams) = (main.info(), Mutex::new(Streams { main, download }));
        let (driver, tasks, flags) = (self.driver.clone(), self.tasks.clone(), self.flags.clone());
        let (retired, pool) = Default::default();
        let device =
            DeviceContext { id, driver, hal, tasks, flags, streams, main_stream, retired, pool };
        Ok(Arc::new(device)).inspect(|device| self.opened.lock().push(device.clone()))
    }
}

/// The streams of host-driven posts.
pub struct Streams {
    pub main: InternalStream,
    /// For the copies that stage sends, so that they overlap with those that receive.
    pub download: InternalStream,
}

pub struct DeviceContext {
    pub id: DeviceId,
    pub driver: Arc<dyn DeviceDriver>,
    pub hal: Arc<dyn Device>,
    pub tasks: Arc<TaskTable>,
    pub flags: Arc<FlagPool>,
    streams: Mutex<Streams, STREAMS>,
    main_stream: StreamInfo,
    /// Mappings and blocks that wait for a moment when freeing them may block.
    retired: Mutex<Vec<KeepAlive>, LEAF>,
    /// Dropped last: it waits for peers, which wait for this rank's mappings to close.
    pool: Mutex<Pool, POOL>,
}

impl DeviceContext {
    pub fn streams(&self) -> Guard<'_, Streams, STREAMS> {
        self.streams.lock()
    }

    /// That of [`Streams::main`].
    pub fn main_stream(&self) -> &StreamInfo {
        &self.main_stream
    }

    pub fn borrow(&self, space: Space, bytes: usize, may_free: bool) -> Result<PoolBlock> {
        self.with_retries(may_free, |retired| {
            self.pool.lock().borrow(&*self.hal, &self.flags, (space, bytes), retired)
        })
    }

    /// Frees what `attempt` retires if it may, and then tries again after a failure.
    pub fn with_retries<T>(
        &self,
        may_free: bool,
        attempt: impl Fn(&mut Vec<KeepAlive>) -> Result<T>,
    ) -> Result<T> {
        loop {
            let mut retired = Vec::new();
            let outcome = attempt(&mut retired);
            if outcome.is_ok() && retired.is_empty() {
                return outcome;
            }
            if !may_free {
                self.retired.lock().append(&mut retired);
                return outcome;
            }
            retired.append(&mut self.take_retired());
            if outcome.is_ok() || retired.is_empty() {
                return outcome;
            }
        }
    }

    pub fn take_retired(&self) -> Vec<KeepAlive> {
        std::mem::take(&mut self.retired.lock())
    }

    /// Fails if the device has faulted.
    pub fn check_health(&self) -> Result<()> {
        // SAFETY: `streams` owns the stream.
        unsafe { self.hal.is_idle(&self.main_stream) }.map(drop)
    }
}
