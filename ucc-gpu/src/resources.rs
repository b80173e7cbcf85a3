//! What one post of a call holds: it tells what its addresses are, and allocates its staging memory.

use std::sync::Arc;

use ucc_base::{Error, ErrorKind, Reducer, Result};
use ucc_core::Staging;
use ucc_core::accelerator::DeviceJob;
use ucc_plan::Area;

use crate::chunks::DeviceChunks;
use crate::device::DeviceContext;
use crate::flags::FlagsHandle;
use crate::hal::{Allocation, Flow, MemoryHandle, Space};
use crate::pool::PoolBlock;
use crate::round::Message;

/// Staged bytes keep their offset within this many, so that copies stay aligned alike.
const ALIGNMENT: usize = 256;

/// What kind of memory an address is in, for one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Own,
    /// Another rank's, mapped.
    Peer,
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
        matches!(self.kind, Kind::Own | Kind::Peer | Kind::Staging)
    }

    pub fn suits_host(self) -> bool {
        matches!(self.kind, Kind::Staging | Kind::Host)
    }
}

/// Staging memory that one round uses and the next uses again.
#[derive(Default)]
pub struct Arena {
    /// Each with the bytes that are taken.
    blocks: Vec<(PoolBlock, usize)>,
}

impl Arena {
    pub fn reset(&mut self) {
        self.blocks.iter_mut().for_each(|(_, taken)| *taken = 0);
    }

    /// Returns the memory to the pool.
    pub fn clear(&mut self) {
        self.blocks.clear();
    }
}

pub struct CallResources {
    pub job: DeviceJob,
    pub device: Arc<DeviceContext>,
    /// Whether freeing, which waits for the whole device, cannot deadlock now.
    pub may_free: bool,
    /// The allocations met so far, each with its lease if it is from the pool.
    known: Vec<(Allocation, Option<FlagsHandle>)>,
    staging: Staging,
    _scratch: Option<PoolBlock>,
}

impl CallResources {
    /// Gives the job the scratch that its plan needs.
    pub fn new(job: DeviceJob, device: Arc<DeviceContext>, may_free: bool) -> Result<Self> {
        let (bytes, known, staging) = (job.plan.plan.scratch_bytes, Vec::new(), Staging::default());
        let mut call = Self { job, device, may_free, known, staging, _scratch: None };
        let scratch = (bytes > 0).then(|| call.borrow(Space::Device, bytes)).transpose()?;
        let address = scratch.as_ref().map_or(0, |block| block.allocation().start);
        (call.job.bases[Area::Scratch as usize], call._scratch) = (address, scratch);
        Ok(call)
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

    pub fn device_chunks(&self) -> DeviceChunks {
        let element_bytes = self.job.reducer.as_ref().map_or(1, Reducer::element_bytes).max(1);
        let bytes = self.device.driver.policy().device_chunk_bytes;
        DeviceChunks { bytes: bytes.next_multiple_of(element_bytes) }
    }

    fn borrow(&mut self, space: Space, bytes: usize) -> Result<PoolBlock> {
        let block = self.device.borrow(space, bytes, self.may_free)?;
        self.known.push((*block.allocation(), Some(block.lease())));
        Ok(block)
    }

    /// The allocation around an address, and its lease if it is from the pool.
    pub fn find(&mut self, address: usize) -> Result<Option<(Allocation, Option<FlagsHandle>)>> {
        if let Some(known) = self.known.iter().find(|known| known.0.contains(address)) {
            return Ok(Some(*known));
        }
        let found = self.device.driver.locate(address)?.map(|allocation| (allocation, None));
        Ok(found.inspect(|found| self.known.push(*found)))
    }

    pub fn locate(&mut self, address: usize, bytes: usize) -> Result<Location> {
        let kind = match self.find(address)? {
            Some((found, _)) if found.space == Space::Device => {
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
    pub fn alloc_staging(
        &mut self,
        arena: &mut Arena,
        space: Space,
        (like, bytes): (usize, usize),
    ) -> Result<Location> {
        let skew = like % ALIGNMENT;
        let size = (skew + bytes).next_multiple_of(ALIGNMENT);
        let fits = |(block, taken): &(PoolBlock, usize)| {
            block.allocation().space == space && block.allocation().bytes - taken >= size
        };
        let index = arena.blocks.iter().position(fits).unwrap_or(arena.blocks.len());
        if index == arena.blocks.len() {
            arena.blocks.push((self.borrow(space, size)?, 0));
        }
        let (block, taken) = &mut arena.blocks[index];
        let address = block.allocation().start + *taken + skew;
        *taken += size;
        self.staging.on_device |= space == Space::Device;
        self.staging.through_host |= space == Space::Pinned;
        let kind = if space == Space::Device { Kind::Own } else { Kind::Staging };
        Ok(Location { address, kind })
    }

    /// Lets `rank` map the memory at `address`, if it can. Another process also gets the lease of
    /// a block from the pool.
    pub fn export(&mut self, address: usize, rank: usize) -> Option<(MemoryHandle, FlagsHandle)> {
        let same_process = self.job.members.shares_process(rank);
        let (allocation, lease) = self.find(address).ok()??;
        let handle = self.device.hal.export(&allocation, address, same_process)?;
        Some((handle, lease.filter(|_| !same_process).unwrap_or_default()))
    }
}

/// An overrun would fault the device, and every other user of it with this call.
fn check_bounds(allocation: &Allocation, address: usize, bytes: usize) -> Result<()> {
    let room = allocation.bytes.saturating_sub(address.wrapping_sub(allocation.start));
    // Other kinds of memory can be made of several allocations side by side.
    if allocation.shareable && bytes > room {
        let message = format!(
            "{bytes} bytes at {address:#x} overrun their allocation, which has {room} from there"
        );
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(())
}
