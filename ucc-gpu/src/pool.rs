//! Device and pinned memory that calls borrow.
//!
//! Device memory must not be freed while another process has it mapped, and mappings outlast calls.
//! So each mapping is a reader of its block's lease. Evicting a block revokes the lease, and the
//! block is freed once it has no reader.
//!
//! Calls that cannot overlap, such as those of one stream, borrow the same blocks at once.

use std::time::{Duration, Instant};

use ucc_base::Result;
use ucc_base::lock::{LEAF, Mutex};

use crate::flags::{FlagPool, Flags};
use crate::hal::{Allocation, Device, KeepAlive, Space};
use crate::memory_lease;

/// Other processes map device memory in units of this size, so no block shares one.
const SMALLEST_DEVICE_BLOCK: usize = 2 << 20;
const SMALLEST_PINNED_BLOCK: usize = 64 << 10;
/// Idle blocks beyond this many bytes are evicted when the pool has to grow.
const IDLE_BYTES: usize = 256 << 20;
/// How long a closing pool waits for its readers.
const LINGER: Duration = Duration::from_secs(1);

/// The blocks that wait for their readers. They are the process's, since they may outlive a context.
static EVICTED: Mutex<Vec<PoolBlock>, LEAF> = Mutex::new(Vec::new());

/// A borrower returns a block to its pool by dropping it, which calls no driver.
#[derive(Clone)]
pub struct PoolBlock {
    pub allocation: Allocation,
    pub lease: Flags,
    /// That of all its borrowers.
    sequence: Option<SequenceId>,
    memory: KeepAlive,
}

/// Names calls that cannot overlap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SequenceId(pub u64);

pub struct Wanted<'a> {
    pub space: Space,
    pub bytes: usize,
    pub sequence: Option<SequenceId>,
    /// Whether the borrower has this allocation already.
    pub is_taken: &'a dyn Fn(&Allocation) -> bool,
}

impl PoolBlock {
    fn is_idle(&self) -> bool {
        KeepAlive::strong_count(&self.memory) == 1
    }
}

#[derive(Default)]
pub struct Pool {
    /// From the least recently borrowed on.
    blocks: Vec<PoolBlock>,
}

impl Pool {
    pub fn borrow(
        &mut self,
        device: &dyn Device,
        flags: &FlagPool,
        &Wanted { space, bytes, sequence, is_taken }: &Wanted,
    ) -> Result<PoolBlock> {
        let size = block_size(space, bytes);
        let fits = |block: &PoolBlock| {
            let Allocation { space: its_space, bytes, .. } = block.allocation;
            let is_shared =
                || sequence.is_some() && block.sequence == sequence && !is_taken(&block.allocation);
            its_space == space
                && (size..=size * 2).contains(&bytes)
                && (block.is_idle() || is_shared())
        };
        let block = match self.blocks.iter().rposition(fits) {
            Some(index) => Ok(PoolBlock { sequence, ..self.blocks.remove(index) }),
            None => {
                let block = device.allocate(space, size).and_then(|(allocation, memory)| {
                    Ok(PoolBlock {
                        allocation,
                        memory,
                        sequence,
                        lease: memory_lease::take(flags)?,
                    })
                });
                self.evict(space, if block.is_ok() { IDLE_BYTES } else { 0 });
                block
            }
        };
        block.inspect(|block| self.blocks.push(block.clone()))
    }

    pub fn evict_idle(&mut self) {
        self.evict(Space::Device, 0);
        self.evict(Space::Pinned, 0);
    }

    fn evict(&mut self, space: Space, kept_bytes: usize) {
        let is_spare = |block: &PoolBlock| block.allocation.space == space && block.is_idle();
        let spare = self.blocks.iter().filter(|block| is_spare(block));
        let mut bytes: usize = spare.map(|block| block.allocation.bytes).sum();
        let gone = self.blocks.extract_if(.., |block| {
            let goes = bytes > kept_bytes && is_spare(block);
            bytes = bytes.saturating_sub(if goes { block.allocation.bytes } else { 0 });
            goes
        });
        EVICTED.lock().extend(gone.inspect(|block| block.lease.revoke()));
    }
}

impl Drop for Pool {
    /// Peers close their mappings as soon as no call of theirs uses them.
    fn drop(&mut self) {
        self.blocks.iter().for_each(|block| block.lease.revoke());
        let is_mapped = || {
            memory_lease::forget_ended_readers(self.blocks.iter().map(|block| &block.lease));
            self.blocks.iter().any(|block| block.lease.has_readers())
        };
        let start = Instant::now();
        while is_mapped() && start.elapsed() < LINGER {
            std::thread::sleep(Duration::from_millis(1));
        }
        EVICTED.lock().append(&mut self.blocks);
        forget_ended_readers();
        free_evicted();
    }
}

/// Finds the peers that have ended with evicted blocks mapped.
pub fn forget_ended_readers() {
    let leases = Vec::from_iter(EVICTED.lock().iter().map(|block| block.lease.clone()));
    memory_lease::forget_ended_readers(leases.iter());
}

pub fn are_evicted_mapped() -> bool {
    EVICTED.lock().iter().any(|block| block.lease.has_readers())
}

/// Frees the evicted blocks that no peer maps, and says whether there were any.
pub fn free_evicted() -> bool {
    let unmapped = Vec::from_iter(EVICTED.lock().extract_if(.., |it| !it.lease.has_readers()));
    !unmapped.is_empty()
}

/// Rounds up by at most a quarter, so that calls of similar sizes share blocks.
fn block_size(space: Space, bytes: usize) -> usize {
    let smallest =
        if space == Space::Device { SMALLEST_DEVICE_BLOCK } else { SMALLEST_PINNED_BLOCK };
    let bytes = bytes.clamp(1, isize::MAX as usize / 2);
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(smallest))
}
