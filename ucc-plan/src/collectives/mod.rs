//! The flat algorithms, a file for each collective and its vector form.
//!
//! A file lists its registry entries first. Its public functions are building blocks: they work
//! on any [`Group`](crate::compose::Group) and any spans, so hierarchical plans reuse them.

pub mod allgather;
pub mod allreduce;
pub mod alltoall;
pub mod barrier;
pub mod bcast;
mod fan;
mod gather_scatter;
pub mod reduce;
pub mod reduce_scatter;

use std::sync::LazyLock;

use crate::Algorithm;

/// Every flat algorithm, in the order of their collectives.
pub fn algorithms() -> &'static [Algorithm] {
    static REGISTRY: LazyLock<Vec<Algorithm>> = LazyLock::new(|| {
        let mut all = [
            allgather::ALGORITHMS,
            allreduce::ALGORITHMS,
            alltoall::ALGORITHMS,
            barrier::ALGORITHMS,
            bcast::ALGORITHMS,
            fan::ALGORITHMS,
            gather_scatter::ALGORITHMS,
            reduce::ALGORITHMS,
            reduce_scatter::ALGORITHMS,
        ]
        .concat();
        all.sort_by_key(|algorithm| algorithm.collective as u8);
        all
    });
    &REGISTRY
}
