//! Launches the kernels of `kernels/kernels.cu`, whose parameter structs are mirrored here.

use std::num::NonZeroUsize;

use ucc_base::{Datatype, Error, ErrorKind, Op, Result, Weights};
use ucc_gpu::hal::{CopyOp, RawStream, ReduceOp};

use crate::{Gpu, Kernel, Module};

const PTX: &str = include_str!("../kernels/kernels.ptx");

#[rustfmt::skip]
const REDUCIBLE: [Datatype; 12] = {
    use Datatype::*;
    [Int8, Int16, Int32, Int64, Uint8, Uint16, Uint32, Uint64, Float16, Bfloat16, Float32, Float64]
};

const VECTOR_BYTES: usize = 16;
/// The vectors that a thread of the copy kernel moves in one step.
const UNROLL: usize = 4;
/// The workers of a wave of the copy kernel. Any recent GPU holds as many blocks at once.
const WAVE: usize = 64;
const FEW_SEGMENTS: usize = 16;
/// As many as fit the 4 KiB that a launch may carry.
const MANY_SEGMENTS: usize = 127;
const INPUTS: usize = ReduceOp::MOST_INPUTS;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Segment {
    to: usize,
    from: usize,
    bytes: usize,
    workers_end: usize,
}

#[repr(C)]
struct Copies<const CAPACITY: usize> {
    count: u32,
    waves: u32,
    segments: [Segment; CAPACITY],
}

#[repr(C)]
struct Reduction {
    output: usize,
    bytes: usize,
    op: u32,
    divisor: u32,
    count: u32,
    skewed: u32,
    inputs: [usize; INPUTS],
    shifts: [u8; INPUTS],
}

/// The largest launch allowed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    blocks: usize,
    threads: usize,
}

impl Grid {
    pub fn new(multiprocessors: usize, cap: Option<NonZeroUsize>) -> Self {
        match cap {
            // A block runs on one SM, so few large blocks get the most from few SMs.
            Some(cap) => Self { blocks: cap.get().min(multiprocessors), threads: 1024 },
            // Many short blocks let the GPU even out the load, and give way to other kernels.
            None => Self { blocks: multiprocessors * 64, threads: 256 },
        }
    }
}

/// Every kernel, loaded at once: a later load could wait behind a stream that waits for a peer.
pub(crate) struct Kernels {
    copy_few: Kernel,
    copy_many: Kernel,
    reduce: Vec<Kernel>,
}

impl Kernels {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        let module = Module::from_ptx(gpu, PTX)?;
        let reduce = REDUCIBLE.iter().map(|name| module.kernel(&format!("ucc_reduce_{name}")));
        Ok(Self {
            reduce: reduce.collect::<Result<_>>()?,
            copy_few: module.kernel("ucc_copy_few")?,
            copy_many: module.kernel("ucc_copy_many")?,
        })
    }

    /// The kernel and its code for the operation.
    pub fn reducer(&self, datatype: Datatype, op: &Op) -> Option<(&Kernel, u32)> {
        let code = match op {
            Op::Sum | Op::Avg => 0,
            Op::Prod => 1,
            Op::Max => 2,
            Op::Min => 3,
            Op::LogicalAnd => 4,
            Op::LogicalOr => 5,
            Op::LogicalXor => 6,
            Op::BitAnd => 7,
            Op::BitOr => 8,
            Op::BitXor => 9,
            _ => return None,
        };
        Some((&self.reduce[REDUCIBLE.iter().position(|&known| known == datatype)?], code))
    }

    /// The stream is live, and the memory is valid until the work is done.
    pub unsafe fn copy(&self, stream: RawStream, grid: Grid, copies: &[CopyOp]) -> Result<()> {
        for copies in copies.chunks(MANY_SEGMENTS) {
            let threads = grid.threads as u32;
            if copies.len() <= FEW_SEGMENTS {
                let (segments, blocks) = share_out::<FEW_SEGMENTS>(copies, grid);
                // SAFETY: the parameter mirrors the kernel's, and the caller vouches for the memory.
                unsafe { self.copy_few.launch(stream, blocks, threads, &segments) }?;
            } else {
                let (segments, blocks) = share_out::<MANY_SEGMENTS>(copies, grid);
                // SAFETY: as above.
                unsafe { self.copy_many.launch(stream, blocks, threads, &segments) }?;
            }
        }
        Ok(())
    }

    /// As for `copy`.
    pub unsafe fn reduce(&self, stream: RawStream, grid: Grid, reduce: &ReduceOp) -> Result<()> {
        let ReduceOp { output, inputs, bytes, datatype, op, weights } = *reduce;
        let found = self.reducer(datatype, op).filter(|_| inputs.len() <= INPUTS);
        let (kernel, code) = found.ok_or_else(|| {
            let message = format!("no kernel for {op:?} of {} inputs of {datatype}", inputs.len());
            Error::new(ErrorKind::NotSupported, message)
        })?;
        let divides = matches!(op, Op::Avg) && (datatype.is_floating() || weights.completes());
        let mut reduction = Reduction {
            output,
            bytes,
            op: code,
            divisor: if divides { weights.divisor() as u32 } else { 1 },
            count: inputs.len() as u32,
            skewed: inputs.iter().any(|input| (input ^ output) % VECTOR_BYTES != 0).into(),
            inputs: [0; INPUTS],
            shifts: [0; INPUTS],
        };
        for (index, (&input, &weight)) in inputs.iter().zip(weights.inputs()).enumerate() {
            reduction.inputs[index] = input;
            reduction.shifts[index] = Weights::scale(weight).ilog2() as u8;
        }
        let blocks = bytes.div_ceil(grid.threads * VECTOR_BYTES).clamp(1, grid.blocks) as u32;
        // SAFETY: the parameter mirrors the kernel's, and the caller vouches for the memory.
        unsafe { kernel.launch(stream, blocks, grid.threads as u32, &reduction) }
    }
}

/// Gives each copy a share of every wave in proportion to its size. Returns the blocks to launch, too.
fn share_out<const CAPACITY: usize>(copies: &[CopyOp], grid: Grid) -> (Copies<CAPACITY>, u32) {
    let tiles = |copy: &CopyOp| copy.bytes.div_ceil(grid.threads * UNROLL * VECTOR_BYTES);
    let all_tiles = copies.iter().map(tiles).sum::<usize>();
    // Under a cap, blocks take several workers each, so that an odd one left over is a small one.
    let tiles_per_worker = all_tiles.div_ceil(grid.blocks.max(1024)).max(1);
    let waves = all_tiles.div_ceil(tiles_per_worker * WAVE.min(grid.blocks).max(copies.len()));
    let (mut segments, mut workers_end) = ([Segment::default(); CAPACITY], 0);
    for (segment, copy) in segments.iter_mut().zip(copies) {
        workers_end += tiles(copy).div_ceil(tiles_per_worker * waves);
        *segment = Segment { to: copy.to, from: copy.from, bytes: copy.bytes, workers_end };
    }
    let table = Copies { count: copies.len() as u32, waves: waves as u32, segments };
    (table, (waves * workers_end).min(grid.blocks) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where each copy's workers end in a wave, the waves, and the blocks.
    fn workers(sizes: &[usize], grid: Grid) -> (Vec<usize>, u32, u32) {
        let copy = |&bytes| CopyOp { to: 0, from: 0, bytes, local: false };
        let (table, blocks) = share_out::<4>(&Vec::from_iter(sizes.iter().map(copy)), grid);
        let ends = table.segments[..sizes.len()].iter().map(|it| it.workers_end);
        (ends.collect(), table.waves, blocks)
    }

    #[test]
    fn copies_get_workers_by_their_sizes_and_blocks_up_to_the_cap() {
        let whole = Grid::new(132, None);
        assert_eq!(workers(&[1, 512 << 10, 64 << 10], whole), (vec![1, 33, 37], 1, 37));
        assert_eq!(workers(&[3 << 29, 1 << 29], whole), (vec![48, 64], 128, 8192));
        let capped = Grid::new(132, NonZeroUsize::new(8));
        assert_eq!(workers(&[1 << 30, 1], capped), (vec![8, 9], 121, 8));
        assert_eq!(workers(&[1 << 30], Grid::new(4, NonZeroUsize::new(8))).2, 4);
    }

    #[test]
    fn the_parameters_have_the_sizes_that_the_ptx_declares() {
        let declared = |kernel: &str| {
            let (before, _) = PTX.split_once(&format!("{kernel}_param_0[")).unwrap();
            let rest = &PTX[before.len()..];
            rest[rest.find('[').unwrap() + 1..rest.find(']').unwrap()].parse::<usize>().unwrap()
        };
        assert_eq!(declared("ucc_copy_few"), size_of::<Copies<FEW_SEGMENTS>>());
        assert_eq!(declared("ucc_copy_many"), size_of::<Copies<MANY_SEGMENTS>>());
        for datatype in REDUCIBLE {
            assert_eq!(declared(&format!("ucc_reduce_{datatype}")), size_of::<Reduction>());
        }
    }
}
