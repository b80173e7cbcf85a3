//! Checks that a plan stays inside its buffers. The engine's copies rely on that.

use crate::{Area, Input, Length, Plan, Repeat, Round, Span, Start};

/// What the source or the destination holds in every call of one shape.
#[derive(Clone, Copy, Debug)]
pub enum Capacity {
    /// This many bytes.
    Bytes(usize),
    /// This many blocks of a vector call. The rank's own block is equally long on both sides.
    Blocks(usize),
}

struct Bounds {
    sides: [Capacity; 2],
    scratch_bytes: usize,
    rank: usize,
    repeat: Repeat,
}

impl Plan {
    /// Returns the first span of `rank`'s plan that could leave its buffer, or write the source.
    pub fn check_bounds(&self, sides: [Capacity; 2], rank: usize) -> Result<(), Span> {
        self.lanes.iter().flat_map(|lane| &lane.stages).try_for_each(|stage| {
            let (scratch_bytes, repeat) = (self.scratch_bytes, stage.repeat);
            let bounds = Bounds { sides, scratch_bytes, rank, repeat };
            stage.rounds.iter().try_for_each(|round| bounds.check(round))
        })
    }
}

impl Bounds {
    fn check(&self, round: &Round) -> Result<(), Span> {
        // A step reads as many bytes from each input as it writes.
        let read = |from: Span, to: Span| match self.length(from) == self.length(to) {
            true if self.holds(from) => Ok(()),
            _ => Err(from),
        };
        let write = |to: Span| if to.area == Area::Src { Err(to) } else { read(to, to) };
        round.sends.iter().try_for_each(|send| read(send.span, send.span))?;
        round.recvs.iter().try_for_each(|recv| write(recv.span))?;
        round.copies.iter().try_for_each(|copy| write(copy.to).and(read(copy.from, copy.to)))?;
        round.reduces.iter().try_for_each(|reduce| {
            write(reduce.output)?;
            reduce.inputs.iter().try_for_each(|input| match *input {
                Input::Local(span) => read(span, reduce.output),
                Input::Peer { .. } => Ok(()),
            })
        })
    }

    fn capacity(&self, area: Area) -> Capacity {
        self.sides.get(area as usize).copied().unwrap_or(Capacity::Bytes(self.scratch_bytes))
    }

    /// A span's length, or `None` for that of the rank's own block.
    fn length(&self, span: Span) -> Option<Length> {
        let Length::Block(area, index) = span.length else { return Some(span.length) };
        let is_own = index == self.rank || matches!(self.capacity(area), Capacity::Blocks(1));
        (!is_own).then_some(span.length)
    }

    fn holds(&self, span: Span) -> bool {
        let exists = |area, index| match self.capacity(area) {
            Capacity::Blocks(blocks) => blocks == 1 || index < blocks,
            Capacity::Bytes(_) => false,
        };
        let bytes = match span.length {
            Length::Bytes(bytes) => bytes,
            Length::Block(area, index) if exists(area, index) => usize::MAX,
            Length::Block(..) => return false,
        };
        let reach = match (self.repeat, span.area) {
            (Repeat::Windowed { bytes: window }, Area::Scratch) => bytes.min(window),
            (Repeat::Shifted { times, bytes: shift }, Area::Src | Area::Dst) => {
                bytes.saturating_add(shift.saturating_mul(times.saturating_sub(1)))
            }
            _ => bytes,
        };
        match (span.start, self.capacity(span.area)) {
            (Start::At(_), _) if bytes == 0 => true,
            (Start::At(offset), Capacity::Bytes(size)) => offset.saturating_add(reach) <= size,
            (Start::At(_), Capacity::Blocks(_)) => false,
            (Start::Block(index), _) => {
                span.length == Length::Block(span.area, index)
                    && !matches!(self.repeat, Repeat::Shifted { .. })
            }
        }
    }
}
