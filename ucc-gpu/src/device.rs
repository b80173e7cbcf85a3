//! What a context holds on one GPU.

use std::sync::Arc;

use ucc_base::lock::{Guard, LEAF, Mutex, POOL, STREAMS};
use ucc_base::{Error, ErrorKind, Result};

use crate::flags::{FlagPool, Flags};
use crate::hal::{
    Device, DeviceDriver, DeviceId, KeepAlive, MemoryHandle, Region, Space, StreamInfo,
};
use crate::pool::{Pool, PoolBlock};
use crate::stream::InternalStream;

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
    pub flags: Arc<FlagPool>,
    streams: Mutex<Streams, STREAMS>,
    main_stream: StreamInfo,
    /// Mappings and blocks that wait for a moment when freeing them may block.
    retired: Mutex<Vec<KeepAlive>, LEAF>,
    /// Dropped last: it waits for peers, which wait for this rank's mappings to close.
    pool: Mutex<Pool, POOL>,
}

impl DeviceContext {
    /// # Safety
    /// As for [`DeviceDriver::open`].
    pub unsafe fn open(
        id: DeviceId,
        driver: Arc<dyn DeviceDriver>,
        flags: Arc<FlagPool>,
    ) -> Result<Self> {
        // SAFETY: the caller's contract.
        let hal = unsafe { driver.open(id) }?;
        let (main, download) = (InternalStream::new(&hal)?, InternalStream::new(&hal)?);
        let (main_stream, streams) = (main.info(), Mutex::new(Streams { main, download }));
        let (retired, pool) = Default::default();
        Ok(Self { id, driver, hal, flags, streams, main_stream, retired, pool })
    }

    pub fn streams(&self) -> Guard<'_, Streams, STREAMS> {
        self.streams.lock()
    }

    /// That of [`Streams::main`].
    pub fn main_stream(&self) -> &StreamInfo {
        &self.main_stream
    }

    /// This device's address of the first of `flags`.
    pub fn address_of(&self, flags: &Flags) -> Result<usize> {
        flags.address_on(self.id, &*self.hal)
    }

    /// Maps a peer's memory. `pool_lease` is set if that is from the peer's pool.
    ///
    /// # Safety
    /// As for [`Device::import`].
    pub unsafe fn import(
        &self,
        handle: &MemoryHandle,
        bytes: usize,
        pool_lease: Option<Flags>,
        may_free: bool,
    ) -> Result<Region> {
        let evicted = || Error::new(ErrorKind::Aborted, "its owner has taken it back");
        self.with_retries(may_free, |retired| {
            let reader = pool_lease.as_ref().map(|lease| lease.add_reader().ok_or_else(evicted));
            let reader = reader.transpose()?.map(|reader| Box::new(reader) as _);
            // SAFETY: the caller's contract.
            unsafe { self.hal.import(handle, bytes, reader, retired) }
        })
    }

    pub fn borrow(&self, space: Space, bytes: usize, may_free: bool) -> Result<PoolBlock> {
        self.with_retries(may_free, |retired| {
            self.pool.lock().borrow(&*self.hal, &self.flags, (space, bytes), retired)
        })
    }

    /// Tries again for as long as a failure frees something.
    fn with_retries<T>(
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
