//! Device and pinned memory that calls borrow.
//!
//! Device memory must not be freed while another process has it mapped, and mappings outlast calls.
//! So each block has shared words that count its readers. A block that has to go is recalled by
//! revoking those, and is freed once the count is 0.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::words::{WordStore, Words, WordsName};
use crate::Result;
use crate::device::{Allocation, Claim, Device, Owner, Space};

/// Other processes map device memory in units of this size, so no block shares one.
const SMALLEST_DEVICE_BLOCK: usize = 2 << 20;
const SMALLEST_PINNED_BLOCK: usize = 64 << 10;
/// Idle blocks beyond this many bytes are recalled when the pool has to grow.
const IDLE_BYTES: usize = 256 << 20;
/// How long a closing pool waits for its readers.
const LINGER: Duration = Duration::from_secs(1);

/// The blocks that wait for their readers. They are the process's, since they may outlive a context.
static RECALLED: Mutex<Vec<Loan>> = Mutex::new(Vec::new());

/// A hold on a block. A borrower returns it to its pool by dropping it, which calls no driver.
#[derive(Clone)]
pub(super) struct Loan {
    pub allocation: Allocation,
    owner: Owner,
    readers: Words,
}

impl Loan {
    pub fn address(&self) -> usize {
        self.allocation.start
    }

    /// Where a peer [claims](claim) the block.
    pub fn readers(&self) -> WordsName {
        self.readers.name()
    }

    fn is_idle(&self) -> bool {
        Owner::strong_count(&self.owner) == 1
    }

    fn is_claimed(&self) -> bool {
        self.readers.get(0).load(SeqCst) > 0
    }
}

struct Reader(Words);

/// Counts this process among the readers of a peer's block, unless that has been recalled.
pub(super) fn claim(readers: Words) -> Option<Box<dyn Claim>> {
    // Each side writes before it looks, so one of them sees the other.
    readers.get(0).fetch_add(1, SeqCst);
    let reader = Reader(readers);
    (!reader.is_recalled()).then(|| Box::new(reader) as _)
}

impl Claim for Reader {
    fn is_recalled(&self) -> bool {
        self.0.is_revoked()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.get(0).fetch_sub(1, SeqCst);
    }
}

#[derive(Default)]
pub(super) struct Pool {
    /// From the least recently borrowed on.
    blocks: Vec<Loan>,
}

impl Pool {
    /// Blocks that can be freed are put in `retired`, as [`Device::import`] does with mappings.
    pub fn borrow(
        &mut self,
        device: &dyn Device,
        words: &Mutex<WordStore>,
        (space, bytes): (Space, usize),
        retired: &mut Vec<Owner>,
    ) -> Result<Loan> {
        let size = block_size(space, bytes);
        let fits = |block: &Loan| {
            let Allocation { space: its_space, bytes, .. } = block.allocation;
            its_space == space && (size..=size * 2).contains(&bytes) && block.is_idle()
        };
        let block = match self.blocks.iter().rposition(fits) {
            Some(index) => Ok(self.blocks.remove(index)),
            None => {
                let block = allocate(device, words, space, size);
                self.trim(space, if block.is_ok() { IDLE_BYTES } else { 0 });
                block
            }
        };
        retired.extend(take_unclaimed());
        block.inspect(|block| self.blocks.push(block.clone()))
    }

    fn trim(&mut self, space: Space, keep: usize) {
        let is_spare = |block: &Loan| block.allocation.space == space && block.is_idle();
        let spare = self.blocks.iter().filter(|block| is_spare(block));
        let mut bytes: usize = spare.map(|block| block.allocation.bytes).sum();
        let gone = self.blocks.extract_if(.., |block| {
            let goes = bytes > keep && is_spare(block);
            bytes = bytes.saturating_sub(if goes { block.allocation.bytes } else { 0 });
            goes
        });
        RECALLED.lock().extend(gone.inspect(|block| block.readers.revoke()));
    }
}

impl Drop for Pool {
    /// Peers close their mappings with their own contexts, which is usually about now.
    fn drop(&mut self) {
        self.blocks.iter().for_each(|block| block.readers.revoke());
        let start = Instant::now();
        while self.blocks.iter().any(Loan::is_claimed) && start.elapsed() < LINGER {
            std::thread::sleep(Duration::from_millis(1));
        }
        RECALLED.lock().append(&mut self.blocks);
        drop(take_unclaimed());
    }
}

fn allocate(
    device: &dyn Device,
    words: &Mutex<WordStore>,
    space: Space,
    bytes: usize,
) -> Result<Loan> {
    let (allocation, owner) = device.allocate(space, bytes)?;
    let readers = words.lock().take(1)?;
    readers.get(0).store(0, SeqCst);
    Ok(Loan { allocation, owner, readers })
}

fn take_unclaimed() -> Vec<Owner> {
    let mut recalled = RECALLED.lock();
    recalled.extract_if(.., |block| !block.is_claimed()).map(|block| Arc::new(block) as _).collect()
}

/// Rounds up by at most a quarter, so that calls of similar sizes share blocks.
fn block_size(space: Space, bytes: usize) -> usize {
    let smallest =
        if space == Space::Device { SMALLEST_DEVICE_BLOCK } else { SMALLEST_PINNED_BLOCK };
    let bytes = bytes.clamp(1, isize::MAX as usize / 2);
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(smallest))
}
