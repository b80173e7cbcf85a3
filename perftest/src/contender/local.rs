//! The copies and reductions that a rank does on its own, as the library does them in a collective.

use std::sync::Arc;

use ucc::cuda::Stream;
use ucc::internals::copy::{Method, copy};
use ucc::internals::hal::{CopyOp, Device, DeviceDriver, Flow, ReduceOp, StreamInfo};
use ucc::internals::{Fold, Reducer, Weights};

use super::{Contender, Route, open_device};
use crate::error::{Result, refuse};
use crate::layout::Calls;

/// Copies each of the source's blocks, or reduces them to one.
pub struct Local {
    blocks: Vec<*const u8>,
    dst: *mut u8,
    block_bytes: usize,
    reducer: Option<Reducer>,
    /// The weight of each block in a reduction.
    ones: Vec<usize>,
    gpu: Option<OnGpu>,
}

struct OnGpu {
    device: Arc<dyn Device>,
    stream: Stream,
    target: StreamInfo,
    flow: Flow,
    transfers: Vec<CopyOp>,
    inputs: Vec<usize>,
}

impl Local {
    /// Prepares the operation on blocks of `count` elements, with the settings of `context`.
    ///
    /// # Safety
    /// As for [`Library::new`](super::Library::new).
    pub unsafe fn new(calls: Calls, context: &ucc::Context, count: usize) -> Result<Self> {
        let Calls { rank, case, addresses: [src, dst], .. } = calls;
        let (datatype, op, bytes) = (case.datatype, &case.op, count * case.datatype.bytes());
        let block = |index| src.cast_const().wrapping_add(index * bytes);
        let blocks = Vec::from_iter((0..case.inputs).map(block));
        let reducer = case.operation.reduces().then(|| Reducer::new(datatype, op)).transpose()?;
        let ones = vec![1; blocks.len()];
        let mut local = Self { blocks, ones, dst, block_bytes: bytes, reducer, gpu: None };
        if let Some(gpu) = &rank.gpu {
            let (driver, device, _) = open_device(context.raw().config(), dst)?;
            if local.reducer.is_some() && !device.can_reduce(datatype, op) {
                refuse!("the GPU has no kernel for {} of {datatype}; use -m host", op.name());
            }
            let stream = Stream::new(gpu)?;
            // SAFETY: the stream is live, and is kept beside its target.
            let target = unsafe { driver.stream_info(stream.raw()) }?;
            let inputs = Vec::from_iter(local.blocks.iter().map(|block| block.addr()));
            let to = |from| dst.addr() + (from - src.addr());
            let transfer = |&from| CopyOp { to: to(from), from, bytes, local: true };
            let (transfers, flow) =
                (inputs.iter().map(transfer).collect(), driver.policy().other_flow);
            local.gpu = Some(OnGpu { device, stream, target, flow, transfers, inputs });
        }
        Ok(local)
    }

    fn run_on_host(&self) -> Result {
        let bytes = self.block_bytes;
        let Some(reducer) = &self.reducer else {
            for (index, &block) in self.blocks.iter().enumerate() {
                // SAFETY: the contract of `new`.
                unsafe {
                    copy(block, self.dst.add(index * bytes), bytes, Method::for_block(bytes))
                };
            }
            return Ok(());
        };
        let (output, inputs) = (self.dst, &self.blocks);
        // SAFETY: the contract of `new`.
        Ok(unsafe { reducer.fold(&Fold { output, inputs, bytes, weights: self.weights() }) }?)
    }

    fn weights(&self) -> Weights<'_> {
        Weights::new(&self.ones, self.ones.len())
    }

    fn enqueue(&self, gpu: &OnGpu) -> ucc::Result<()> {
        let Some(reducer) = &self.reducer else {
            // SAFETY: the contract of `new`, and `run` waits for the stream.
            return unsafe { gpu.device.copy(&gpu.target, &gpu.transfers, gpu.flow) };
        };
        let fold = ReduceOp {
            output: self.dst.addr(),
            inputs: &gpu.inputs,
            bytes: self.block_bytes,
            datatype: reducer.datatype(),
            op: reducer.op(),
            weights: self.weights(),
        };
        // SAFETY: as above.
        unsafe { gpu.device.reduce(&gpu.target, &fold) }
    }
}

impl Contender for Local {
    fn run(&mut self, roots: &[usize]) -> Result {
        match &self.gpu {
            None => roots.iter().try_for_each(|_| self.run_on_host()),
            Some(_) if self.block_bytes == 0 => Ok(()),
            Some(gpu) => {
                let enqueued = roots.iter().try_for_each(|_| self.enqueue(gpu));
                Ok(enqueued.and(gpu.stream.synchronize())?)
            }
        }
    }

    fn route(&mut self) -> Result<Route> {
        let flow = |gpu: &OnGpu| if self.reducer.is_some() { Flow::Executor } else { gpu.flow };
        let flow = self.gpu.as_ref().map(|gpu| flow(gpu).to_string());
        Ok(Route { flow, ..Route::default() })
    }
}
