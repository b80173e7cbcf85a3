//! The copies and reductions that a rank does on its own, as the library does them in a collective.

use std::sync::Arc;

use ucc::Op;
use ucc::cuda::Stream;
use ucc::internals::Reducer;
use ucc::internals::copy::{Method, copy};
use ucc::internals::hal::{CopyOp, Device, DeviceDriver, Flow, ReduceOp, StreamInfo};

use super::{Contender, Route, open_device};
use crate::error::{Result, refuse};
use crate::layout::Calls;

/// So much of a result stays in the first cache while all operands are added to it.
const STRIPE_BYTES: usize = 16 << 10;

/// Copies each of the source's blocks, or reduces them to one.
pub struct Local {
    blocks: Vec<*mut u8>,
    dst: *mut u8,
    block_bytes: usize,
    reducer: Option<Reducer>,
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
        let blocks = Vec::from_iter((0..case.inputs).map(|index| src.wrapping_add(index * bytes)));
        let reducer = case.operation.reduces().then(|| Reducer::new(datatype, op)).transpose()?;
        let mut local = Self { blocks, dst, block_bytes: bytes, reducer, gpu: None };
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
        for at in (0..bytes).step_by(STRIPE_BYTES) {
            let bytes = STRIPE_BYTES.min(bytes - at);
            // SAFETY: the contract of `new`, and a stripe holds whole elements.
            unsafe {
                let (output, mut left) = (self.dst.add(at), self.blocks[0].add(at));
                for block in &self.blocks[1..] {
                    reducer.combine(output, left, block.add(at), bytes)?;
                    left = output;
                }
                reducer.divide(output, bytes, self.blocks.len());
            }
        }
        Ok(())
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
            divisor: if matches!(reducer.op(), Op::Avg) { gpu.inputs.len() } else { 1 },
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
