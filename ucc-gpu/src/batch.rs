//! The copies and reductions of a round, sorted by what can carry them out.
//!
//! They run in this order: copies, reductions on the device, reductions on the host, and the copies
//! that put staged results in place. Usually there is one kind, and one submission.

use std::ops::Range;

use ucc_base::{Fold, Result, Weights};

use crate::chunks::Part;
use crate::hal::{CopyOp, Flow, ReduceOp, Space, StreamInfo};
use crate::resources::{CallResources, Kind, Location};
use crate::round::{Operand, ResolvedRound};

/// Where a receiver finds the bytes of a message.
#[derive(Clone, Copy)]
pub struct Source {
    pub start: Location,
    /// Set if they come in chunks.
    pub ring_bytes: Option<usize>,
}

impl Source {
    fn at(self, offset: usize) -> Location {
        self.start.plus(self.ring_bytes.map_or(offset, |ring_bytes| offset % ring_bytes))
    }
}

/// The source of each of a round's receives.
pub type Sources<'a> = &'a dyn Fn(usize) -> Source;

struct Reduction {
    output: usize,
    bytes: usize,
    inputs: Range<usize>,
}

#[derive(Default)]
pub struct Batch {
    by_kernel: Vec<CopyOp>,
    by_driver: Vec<CopyOp>,
    reductions: Vec<Reduction>,
    inputs: Vec<usize>,
    /// One for each input.
    weights: Vec<usize>,
    reduces_on_host: bool,
    results: Vec<CopyOp>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.by_kernel.clear();
        self.by_driver.clear();
        self.reductions.clear();
        self.inputs.clear();
        self.weights.clear();
        self.results.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.by_kernel.is_empty() && self.by_driver.is_empty() && self.reductions.is_empty()
    }

    pub fn needs_host(&self) -> bool {
        self.reduces_on_host && !self.reductions.is_empty()
    }

    pub fn copy(&mut self, from: Location, to: Location, bytes: usize, flow: Flow) {
        let by_kernel = flow == Flow::Executor && from.suits_kernels() && to.suits_kernels();
        let list = if by_kernel { &mut self.by_kernel } else { &mut self.by_driver };
        list.push(copy_op(from, to, bytes));
    }

    /// Adds a part of the round's copies: those from mapped memory, and those within the rank.
    pub fn add_copies(
        &mut self,
        round: &ResolvedRound,
        part: Part,
        source: Sources,
        call: &mut CallResources,
    ) -> Result<()> {
        let flow = call.flow();
        for (step, recv) in round.recvs.iter().enumerate() {
            let from = source(step);
            if let (Some(to), Kind::Peer { .. }) = (recv.address, from.start.kind)
                && let Some(range) = part.of(from.ring_bytes.is_some(), recv.bytes)
            {
                let to = call.locate(to + range.start, range.len())?;
                self.copy(from.at(range.start), to, range.len(), flow);
            }
        }
        for copy in round.copies.iter().filter(|_| matches!(part, Part::Whole)) {
            let from = call.locate(copy.from, copy.bytes)?;
            let mut to = call.locate(copy.to, copy.bytes)?;
            // A driver's copy from host to host would block until the stream has got there.
            if from.suits_host() && to.suits_host() {
                let between = call.alloc_staging(Space::Device, (copy.to, copy.bytes))?;
                self.results.push(copy_op(between, to, copy.bytes));
                to = between;
            }
            self.copy(from, to, copy.bytes, flow);
        }
        Ok(())
    }

    /// Adds a part of the round's reductions.
    pub fn add_reductions(
        &mut self,
        round: &ResolvedRound,
        part: Part,
        source: Sources,
        call: &mut CallResources,
    ) -> Result<()> {
        let Some(reducer) = &call.job.reducer else { return Ok(()) };
        let on_host = !call.device.hal.can_reduce(reducer.datatype(), reducer.op())
            || round.reduces.iter().any(|reduce| reduce.operands.len() > ReduceOp::MOST_INPUTS);
        self.reduces_on_host = on_host;
        let space = if on_host { Space::Pinned } else { Space::Device };
        let suits = |at: Location| if on_host { at.suits_host() } else { at.suits_kernels() };
        for reduce in &round.reduces {
            let operands = &round.operands[reduce.operands.clone()];
            let is_chunked = operands.iter().any(|operand| match *operand {
                Operand::Received(index) => source(index).ring_bytes.is_some(),
                Operand::Local(_) => false,
            });
            let Some(range) = part.of(is_chunked, reduce.bytes) else { continue };
            let (at, bytes, first) = (range.start, range.len(), self.inputs.len());
            for operand in operands {
                let mut input = match *operand {
                    Operand::Local(address) => call.locate(address + at, bytes)?,
                    Operand::Received(index) => source(index).at(at),
                };
                if !suits(input) {
                    let staged = call.alloc_staging(space, (reduce.output, bytes))?;
                    self.by_driver.push(copy_op(input, staged, bytes));
                    input = staged;
                }
                self.inputs.push(input.address);
            }
            let mut output = call.locate(reduce.output + at, bytes)?;
            if !suits(output) {
                let staged = call.alloc_staging(space, (reduce.output, bytes))?;
                self.results.push(copy_op(staged, output, bytes));
                output = staged;
            }
            self.weights.extend(&round.weights[reduce.operands.clone()]);
            let inputs = first..self.inputs.len();
            self.reductions.push(Reduction { output: output.address, bytes, inputs });
        }
        Ok(())
    }

    /// Enqueues everything up to the host's part, or all if it has none.
    ///
    /// # Safety
    /// The stream is live, and the memory is valid until the work is done.
    pub unsafe fn submit(&self, call: &CallResources, on: &StreamInfo) -> Result<()> {
        let device = &call.device.hal;
        // SAFETY: the caller's contract.
        unsafe {
            device.copy(on, &self.by_driver, Flow::CopyEngine)?;
            device.copy(on, &self.by_kernel, Flow::Executor)?;
        }
        if self.needs_host() {
            return Ok(());
        }
        for (reduction, reducer) in self.reductions.iter().zip(call.job.reducer.iter().cycle()) {
            let Reduction { output, bytes, .. } = *reduction;
            let (inputs, weights) = self.inputs_of(reduction, call);
            let (datatype, op) = (reducer.datatype(), reducer.op());
            let reduce = ReduceOp { output, inputs, bytes, datatype, op, weights };
            // SAFETY: the caller's contract.
            unsafe { device.reduce(on, &reduce) }?;
        }
        // SAFETY: the caller's contract.
        unsafe { self.submit_results(call, on) }
    }

    /// Does the host's part.
    ///
    /// # Safety
    /// What `submit` enqueued is done, and the memory is valid.
    pub unsafe fn reduce_on_host(&self, call: &CallResources) -> Result<()> {
        let reducer = call.job.reducer.as_ref().expect("only a reducing call has reductions");
        for reduction in &self.reductions {
            let (inputs, weights) = self.inputs_of(reduction, call);
            let inputs = &Vec::from_iter(inputs.iter().map(|&input| input as *const u8));
            let (output, bytes) = (reduction.output as *mut u8, reduction.bytes);
            // SAFETY: `add_reductions` has put every operand in host memory.
            unsafe { reducer.fold(&Fold { output, inputs, bytes, weights }) }?;
        }
        Ok(())
    }

    fn inputs_of(&self, reduction: &Reduction, call: &CallResources) -> (&[usize], Weights<'_>) {
        let (range, team) = (reduction.inputs.clone(), call.job.members.peers.len());
        (&self.inputs[range.clone()], Weights::new(&self.weights[range], team))
    }

    /// Enqueues what follows the host's part.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    pub unsafe fn submit_results(&self, call: &CallResources, on: &StreamInfo) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { call.device.hal.copy(on, &self.results, Flow::CopyEngine) }
    }
}

fn copy_op(from: Location, to: Location, bytes: usize) -> CopyOp {
    let local =
        matches!(from.kind, Kind::Own | Kind::Peer { is_local: true }) && to.kind == Kind::Own;
    CopyOp { to: to.address, from: from.address, bytes, local }
}
