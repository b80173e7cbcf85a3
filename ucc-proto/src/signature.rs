//! The summary of a call that travels with each of its messages.

use std::fmt;

use ucc_plan::{Collective, Shape};

use ucc_base::{Datatype, Op};

/// What ranks must agree on for a message to be accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Signature {
    /// From the low end: kind (5 bits), in place (1), operation (4), datatype (5), algorithm (10),
    /// on a stream (1), captured (1), whether each message states its own length (1), and the
    /// root (20).
    what: u64,
    /// The bytes of a block. Where blocks differ, those of the message's own.
    pub bytes: u64,
}

const ROOT_SHIFT: u32 = 28;
const _: () = assert!(ucc_base::MAX_TEAM_SIZE <= 1 << (Signature::WHAT_BITS - ROOT_SHIFT));
const PER_MESSAGE: u64 = 1 << 27;
const TRANSFER: u64 = 16 | PER_MESSAGE;
const REFUSED: u64 = 17;
/// In the place of the operation, for a call that has none.
const LONGER_RECEIVES: u64 = 1 << 6;
const ON_STREAM: u64 = 1 << 25;
const CAPTURED: u64 = 1 << 26;

impl Signature {
    /// How many bits of the first word are used.
    pub const WHAT_BITS: u32 = 48;
    /// That of sends and receives.
    pub const TRANSFER: Self = Self { what: TRANSFER, bytes: 0 };
    /// That of a call that this rank refused. It agrees with no message.
    pub const REFUSED: Self = Self { what: REFUSED, bytes: 0 };

    /// That of a collective.
    #[inline]
    pub fn new(shape: &Shape, algorithm: u16) -> Self {
        use Collective::{Allreduce, Alltoall, Alltoallv};
        let in_place =
            shape.in_place && matches!(shape.collective, Allreduce | Alltoall | Alltoallv);
        let what = shape.collective as u64
            | u64::from(in_place) << 5
            | u64::from(algorithm) << 15
            | (u64::from(shape.collective.is_vector()) * PER_MESSAGE)
            | (shape.root as u64) << ROOT_SHIFT;
        Self { what, bytes: (shape.count * shape.element_bytes) as u64 }
    }

    /// Adds what is reduced, and how.
    #[inline]
    pub fn with_reduction(self, op: &Op, datatype: Datatype) -> Self {
        Self { what: self.what | (op.code() as u64) << 6 | (datatype.code() as u64) << 10, ..self }
    }

    /// Lets the receives of a gatherv or scatterv be longer than their messages, or not.
    #[inline]
    pub fn with_longer_receives(self, are_allowed: bool) -> Self {
        Self { what: self.what | if are_allowed { LONGER_RECEIVES } else { 0 }, ..self }
    }

    /// Whether a receive with this signature takes a message that is shorter.
    pub fn takes_shorter(self, message: Self) -> bool {
        matches!(self.collective(), Some(Collective::Gatherv | Collective::Scatterv))
            && self.what & LONGER_RECEIVES != 0
            && self.what == message.what
            && self.bytes > message.bytes
    }

    /// Marks a message of a stream-ordered post.
    pub fn on_stream(self, is_captured: bool) -> Self {
        Self { what: self.what | ON_STREAM | if is_captured { CAPTURED } else { 0 }, ..self }
    }

    /// How the call was posted, as the end of a sentence.
    pub fn posting(self) -> &'static str {
        match self.what & (ON_STREAM | CAPTURED) {
            0 => "without a stream",
            ON_STREAM => "on a stream",
            _ => "into a graph",
        }
    }

    fn call(self) -> u64 {
        self.what & !(ON_STREAM | CAPTURED)
    }

    fn field(self, shift: u32, bits: u32) -> usize {
        (self.what >> shift & ((1 << bits) - 1)) as usize
    }

    /// The collective, if it is one.
    pub fn collective(self) -> Option<Collective> {
        Collective::ALL.get(self.field(0, 5)).copied()
    }

    /// Whether each message states its own length.
    #[inline(always)]
    pub fn is_per_message(self) -> bool {
        self.what & PER_MESSAGE != 0
    }

    /// The signature of one of the call's messages, given the length of its block.
    #[inline(always)]
    pub fn for_message(self, block_bytes: usize) -> Self {
        Self { bytes: if self.is_per_message() { block_bytes as u64 } else { self.bytes }, ..self }
    }

    /// Whether both may belong to one call, whichever of its messages they came with.
    pub fn is_same_call(self, other: Self) -> bool {
        self.call() == other.call() && (self.is_per_message() || self.bytes == other.bytes)
    }

    /// The root, or 0 if there is none.
    pub fn root(self) -> usize {
        (self.what >> ROOT_SHIFT) as usize
    }

    /// The algorithm's id, if this is a collective.
    pub fn algorithm(self) -> Option<u16> {
        self.collective().map(|_| self.field(15, 10) as u16)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(collective) = self.collective() else {
            return f.write_str(match self.call() {
                TRANSFER => "a send or receive",
                _ => "a call that was refused",
            });
        };
        if self.field(5, 1) == 1 {
            f.write_str("in-place ")?;
        }
        write!(f, "{collective}")?;
        if collective.moves_data() && !collective.is_vector() {
            write!(f, " of {} bytes", self.bytes)?;
        }
        if collective.reduces() {
            let op = Op::NAMES.get(self.field(6, 4)).unwrap_or(&"unknown");
            let datatype = Datatype::predefined().nth(self.field(10, 5));
            write!(f, " ({op} of {})", datatype.map_or("a custom type", Datatype::name))?;
        }
        if collective.has_root() {
            write!(f, " with root {}", self.root())?;
        }
        Ok(())
    }
}
