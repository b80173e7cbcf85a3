//! Device and pinned memory that calls borrow.

use crate::Result;
use crate::device::{Allocation, Device, Owner, Space};

/// Other processes map device memory in units of this size, so no block shares one.
const SMALLEST_DEVICE_BLOCK: usize = 2 << 20;
const SMALLEST_PINNED_BLOCK: usize = 64 << 10;
/// Idle blocks beyond this many bytes are freed when the pool has to grow.
const IDLE_BYTES: usize = 256 << 20;

/// A borrowed block. It returns to its pool when it is dropped, which calls no driver.
pub(super) struct Loan {
    pub allocation: Allocation,
    _owner: Owner,
}

impl Loan {
    pub fn address(&self) -> usize {
        self.allocation.start
    }
}

/// A block is idle while the pool has the only reference to its owner.
#[derive(Default)]
pub(super) struct Pool {
    /// From the least recently borrowed on.
    blocks: Vec<(Allocation, Owner)>,
}

impl Pool {
    /// Blocks that have to go are put in `retired`, as [`Device::import`] does with mappings.
    pub fn borrow(
        &mut self,
        device: &dyn Device,
        space: Space,
        bytes: usize,
        retired: &mut Vec<Owner>,
    ) -> Result<Loan> {
        let size = block_size(space, bytes);
        let fits = |block: &(Allocation, Owner)| {
            block.0.space == space && (size..=size * 2).contains(&block.0.bytes) && is_idle(block)
        };
        let block = match self.blocks.iter().rposition(fits) {
            Some(index) => self.blocks.remove(index),
            None => {
                let block = device.allocate(space, size);
                self.trim(space, if block.is_ok() { IDLE_BYTES } else { 0 }, retired);
                block?
            }
        };
        let loan = Loan { allocation: block.0, _owner: block.1.clone() };
        self.blocks.push(block);
        Ok(loan)
    }

    fn trim(&mut self, space: Space, keep: usize, retired: &mut Vec<Owner>) {
        let is_spare = |block: &(Allocation, Owner)| block.0.space == space && is_idle(block);
        let spare = self.blocks.iter().filter(|block| is_spare(block));
        let mut bytes: usize = spare.map(|block| block.0.bytes).sum();
        let gone = self.blocks.extract_if(.., |block| {
            let goes = bytes > keep && is_spare(block);
            bytes = bytes.saturating_sub(if goes { block.0.bytes } else { 0 });
            goes
        });
        retired.extend(gone.map(|block| block.1));
    }
}

fn is_idle(block: &(Allocation, Owner)) -> bool {
    Owner::strong_count(&block.1) == 1
}

/// Rounds up by at most a quarter, so that calls of similar sizes share blocks.
fn block_size(space: Space, bytes: usize) -> usize {
    let smallest =
        if space == Space::Device { SMALLEST_DEVICE_BLOCK } else { SMALLEST_PINNED_BLOCK };
    let bytes = bytes.clamp(1, isize::MAX as usize / 2);
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(smallest))
}
