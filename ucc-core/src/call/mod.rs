//! The raw description of a call: pointers and counts, as UCC has them.

pub(crate) mod validate;

use std::time::Duration;

use crate::{Collective, Datatype, Op};

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Memory {
    /// The library finds out.
    #[default]
    Unknown,
    /// Host memory, pinned or not.
    Host,
    /// A GPU's memory, managed or not.
    Device,
}

/// One number for each rank, in elements.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names are the types")]
#[non_exhaustive]
pub enum Counts<'a> {
    U32(&'a [u32]),
    U64(&'a [u64]),
    Usize(&'a [usize]),
}

impl Counts<'_> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::U32(numbers) => numbers.len(),
            Self::U64(numbers) => numbers.len(),
            Self::Usize(numbers) => numbers.len(),
        }
    }

    /// Calls `each` with every number and its item.
    #[inline(always)]
    pub(crate) fn apply<T>(&self, items: &mut [T], mut each: impl FnMut(&mut T, usize)) {
        let items = items.iter_mut();
        match *self {
            Self::U32(numbers) => items.zip(numbers).for_each(|(it, &n)| each(it, n as usize)),
            Self::U64(numbers) => items.zip(numbers).for_each(|(it, &n)| each(it, n as usize)),
            Self::Usize(numbers) => items.zip(numbers).for_each(|(it, &n)| each(it, n)),
        }
    }
}

/// Which of a buffer's elements a call uses.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Elements<'a> {
    /// This many from the base on, all blocks together.
    Count(usize),
    /// One block for each rank. The numbers are copied when the request is made.
    Blocks {
        /// The length of each block.
        counts: Counts<'a>,
        /// The start of each block. Without them, each follows the one before.
        displacements: Option<Counts<'a>>,
    },
}

/// One side of a call.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Buffer<'a> {
    /// The first byte. It may be null if no element is used, or if displacements are addresses.
    pub base: *mut u8,
    /// The type of the elements.
    pub datatype: Datatype,
    /// Where the buffer lives.
    pub memory: Memory,
    /// Which elements are used.
    pub elements: Elements<'a>,
}

impl<'a> Buffer<'a> {
    /// The side that a call does not use.
    pub const NONE: Self = Self::new(std::ptr::null_mut(), 0, Datatype::Uint8, Memory::Host);

    /// A buffer of `count` elements.
    #[inline]
    pub const fn new(base: *mut u8, count: usize, datatype: Datatype, memory: Memory) -> Self {
        Self { base, datatype, memory, elements: Elements::Count(count) }
    }

    /// The same buffer, of which a call uses these elements.
    #[inline]
    #[must_use]
    pub const fn with_elements(self, elements: Elements<'a>) -> Self {
        Self { elements, ..self }
    }
}

/// One rank's arguments for a collective.
///
/// A side that the rank does not use is never looked at. With `n` ranks and blocks of `c` elements:
///
/// | Collective | `src` | `dst` | In place |
/// |---|---|---|---|
/// | allgather | `c` | `n * c` | no `src`; the input is the rank's block of `dst` |
/// | allgatherv | its own count | blocks | the same |
/// | allreduce | `c` | `c` | no `src` |
/// | alltoall | `n * c` | `n * c` | no `src` |
/// | alltoallv | blocks | blocks | no `src` |
/// | bcast | | `c`, the root's input too | ignored |
/// | gather(v) | as allgather(v) | at the root | as allgather(v), at the root |
/// | reduce | `c` | `c` at the root | no `src` at the root |
/// | reduce_scatter | `n * c` | `c` | `dst` has `n * c`; the result replaces the rank's block |
/// | reduce_scatterv | all counts together | counts only; holds the rank's own | the same |
/// | scatter | `n * c` at the root | `c` | no `dst` at the root |
/// | scatterv | blocks at the root | its own count | the same |
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The operation.
    pub collective: Collective,
    /// What is read.
    pub src: Buffer<'a>,
    /// What is written.
    pub dst: Buffer<'a>,
    /// How elements are combined, if they are.
    pub op: Op,
    /// The root, if there is one.
    pub root: usize,
    /// Whether one buffer is both input and output.
    pub in_place: bool,
    /// How long after each post the call fails the team. The default is `UCC_TIMEOUT`.
    pub timeout: Option<Duration>,
    /// Matches the call with its peers by this number, not by the order of the team's calls.
    pub tag: Option<u16>,
    /// A hint that the caller does nothing but poll until the end.
    pub is_blocking: bool,
    /// An MPI runs an unsupported call by other means, as some ranks may do without asking, so such
    /// a call takes no place in the team's order. See also `allows_longer_receives`.
    #[doc(hidden)] // Not API.
    pub is_from_mpi: bool,
}

impl<'a> Call<'a> {
    /// An out-of-place call, with sum as its operation and 0 as its root.
    #[inline]
    pub const fn new(collective: Collective, src: Buffer<'a>, dst: Buffer<'a>) -> Self {
        Self {
            collective,
            src,
            dst,
            op: Op::Sum,
            root: 0,
            in_place: false,
            timeout: None,
            tag: None,
            is_blocking: false,
            is_from_mpi: false,
        }
    }

    /// MPIs run a gatherv or scatterv whose receives are longer than its messages, and programs
    /// rely on that.
    #[inline]
    pub(crate) fn allows_longer_receives(&self) -> bool {
        self.is_from_mpi && matches!(self.collective, Collective::Gatherv | Collective::Scatterv)
    }
}

/// Which way a [`Transfer`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the peer.
    Send,
    /// From the peer.
    Recv,
}

/// A send or a receive. Between two ranks, those with equal tags match in the order of posting,
/// and must have equal lengths.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// Which way it goes.
    pub direction: Direction,
    /// The other rank, which may be this one.
    pub peer: usize,
    /// Any number. Collectives never use it.
    pub tag: u32,
    /// The first byte. A send only reads it.
    pub data: *mut u8,
    /// The length.
    pub bytes: usize,
    /// Where the bytes live.
    pub memory: Memory,
}

impl Transfer {
    /// A send of the bytes at `data`, or a receive into them.
    #[inline]
    pub const fn new(
        direction: Direction,
        peer: usize,
        tag: u32,
        data: *mut u8,
        bytes: usize,
        memory: Memory,
    ) -> Self {
        Self { direction, peer, tag, data, bytes, memory }
    }
}

/// The slot of a call in a cache of `SLOTS`, a power of two. `kinds` has its types and operation.
#[inline(always)]
pub fn cache_slot<const SLOTS: usize>(kinds: u64, root: u64, counts: [u64; 2]) -> usize {
    let counts = counts[0].wrapping_add(counts[1].wrapping_mul(3));
    let mixed = kinds ^ counts.rotate_left(36) ^ root << 12;
    (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOTS.ilog2())) as usize
}
