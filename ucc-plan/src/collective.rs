//! The collective operations.

use std::fmt;

/// A collective operation.
// The order is UCC's: its bit for one is `1 << (collective as u32)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets every rank's block.
    Allgather,
    /// [`Allgather`](Self::Allgather) with a count for each rank.
    Allgatherv,
    /// Every rank gets the reduction of all ranks' vectors.
    Allreduce,
    /// Every rank sends a different block to each rank.
    Alltoall,
    /// [`Alltoall`](Self::Alltoall) with a count for each pair of ranks.
    Alltoallv,
    /// No rank leaves before all have entered.
    Barrier,
    /// Every rank gets the root's vector.
    Bcast,
    /// The root does not leave before all ranks have entered.
    Fanin,
    /// No rank leaves before the root has entered.
    Fanout,
    /// The root gets every rank's block.
    Gather,
    /// [`Gather`](Self::Gather) with a count for each rank.
    Gatherv,
    /// The root gets the reduction of all ranks' vectors.
    Reduce,
    /// Each rank gets its own block of the reduction.
    ReduceScatter,
    /// [`ReduceScatter`](Self::ReduceScatter) with a count for each rank.
    ReduceScatterv,
    /// Each rank gets its own block of the root's vector.
    Scatter,
    /// [`Scatter`](Self::Scatter) with a count for each rank.
    Scatterv,
}

use Collective::*;

impl Collective {
    /// Every collective, in order.
    #[rustfmt::skip]
    #[doc(hidden)] // Not API.
    pub const ALL: [Self; 16] = [
        Allgather, Allgatherv, Allreduce, Alltoall, Alltoallv, Barrier, Bcast, Fanin, Fanout,
        Gather, Gatherv, Reduce, ReduceScatter, ReduceScatterv, Scatter, Scatterv,
    ];

    /// The name used in settings, flags and messages.
    pub const fn name(self) -> &'static str {
        #[rustfmt::skip]
        const NAMES: [&str; 16] = [
            "allgather", "allgatherv", "allreduce", "alltoall", "alltoallv", "barrier", "bcast",
            "fanin", "fanout", "gather", "gatherv", "reduce", "reduce_scatter", "reduce_scatterv",
            "scatter", "scatterv",
        ];
        NAMES[self as usize]
    }

    /// The collective called `name`, in any case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|collective| collective.name().eq_ignore_ascii_case(name))
    }

    /// Whether one rank has a role of its own.
    pub const fn has_root(self) -> bool {
        matches!(self, Bcast | Fanin | Fanout | Gather | Gatherv | Reduce | Scatter | Scatterv)
    }

    /// Whether it combines elements.
    pub const fn reduces(self) -> bool {
        matches!(self, Allreduce | Reduce | ReduceScatter | ReduceScatterv)
    }

    /// Whether blocks have counts of their own.
    pub const fn is_vector(self) -> bool {
        matches!(self, Allgatherv | Alltoallv | Gatherv | ReduceScatterv | Scatterv)
    }

    /// Whether it has buffers.
    pub const fn moves_data(self) -> bool {
        !matches!(self, Barrier | Fanin | Fanout)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
