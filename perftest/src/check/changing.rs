//! Input that changes before every call, so that every call's result can be checked.

use clap::ValueEnum;
use serde::Serialize;

use super::Buffers;
use super::values::PERIOD;
use crate::error::{Error, Result};
use crate::layout::{Case, Layout, Piece};

/// After so many calls the values come round again.
const SHIFTS: usize = 61;

/// How much of the input is written before each call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Input {
    /// The first and last element of each block, so the rest stays in the caches where it is
    Static,
    /// All of it, as in an application
    Fresh,
}

/// A block, and the values of which each call takes a window.
struct Block {
    side: usize,
    /// In bytes.
    start: usize,
    len: usize,
    values: Vec<u8>,
}

/// Writes each call's input in host memory, and checks both ends of each block of its result.
///
/// Each call's values are those of the last, moved by one element. Collectives work element by
/// element, so their results move alike, and nothing is computed between calls.
pub struct ChangingInput {
    input: Input,
    width: usize,
    /// The inputs and the outputs, for each root.
    calls: Vec<[Vec<Block>; 2]>,
    shift: usize,
}

impl ChangingInput {
    /// Prepares the values for calls that have these layouts. All ranks call it.
    pub fn new(input: Input, case: &Case, layouts: &[Layout], buffers: &mut Buffers) -> Self {
        buffers.salt += 1;
        let width = case.datatype.bytes();
        let blocks = |layout: &Layout, pieces: &[Piece]| {
            let block = |Piece { side, elements, content }: &Piece| {
                let count = elements.len().min(PERIOD) + SHIFTS;
                let period = buffers.values(case, layout).period(*content, count);
                let values = period.into_iter().cycle().take(count * width).collect();
                let (start, len) = (elements.start * width, elements.len() * width);
                Block { side: *side as usize, start, len, values }
            };
            Vec::from_iter(pieces.iter().filter(|piece| !piece.elements.is_empty()).map(block))
        };
        let call = |it: &Layout| [blocks(it, &it.inputs), blocks(it, &it.outputs)];
        Self { input, width, calls: layouts.iter().map(call).collect(), shift: 0 }
    }

    /// Writes the input of the next call, which has the layout of this index.
    pub fn write(&mut self, layout: usize, buffers: &mut Buffers) {
        self.shift = (self.shift + 1) % SHIFTS;
        for block in &self.calls[layout][0] {
            let bytes = &mut buffers.arrays[block.side].on_host_mut()[block.start..][..block.len];
            if self.input == Input::Fresh {
                for period in bytes.chunks_mut(PERIOD * self.width) {
                    period.copy_from_slice(self.window(block, 0, period.len()));
                }
            } else {
                for at in [0, block.len - self.width] {
                    bytes[at..][..self.width].copy_from_slice(self.window(block, at, self.width));
                }
            }
        }
    }

    /// Checks the call since the last write. An error starts with `subject`.
    pub fn verify(&self, layout: usize, buffers: &Buffers, subject: &str) -> Result {
        for block in &self.calls[layout][1] {
            for at in [0, block.len - self.width] {
                let found = &buffers.arrays[block.side].on_host()[block.start + at..][..self.width];
                let expected = self.window(block, at, self.width);
                if found != expected {
                    let element = (block.start + at) / self.width;
                    return Err(Error::Failed(format!(
                        "{subject}: element {element} of the destination has the bytes \
                         {found:02x?}, not {expected:02x?}"
                    )));
                }
            }
        }
        Ok(())
    }

    /// The present values of `len` bytes of a block, from byte `at` on.
    fn window<'a>(&self, block: &'a Block, at: usize, len: usize) -> &'a [u8] {
        &block.values[at % (PERIOD * self.width) + self.shift * self.width..][..len]
    }
}
