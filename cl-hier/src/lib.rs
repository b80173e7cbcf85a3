//! Plans that split a team into nodes, so that data crosses the network once for each node rather
//! than once for each rank.
//!
//! They are made of `ucc-plan`'s building blocks, run over three kinds of group:
//!
//! - a **node**: the ranks that share memory;
//! - the **leaders**: the lowest rank of each node, but the root on its own node;
//! - a **rail**: the `k`th rank of each node. There are as many rails as the smallest node has
//!   ranks, and a larger node's further ranks ride on them in turn.
//!
//! A plan names no transport, so a node's part runs on whatever links its ranks, a GPU's copy
//! engine included. [`scale`] counts what plans would cost on a cluster of any size.

#![forbid(unsafe_code)]

mod allgather;
mod allreduce;
mod alltoall;
mod layout;
mod reduce_scatter;
pub mod scale;
mod two_step;

use std::sync::LazyLock;

use ucc_plan::Algorithm;

/// Every hierarchical algorithm, in the order of their collectives. All need two nodes or more.
pub fn algorithms() -> &'static [Algorithm] {
    static REGISTRY: LazyLock<Vec<Algorithm>> = LazyLock::new(|| {
        let files = [
            allgather::ALGORITHMS,
            allreduce::ALGORITHMS,
            alltoall::ALGORITHMS,
            reduce_scatter::ALGORITHMS,
            two_step::ALGORITHMS,
        ];
        let entries = files.into_iter().flatten();
        let mut all: Vec<_> =
            entries.map(|entry| entry.requiring(|_, team| team.nodes().len() > 1)).collect();
        all.sort_by_key(|algorithm| algorithm.collective as u8);
        all
    });
    &REGISTRY
}
