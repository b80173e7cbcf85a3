//! A call on all ranks: where each one's data is, and what it must end up with.

use std::ops::Range;

use super::FaultKind::{Causality, Malformed, NotInRankOrder, OrderDiffers, WrongResult};
use super::machine::{Machine, Process};
use super::memory::{Memory, Region};
use super::symbols::{RankSet, Run, Symbol, Symbols};
use super::{Fault, Flaw, Report, structure};
use crate::Collective::{self, *};
use crate::{
    Accumulation, Algorithm, Area, BlockTable, Capacity, Extent, Params, Plan, Shape, Topology,
};

/// One call of a whole team.
///
/// Vector collectives get uneven blocks of up to three times `count` elements, some of them
/// empty, laid out backwards with gaps.
#[derive(Clone, Debug)]
pub struct Scenario {
    collective: Collective,
    topology: Topology,
    count: usize,
    element_bytes: usize,
    root: usize,
    in_place: Vec<bool>,
    accumulation: Accumulation,
}

/// Bytes that must hold a rank's input from `position` on, or without a rank all ranks' reduction.
struct Output {
    region: Region,
    rank: Option<usize>,
    position: usize,
}

impl Scenario {
    /// A call with one element to a block, out of place, from root 0.
    pub fn new(collective: Collective, topology: Topology) -> Self {
        let element_bytes = if collective.reduces() { 4 } else { 1 };
        let in_place = vec![false; topology.size()];
        let accumulation = Accumulation::Pairwise;
        Self { collective, topology, count: 1, element_bytes, root: 0, in_place, accumulation }
    }

    /// Sets the elements in a block.
    pub fn count(self, count: usize) -> Self {
        Self { count, ..self }
    }

    /// Sets the size of an element, if the collective reduces.
    pub fn element_bytes(self, bytes: usize) -> Self {
        Self { element_bytes: if self.collective.reduces() { bytes } else { 1 }, ..self }
    }

    /// Sets what reductions need, if the collective has them. A reproducible one must keep the
    /// rank order.
    pub fn accumulation(self, accumulation: Accumulation) -> Self {
        if self.collective.reduces() { Self { accumulation, ..self } } else { self }
    }

    /// Sets the root, if the collective has one.
    pub fn root(self, root: usize) -> Self {
        Self { root: if self.collective.has_root() { root } else { 0 }, ..self }
    }

    /// Puts the `chosen` ranks in place, as far as [`Shape::in_place`] allows. Where ranks must
    /// agree, they follow rank 0.
    pub fn in_place(self, chosen: impl Fn(usize) -> bool) -> Self {
        let in_place = (0..self.size()).map(|rank| match self.collective {
            Barrier | Bcast | Fanin | Fanout => false,
            Allreduce | Alltoall | Alltoallv => chosen(0),
            rooted if rooted.has_root() => rank == self.root && chosen(rank),
            _ => chosen(rank),
        });
        Self { in_place: in_place.collect(), ..self }
    }

    /// The call as `rank` makes it.
    pub fn shape(&self, rank: usize) -> Shape {
        let Self { collective, element_bytes, root, accumulation, .. } = *self;
        let count = if collective.is_vector() || !collective.moves_data() { 0 } else { self.count };
        Shape {
            collective,
            count,
            element_bytes,
            root,
            in_place: self.in_place[rank],
            accumulation,
        }
    }

    /// Whether `algorithm` can plan this call.
    pub fn suits(&self, algorithm: &Algorithm) -> bool {
        algorithm.supports(&self.shape(0), &self.topology)
    }

    /// Every rank's plan.
    pub fn plans(&self, algorithm: &Algorithm, params: &Params) -> Vec<Plan> {
        let plan = |rank| algorithm.plan(&self.shape(rank), &self.topology, rank, params);
        (0..self.size()).map(plan).collect()
    }

    /// Runs a plan for each rank, and returns the first fault.
    pub fn verify(&self, plans: &[Plan]) -> Result<Report, Fault> {
        if plans.len() != self.size() {
            return Err(Malformed.because("the team needs one plan for each rank").on(0));
        }
        let layouts: Vec<_> = (0..self.size()).map(|rank| self.layout(rank)).collect();
        let no_tables = vec![BlockTable::default(); self.size()];
        let tables = if self.collective.is_vector() { &layouts } else { &no_tables };
        let keys = structure::check(plans, tables, &self.shape(0))?;

        let positions: Vec<_> = (0..self.size()).map(|rank| self.positions(rank)).collect();
        let outputs: Vec<_> =
            (0..self.size()).map(|rank| self.outputs(rank, &layouts[rank], &positions)).collect();
        let processes = keys.into_iter().enumerate().map(|(rank, keys)| {
            let mut memory = self.inputs(rank, &layouts[rank]);
            let scratch = Region { area: Area::Scratch, range: 0..plans[rank].scratch_bytes };
            memory.allow_writes(&scratch);
            outputs[rank].iter().for_each(|output| memory.allow_writes(&output.region));
            let announces =
                if self.only_signals() { RankSet::of(rank) } else { RankSet::default() };
            Process::new(&plans[rank], &tables[rank], memory, keys, announces)
        });
        let symbols = Symbols::new(self.size(), self.element_bytes);
        let machine = Machine::run(processes.collect(), symbols, self.accumulation)?;

        for (rank, outputs) in outputs.iter().enumerate() {
            self.judge(&machine, rank, outputs).map_err(|flaw| flaw.on(rank))?;
            let capacity = |blocks: &Vec<Extent>| match self.collective.is_vector() {
                true => Capacity::Blocks(blocks.len()),
                false => Capacity::Bytes(blocks.iter().map(|block| block.bytes).sum()),
            };
            let sides = [&layouts[rank].src, &layouts[rank].dst].map(capacity);
            let refusal = |span| Malformed.because(format!("{span:?} is out of bounds")).on(rank);
            plans[rank].check_bounds(sides, rank).map_err(refusal)?;
        }
        let depths = machine.processes.iter().map(|process| process.history.depth);
        Ok(Report { depth: depths.max().unwrap_or(0) })
    }

    fn size(&self) -> usize {
        self.topology.size()
    }

    /// Without data to show it, a rank must still hear from those that it depends on: empty
    /// messages carry the call's signature.
    fn only_signals(&self) -> bool {
        self.count == 0 || !self.collective.moves_data()
    }

    /// The ranks whose input, or arrival, `rank` depends on.
    fn givers(&self, rank: usize) -> Range<usize> {
        match self.collective {
            Bcast | Fanout | Scatter | Scatterv => self.root..self.root + 1,
            Fanin | Gather | Gatherv | Reduce if rank != self.root => 0..0,
            _ => 0..self.size(),
        }
    }

    /// The size of the block that `giver` has for `taker`.
    fn block_bytes(&self, giver: usize, taker: usize) -> usize {
        let seed = match self.collective {
            Barrier | Fanin | Fanout => return 0,
            Allgatherv | Gatherv => giver,
            ReduceScatterv | Scatterv => taker,
            Alltoallv if self.in_place[0] => giver * taker + giver + taker,
            Alltoallv => 3 * giver + taker * (giver + 1),
            _ => return self.count * self.element_bytes,
        };
        let count = self.count;
        [count, 3 * count, 0, count.div_ceil(2), count.min(1)][seed % 5] * self.element_bytes
    }

    /// The takers that the input of `rank` has a block for. One block for all stands for taker 0.
    fn input_blocks(&self, rank: usize) -> Range<usize> {
        match self.collective {
            Bcast | Scatter | Scatterv if rank != self.root => 0..0,
            Alltoall | Alltoallv | ReduceScatter | ReduceScatterv | Scatter | Scatterv => {
                0..self.size()
            }
            _ => 0..1,
        }
    }

    /// Where each input block of `rank` would begin if they were packed.
    fn positions(&self, rank: usize) -> Vec<usize> {
        let lengths = self.input_blocks(rank).map(|taker| self.block_bytes(rank, taker));
        lengths.scan(0, |end, bytes| Some(std::mem::replace(end, *end + bytes))).collect()
    }

    fn layout(&self, rank: usize) -> BlockTable {
        let input = self.input_blocks(rank).map(|taker| self.block_bytes(rank, taker));
        let blocks = if self.collective.reduces() { 1 } else { self.size() };
        let output = self.givers(rank).take(blocks).map(|giver| self.block_bytes(giver, rank));
        let (src, dst) = (self.lay_out(input, 1), self.lay_out(output, 2));
        match self.collective {
            Bcast => BlockTable { src: Vec::new(), dst },
            _ if !self.in_place[rank] => BlockTable { src, dst },
            Scatter | Scatterv => BlockTable { src, dst: Vec::new() },
            ReduceScatter | ReduceScatterv => BlockTable { src: Vec::new(), dst: src },
            _ => BlockTable { src: Vec::new(), dst },
        }
    }

    fn lay_out(&self, lengths: impl Iterator<Item = usize>, gap_elements: usize) -> Vec<Extent> {
        let mut blocks: Vec<_> = lengths.map(|bytes| Extent { offset: 0, bytes }).collect();
        let mut end = 0;
        let mut place = |block: &mut Extent, gap| {
            block.offset = end + gap;
            end = block.offset + block.bytes;
        };
        match self.collective.is_vector() {
            true => {
                let gap = gap_elements * self.element_bytes;
                blocks.iter_mut().rev().for_each(|block| place(block, gap));
            }
            false => blocks.iter_mut().for_each(|block| place(block, 0)),
        }
        blocks
    }

    fn inputs(&self, rank: usize, layout: &BlockTable) -> Memory {
        let (area, blocks) = match self.collective {
            Bcast if rank == self.root => (Area::Dst, &layout.dst[..]),
            _ if !self.in_place[rank] => (Area::Src, &layout.src[..]),
            Scatter | Scatterv => (Area::Src, &layout.src[..]),
            Allgather | Allgatherv | Gather | Gatherv => (Area::Dst, &layout.dst[rank..=rank]),
            _ => (Area::Dst, &layout.dst[..]),
        };
        let (mut memory, mut position) = (Memory::default(), 0);
        for &block in blocks {
            let run = Run { symbol: Symbol::input(rank), position, bytes: block.bytes };
            memory.write(&Region::new(area, block), &[run]);
            position += block.bytes;
        }
        memory
    }

    fn outputs(&self, rank: usize, layout: &BlockTable, positions: &[Vec<usize>]) -> Vec<Output> {
        let blocks = match self.collective {
            Bcast if rank == self.root => &[],
            ReduceScatter | ReduceScatterv if self.in_place[rank] => &layout.dst[rank..=rank],
            _ => &layout.dst[..],
        };
        let output = |(giver, &block): (usize, &Extent)| Output {
            region: Region::new(Area::Dst, block),
            rank: (!self.collective.reduces()).then_some(giver),
            position: positions[giver].get(rank).copied().unwrap_or(0),
        };
        self.givers(rank).zip(blocks).map(output).collect()
    }

    fn judge(&self, machine: &Machine, rank: usize, outputs: &[Output]) -> Result<(), Flaw> {
        let process = &machine.processes[rank];
        let unheard = |&giver: &usize| !process.history.heard_from.contains(giver);
        if self.only_signals()
            && let Some(giver) = self.givers(rank).find(unheard)
        {
            return Err(Causality.because(format!("it ends without word from rank {giver}")));
        }
        for Output { region, rank: giver, position } in outputs {
            let runs =
                process.memory.read(region).map_err(|flaw| WrongResult.because(flaw.detail))?;
            let mut position = *position;
            for run in &runs {
                let from_the_right_ranks = match *giver {
                    Some(giver) => run.symbol == Symbol::input(giver),
                    None => machine.symbols.holds_all(run.symbol),
                };
                if !from_the_right_ranks || run.position != position {
                    let detail = format!("{region:?} holds {run:?} for byte {position}");
                    return Err(WrongResult.because(detail));
                }
                if self.accumulation == Accumulation::Reproducible
                    && !machine.symbols.is_in_rank_order(run.symbol)
                {
                    return Err(NotInRankOrder.because(format!("byte {position} is {run:?}")));
                }
                position += run.bytes;
            }
            if self.collective == Allreduce && runs != machine.processes[0].memory.read(region)? {
                return Err(OrderDiffers.because("its result is not reduced as rank 0's is"));
            }
        }
        Ok(())
    }
}
