//! A rank's two buffers: fills them before a call, and checks every byte after it.

mod changing;
pub mod values;

use std::ops::Range;

pub use self::changing::{ChangingInput, Input};
use self::values::{PERIOD, Values};
use crate::error::{Error, Result};
use crate::layout::{Case, Content, Layout, Piece, Side, Size};
use crate::memory::{Array, ensure_room};
use crate::rank::Rank;

/// The elements after the destination that no call may write.
const GUARD: usize = 64;
/// The most periods that go to or come from a buffer at once.
const PERIODS_PER_COPY: usize = 32;

/// The source and the destination of a rank's calls.
pub struct Buffers {
    arrays: [Array<u8>; 2],
    /// Grows with each fill, alike on all ranks, so that no earlier result passes for a later one.
    salt: u64,
}

impl Buffers {
    /// Allocates buffers that serve all these sizes, if they fit beside `other_bytes` that the rank
    /// will need. All ranks call it.
    pub fn for_sizes(rank: &Rank, case: &Case, sizes: &[Size], other_bytes: usize) -> Result<Self> {
        let [src, dst] = Self::lengths(rank, case, sizes, other_bytes)?;
        Ok(Self { arrays: [Array::zeroed(rank, src)?, Array::zeroed(rank, dst)?], salt: 0 })
    }

    /// As [`for_sizes`](Self::for_sizes), for one size and with no more alignment than `malloc`'s.
    pub fn from_malloc(rank: &Rank, case: &Case, size: &Size) -> Result<Self> {
        let lengths = Self::lengths(rank, case, std::slice::from_ref(size), 0)?;
        Ok(Self { arrays: lengths.map(Array::from_malloc), salt: 0 })
    }

    fn lengths(rank: &Rank, case: &Case, sizes: &[Size], other_bytes: usize) -> Result<[usize; 2]> {
        sizes.iter().try_for_each(|size| size.ensure_countable(case, rank.size()))?;
        let layouts = sizes.iter().flat_map(|size| Layout::for_each_root(case, size, rank));
        let counts = layouts.fold([1, GUARD], |[src, dst], layout| {
            [layout.extent(Side::Src).max(src), (layout.extent(Side::Dst) + GUARD).max(dst)]
        });
        let [src, dst] = counts.map(|count| count * case.datatype.bytes());
        ensure_room(rank, src + dst + other_bytes, "use smaller counts")?;
        Ok([src, dst])
    }

    /// The addresses of the source and the destination, which hold until the buffers are dropped.
    pub fn addresses(&mut self) -> [*mut u8; 2] {
        self.arrays.each_mut().map(Array::as_mut_ptr)
    }

    /// Writes new inputs, and makes every other byte of the outputs wrong.
    pub fn fill(&mut self, case: &Case, layout: &Layout) -> Result {
        self.salt += 1;
        let (values, guard) = (self.values(case, layout), guard(layout));
        let outputs = layout.outputs.iter().map(|piece| (piece, u8::MAX));
        let inputs = layout.inputs.iter().chain([&guard]).map(|piece| (piece, 0));
        for (piece, flip) in outputs.chain(inputs) {
            let (mut bytes, ranges) = stretches(&values, piece);
            bytes.iter_mut().for_each(|byte| *byte ^= flip);
            for range in ranges {
                self.arrays[piece.side as usize].upload(range.start, &bytes[..range.len()])?;
            }
        }
        Ok(())
    }

    /// Checks that one call since the last fill has written its outputs, and has left alone the
    /// source and what follows the destination. An error starts with `subject`.
    pub fn verify(&self, case: &Case, layout: &Layout, subject: &str) -> Result {
        let (values, guard) = (self.values(case, layout), guard(layout));
        let source = layout.inputs.iter().filter(|piece| piece.side == Side::Src);
        let pieces = (layout.outputs.iter().map(|piece| (piece, "the destination")))
            .chain(source.map(|piece| (piece, "the source, which must not change")))
            .chain([(&guard, "the destination, past its end")]);
        for (piece, place) in pieces {
            let (expected, ranges) = stretches(&values, piece);
            let mut found = vec![0; expected.len()];
            for range in ranges {
                let (found, expected) = (&mut found[..range.len()], &expected[..range.len()]);
                self.arrays[piece.side as usize].download(range.start, found)?;
                if found != expected {
                    let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
                    let (byte, found, expected) = (range.start + at, found[at], expected[at]);
                    let element = byte / case.datatype.bytes();
                    return Err(Error::Failed(format!(
                        "{subject}: byte {byte} (element {element}) of {place} is {found:#04x}, \
                         not {expected:#04x}"
                    )));
                }
            }
        }
        Ok(())
    }

    fn values<'a>(&self, case: &'a Case, layout: &Layout) -> Values<'a> {
        Values { datatype: case.datatype, op: &case.op, operands: layout.operands, salt: self.salt }
    }
}

fn guard(layout: &Layout) -> Piece {
    let (end, content) = (layout.extent(Side::Dst), Content::Data { from: usize::MAX, block: 0 });
    Piece { side: Side::Dst, elements: end..end + GUARD, content }
}

/// Cuts a piece into ranges of bytes, and gives the bytes that each of them starts with.
fn stretches(values: &Values, piece: &Piece) -> (Vec<u8>, impl Iterator<Item = Range<usize>>) {
    let (count, width) = (piece.elements.len(), values.datatype.bytes());
    let periods = count.div_ceil(PERIOD).min(PERIODS_PER_COPY);
    let bytes = values.period(piece.content, count).repeat(periods);
    let (end, step) = (piece.elements.end * width, bytes.len().max(1));
    let starts = (piece.elements.start * width..end).step_by(step);
    (bytes, starts.map(move |start| start..end.min(start + step)))
}

#[cfg(test)]
mod tests {
    use ucc::Datatype;
    use ucc::bootstrap::ThreadOob;

    use super::*;
    use crate::layout::Operation;
    use crate::rank::{Meeting, MemoryKind, RankKind};

    fn lone_rank() -> Rank {
        let meeting: Meeting = Box::new(ThreadOob::group(1).remove(0));
        Rank::new(std::rc::Rc::new(meeting.into()), RankKind::Threads, MemoryKind::Host).unwrap()
    }

    #[test]
    fn changing_input_writes_what_it_says_and_finds_a_stale_result() {
        let (case, count) = (Case::plain(Operation::Memcpy, Datatype::Int64), 2 * PERIOD + 5);
        let layouts = [Layout::new(&case, &Size::Even(count), 0, 0, 1)];
        for (input, written) in [(Input::Static, 2), (Input::Fresh, count)] {
            let mut buffers =
                Buffers::from_malloc(&lone_rank(), &case, &Size::Even(count)).unwrap();
            let mut changing = ChangingInput::new(input, &case, &layouts, &mut buffers);
            for _ in 0..70 {
                changing.write(0, &mut buffers);
                assert!(changing.verify(0, &buffers, "copy").is_err(), "the result is stale");
                let [src, dst] = &mut buffers.arrays;
                let pairs = src.on_host().chunks(8).zip(dst.on_host().chunks(8));
                assert_eq!(pairs.filter(|(new, old)| new != old).count(), written);
                dst.upload(0, src.on_host()).unwrap();
                changing.verify(0, &buffers, "copy").unwrap();
            }
        }
    }

    #[test]
    fn one_wrong_bit_anywhere_is_found() {
        let rank = lone_rank();
        let case = Case { inputs: 2, ..Case::plain(Operation::Memcpy, Datatype::Int16) };
        let count = PERIOD * PERIODS_PER_COPY + 5;
        let layout = Layout::new(&case, &Size::Even(count), 0, 0, 1);
        let mut buffers = Buffers::for_sizes(&rank, &case, &[Size::Even(count)], 0).unwrap();
        let verdict = |buffers: &Buffers| buffers.verify(&case, &layout, "copy");

        buffers.fill(&case, &layout).unwrap();
        assert!(verdict(&buffers).is_err(), "nothing was copied yet");
        let mut bytes = vec![0; 4 * count];
        buffers.arrays[0].download(0, &mut bytes).unwrap();
        buffers.arrays[1].upload(0, &bytes).unwrap();
        verdict(&buffers).unwrap();

        for (array, at) in [(1, 0), (1, 2 * count - 1), (1, 4 * count - 1), (1, 4 * count), (0, 7)]
        {
            let mut byte = [0];
            buffers.arrays[array].download(at, &mut byte).unwrap();
            buffers.arrays[array].upload(at, &[byte[0] ^ 4]).unwrap();
            let error = verdict(&buffers).unwrap_err();
            assert!(error.to_string().starts_with(&format!("copy: byte {at} ")), "{error}");
            assert_eq!(error.exit_code(), 1);
            buffers.arrays[array].upload(at, &byte).unwrap();
        }

        buffers.fill(&case, &layout).unwrap();
        buffers.arrays[1].upload(0, &bytes).unwrap();
        assert!(verdict(&buffers).is_err(), "the last call's result is stale");
    }
}
