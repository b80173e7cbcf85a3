//! The collectives that have a count for each rank.

use super::blocks::{BlockSource, length, with_counts};
use super::{Describe, Details, Source, Work, options, output};
use crate::{Blocks, Buffer, BufferMut, Collective, Error, InPlace, Reduction, Result};

/// Every rank gets every rank's `src`, each in its block of `dst`.
#[derive(Clone, Debug)]
pub struct Allgatherv<S, D, C> {
    /// What is read.
    pub src: S,
    /// What is written.
    pub dst: Blocks<D, C>,
    details: Details,
}

impl<S: Buffer, D: BufferMut<Element = S::Element>, C> Allgatherv<S, D, C> {
    /// A call from `src` to `dst`.
    pub fn new(src: S, dst: Blocks<D, C>) -> Self {
        Self { src, dst, details: Details::PLAIN }
    }
}

impl<D: BufferMut, C> Allgatherv<InPlace, D, C> {
    /// A call whose input is this rank's block.
    pub fn in_place(blocks: Blocks<D, C>) -> Self {
        Self { src: InPlace, dst: blocks, details: Details::PLAIN }
    }
}

impl<S: Source, D: BufferMut, C: AsRef<[usize]>> Describe for Allgatherv<S, D, C> {
    fn describe<R>(&mut self, _: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
        let (src, [_, dst]) = (self.src.side(), self.dst.output(true)?);
        submit(Work::Collective(self.details.call(Collective::Allgatherv, src, dst)))
    }
}

/// Block `j` of rank `i`'s `src` becomes block `i` of rank `j`'s `dst`, and must be as long.
#[derive(Clone, Debug)]
pub struct Alltoallv<S, D, C> {
    /// What is read.
    pub src: S,
    /// What is written.
    pub dst: Blocks<D, C>,
    details: Details,
}

impl<S: Buffer, E, D: BufferMut<Element = S::Element>, C> Alltoallv<Blocks<S, E>, D, C> {
    /// A call from `src` to `dst`.
    pub fn new(src: Blocks<S, E>, dst: Blocks<D, C>) -> Self {
        Self { src, dst, details: Details::PLAIN }
    }
}

impl<D: BufferMut, C> Alltoallv<InPlace, D, C> {
    /// A call that swaps each block with its peer's. All ranks must be in place, or none.
    pub fn in_place(blocks: Blocks<D, C>) -> Self {
        Self { src: InPlace, dst: blocks, details: Details::PLAIN }
    }
}

impl<S: BlockSource, D: BufferMut, C: AsRef<[usize]>> Describe for Alltoallv<S, D, C> {
    fn describe<R>(&mut self, _: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
        let (src, [_, dst]) = (self.src.blocks()?, self.dst.output(true)?);
        submit(Work::Collective(self.details.call(Collective::Alltoallv, src, dst)))
    }
}

/// The root gets every rank's `src`, each in its block of `dst`. Elsewhere `dst` is unused.
#[derive(Clone, Debug)]
pub struct Gatherv<S, D, C> {
    /// What is read.
    pub src: S,
    /// What is written.
    pub dst: Blocks<D, C>,
    details: Details,
}

impl<S: Buffer, D: BufferMut<Element = S::Element>, C> Gatherv<S, D, C> {
    /// A call from `src` to the root's `dst`.
    pub fn new(src: S, dst: Blocks<D, C>, root: usize) -> Self {
        Self { src, dst, details: Details::rooted(root) }
    }
}

impl<D: BufferMut, C> Gatherv<InPlace, D, C> {
    /// A call whose input is the root's own block, and elsewhere the whole buffer.
    pub fn in_place(blocks: Blocks<D, C>, root: usize) -> Self {
        Self { src: InPlace, dst: blocks, details: Details::rooted(root) }
    }
}

impl<S: Source, D: BufferMut, C: AsRef<[usize]>> Describe for Gatherv<S, D, C> {
    fn describe<R>(&mut self, rank: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
        let is_root = rank == self.details.root;
        let (src, [whole, dst]) = (self.src.side(), self.dst.output(is_root)?);
        let src = if is_root { src } else { src.or(Some(whole)) };
        submit(Work::Collective(self.details.call(Collective::Gatherv, src, dst)))
    }
}

/// Rank `i` gets block `i` of the root's `src`. Elsewhere `src` is unused.
#[derive(Clone, Debug)]
pub struct Scatterv<S, C, D> {
    /// What is read.
    pub src: Blocks<S, C>,
    /// What is written.
    pub dst: D,
    details: Details,
}

impl<S: Buffer, C, D: BufferMut<Element = S::Element>> Scatterv<S, C, D> {
    /// A call from the root's `src` to `dst`.
    pub fn new(src: Blocks<S, C>, dst: D, root: usize) -> Self {
        Self { src, dst, details: Details::rooted(root) }
    }
}

impl<S: BufferMut, C> Scatterv<S, C, InPlace> {
    /// A call in which the root keeps its own block where it is. Elsewhere the whole buffer is the
    /// destination.
    pub fn in_place(blocks: Blocks<S, C>, root: usize) -> Self {
        Self { src: blocks, dst: InPlace, details: Details::rooted(root) }
    }
}

impl<S: Buffer, C: AsRef<[usize]>, D: BufferMut> Describe for Scatterv<S, C, D> {
    fn describe<R>(&mut self, rank: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
        let dst = output(&mut self.dst);
        let src = if rank == self.details.root { self.src.input()? } else { dst };
        submit(Work::Collective(self.details.call(Collective::Scatterv, Some(src), dst)))
    }
}

impl<S: BufferMut, C: AsRef<[usize]>> Describe for Scatterv<S, C, InPlace> {
    fn describe<R>(&mut self, rank: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
        let is_root = rank == self.details.root;
        let only = if is_root { self.src.input()? } else { output(&mut self.src.buffer) };
        submit(Work::Collective(self.details.call(Collective::Scatterv, None, only)))
    }
}

/// Rank `i` gets its `counts[i]` elements of the reduction of all ranks' `src`.
#[derive(Clone, Debug)]
pub struct ReduceScatterv<S, D, C> {
    /// What is read.
    pub src: S,
    /// What is written.
    pub dst: D,
    counts: C,
    details: Details,
}

impl<S: Buffer, D: BufferMut<Element = S::Element>, C> ReduceScatterv<S, D, C> {
    /// A call from `src`, as long as all counts together, to `dst`, as long as this rank's.
    pub fn new(src: S, dst: D, counts: C, op: impl Into<Reduction<D::Element>>) -> Self {
        Self { src, dst, counts, details: Details::new(op.into().op, 0) }
    }
}

impl<D: BufferMut, C> ReduceScatterv<InPlace, D, C> {
    /// A call whose input is all of `buffer`, and whose result replaces this rank's block of it.
    pub fn in_place(buffer: D, counts: C, op: impl Into<Reduction<D::Element>>) -> Self {
        Self { src: InPlace, dst: buffer, counts, details: Details::new(op.into().op, 0) }
    }
}

impl<S: Source, D: BufferMut, C: AsRef<[usize]>> Describe for ReduceScatterv<S, D, C> {
    fn describe<R>(&mut self, rank: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
        let (counts, src, dst) = (self.counts.as_ref(), self.src.side(), output(&mut self.dst));
        let needed = match src {
            None => counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count)),
            // The raw tier refuses a list of the wrong length.
            Some(_) => counts.get(rank).copied().unwrap_or(length(&dst)),
        };
        if needed != length(&dst) {
            return Err(Error::invalid(format!(
                "reduce_scatterv: the destination has {} elements but the counts call for {needed}",
                length(&dst)
            )));
        }
        let dst = with_counts(dst, counts, None);
        submit(Work::Collective(self.details.call(Collective::ReduceScatterv, src, dst)))
    }
}

options!(
    Allgatherv<S, D, C>,
    Alltoallv<S, D, C>,
    Gatherv<S, D, C>,
    Scatterv<S, C, D>,
    ReduceScatterv<S, D, C>,
);
