//! An entry of the registry.

use crate::compose::{Builder, Call, Case};
use crate::{Accumulation, Collective, Params, Plan, Shape, Topology};

/// One way to do one collective.
#[derive(Clone, Copy, Debug)]
pub struct Algorithm {
    /// Its name in settings and traces.
    pub name: &'static str,
    /// What it does.
    pub collective: Collective,
    /// How it does that, in a line.
    pub summary: &'static str,
    /// Its second name: UCC calls some `direct` algorithms `linear`.
    pub alias: Option<&'static str>,
    /// Its `@N` in UCC's tl/ucp or cl/hier.
    pub ucc_number: Option<u32>,
    /// Whether one step reduces each element from all ranks' inputs, in rank order, in any call
    /// whose accumulation is not pairwise.
    pub keeps_rank_order: bool,
    requirement: fn(&Shape, &Topology) -> bool,
    score: fn(&Case) -> u32,
    generate: fn(&mut Builder, &Call),
}

impl Algorithm {
    /// An algorithm that takes every call and runs only when asked for.
    pub const fn new(
        collective: Collective,
        name: &'static str,
        summary: &'static str,
        generate: fn(&mut Builder, &Call),
    ) -> Self {
        Self {
            name,
            collective,
            summary,
            alias: None,
            ucc_number: None,
            keeps_rank_order: false,
            requirement: |_, _| true,
            score: |_| 0,
            generate,
        }
    }

    /// Gives it a second name.
    pub const fn also_called(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
    }

    /// Gives it the number that it has in UCC.
    pub const fn numbered(self, number: u32) -> Self {
        Self { ucc_number: Some(number), ..self }
    }

    /// Claims that it [keeps the rank order](Self::keeps_rank_order). The verifier checks that.
    pub const fn in_rank_order(self) -> Self {
        Self { keeps_rank_order: true, ..self }
    }

    /// Restricts the calls that it takes.
    pub const fn requiring(self, requirement: fn(&Shape, &Topology) -> bool) -> Self {
        Self { requirement, ..self }
    }

    /// Says when it is the default.
    pub const fn scored(self, score: fn(&Case) -> u32) -> Self {
        Self { score, ..self }
    }

    /// The same algorithm for the vector form of its collective, which UCC numbers apart.
    pub const fn for_vector(self, collective: Collective) -> Self {
        Self { collective, ucc_number: None, ..self }
    }

    /// Whether `name` is its name or its alias, in any case.
    pub fn answers_to(&self, name: &str) -> bool {
        self.alias.into_iter().chain([self.name]).any(|known| known.eq_ignore_ascii_case(name))
    }

    /// Whether it can plan this call. All ranks get the same answer.
    pub fn supports(&self, shape: &Shape, topology: &Topology) -> bool {
        shape.collective == self.collective
            && (self.keeps_rank_order || shape.accumulation < Accumulation::Reproducible)
            && (self.requirement)(shape, topology)
    }

    /// How well it suits a call: the highest score wins, and 0 means only when asked for. All
    /// ranks get the same answer.
    ///
    /// `collective_bytes` is UCC's message size: the whole vector, the total for allgatherv and
    /// reduce_scatterv, and 0 for the other vector collectives.
    pub fn default_score(
        &self,
        collective_bytes: usize,
        shape: &Shape,
        topology: &Topology,
    ) -> u32 {
        let in_rank_order = shape.accumulation >= Accumulation::RoundOnce;
        if !self.supports(shape, topology) || in_rank_order && !self.keeps_rank_order {
            return 0;
        }
        (self.score)(&Case { bytes: collective_bytes, topology, in_rank_order })
    }

    /// Writes the plan of `rank` for a call that it [supports](Self::supports).
    pub fn plan(&self, shape: &Shape, topology: &Topology, rank: usize, params: &Params) -> Plan {
        let mut plan = Builder::new(topology.size(), shape.element_bytes);
        plan.accumulation = shape.accumulation;
        (self.generate)(&mut plan, &Call { shape, topology, rank, params });
        plan.finish()
    }
}

/// The candidate with the highest default score, unless all score 0.
pub fn default_algorithm<'a>(
    candidates: impl IntoIterator<Item = &'a Algorithm>,
    collective_bytes: usize,
    shape: &Shape,
    topology: &Topology,
) -> Option<&'a Algorithm> {
    let score = |algorithm: &&Algorithm| algorithm.default_score(collective_bytes, shape, topology);
    candidates.into_iter().max_by_key(score).filter(|best| score(best) > 0)
}
