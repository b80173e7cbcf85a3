//! Fills arrays with values that no other iteration has, and checks what calls made of them.

use std::ops::Range;

use ucc::{Element, Op};

use crate::check::values::{PERIOD, Values};
use crate::error::{Error, Result};
use crate::layout::Content;
use crate::memory::Array;
use crate::random::Random;

/// The most elements that go to or come from an array at once.
const STRETCH: usize = 16 * PERIOD;

/// The values of one call, whose sums are exact in any order.
#[derive(Clone, Copy)]
pub struct Data {
    ranks: usize,
    salt: u64,
}

impl Data {
    /// `keys` tell the call from all others, and are the same on its `ranks`.
    pub fn new(ranks: usize, keys: &[u64]) -> Self {
        Self { ranks, salt: Random::new(keys).bits() }
    }

    /// The first elements of a block of `count`, after which it repeats.
    fn stretch<T: Element>(&self, content: Content, count: usize) -> Vec<T> {
        let (operands, salt) = (self.ranks, self.salt);
        let values = Values { datatype: T::DATATYPE, op: &Op::Sum, operands, salt };
        let bytes = values.period(content, count);
        let mut stretch = vec![T::zeroed(); count.min(STRETCH)];
        for part in bytemuck::cast_slice_mut::<T, u8>(&mut stretch).chunks_mut(bytes.len().max(1)) {
            part.copy_from_slice(&bytes[..part.len()]);
        }
        stretch
    }

    pub fn fill<T: Element>(
        &self,
        array: &mut Array<T>,
        block: Range<usize>,
        content: Content,
    ) -> Result {
        let values = self.stretch(content, block.len());
        let mut starts = block.clone().step_by(STRETCH);
        starts.try_for_each(|at| array.upload(at, &values[..STRETCH.min(block.end - at)]))
    }

    /// Fails, naming `what`, unless the block holds `content`.
    pub fn check<T: Element>(
        &self,
        array: &Array<T>,
        block: Range<usize>,
        content: Content,
        what: &dyn Fn() -> String,
    ) -> Result {
        let expected = self.stretch::<T>(content, block.len());
        let mut found = expected.clone();
        for at in block.clone().step_by(STRETCH) {
            let count = STRETCH.min(block.end - at);
            array.download(at, &mut found[..count])?;
            if let Some(index) = first_difference(&found[..count], &expected[..count]) {
                return Err(wrong(&what(), at + index));
            }
        }
        Ok(())
    }

    /// Makes all of `array` this rank's part of a sum.
    pub fn fill_operand<T: Element>(&self, array: &mut Array<T>, from: usize) -> Result {
        self.fill(array, 0..array.len(), Content::Operand { from, block: 0 })
    }

    /// Checks that all of `array` is the sum of all ranks' [operands](Self::fill_operand).
    pub fn check_sum<T: Element>(&self, array: &Array<T>, what: &dyn Fn() -> String) -> Result {
        self.check(array, 0..array.len(), Content::Reduced { block: 0 }, what)
    }
}

/// Where two lists first differ in their bits, or one ends before the other.
pub fn first_difference<T: Element>(found: &[T], expected: &[T]) -> Option<usize> {
    let bytes = bytemuck::cast_slice::<T, u8>;
    if bytes(found) == bytes(expected) {
        return None;
    }
    let is_same = |(a, b): &(&T, &T)| bytemuck::bytes_of(*a) == bytemuck::bytes_of(*b);
    Some(found.iter().zip(expected).take_while(is_same).count())
}

pub fn wrong(what: &str, index: usize) -> Error {
    Error::Failed(format!("wrong result: {what}, at element {index}"))
}

/// A whole number from `-reach` to `reach` that looks random. Sums of such floats are exact.
#[inline]
pub fn small_number(salt: u64, index: usize, reach: u32) -> f32 {
    let mixed = (salt ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32;
    (((mixed * u64::from(2 * reach + 1)) >> 32) as i32 - reach as i32) as f32
}
