//! Awkward calls to verify an algorithm with.

use super::Scenario;
use crate::Accumulation::{self, *};
use crate::{Algorithm, Params, Topology};

/// Verifies `algorithm` on a series of awkward calls. `variants` picks from the series: counts,
/// element sizes, roots, placement and params each go round at a pace of their own.
///
/// Returns the first fault, with the call and the params that show it.
pub fn sweep(
    algorithm: &Algorithm,
    topology: &Topology,
    variants: impl IntoIterator<Item = usize>,
) -> Result<(), String> {
    sweep_with(&[Pairwise, AtOnce], algorithm, topology, variants)
}

/// As [`sweep`], and proves that an algorithm which claims it keeps the rank order.
pub fn sweep_reproducible(
    algorithm: &Algorithm,
    topology: &Topology,
    variants: impl IntoIterator<Item = usize>,
) -> Result<(), String> {
    sweep_with(&[Reproducible], algorithm, topology, variants)
}

fn sweep_with(
    accumulations: &[Accumulation],
    algorithm: &Algorithm,
    topology: &Topology,
    variants: impl IntoIterator<Item = usize>,
) -> Result<(), String> {
    for variant in variants {
        let (scenario, params) = awkward_call(algorithm, topology, variant);
        let scenario = scenario.accumulation(accumulations[variant / 3 % accumulations.len()]);
        if scenario.suits(algorithm)
            && let Err(fault) = scenario.verify(&scenario.plans(algorithm, &params))
        {
            let (collective, name) = (algorithm.collective, algorithm.name);
            return Err(format!("{collective} {name}: {fault}\n{params:?}\n{scenario:?}"));
        }
    }
    Ok(())
}

fn awkward_call(algorithm: &Algorithm, topology: &Topology, variant: usize) -> (Scenario, Params) {
    fn pick<T: Copy, const N: usize>(turn: usize, options: [T; N]) -> T {
        options[turn % N]
    }
    let size = topology.size();
    let count = pick(variant, [1, size + 1, 0, 7, size - 1, 2 * size, 257 * size + 3]);
    let element_bytes =
        if algorithm.collective.reduces() { pick(variant / 2, [4, 1, 12]) } else { 1 };
    let root = pick(variant, [size - 1, 0, size / 2]);
    let placement = variant % 4;
    let scenario = Scenario::new(algorithm.collective, topology.clone())
        .count(count)
        .element_bytes(element_bytes)
        .root(root)
        .in_place(|rank| pick(placement, [false, true, rank % 3 == 1, rank % 2 == 0]));

    let passes = pick(variant, [None, Some(2), None, Some(3), Some(1)]);
    let (few, many) = (Some(3), Some(size + 5));
    let params = Params {
        radix: pick(variant, [2, 3, 0, 4, 7, 2, size, 5, 1, size / 2, usize::MAX].map(Some)),
        window: pick(variant / 3, [None, Some(1), few, many]),
        fragment_bytes: passes.map(|passes| (count * element_bytes / passes).max(2) - 1),
        pipeline_depth: pick(variant / 5, [None, Some(1), few]),
    };
    (scenario, params)
}
