//! What a context holds on its GPUs.

mod background;
mod refusals;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use ucc_base::lock::{Guard, LEAF, Mutex, POOL, STREAMS};
use ucc_base::{Error, Result};

use crate::exports::Exports;
use crate::flags::FlagPool;
use crate::hal::{Device, DeviceDriver, DeviceId, StreamInfo, StreamMemOp};
use crate::pool::{self, Pool, PoolBlock, Wanted};
use crate::stream::InternalStream;
use crate::tasks::TaskTable;
use background::BackgroundThread;
pub use background::empty_cache;
use refusals::Refusals;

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
    opened: Mutex<Vec<(BackgroundThread, Arc<DeviceContext>)>, LEAF>,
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
        if let Some((_, device)) = self.opened.lock().iter().find(|it| it.1.id == id) {
            return Ok(device.clone());
        }
        // SAFETY: the caller's contract.
        let hal = unsafe { self.driver.open(id) }?;
        let device = Arc::new(DeviceContext::new(id, hal, self)?);
        let thread = BackgroundThread::start(device.clone())?;
        ALL.lock().push(Arc::downgrade(&device));
        self.opened.lock().push((thread, device.clone()));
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
    pub exports: Arc<Exports>,
    pub refusals: Refusals,
    streams: Mutex<Streams, STREAMS>,
    /// That of [`Streams::main`].
    pub main_stream: StreamInfo,
    has_mem_ops: bool,
    /// Set by the background thread.
    fault: OnceLock<Error>,
    /// Dropped last: it waits for peers, which wait for this rank's mappings to close.
    pool: Mutex<Pool, POOL>,
}

impl DeviceContext {
    fn new(id: DeviceId, hal: Arc<dyn Device>, of: &Devices) -> Result<Self> {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        let (mut main, download) = (InternalStream::new(&hal)?, InternalStream::new(&hal)?);
        Ok(Self {
            id,
            bit: 1_u32.rotate_left(OPENED.fetch_add(1, Relaxed)),
            driver: of.driver.clone(),
            hal,
            tasks: of.tasks.clone(),
            flags: of.flags.clone(),
            exports: Exports::of_process(),
            refusals: Refusals::default(),
            main_stream: main.info(),
            has_mem_ops: main.try_mem_ops(),
            streams: Mutex::new(Streams { main, download }),
            fault: OnceLock::new(),
            pool: Mutex::default(),
        })
    }

    pub fn streams(&self) -> Guard<'_, Streams, STREAMS> {
        self.streams.lock()
    }

    pub fn borrow(&self, wanted: &Wanted, may_free: bool) -> Result<PoolBlock> {
        let borrow = || self.pool.lock().borrow(&*self.hal, &self.flags, wanted);
        let block = borrow();
        if may_free && pool::free_evicted() && block.is_err() { borrow() } else { block }
    }

    /// # Safety
    /// As for [`Device::mem_ops`].
    pub unsafe fn mem_ops(&self, on: &StreamInfo, ops: &[StreamMemOp]) -> Result<()> {
        let hal = &self.hal;
        // SAFETY: the caller's contract.
        unsafe {
            if self.has_mem_ops { hal.mem_ops(on, ops) } else { hal.mem_ops_by_kernel(on, ops) }
        }
    }

    /// A fault that was found while a call was on a stream or in a graph.
    pub fn fault(&self) -> Option<&Error> {
        self.fault.get()
    }

    /// Closes retired mappings and frees evicted blocks, which may wait for the whole device.
    fn free_retired(&self, may_free: impl Fn() -> bool) {
        while may_free() && self.hal.close_retired() {}
        if may_free() {
            pool::free_evicted();
        }
    }
}

/// When it is dropped, frees what had to wait for a moment when freeing may block.
pub struct DeferredFrees(pub Arc<DeviceContext>);

impl Drop for DeferredFrees {
    fn drop(&mut self) {
        self.0.free_retired(|| true);
    }
}
