//! What the engine needs from a GPU. The protocols are the engine's; a [`Device`] only shares
//! memory and puts work on streams.
//!
//! Addresses are integers, because the host must not follow them.

use std::any::Any;
use std::sync::Arc;

use crate::{Datatype, Op, Result};

/// A stream as its driver names it, such as a `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawStream(pub usize);

/// A device as one driver context sees it, such as a `CUcontext`. It is unique in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId(pub usize);

/// Keeps a resource of the driver alive. Dropping the last one may wait for the whole device.
pub type Owner = Arc<dyn Any + Send + Sync>;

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
    pub owner: Option<Owner>,
}

/// Keeps a peer from freeing memory of the library's while this process has it mapped.
pub trait Claim: Send + Sync {
    /// Whether the peer is done with the memory, and waits for the claim to be dropped.
    fn is_recalled(&self) -> bool;
}

/// Tells another rank how to reach device memory. Only the driver understands it.
pub type Descriptor = [u8; DESCRIPTOR_BYTES];

/// The size of a [`Descriptor`].
pub const DESCRIPTOR_BYTES: usize = 136;

/// What moves the bytes of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flow {
    /// The driver's asynchronous copies. They can reach any memory.
    CopyEngine,
    /// A kernel of the library's.
    Executor,
}

impl std::fmt::Display for Flow {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(match self {
            Self::CopyEngine => "copy-engine",
            Self::Executor => "executor",
        })
    }
}

/// One copy of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Where the bytes go.
    pub to: usize,
    /// Where they are.
    pub from: usize,
    /// How many there are, at least 1.
    pub bytes: usize,
    /// Whether both ends are this rank's own device memory.
    pub local: bool,
}

/// `output = ((inputs[0] op inputs[1]) op inputs[2]) ... / divisor`, rounded at each step.
#[derive(Clone, Copy, Debug)]
pub struct Fold<'a> {
    /// Where the result goes. It may be the first or second input.
    pub output: usize,
    /// At least one input.
    pub inputs: &'a [usize],
    /// The size of each.
    pub bytes: usize,
    /// The type of their elements.
    pub datatype: Datatype,
    /// The operation. An average adds.
    pub op: &'a Op,
    /// The team's size if this completes an average, else 1.
    pub divisor: usize,
}

/// What a stream does to a 32-bit word of registered host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// Stores a value, once all earlier work is done and visible.
    Write {
        /// The word's address for the device.
        word: usize,
        /// The value.
        value: u32,
    },
    /// Holds the stream until the word has one of these bits set.
    Wait {
        /// The word's address for the device.
        word: usize,
        /// The bits.
        bits: u32,
    },
}

/// A stream that work is put on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The stream.
    pub stream: RawStream,
    /// Tells it from every other stream of the process, as a handle need not. It is 0 in a capture.
    pub identity: u64,
    /// The device that runs it.
    pub device: DeviceId,
    /// Whether its work is being recorded in a graph rather than run.
    pub capturing: bool,
}

/// The user's choices that the engine applies.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The flow of alltoall and alltoallv.
    pub alltoall_flow: Flow,
    /// The flow of all other copies.
    pub other_flow: Flow,
    /// The size of a pipeline's pieces when data goes through pinned memory. It is the same on all
    /// ranks, and a multiple of 64.
    pub chunk_bytes: usize,
    /// The size of the pieces in which a larger send goes through shareable device memory. It is
    /// the same on all ranks, and not 0.
    pub piece_bytes: usize,
}

/// Whether a process has a device, as far as that shows before the driver is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The machine has none, so memory of unknown kind is the host's.
    Absent,
    /// The environment hides it, though the program may yet change that.
    Hidden,
    /// It has one, so plans should suit it.
    Visible,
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
    /// [`Transport`](crate::ErrorKind::Transport).
    fn locate(&self, address: usize) -> Result<Option<Allocation>>;

    /// Looks at a stream of the caller's. A fault gives the same kind of error as in
    /// [`locate`](Self::locate).
    ///
    /// # Safety
    /// `stream` is a live stream of this driver.
    unsafe fn target(&self, stream: RawStream) -> Result<Target>;

    /// Makes ready a device that `locate` or `target` has named.
    fn open(&self, device: DeviceId) -> Result<Arc<dyn Device>>;
}

/// One device. Its methods may be called from any thread.
pub trait Device: Send + Sync {
    /// Describes the memory at `address`, unless the reader could not reach it in place.
    fn export(&self, of: &Allocation, address: usize, same_process: bool) -> Option<Descriptor>;

    /// Maps `bytes` of another rank's memory. An error only means that they must come another way.
    ///
    /// A new mapping holds `claim` until it is closed, which is at the latest when the device is
    /// dropped. Mappings that have to go are put in `retired`, for the caller to drop where it may block.
    /// If that happens with an error, a second attempt may succeed once they are dropped.
    fn import(
        &self,
        descriptor: &Descriptor,
        bytes: usize,
        claim: Option<Box<dyn Claim>>,
        retired: &mut Vec<Owner>,
    ) -> Result<Region>;

    /// Allocates memory that kernels can reach. Device memory is shareable, and pinned memory has
    /// the same address on the host.
    fn allocate(&self, space: Space, bytes: usize) -> Result<(Allocation, Owner)>;

    /// Makes whole pages of host memory reachable by [`Signal`]s.
    ///
    /// # Safety
    /// The pages stay mapped while the region lives.
    unsafe fn register(&self, host: usize, bytes: usize) -> Result<Region>;

    /// Makes a stream that waits for no other.
    fn create_stream(&self) -> Result<(Target, Owner)>;

    /// Whether all work on a stream from `create_stream` is done. A faulted device gives an error.
    fn is_idle(&self, stream: &Target) -> Result<bool>;

    /// Whether [`fold`](Self::fold) takes this type and operation.
    fn can_fold(&self, datatype: Datatype, op: &Op) -> bool;

    /// Enqueues copies that do not depend on each other, as one submission where it can.
    ///
    /// # Safety
    /// The stream is live, and the memory stays valid until the work is done.
    unsafe fn copy(&self, on: &Target, transfers: &[Transfer], flow: Flow) -> Result<()>;

    /// Enqueues a reduction.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn fold(&self, on: &Target, fold: &Fold<'_>) -> Result<()>;

    /// Enqueues signals, which happen in order, as one submission where it can.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn signal(&self, on: &Target, signals: &[Signal]) -> Result<()>;

    /// Holds `owner` until the graph that `on` is capturing, and all made from it, are destroyed.
    /// It is dropped on a thread that must not call the driver, so the caller keeps a clone.
    ///
    /// # Safety
    /// The stream is live.
    unsafe fn tie_to_graph(&self, on: &Target, owner: Owner);
}
