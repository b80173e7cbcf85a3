//! A kernel that keeps every SM of a GPU full for a chosen time.

use std::time::Duration;

use ucc::cuda::{DeviceBuffer, Event, Gpu, Stream};
use ucc::internals::{Kernel, Module};

use crate::error::Result;

const PTX: &str = include_str!("../../kernels/overlap.ptx");
const THREADS: u32 = 256;
/// No SM holds more than 2,048 threads.
const BLOCKS_PER_SM: usize = 2048 / THREADS as usize;

/// The kernel's parameter.
#[repr(C)]
struct Parameter {
    sink: *mut u32,
    rounds: u64,
}

/// The kernel, with a stream of its own and a fixed amount of work.
pub struct Load {
    kernel: Kernel,
    stream: Stream,
    started: Event,
    ended: Event,
    sink: DeviceBuffer<u32>,
    blocks: u32,
    rounds: u64,
}

impl Load {
    /// Finds the work that takes about `duration`, in so many waves of blocks. Between waves, other
    /// kernels can get SMs.
    pub fn new(gpu: &Gpu, duration: Duration, waves: usize) -> Result<Self> {
        let mut load = Self {
            kernel: Module::from_ptx(gpu, PTX)?.kernel("overlap_load")?,
            stream: Stream::new(gpu)?,
            started: Event::timed(gpu)?,
            ended: Event::timed(gpu)?,
            sink: DeviceBuffer::zeroed(gpu, 1)?,
            blocks: (gpu.multiprocessors()? * BLOCKS_PER_SM * waves) as u32,
            rounds: 1,
        };
        // The first launch is slow.
        load.time()?;
        loop {
            let shortfall = duration.div_duration_f64(load.time()?);
            load.rounds = (load.rounds as f64 * shortfall.min(16.0)).ceil() as u64;
            if shortfall < 1.5 {
                return Ok(load);
            }
        }
    }

    /// Launches the kernel.
    pub fn start(&mut self) -> Result {
        let parameter = Parameter { sink: self.sink.as_mut_ptr(), rounds: self.rounds };
        self.stream.record(&self.started)?;
        // SAFETY: the parameter mirrors the kernel's, and the sink is freed only after a wait.
        unsafe { self.kernel.launch(self.stream.raw(), self.blocks, THREADS, &parameter) }?;
        Ok(self.stream.record(&self.ended)?)
    }

    /// Whether the last launch has yet to end.
    pub fn is_running(&self) -> Result<bool> {
        Ok(!self.ended.is_done()?)
    }

    /// Waits for the last launch, and says how long it took.
    pub fn finish(&self) -> Result<Duration> {
        self.ended.synchronize()?;
        Ok(self.ended.since(&self.started)?)
    }

    /// Runs the kernel to its end, and says how long it took.
    pub fn time(&mut self) -> Result<Duration> {
        self.start()?;
        self.finish()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        // It fails only on a GPU that has faulted, where nothing runs any more.
        let _ = self.stream.synchronize();
    }
}
