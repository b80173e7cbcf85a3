//! One rank's view of a call: where its data is, and the params with their defaults.

use super::{Blocks, Case, Group, Pipeline};
use crate::{Accumulation, Area, Extent, Params, Shape, Span, Topology};

/// On a GPU each pass is a submission, so fragments only bound the scratch.
const ACCELERATED_FRAGMENT: usize = 32 << 20;
const LARGEST_FRAGMENT: usize = 1 << 30;
const DEEPEST_PIPELINE: usize = 16;
/// Below this, the cost of a message outweighs the scratch that is saved.
const SMALLEST_SHARE: usize = 4 << 10;

/// All that an algorithm is given.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// The call.
    pub shape: &'a Shape,
    /// The team.
    pub topology: &'a Topology,
    /// The rank whose plan is being written.
    pub rank: usize,
    /// The user's choices.
    pub params: &'a Params,
}

impl Call<'_> {
    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.topology.size()
    }

    /// A vector of `bytes` in this team, for a building block's own choice of algorithm.
    pub fn case(&self, bytes: usize) -> Case<'_> {
        let in_rank_order = self.shape.accumulation >= Accumulation::RoundOnce;
        Case { bytes, topology: self.topology, in_rank_order }
    }

    /// Whether the host may stage a reduction's inputs in scratch, beside what the plan asks for.
    pub fn stages_inputs(&self) -> bool {
        self.shape.accumulation > Accumulation::Pairwise && self.size() > 2
    }

    /// All ranks, in order.
    pub fn team(&self) -> Group<'static> {
        Group::team(self.size(), self.rank)
    }

    /// All ranks, counted from the root.
    pub fn rooted_team(&self) -> Group<'static> {
        self.team().rooted_at(self.shape.root)
    }

    /// The size of a block, outside vector collectives.
    pub fn block_bytes(&self) -> usize {
        self.shape.count * self.shape.element_bytes
    }

    /// The buffer that holds this rank's input.
    pub fn input_area(&self) -> Area {
        if self.shape.in_place { Area::Dst } else { Area::Src }
    }

    /// A buffer of one block.
    pub fn buffer(&self, area: Area) -> Span {
        if self.shape.collective.is_vector() {
            Span::block(area, self.rank)
        } else {
            Span::fixed(area, 0, self.block_bytes())
        }
    }

    /// A buffer of a block for each rank.
    pub fn blocks(&self, area: Area) -> Blocks {
        self.block_parts(area, self.whole_block())
    }

    /// The part that is all of a block.
    pub fn whole_block(&self) -> Extent {
        Extent { offset: 0, bytes: self.block_bytes() }
    }

    /// The same `part` of each rank's block. A vector call's blocks stay whole.
    pub fn block_parts(&self, area: Area, part: Extent) -> Blocks {
        if self.shape.collective.is_vector() {
            Blocks::table(area)
        } else {
            Blocks::strided(self.buffer(area).slice(part), self.block_bytes())
        }
    }

    /// A `part` of this rank's own block: in `area`, or in place among the other buffer's blocks.
    pub fn own_block(&self, area: Area, in_place_area: Area, part: Extent) -> Span {
        match self.shape.in_place {
            true => self.block_parts(in_place_area, part).block(self.rank),
            false if self.shape.collective.is_vector() => self.buffer(area),
            false => self.buffer(area).slice(part),
        }
    }

    /// The radix, at least 2. A network favours fewer messages a round than shared memory does.
    pub fn radix(&self) -> usize {
        self.radix_or(if self.topology.nodes().len() == 1 { 8 } else { 4 })
    }

    /// The radix, at least 2, with the algorithm's own default.
    pub fn radix_or(&self, default: usize) -> usize {
        self.params.radix.filter(|&radix| radix >= 2).unwrap_or(default).min(self.size()).max(2)
    }

    /// How many peers to serve in a round. By default that keeps the rounds logarithmic, except
    /// for blocks known to be long, where a few peers fill the link and more only congest it.
    pub fn window(&self) -> usize {
        let long_blocks = self.block_bytes() >= 64 << 10;
        let logarithmic = self.size().div_ceil(self.size().ilog2().max(1) as usize);
        let default = if long_blocks { 16 } else { logarithmic.max(32) };
        self.params.window.filter(|&window| window > 0).unwrap_or(default).min(self.size())
    }

    /// How much a rank should work on between two rounds: little enough to stay in its cache,
    /// unless rounds are dear.
    pub fn working_set(&self) -> usize {
        let Topology { accelerated, oversubscribed, cache_bytes, .. } = *self.topology;
        match (accelerated, self.topology.nodes().len() > 1) {
            (true, _) => ACCELERATED_FRAGMENT,
            // Staged inputs share the cache, which saves more than the rounds cost.
            (_, false) if self.stages_inputs() => {
                cache_bytes / self.size().min(8).next_power_of_two()
            }
            (_, false) if !oversubscribed => cache_bytes / 2,
            _ => 2 * cache_bytes,
        }
        .max(SMALLEST_SHARE)
    }

    /// The working set, shared among `blocks`.
    pub fn working_share(&self, blocks: usize) -> usize {
        self.share_of(self.working_set(), blocks)
    }

    /// What each of `blocks` gets of `bytes`: whole pages, and at least one.
    pub fn share_of(&self, bytes: usize, blocks: usize) -> usize {
        let share = (bytes / blocks.max(1)).max(SMALLEST_SHARE);
        share - share % SMALLEST_SHARE
    }

    /// A fragment that gives each of `owners` a working set, within a bound on scratch.
    pub fn working_sets(&self, owners: usize) -> usize {
        self.working_set().saturating_mul(owners).min(ACCELERATED_FRAGMENT.max(self.working_set()))
    }

    /// The size of a fragment, with the algorithm's own default.
    pub fn fragment_or(&self, default: usize) -> usize {
        let chosen = self.params.fragment_bytes.filter(|&bytes| bytes > 0);
        chosen.map_or(default, |bytes| bytes.min(LARGEST_FRAGMENT))
    }

    /// The pipeline, with the algorithm's own defaults.
    pub fn pipeline_or(&self, fragment_bytes: usize, depth: usize) -> Pipeline {
        let depth = self.params.pipeline_depth.filter(|&depth| depth > 0).unwrap_or(depth);
        let fragment_bytes = self.fragment_or(fragment_bytes);
        Pipeline { fragment_bytes, depth: depth.min(DEEPEST_PIPELINE) }
    }
}
