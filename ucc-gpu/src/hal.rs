//! The hardware layer: what the runtime needs from a GPU's driver.
//!
//! The protocols are the runtime's. A [`Device`] only shares memory and puts work on streams.
//! Addresses are integers, because the host must not dereference them.

use std::any::Any;
use std::sync::Arc;

use ucc_base::{Datatype, Op, Result, Weights};
pub use ucc_core::accelerator::{DeviceId, Flow, Presence, RawStream};
use ucc_plan::Collective;

/// Keeps a resource of the driver alive. Dropping the last one may wait for the whole device.
pub type KeepAlive = Arc<dyn Any + Send + Sync>;

/// Where an allocation lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// Device or managed memory, which kernels can reach.
    Device,
    /// Page-locked host memory, which copies can reach without the host's help.
    Pinned,
}

/// What the driver knows about the allocation around an address.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    /// Where it lives.
    pub space: Space,
    /// The device that it belongs to.
    pub device: DeviceId,
    /// Its first byte.
    pub start: usize,
    /// Its size.
    pub bytes: usize,
    /// A number that no other allocation of this process has had.
    pub id: u64,
    /// Whether other processes can map it.
    pub shareable: bool,
}

impl Allocation {
    /// Whether the byte at `address` is in the allocation.
    pub fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.bytes
    }
}

/// Memory that a device can reach for as long as this value lives.
#[derive(Clone)]
pub struct Region {
    /// Its address for the device.
    pub address: usize,
    /// What keeps it there, if anything needs to.
    pub keep_alive: Option<KeepAlive>,
}

/// Tells a peer that this process has its memory mapped, for as long as this lives.
pub trait MappingRef: Send + Sync {
    /// Whether the memory's owner has freed it, wants to free it, or is gone.
    fn is_dead(&self) -> bool;
}

/// Tells another rank how to reach device memory. Only the driver understands it.
pub type MemoryHandle = [u8; MEMORY_HANDLE_BYTES];

/// The size of a [`MemoryHandle`].
pub const MEMORY_HANDLE_BYTES: usize = 136;

/// One copy of a batch.
#[derive(Clone, Copy, Debug)]
pub struct CopyOp {
    /// Where the bytes go.
    pub to: usize,
    /// Where they are.
    pub from: usize,
    /// How many there are, at least 1.
    pub bytes: usize,
    /// Whether both ends are in the memory of this rank's GPU.
    pub local: bool,
}

/// A reduction that gives the bits of [`Reducer::fold`](ucc_base::Reducer::fold).
#[derive(Clone, Copy, Debug)]
pub struct ReduceOp<'a> {
    /// Where the result goes. It may be any of the inputs.
    pub output: usize,
    /// From one to [`MOST_INPUTS`](Self::MOST_INPUTS).
    pub inputs: &'a [usize],
    /// The size of each.
    pub bytes: usize,
    /// The type of their elements.
    pub datatype: Datatype,
    /// The operation.
    pub op: &'a Op,
    /// How many ranks' contributions each input holds.
    pub weights: Weights<'a>,
}

impl ReduceOp<'_> {
    /// As many as the largest NVLink domain has GPUs. The host takes longer reductions.
    pub const MOST_INPUTS: usize = 72;
}

/// What a stream does to a flag: 32 bits of registered host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamMemOp {
    /// Stores a value, once all earlier work is done and visible.
    Write {
        /// The flag's address for the device.
        flag: usize,
        /// The value.
        value: u32,
    },
    /// Holds the stream until the flag has one of these bits set.
    Wait {
        /// The flag's address for the device.
        flag: usize,
        /// The bits.
        bits: u32,
    },
    /// Holds the stream until the flag has reached a value, counting round its wrap.
    WaitAtLeast {
        /// The flag's address for the device.
        flag: usize,
        /// The value.
        value: u32,
    },
}

/// A stream that work is put on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamInfo {
    /// The stream.
    pub stream: RawStream,
    /// Tells it from every other stream of the process, as a handle need not. In a capture it
    /// tells that from every other capture.
    pub identity: u64,
    /// The device that runs it.
    pub device: DeviceId,
    /// Whether its work is being recorded in a graph rather than run.
    pub capturing: bool,
}

/// A point in a stream.
pub trait Marker: Send + Sync {
    /// Holds a stream's later work until that point.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn wait(&self, on: &StreamInfo) -> Result<()>;
}

/// The user's choices that the runtime applies.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The flow of alltoall and alltoallv.
    pub alltoall_flow: Flow,
    /// The flow of all other copies.
    pub other_flow: Flow,
    /// The size of the chunks in which data goes through pinned memory. It is the same on all
    /// ranks, and a multiple of 64.
    pub host_chunk_bytes: usize,
    /// The size of the chunks in which a larger send goes through shareable device memory. It is
    /// the same on all ranks, and not 0.
    pub device_chunk_bytes: usize,
}

impl Policy {
    /// The flow of a collective, or of sends and receives.
    pub fn flow(&self, collective: Option<Collective>) -> Flow {
        match collective {
            Some(Collective::Alltoall | Collective::Alltoallv) => self.alltoall_flow,
            _ => self.other_flow,
        }
    }
}

/// A GPU driver. It does nothing to a program that has not used the GPU itself.
pub trait DeviceDriver: Send + Sync {
    /// What `UCC_TLS` calls reading a peer's device memory in place.
    fn name(&self) -> &'static str;

    /// Whether there seems to be such a device. It loads nothing.
    fn presence(&self) -> Presence;

    /// The user's choices.
    fn policy(&self) -> Policy;

    /// The allocation around `address`, or `None` for ordinary host memory. This is cheap.
    ///
    /// A driver whose device has faulted may be unable to tell, and then gives an error of the kind
    /// [`Transport`](ucc_base::ErrorKind::Transport).
    fn locate(&self, address: usize) -> Result<Option<Allocation>>;

    /// Looks at a stream of the caller's. A fault gives the same kind of error as in
    /// [`locate`](Self::locate).
    ///
    /// # Safety
    /// `stream` is a live stream of this driver.
    unsafe fn stream_info(&self, stream: RawStream) -> Result<StreamInfo>;

    /// Makes a device ready.
    ///
    /// # Safety
    /// `locate` or `stream_info` has named it, and it still exists.
    unsafe fn open(&self, device: DeviceId) -> Result<Arc<dyn Device>>;
}

/// One device. Its methods may be called from any thread, but under no lock that the proxy takes.
pub trait Device: Send + Sync {
    /// Describes the memory at `address`, unless the reader could not reach it in place.
    fn export(&self, of: &Allocation, address: usize, same_process: bool) -> Option<MemoryHandle>;

    /// Maps `bytes` of another rank's memory, unless this device does not reach it, or not now. An
    /// error is the driver's refusal. In both cases the bytes must come another way.
    ///
    /// A mapping is cached, and holds `reference` until it is closed. It is in use while a region
    /// has its `keep_alive`. While only weak references are left, it stays unless its memory is dead.
    /// Closing may wait for the whole device, so without `may_close` mappings are only retired.
    ///
    /// # Safety
    /// `handle` is from [`export`](Self::export), on this node.
    unsafe fn import(
        &self,
        handle: &MemoryHandle,
        bytes: usize,
        reference: Option<Box<dyn MappingRef>>,
        may_close: bool,
    ) -> Result<Option<Region>>;

    /// Whether a handle names memory of the same GPU as this device's.
    fn is_local(&self, handle: &MemoryHandle) -> bool;

    /// Retires the mappings of dead memory that are not in use. It does not call the driver.
    fn retire_dead(&self);

    /// Closes one retired mapping, and says whether there was one.
    fn close_retired(&self) -> bool;

    /// Allocates memory that kernels can reach. Device memory is shareable, and pinned memory has
    /// the same address on the host.
    fn allocate(&self, space: Space, bytes: usize) -> Result<(Allocation, KeepAlive)>;

    /// Makes whole pages of host memory reachable by [`StreamMemOp`]s.
    ///
    /// # Safety
    /// The pages stay mapped while the region lives.
    unsafe fn register(&self, host: usize, bytes: usize) -> Result<Region>;

    /// Makes a stream that waits for no other.
    fn create_stream(&self) -> Result<(StreamInfo, KeepAlive)>;

    /// Whether all work on a stream is done. A faulted device gives an error.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn is_idle(&self, stream: &StreamInfo) -> Result<bool>;

    /// Whether [`reduce`](Self::reduce) takes this type and operation.
    fn can_reduce(&self, datatype: Datatype, op: &Op) -> bool;

    /// Enqueues copies that do not depend on each other, as one submission where it can. There may
    /// be none.
    ///
    /// # Safety
    /// The stream is live, and the memory stays valid until the work is done.
    unsafe fn copy(&self, on: &StreamInfo, copies: &[CopyOp], flow: Flow) -> Result<()>;

    /// Enqueues a reduction.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn reduce(&self, on: &StreamInfo, reduction: &ReduceOp<'_>) -> Result<()>;

    /// Enqueues memory operations, which happen in order, as one submission where it can.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn mem_ops(&self, on: &StreamInfo, ops: &[StreamMemOp]) -> Result<()>;

    /// The same by a kernel, for a driver that refuses them. It takes an SM while it waits.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn mem_ops_by_kernel(&self, on: &StreamInfo, ops: &[StreamMemOp]) -> Result<()>;

    /// Marks the end of what a stream has got so far.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn mark(&self, on: &StreamInfo) -> Result<Box<dyn Marker>>;

    /// Holds `owner` until the graph that `on` is capturing, and all made from it, are destroyed.
    /// It is dropped on a thread that must not call the driver, so the caller keeps a clone.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn tie_to_graph(&self, on: &StreamInfo, owner: KeepAlive);
}
