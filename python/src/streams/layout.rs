//! A collective as it runs in the group's buffer, and the copies that take its tensors there and back.

use ucc::Collective::{self, *};
use ucc::internals::hal::CopyOp;
use ucc::raw::{Buffer, Call, Counts, Elements};
use ucc::{Memory, internals};

/// The output starts at a multiple of this, as an allocation would.
const ALIGNMENT: usize = 256;

/// The address and the size of each block of a side, in order.
pub type Blocks = Vec<(usize, usize)>;

pub fn blocks(side: &Buffer) -> Blocks {
    let (base, width) = (side.base.expose_provenance(), side.datatype.bytes());
    let (mut next, counts) = (0, counts(side).into_iter().enumerate());
    let block = |(index, count): (usize, usize)| {
        let start = match side.elements {
            Elements::Blocks { displacements: Some(Counts::Usize(all)), .. } => all[index],
            _ => next,
        };
        next += count;
        (base + start * width, count * width)
    };
    counts.map(block).collect()
}

fn counts(side: &Buffer) -> Vec<usize> {
    match side.elements {
        Elements::Count(count) => vec![count],
        Elements::Blocks { counts: Counts::Usize(counts), .. } => counts.to_vec(),
        _ => unreachable!("the package gives its counts as usize"),
    }
}

pub fn total(blocks: &Blocks) -> usize {
    blocks.iter().map(|block| block.1).sum()
}

/// A call whose shape every rank can tell from its own arguments.
pub struct Layout {
    /// Equal on all ranks, and never 0.
    pub digest: u64,
    /// The larger side's size, which is also equal on all ranks.
    pub bytes: usize,
    collective: Collective,
    rank: usize,
    inputs: Blocks,
    outputs: Blocks,
}

impl Layout {
    /// `None` for other calls, and for those that the library will refuse.
    pub fn of(call: &Call, rank: usize, size: usize) -> Option<Self> {
        let (collective, is_root) = (call.collective, rank == call.root);
        let (src, dst) = (blocks(&call.src), blocks(&call.dst));
        let (whole, own) = (total(&dst), dst.get(rank).map(|block| block.1));
        let only_if = |is_used: bool| if is_used { dst.clone() } else { Vec::new() };
        let (inputs, outputs) = match collective {
            Allreduce => (dst.clone(), dst),
            Bcast => (only_if(is_root), only_if(!is_root)),
            Reduce => (dst.clone(), only_if(is_root)),
            Allgather if call.in_place => {
                (vec![(dst[0].0 + whole / size * rank, whole / size)], dst)
            }
            Allgather if total(&src) * size == whole => (src, dst),
            Allgatherv if Some(total(&src)) == own => (src, dst),
            ReduceScatter if total(&src) == whole * size => (src, dst),
            ReduceScatterv if total(&src) == whole => (src, vec![(dst[0].0, own?)]),
            Alltoallv if src.iter().chain(&dst).all(|block| Some(block.1) == own) => (src, dst),
            _ => return None,
        };
        let (datatype, op) = (call.dst.datatype.name(), call.op.code());
        let shape = (collective.name(), datatype, op, call.root, counts(&call.dst));
        let (digest, bytes) = (internals::host::digest(shape) | 1, whole.max(total(&inputs)));
        Some(Self { digest, bytes, collective, rank, inputs, outputs })
    }

    /// The part of an alltoallv that goes through the kept call with blocks of `block_bytes`: this
    /// rank's own block, and those of the peers that `is_kept`. `Err` is a rank whose size is wrong.
    pub fn of_some_peers(
        call: &Call,
        rank: usize,
        (digest, block_bytes): (u64, usize),
        is_kept: impl Fn(usize) -> bool,
    ) -> Result<Self, usize> {
        let (mut inputs, mut outputs) = (blocks(&call.src), blocks(&call.dst));
        for (peer, (input, output)) in inputs.iter_mut().zip(&mut outputs).enumerate() {
            if peer != rank && !is_kept(peer) {
                (input.1, output.1) = (0, 0);
            } else if input.1 != output.1 || peer != rank && input.1 != block_bytes {
                return Err(peer);
            }
        }
        let bytes = block_bytes * inputs.len();
        Ok(Self { digest, bytes, collective: Alltoallv, rank, inputs, outputs })
    }

    /// How much of the buffer the call takes.
    pub fn buffer_bytes(&self) -> usize {
        self.output_offset() + self.bytes
    }

    fn output_offset(&self) -> usize {
        let is_in_place = matches!(self.collective, Allreduce | Bcast | Reduce);
        if is_in_place { 0 } else { self.bytes.next_multiple_of(ALIGNMENT) }
    }

    /// Hands `init` the same call in the buffer at `start`.
    pub fn in_buffer<T>(&self, call: &Call, start: usize, init: impl FnOnce(&Call) -> T) -> T {
        let datatype = call.dst.datatype;
        let side = |offset: usize, count| {
            let base = std::ptr::with_exposed_provenance_mut(start + offset);
            Buffer::new(base, count, datatype, Memory::Device)
        };
        let mut counts = counts(&call.dst);
        if self.collective == Alltoallv {
            // A rank's own block goes straight to its output.
            counts[self.rank] = 0;
        }
        let blocks = Elements::Blocks { counts: Counts::Usize(&counts), displacements: None };
        let src = side(0, total(&self.inputs) / datatype.bytes());
        let dst = side(self.output_offset(), counts[0]);
        let mut moved = call.clone();
        moved.in_place = self.collective == Allreduce;
        (moved.src, moved.dst) = match self.collective {
            Allreduce | Bcast => (Buffer::NONE, dst),
            Alltoallv => (src.with_elements(blocks), dst.with_elements(blocks)),
            Allgatherv | ReduceScatterv => (src, dst.with_elements(blocks)),
            _ => (src, dst),
        };
        init(&moved)
    }

    /// The copies into the buffer at `start`, and those out of it.
    pub fn copies(&self, start: usize) -> [Vec<CopyOp>; 2] {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        self.place(&self.inputs, start, |tensor, to, bytes| add(&mut before, to, tensor, bytes));
        self.place(&self.outputs, start + self.output_offset(), |tensor, from, bytes| {
            add(&mut after, tensor, from, bytes)
        });
        if self.collective == Alltoallv {
            let ((from, bytes), (to, _)) = (self.inputs[self.rank], self.outputs[self.rank]);
            add(&mut before, to, from, bytes);
        }
        [before, after]
    }

    /// Calls `each` with a block's address in its tensor and in the buffer, and with its size.
    fn place(&self, blocks: &Blocks, mut at: usize, mut each: impl FnMut(usize, usize, usize)) {
        let is_alltoall = self.collective == Alltoallv;
        for (peer, &(address, bytes)) in blocks.iter().enumerate() {
            if !is_alltoall || peer != self.rank {
                each(address, at, bytes);
                at += if is_alltoall { self.bytes / blocks.len() } else { bytes };
            }
        }
    }
}

fn add(copies: &mut Vec<CopyOp>, to: usize, from: usize, bytes: usize) {
    copies.extend((bytes > 0).then_some(CopyOp { to, from, bytes, local: true }));
}
