//! Stream memory operations by a kernel, for drivers that refuse them. The parameter mirrors that in
//! `kernels/signal.cu`.

use ucc_base::{Error, Result, logging};
use ucc_gpu::hal::{RawStream, StreamMemOp};

use crate::{Gpu, Kernel, Module};

const SIGNALS: usize = 128;

#[repr(C)]
#[derive(Clone, Copy)]
struct Signal {
    flag: usize,
    value: u32,
    kind: u32,
}

#[repr(C)]
struct Signals {
    signals: [Signal; SIGNALS],
    count: u32,
}

pub(crate) struct SignalKernel(Kernel);

impl SignalKernel {
    pub fn load(gpu: &Gpu) -> Result<Self> {
        const REFUSED: &str = "the CUDA driver refuses stream memory operations";
        let module = Module::from_ptx(gpu, include_str!("../kernels/signal.ptx"));
        let kernel = module.and_then(|module| module.kernel("ucc_signal")).map_err(|error| {
            Error::new(error.kind(), format!("{REFUSED}, and the kernel in their place: {error}"))
        })?;
        logging::defer!(Warn, "{REFUSED}, so calls on streams wait in a kernel, which takes an SM");
        Ok(Self(kernel))
    }

    /// # Safety
    /// The stream is live, and the flags stay valid until they are passed.
    pub unsafe fn launch(&self, stream: RawStream, ops: &[StreamMemOp]) -> Result<()> {
        for ops in ops.chunks(SIGNALS) {
            let mut signals = [Signal { flag: 0, value: 0, kind: 0 }; SIGNALS];
            for (signal, op) in signals.iter_mut().zip(ops) {
                *signal = match *op {
                    StreamMemOp::Write { flag, value } => Signal { flag, value, kind: 0 },
                    StreamMemOp::Wait { flag, bits } => Signal { flag, value: bits, kind: 1 },
                    StreamMemOp::WaitAtLeast { flag, value } => Signal { flag, value, kind: 2 },
                };
            }
            let parameter = Signals { signals, count: ops.len() as u32 };
            // SAFETY: the parameter has the kernel's layout, and the caller vouches for the rest.
            unsafe { self.0.launch(stream, 1, 1, &parameter) }?;
        }
        Ok(())
    }
}
