//! What a context holds on its GPUs.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use ucc_base::Result;
use ucc_base::lock::{Guard, LEAF, Mutex, POOL, STREAMS};

use crate::flags::FlagPool;
use crate::hal::{Device, DeviceDriver, DeviceId, Space, StreamInfo};
use crate::pool::{self, Pool, PoolBlock};
use crate::stream::InternalStream;
use crate::tasks::TaskTable;

/// The devices of all contexts of the process.
static ALL: Mutex<Vec<Weak<DeviceContext>>, LEAF> = Mutex::new(Vec::new());

pub fn all() -> Vec<Arc<DeviceContext>> {
    let mut all = ALL.lock();
    all.retain(|device| device.strong_count() > 0);
    all.iter().filter_map(Weak::upgrade).collect()
}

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
        static OPENED: AtomicU32 = AtomicU32::new(0);
        let (bit, pool) = (1_u32.rotate_left(OPENED.fetch_add(1, Relaxed)), Mutex::default());
        let device = Arc::new(DeviceContext {
            id,
            bit,
            driver,
            hal,
            tasks,
            flags,
            streams,
            main_stream,
            pool,
        });
        ALL.lock().push(Arc::downgrade(&device));
        self.opened.lock().push(device.clone());
        Ok(device)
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
    /// Stands for it in a set of the process's devices. Beyond 32, several share a bit.
    pub bit: u32,
    pub driver: Arc<dyn DeviceDriver>,
    pub hal: Arc<dyn Device>,
    pub tasks: Arc<TaskTable>,
    pub flags: Arc<FlagPool>,
    streams: Mutex<Streams, STREAMS>,
    /// That of [`Streams::main`].
    pub main_stream: StreamInfo,
    /// Dropped last: it waits for peers, which wait for this rank's mappings to close.
    pool: Mutex<Pool, POOL>,
}

impl DeviceContext {
    pub fn streams(&self) -> Guard<'_, Streams, STREAMS> {
        self.streams.lock()
    }

    pub fn borrow(&self, space: Space, bytes: usize, may_free: bool) -> Result<PoolBlock> {
        let borrow = || self.pool.lock().borrow(&*self.hal, &self.flags, space, bytes);
        let block = borrow();
        if may_free && pool::free_evicted() && block.is_err() { borrow() } else { block }
    }

    /// Fails if the device has faulted.
    pub fn check_health(&self) -> Result<()> {
        // SAFETY: `streams` owns the stream.
        unsafe { self.hal.is_idle(&self.main_stream) }.map(drop)
    }
}

/// When it is dropped, frees what had to wait for a moment when freeing may block.
pub struct DeferredFrees(pub Arc<DeviceContext>);

impl Drop for DeferredFrees {
    fn drop(&mut self) {
        self.0.hal.close_retired();
        pool::free_evicted();
    }
}
