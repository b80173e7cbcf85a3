//! What one post of a call holds: it tells what its addresses are, and allocates its staging memory.

use std::sync::Arc;

use ucc_base::{Error, Reducer, Result};
use ucc_core::Staging;
use ucc_core::accelerator::DeviceJob;
use ucc_plan::Area;

use crate::chunks::DeviceChunks;
use crate::device::DeviceContext;
use crate::flags::{Flags, FlagsHandle};
use crate::hal::{Allocation, DeviceId, Flow, MemoryHandle, Space};
use crate::pool::{PoolBlock, SequenceId, Wanted};
use crate::round::Message;

/// Staged bytes keep their offset within this many, so that copies stay aligned alike.
const ALIGNMENT: usize = 256;

/// What kind of memory an address is in, for one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Own,
    /// Another rank's, mapped. It is local if the ranks share a GPU.
    Peer {
        is_local: bool,
    },
    /// This rank's, on another device.
    Foreign,
    /// The library's pinned memory.
    Staging,
    /// The caller's host memory.
    Host,
}

#[derive(Clone, Copy, Debug)]
pub struct Location {
    pub address: usize,
    pub kind: Kind,
}

impl Location {
    pub fn plus(self, offset: usize) -> Self {
        Self { address: self.address + offset, ..self }
    }

    pub fn suits_kernels(self) -> bool {
        matches!(self.kind, Kind::Own | Kind::Peer { .. } | Kind::Staging)
    }

    pub fn suits_host(self) -> bool {
        matches!(self.kind, Kind::Staging | Kind::Host)
    }
}

/// A part of a call's staging memory, which is used again each time that it is reset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arena {
    /// What a lane needs for one round.
    Round(usize),
    /// What a lane needs for one device chunk.
    Chunk(usize),
    /// What a stream-ordered post shares with its peers in one round.
    Shared,
}

/// An allocation that a call has met.
#[derive(Clone, Copy)]
struct Known {
    allocation: Allocation,
    /// Where it was met. It may be mapped only in part.
    address: usize,
    /// Set if it is from the pool.
    lease: Option<FlagsHandle>,
}

pub struct CallResources {
    pub job: DeviceJob,
    pub device: Arc<DeviceContext>,
    /// Whether freeing, which waits for the whole device, cannot deadlock now.
    pub may_free: bool,
    /// Whether the call goes into a graph.
    pub is_captured: bool,
    /// The calls that it shares its blocks with.
    sequence: Option<SequenceId>,
    known: Vec<Known>,
    /// The scratch, which has no arena, and the staging memory. Each has the bytes that are taken.
    blocks: Vec<(PoolBlock, Option<Arena>, usize)>,
    arena: Option<Arena>,
    staging: Staging,
}

impl CallResources {
    /// Gives the job the scratch that its plan needs.
    pub fn new(
        job: DeviceJob,
        device: Arc<DeviceContext>,
        may_free: bool,
        sequence: Option<SequenceId>,
    ) -> Result<Self> {
        let (is_captured, known, blocks, arena, staging) = Default::default();
        let mut call =
            Self { job, device, may_free, is_captured, sequence, known, blocks, arena, staging };
        if let bytes @ 1.. = call.job.plan.plan.scratch_bytes {
            call.job.bases[Area::Scratch as usize] = call.allocate(Space::Device, bytes)?;
        }
        Ok(call)
    }

    pub fn has_pool_blocks(&self) -> bool {
        !self.blocks.is_empty()
    }

    /// What has been staged so far.
    pub fn staging(&self) -> Staging {
        self.staging
    }

    pub fn flow(&self) -> Flow {
        self.device.driver.policy().flow(self.job.envelope.signature.collective())
    }

    pub fn host_chunk_bytes(&self) -> usize {
        self.device.driver.policy().host_chunk_bytes
    }

    /// The offset and size of each host chunk of a message. An empty one has one too.
    pub fn host_chunks(&self, bytes: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let chunk_bytes = self.host_chunk_bytes();
        (0..bytes.max(1)).step_by(chunk_bytes).map(move |at| (at, chunk_bytes.min(bytes - at)))
    }

    pub fn device_chunks(&self) -> DeviceChunks {
        let element_bytes = self.job.reducer.as_ref().map_or(1, Reducer::element_bytes).max(1);
        let bytes = self.device.driver.policy().device_chunk_bytes;
        DeviceChunks { bytes: bytes.next_multiple_of(element_bytes) }
    }

    /// The device's address of the first of `flags`.
    pub fn address_of(&self, flags: &Flags) -> Result<usize> {
        flags.address_on(self.device.id, &*self.device.hal)
    }

    /// Makes [`alloc_staging`](Self::alloc_staging) use this arena.
    pub fn select_arena(&mut self, arena: Arena) {
        self.arena = Some(arena);
    }

    /// Selects an arena, and makes all of it free again.
    pub fn reset_arena(&mut self, arena: Arena) {
        self.select_arena(arena);
        self.blocks.iter_mut().filter(|it| it.1 == self.arena).for_each(|it| it.2 = 0);
    }

    fn allocate(&mut self, space: Space, bytes: usize) -> Result<usize> {
        for (block, _, taken) in self.blocks.iter_mut().filter(|it| it.1 == self.arena) {
            if block.allocation.space == space && block.allocation.bytes - *taken >= bytes {
                *taken += bytes;
                return Ok(block.allocation.start + *taken - bytes);
            }
        }
        let is_taken =
            &|it: &Allocation| self.blocks.iter().any(|own| own.0.allocation.id == it.id);
        let wanted = Wanted { space, bytes, sequence: self.sequence, is_taken };
        let block = self.device.borrow(&wanted, self.may_free)?;
        let (allocation, lease) = (block.allocation, Some(block.lease.handle()));
        self.known.push(Known { allocation, address: allocation.start, lease });
        self.blocks.push((block, self.arena, bytes));
        Ok(allocation.start)
    }

    fn find(&mut self, address: usize) -> Result<Option<Known>> {
        if let Some(known) = self.known.iter().find(|known| known.allocation.contains(address)) {
            return Ok(Some(*known));
        }
        let found = self.device.driver.locate(address)?;
        let found = found.map(|allocation| Known { allocation, address, lease: None });
        Ok(found.inspect(|found| self.known.push(*found)))
    }

    /// Refuses memory that a stream cannot reach by itself.
    pub fn check_for_streams(&mut self, (address, bytes): (usize, usize)) -> Result<()> {
        self.find(address)?.ok_or_else(|| {
            Error::invalid(format!(
                "a call on a stream needs device or pinned memory, and {address:#x} is neither"
            ))
        })?;
        self.locate(address, bytes).map(drop)
    }

    /// Refuses a later post on a stream, if the call's addresses would no longer be right.
    pub fn check_reusable(&self, device: DeviceId) -> Result<()> {
        let invalid = |message| Err(Error::invalid(message));
        if self.device.id != device {
            return invalid("the request was first posted on a stream of another GPU");
        }
        for Known { allocation, address, .. } in self.known.iter().filter(|it| it.lease.is_none()) {
            if self.device.driver.locate(*address)?.is_none_or(|now| now.id != allocation.id) {
                return invalid(
                    "a buffer has been freed since the request was first posted on a stream",
                );
            }
        }
        Ok(())
    }

    pub fn locate(&mut self, address: usize, bytes: usize) -> Result<Location> {
        let kind = match self.find(address)?.map(|known| known.allocation) {
            Some(found) if found.space == Space::Device => {
                check_bounds(&found, address, bytes)?;
                if found.device == self.device.id { Kind::Own } else { Kind::Foreign }
            }
            _ => Kind::Host,
        };
        Ok(Location { address, kind })
    }

    /// The location of a message that the host can send or receive where it is.
    pub fn locate_on_host(&mut self, message: &Message) -> Result<Option<Location>> {
        Ok(match message.address {
            _ if message.bytes == 0 => Some(Location { address: 0, kind: Kind::Host }),
            Some(at) => Some(self.locate(at, message.bytes)?).filter(|at| at.suits_host()),
            None => None,
        })
    }

    /// Allocates staging memory for the bytes of `span`, aligned as they are.
    pub fn alloc_staging(&mut self, space: Space, span: (usize, usize)) -> Result<Location> {
        let skew = span.0 % ALIGNMENT;
        let address = self.allocate(space, (skew + span.1).next_multiple_of(ALIGNMENT))? + skew;
        self.staging.on_device |= space == Space::Device;
        self.staging.through_host |= space == Space::Pinned;
        let kind = if space == Space::Device { Kind::Own } else { Kind::Staging };
        Ok(Location { address, kind })
    }

    /// Lets `rank` map the memory at `address`, if it can. Another process also gets its lease.
    pub fn export(&mut self, address: usize, rank: usize) -> Option<(MemoryHandle, FlagsHandle)> {
        let same_process = self.job.members.shares_process(rank);
        let Known { allocation, lease, .. } = self.find(address).ok()??;
        let handle = self.device.hal.export(&allocation, address, same_process)?;
        let lease = || lease.or_else(|| self.device.exports.lease(&allocation).ok());
        Some((handle, if same_process { FlagsHandle::default() } else { lease()? }))
    }
}

/// An overrun would fault the device, and every other user of it with this call.
fn check_bounds(allocation: &Allocation, address: usize, bytes: usize) -> Result<()> {
    let room = allocation.bytes.saturating_sub(address.wrapping_sub(allocation.start));
    // Other kinds of memory can be made of several allocations side by side.
    if allocation.shareable && bytes > room {
        return Err(Error::invalid(format!(
            "{bytes} bytes at {address:#x} overrun their allocation, which has {room} from there"
        )));
    }
    Ok(())
}
