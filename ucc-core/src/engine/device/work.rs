//! The copies and reductions of a round, sorted by what can carry them out.
//!
//! They run in this order: copies, reductions on the device, reductions on the host, and the copies
//! that put staged results in place. Usually there is one kind, and one submission.

use std::ops::Range;

use super::pieces::{Arrived, Part};
use super::steps::{Operand, Steps};
use super::supplies::{Arena, Kind, Place, Supplies};
use crate::copy::{Method, copy};
use crate::device::{Device, Flow, Fold, Space, Target, Transfer};
use crate::roster::Roster;
use crate::{Reducer, Result};

/// How a call combines elements.
#[derive(Clone, Copy)]
pub(super) struct Arithmetic<'a> {
    reducer: &'a Reducer,
    ranks: usize,
}

impl<'a> Arithmetic<'a> {
    pub fn of(reducer: Option<&'a Reducer>, roster: &Roster) -> Option<Self> {
        Some(Self { reducer: reducer?, ranks: roster.peers.len() })
    }
}

struct PlacedFold {
    output: usize,
    bytes: usize,
    divisor: usize,
    inputs: Range<usize>,
}

#[derive(Default)]
pub(super) struct Work {
    by_kernel: Vec<Transfer>,
    by_driver: Vec<Transfer>,
    folds: Vec<PlacedFold>,
    inputs: Vec<usize>,
    folds_on_host: bool,
    results: Vec<Transfer>,
}

impl Work {
    pub fn clear(&mut self) {
        self.by_kernel.clear();
        self.by_driver.clear();
        self.folds.clear();
        self.inputs.clear();
        self.results.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.by_kernel.is_empty() && self.by_driver.is_empty() && self.folds.is_empty()
    }

    pub fn needs_host(&self) -> bool {
        self.folds_on_host && !self.folds.is_empty()
    }

    pub fn copy(&mut self, from: Place, to: Place, bytes: usize, flow: Flow) {
        let by_kernel = flow == Flow::Executor && from.suits_kernels() && to.suits_kernels();
        let list = if by_kernel { &mut self.by_kernel } else { &mut self.by_driver };
        list.push(transfer(from, to, bytes));
    }

    pub fn add_copies(
        &mut self,
        steps: &Steps,
        flow: Flow,
        supplies: &mut Supplies,
        arena: &mut Arena,
    ) -> Result<()> {
        for copy in &steps.copies {
            let from = supplies.place(copy.from, copy.bytes)?;
            let mut to = supplies.place(copy.to, copy.bytes)?;
            // A driver's copy from host to host would block until the stream has got there.
            if from.suits_host() && to.suits_host() {
                let between = supplies.room(arena, Space::Device, copy.bytes, to.address)?;
                self.results.push(transfer(between, to, copy.bytes));
                to = between;
            }
            self.copy(from, to, copy.bytes, flow);
        }
        Ok(())
    }

    /// Adds a part of the receives that are read from mapped memory.
    pub fn add_reads(
        &mut self,
        steps: &Steps,
        arrived: impl Fn(usize) -> Arrived,
        part: Part,
        flow: Flow,
        supplies: &mut Supplies,
    ) -> Result<()> {
        for (step, end) in steps.arrivals.iter().enumerate() {
            let from = arrived(step);
            if let (Some(to), Kind::Peer) = (end.address, from.start.kind)
                && let Some(range) = part.of(from.ring_bytes.is_some(), end.bytes)
            {
                let to = supplies.place(to + range.start, range.len())?;
                self.copy(from.at(range.start), to, range.len(), flow);
            }
        }
        Ok(())
    }

    /// Adds a part of the round's reductions, given where each arrival is.
    pub fn add_folds(
        &mut self,
        steps: &Steps,
        arrived: impl Fn(usize) -> Arrived,
        part: Part,
        arithmetic: Option<Arithmetic>,
        supplies: &mut Supplies,
        arena: &mut Arena,
    ) -> Result<()> {
        let Some(Arithmetic { reducer, ranks }) = arithmetic else { return Ok(()) };
        let on_host = !supplies.station.device.can_fold(reducer.datatype(), reducer.op());
        self.folds_on_host = on_host;
        let space = if on_host { Space::Pinned } else { Space::Device };
        let suits = |place: Place| if on_host { place.suits_host() } else { place.suits_kernels() };
        for fold in &steps.folds {
            let operands = &steps.operands[fold.operands.clone()];
            let is_in_pieces = operands.iter().any(|operand| match *operand {
                Operand::Arrival(index) => arrived(index).ring_bytes.is_some(),
                Operand::Local(_) => false,
            });
            let Some(range) = part.of(is_in_pieces, fold.bytes) else { continue };
            let (at, bytes, first) = (range.start, range.len(), self.inputs.len());
            for operand in operands {
                let mut input = match *operand {
                    Operand::Local(address) => supplies.place(address + at, bytes)?,
                    Operand::Arrival(index) => arrived(index).at(at),
                };
                if !suits(input) {
                    let staged = supplies.room(arena, space, bytes, fold.output)?;
                    self.by_driver.push(transfer(input, staged, bytes));
                    input = staged;
                }
                self.inputs.push(input.address);
            }
            let mut output = supplies.place(fold.output + at, bytes)?;
            if !suits(output) {
                let staged = supplies.room(arena, space, bytes, fold.output)?;
                self.results.push(transfer(staged, output, bytes));
                output = staged;
            }
            let divisor = if fold.completes && reducer.averages() { ranks } else { 1 };
            let inputs = first..self.inputs.len();
            self.folds.push(PlacedFold { output: output.address, bytes, divisor, inputs });
        }
        Ok(())
    }

    /// Enqueues everything up to the host's part, or all if it has none.
    ///
    /// # Safety
    /// The stream is live, and the memory is valid until the work is done.
    pub unsafe fn submit(
        &self,
        device: &dyn Device,
        on: &Target,
        reducer: Option<&Reducer>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            submit_copies(device, on, &self.by_driver, Flow::CopyEngine)?;
            submit_copies(device, on, &self.by_kernel, Flow::Executor)?;
        }
        if self.needs_host() {
            return Ok(());
        }
        for (fold, reducer) in self.folds.iter().zip(reducer.into_iter().cycle()) {
            let PlacedFold { output, bytes, divisor, .. } = *fold;
            let inputs = &self.inputs[fold.inputs.clone()];
            let (datatype, op) = (reducer.datatype(), reducer.op());
            // SAFETY: the caller's contract.
            unsafe { device.fold(on, &Fold { output, inputs, bytes, datatype, op, divisor }) }?;
        }
        // SAFETY: the caller's contract.
        unsafe { self.submit_results(device, on) }
    }

    /// Does the host's part.
    ///
    /// # Safety
    /// What `submit` enqueued is done, and the memory is valid.
    pub unsafe fn fold_on_host(&self, reducer: &Reducer) -> Result<()> {
        for PlacedFold { output, bytes, divisor, inputs } in &self.folds {
            let (output, inputs) = (*output as *mut u8, &self.inputs[inputs.clone()]);
            let mut so_far = inputs[0] as *const u8;
            // SAFETY: `add_folds` has put every operand in host memory.
            unsafe {
                for &input in &inputs[1..] {
                    reducer.combine(output, so_far, input as *const u8, *bytes)?;
                    so_far = output;
                }
                copy(so_far, output, *bytes, Method::Vector);
                reducer.divide(output, *bytes, *divisor);
            }
        }
        Ok(())
    }

    /// Enqueues what follows the host's part.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit).
    pub unsafe fn submit_results(&self, device: &dyn Device, on: &Target) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { submit_copies(device, on, &self.results, Flow::CopyEngine) }
    }
}

fn transfer(from: Place, to: Place, bytes: usize) -> Transfer {
    let local = from.kind == Kind::Own && to.kind == Kind::Own;
    Transfer { to: to.address, from: from.address, bytes, local }
}

/// # Safety
/// As for [`Device::copy`].
pub(super) unsafe fn submit_copies(
    device: &dyn Device,
    on: &Target,
    transfers: &[Transfer],
    flow: Flow,
) -> Result<()> {
    // SAFETY: the caller's contract.
    if transfers.is_empty() { Ok(()) } else { unsafe { device.copy(on, transfers, flow) } }
}
