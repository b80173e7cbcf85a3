//! Runs all ranks' plans on symbolic data.
//!
//! Data is tracked by ranges, so the cost follows the steps and passes, not the count. Plans wait
//! for no wildcard, so one run stands for all interleavings. It uses the strictest schedule that
//! an engine may have: no message is buffered, a round takes its receives as one batch, and a
//! rank's lanes run one after another, as they do on a stream.
//!
//! ```
//! use ucc_plan::verify::Scenario;
//! use ucc_plan::{Collective, Params, Topology, algorithms};
//!
//! let scenario = Scenario::new(Collective::Allreduce, Topology::new([0; 7])).count(1001);
//! for algorithm in algorithms().iter().filter(|algorithm| scenario.suits(algorithm)) {
//!     scenario.verify(&scenario.plans(algorithm, &Params::default()))?;
//! }
//! # Ok::<(), ucc_plan::verify::Fault>(())
//! ```

mod machine;
mod memory;
mod ranges;
mod scenario;
mod structure;
mod sweep;
mod symbols;

use std::fmt;

pub use scenario::Scenario;
pub use sweep::{sweep, sweep_reproducible};

/// What a run that passed has found out.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The longest chain of messages of which each waits for the one before.
    pub depth: usize,
}

/// What is wrong with a set of plans.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fault {
    /// The rule that is broken.
    pub kind: FaultKind,
    /// The rank that met it.
    pub rank: usize,
    /// Where, and how.
    pub detail: String,
}

/// The rules that plans can break.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// A plan breaks the format, whatever the others do.
    Malformed,
    /// A message lacks its other end, or the ends differ in length or passes.
    Unmatched,
    /// Ranks wait for each other.
    Deadlock,
    /// A step writes what another step of its round, or another lane, touches.
    Race,
    /// A step writes the source, a gap, a block that is to be kept, or beyond a buffer.
    ForbiddenWrite,
    /// A step reads what holds no data.
    UndefinedRead,
    /// A reduction mixes different elements, or takes a rank's contribution twice.
    WrongOperands,
    /// An input's weight is not the number of ranks that it holds, which would spoil an average.
    Weight,
    /// An output holds the wrong data.
    WrongResult,
    /// Two ranks reduce an element of an allreduce in different orders.
    OrderDiffers,
    /// An element that must be is not reduced in one step, from rank 0 to the last.
    NotInRankOrder,
    /// A rank can leave without word from a rank that it depends on.
    Causality,
}

impl FaultKind {
    fn because(self, detail: impl Into<String>) -> Flaw {
        Flaw { kind: self, detail: detail.into() }
    }
}

/// A fault that has yet to be placed.
struct Flaw {
    kind: FaultKind,
    detail: String,
}

impl Flaw {
    fn on(self, rank: usize) -> Fault {
        Fault { kind: self.kind, rank, detail: self.detail }
    }

    fn within(self, place: impl fmt::Display) -> Self {
        Self { detail: format!("{place}: {}", self.detail), ..self }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} on rank {}: {}", self.kind, self.rank, self.detail)
    }
}

impl std::error::Error for Fault {}
