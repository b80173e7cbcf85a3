//! What a call reads and must write on one rank, worked out without the library.

use std::ops::Range;

use ucc::Collective::{self, *};
use ucc::{Datatype, Op};

use crate::error::{Result, refuse};
use crate::rank::Rank;

/// What `-c` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Collective(Collective),
    /// Each rank copies its own buffers.
    Memcpy,
    /// Each rank reduces its own buffers.
    ReduceDt,
    ReduceDtStrided,
    Transfers(Pattern),
}

/// Who sends to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Each rank sends to the next while it receives from the one before.
    Ring,
    /// Each rank of the first half sends to one of the second, which then answers in kind.
    PingPong,
    /// The same with many messages at once, and an empty answer.
    Window,
}

impl Pattern {
    /// The ranks that `rank` sends to and receives from.
    pub fn peers(self, rank: usize, ranks: usize) -> [usize; 2] {
        let step = if self == Self::Ring { 1 } else { ranks / 2 };
        [(rank + step) % ranks, (rank + ranks - step) % ranks]
    }
}

impl Operation {
    /// Every one.
    pub fn all() -> impl Iterator<Item = Self> {
        let transfers = [Pattern::Ring, Pattern::PingPong, Pattern::Window].map(Self::Transfers);
        let local = [Self::Memcpy, Self::ReduceDt, Self::ReduceDtStrided];
        Collective::ALL.into_iter().map(Self::Collective).chain(transfers).chain(local)
    }

    /// Reads a name.
    pub fn parse(text: &str) -> Result<Self, String> {
        let found = Self::all().find(|known| crate::cli::means(text, known.name()));
        found.ok_or_else(|| crate::cli::one_of(Self::all().map(Self::name)))
    }

    /// The name in flags.
    pub fn name(self) -> &'static str {
        match self {
            Self::Collective(collective) => collective.name(),
            Self::Memcpy => "memcpy",
            Self::ReduceDt => "reducedt",
            Self::ReduceDtStrided => "reducedt_strided",
            Self::Transfers(Pattern::Ring) => "sendrecv",
            Self::Transfers(Pattern::PingPong) => "send_latency",
            Self::Transfers(Pattern::Window) => "send_bandwidth",
        }
    }

    /// Whether each rank does it on its own.
    pub fn is_local(self) -> bool {
        matches!(self, Self::Memcpy | Self::ReduceDt | Self::ReduceDtStrided)
    }

    /// The collective, if it is one.
    pub fn collective(self) -> Option<Collective> {
        if let Self::Collective(collective) = self { Some(collective) } else { None }
    }

    /// Whether it combines elements.
    pub fn reduces(self) -> bool {
        self.collective().map_or(self.is_local() && self != Self::Memcpy, Collective::reduces)
    }

    /// Whether it has buffers.
    pub fn moves_data(self) -> bool {
        self.collective().is_none_or(Collective::moves_data)
    }

    /// Whether `-i` means anything for it.
    pub fn has_in_place(self) -> bool {
        self.collective().is_some_and(|collective| collective.moves_data() && collective != Bcast)
    }
}

/// What is measured, apart from its size.
#[derive(Clone, Debug)]
pub struct Case {
    pub operation: Operation,
    pub datatype: Datatype,
    pub op: Op,
    pub in_place: bool,
    /// The roots that calls take in turn.
    pub roots: Vec<usize>,
    /// How many buffers a local operation reads, or a window sends.
    pub inputs: usize,
    /// Whether the root of a bcast sends its source. Its destination, when roots take turns, is
    /// what the last call has just written.
    pub bcast_from_source: bool,
}

impl Case {
    /// Out of place, with sum as its reduction and 0 as its root.
    pub fn plain(operation: Operation, datatype: Datatype) -> Self {
        let (op, roots, in_place) = (Op::Sum, vec![0], false);
        Self { operation, datatype, op, in_place, roots, inputs: 1, bcast_from_source: false }
    }

    /// How many messages in a row one call has, if times are given for each.
    pub fn messages(&self) -> usize {
        match self.operation {
            Operation::Transfers(Pattern::PingPong) => 2,
            Operation::Transfers(Pattern::Window) => self.inputs,
            _ => 1,
        }
    }
}

/// The size of a call, in elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Size {
    /// The length of every block.
    Even(usize),
    /// Row `from`, column `to` is what one rank of an alltoallv sends to another.
    Matrix(Vec<Vec<usize>>),
}

impl Size {
    /// The elements that go from one rank to another.
    pub fn between(&self, from: usize, to: usize) -> usize {
        match self {
            Self::Even(count) => *count,
            Self::Matrix(rows) => rows[from][to],
        }
    }

    /// Refuses a size whose bytes cannot even be counted, so that no later sum overflows.
    pub fn ensure_countable(&self, case: &Case, ranks: usize) -> Result {
        let largest = match self {
            Self::Even(count) => *count,
            Self::Matrix(rows) => rows.iter().flatten().copied().max().unwrap_or(0),
        };
        let factors = [case.datatype.bytes(), ranks, ranks.max(case.inputs), 8];
        if factors.into_iter().try_fold(largest, usize::checked_mul).is_none() {
            refuse!("blocks of {largest} elements of {} exceed any memory", case.datatype);
        }
        Ok(())
    }
}

/// One of a rank's two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Src,
    Dst,
}

/// What a block holds. Equal values stand for equal bytes on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Bytes that are only moved.
    Data { from: usize, block: usize },
    /// One of the inputs of a reduction.
    Operand { from: usize, block: usize },
    /// The reduction of all of them.
    Reduced { block: usize },
}

/// A block in a buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub side: Side,
    pub elements: Range<usize>,
    pub content: Content,
}

/// One rank's part in one call.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub root: usize,
    /// Whether this rank's call is in place. Where there is a root, only the root's can be.
    pub in_place: bool,
    /// The blocks before the call. Those of a side follow each other.
    pub inputs: Vec<Piece>,
    /// The blocks that the call must leave.
    pub outputs: Vec<Piece>,
    /// How many operands make a reduced block.
    pub operands: usize,
    /// For a vector collective, the elements that go to each rank and that come from each.
    pub sent: Vec<usize>,
    pub received: Vec<usize>,
}

/// A rank's calls at one size, and the buffers that they use.
#[derive(Clone, Copy)]
pub struct Calls<'a> {
    pub rank: &'a Rank,
    pub case: &'a Case,
    /// One for each root.
    pub layouts: &'a [Layout],
    /// Of the source and the destination.
    pub addresses: [*mut u8; 2],
}

/// The places of blocks that follow each other.
pub fn packed_ranges(counts: &[usize]) -> impl Iterator<Item = Range<usize>> {
    counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end))
}

impl Layout {
    /// The part of `rank` among `ranks`.
    pub fn new(case: &Case, size: &Size, root: usize, rank: usize, ranks: usize) -> Self {
        use Content::{Data, Operand, Reduced};
        use Side::{Dst, Src};

        let count = size.between(rank, rank);
        let sent = Vec::from_iter((0..ranks).map(|to| size.between(rank, to)));
        let received = Vec::from_iter((0..ranks).map(|from| size.between(from, rank)));
        let packed = |side, counts: &[usize], content: &dyn Fn(usize) -> Content| {
            let piece = |(index, elements)| Piece { side, elements, content: content(index) };
            Vec::from_iter(packed_ranges(counts).enumerate().map(piece))
        };
        let one = |side, position: usize, content| {
            vec![Piece { side, elements: position * count..(position + 1) * count, content }]
        };
        let when = |condition, pieces| if condition { pieces } else { Vec::new() };
        let (is_root, local) = (rank == root, vec![count; case.inputs]);
        let has_root = case.operation.collective().is_some_and(Collective::has_root);
        let in_place = case.in_place && (is_root || !has_root);
        // In place, the input is in the destination, and a rank's own block is at its own position.
        let (input_side, own) = if in_place { (Dst, rank) } else { (Src, 0) };

        let (inputs, outputs) = match case.operation {
            Operation::Memcpy => {
                let copy = |side| packed(side, &local, &|block| Data { from: rank, block });
                (copy(Src), copy(Dst))
            }
            Operation::ReduceDt | Operation::ReduceDtStrided => (
                packed(Src, &local, &|from| Operand { from, block: rank }),
                one(Dst, 0, Reduced { block: rank }),
            ),
            Operation::Transfers(pattern) => {
                let blocks = |side, from| packed(side, &local, &|block| Data { from, block });
                let (is_two_way, sends) = (pattern != Pattern::Window, rank < ranks / 2);
                let from = pattern.peers(rank, ranks)[1];
                (
                    when(is_two_way || sends, blocks(Src, rank)),
                    when(is_two_way || !sends, blocks(Dst, from)),
                )
            }
            Operation::Collective(Barrier | Fanin | Fanout) => (Vec::new(), Vec::new()),
            Operation::Collective(Bcast) if is_root && case.bcast_from_source => {
                (one(Src, 0, Data { from: root, block: 0 }), Vec::new())
            }
            Operation::Collective(Bcast) => {
                let data = || one(Dst, 0, Data { from: root, block: 0 });
                (when(is_root, data()), data())
            }
            Operation::Collective(Allgather | Allgatherv | Gather | Gatherv) => (
                one(input_side, own, Data { from: rank, block: 0 }),
                when(is_root || !has_root, packed(Dst, &received, &|from| Data { from, block: 0 })),
            ),
            Operation::Collective(Allreduce | Reduce) => (
                one(input_side, 0, Operand { from: rank, block: 0 }),
                when(is_root || !has_root, one(Dst, 0, Reduced { block: 0 })),
            ),
            Operation::Collective(Alltoall | Alltoallv) => (
                packed(input_side, &sent, &|block| Data { from: rank, block }),
                packed(Dst, &received, &|from| Data { from, block: rank }),
            ),
            Operation::Collective(ReduceScatter | ReduceScatterv) => (
                packed(input_side, &sent, &|block| Operand { from: rank, block }),
                one(Dst, own, Reduced { block: rank }),
            ),
            Operation::Collective(Scatter | Scatterv) => (
                when(is_root, packed(Src, &sent, &|block| Data { from: root, block })),
                when(!in_place, one(Dst, 0, Data { from: root, block: rank })),
            ),
            Operation::Collective(other) => unreachable!("{other} has no layout"),
        };
        let operands = if case.operation.collective().is_some() { ranks } else { case.inputs };
        Self { root, in_place, inputs, outputs, operands, sent, received }
    }

    /// This rank's part in a call for each of the case's roots.
    pub fn for_each_root(case: &Case, size: &Size, rank: &Rank) -> Vec<Self> {
        let layout = |&root| Self::new(case, size, root, rank.index(), rank.size());
        case.roots.iter().map(layout).collect()
    }

    /// How many elements of a buffer the call uses.
    pub fn extent(&self, side: Side) -> usize {
        let pieces = self.inputs.iter().chain(&self.outputs).filter(|piece| piece.side == side);
        pieces.map(|piece| piece.elements.end).max().unwrap_or(0)
    }

    /// The one buffer that the rank gives to a bcast.
    pub fn bcast_side(&self) -> Side {
        self.inputs.first().map_or(Side::Dst, |piece| piece.side)
    }

    /// The elements that any implementation must read here, and those that it must write.
    pub fn traffic(&self) -> usize {
        let written = self.outputs.iter().filter(|piece| !self.inputs.contains(piece));
        self.inputs.iter().chain(written).map(|piece| piece.elements.len()).sum()
    }
}

#[test]
fn traffic_is_the_least_that_four_ranks_must_move() {
    let traffic = |collective| {
        let case = Case::plain(Operation::Collective(collective), Datatype::Int8);
        (0..4).map(|rank| Layout::new(&case, &Size::Even(1), 0, rank, 4).traffic()).sum::<usize>()
    };
    assert_eq!([Bcast, Allreduce, Reduce, Allgather, Alltoall].map(traffic), [4, 8, 5, 20, 32]);
}
