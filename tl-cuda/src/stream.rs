//! Streams, events and graphs.

use std::ffi::{c_int, c_uint};
use std::time::Duration;

use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUgraphExec, CUstream, CUstream_flags, CUstreamCaptureMode,
};
use ucc_base::Result;
use ucc_gpu::hal::{Marker, RawStream, StreamInfo};

use crate::Gpu;
use crate::driver::fetch;

/// A queue of GPU work that does not wait for the default stream.
#[derive(Debug)]
pub struct Stream {
    gpu: Gpu,
    raw: RawStream,
}

impl Stream {
    /// Makes a stream.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Self::with_priority(gpu, 0)
    }

    /// Makes a stream whose kernels take free SMs before those of ordinary streams.
    pub fn urgent(gpu: &Gpu) -> Result<Self> {
        // The driver clamps this to the highest priority that it has.
        Self::with_priority(gpu, -100)
    }

    fn with_priority(gpu: &Gpu, priority: c_int) -> Result<Self> {
        let _current = gpu.enter_beside_capture()?;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint;
        // SAFETY: the call writes one handle.
        let stream = unsafe { fetch!(gpu.driver, cuStreamCreateWithPriority(_, flags, priority)) }?;
        Ok(Self { gpu: *gpu, raw: RawStream(stream as usize) })
    }

    /// The GPU that runs it.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The `CUstream`.
    pub fn raw(&self) -> RawStream {
        self.raw
    }

    fn handle(&self) -> CUstream {
        self.raw.0 as CUstream
    }

    /// Waits for all its work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.gpu.call(|it| unsafe { it.cuStreamSynchronize(self.handle()) })
    }

    /// Whether all its work is done.
    pub fn is_idle(&self) -> Result<bool> {
        let _current = self.gpu.enter()?;
        // SAFETY: the stream is live.
        unsafe { self.gpu.driver.cuStreamQuery(self.handle()) }.ready()
    }

    /// Marks this point of the stream with `event`.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live.
        self.gpu.call(|it| unsafe { it.cuEventRecord(event.handle(), self.handle()) })
    }

    /// Holds later work until the point that `event` marks now.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live.
        self.gpu.call(|it| unsafe { it.cuStreamWaitEvent(self.handle(), event.handle(), 0) })
    }

    /// Enqueues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both ranges stay valid, and nothing else uses `to` or writes `from`, until it is done.
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the ranges.
        self.gpu.call(|it| unsafe { it.cuMemcpyAsync(to as _, from as _, bytes, self.handle()) })
    }

    /// Enqueues setting device memory to one byte.
    ///
    /// # Safety
    /// The range stays valid, and nothing else uses it, until that is done.
    pub unsafe fn fill(&self, to: *mut u8, value: u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the range.
        self.gpu.call(|it| unsafe { it.cuMemsetD8Async(to as usize, value, bytes, self.handle()) })
    }

    /// Records what `enqueue` puts on the stream as a graph, without running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (driver, _current) = (self.gpu.driver, self.gpu.enter()?);
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        unsafe { driver.cuStreamBeginCapture_v2(self.handle(), mode) }.check()?;
        let enqueued = enqueue();
        let mut graph = std::ptr::null_mut();
        // SAFETY: the stream is capturing, and the call writes one handle.
        let ended = unsafe { driver.cuStreamEndCapture(self.handle(), &mut graph) }.check();
        // SAFETY: a capture that has ended well has given a graph.
        let instantiate = |()| unsafe { fetch!(driver, cuGraphInstantiateWithFlags(_, graph, 0)) };
        let executable = enqueued.and(ended).and_then(instantiate);
        if !graph.is_null() {
            // SAFETY: the graph is ours, and the executable does not need it.
            unsafe { driver.cuGraphDestroy(graph) }.ignore();
        }
        Ok(Graph { gpu: self.gpu, executable: executable? as usize })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours. The driver finishes its work before freeing it.
        self.gpu.release(|driver| unsafe { driver.cuStreamDestroy_v2(self.handle()) });
    }
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    handle: usize,
}

impl Event {
    /// Makes an event that only orders work.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Self::with_flags(gpu, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// Makes an event that also notes the time.
    pub fn timed(gpu: &Gpu) -> Result<Self> {
        Self::with_flags(gpu, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(gpu: &Gpu, flags: CUevent_flags) -> Result<Self> {
        let _current = gpu.enter()?;
        // SAFETY: the call writes one handle.
        let event = unsafe { fetch!(gpu.driver, cuEventCreate(_, flags as c_uint)) }?;
        Ok(Self { gpu: *gpu, handle: event as usize })
    }

    pub(crate) fn handle(&self) -> CUevent {
        self.handle as CUevent
    }

    /// Whether the stream has reached it.
    pub fn is_done(&self) -> Result<bool> {
        let _current = self.gpu.enter()?;
        // SAFETY: the event is live.
        unsafe { self.gpu.driver.cuEventQuery(self.handle()) }.ready()
    }

    /// Waits until the stream has reached it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        self.gpu.call(|it| unsafe { it.cuEventSynchronize(self.handle()) })
    }

    /// The time from `start` to this event. Both are timed and done.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let (driver, _current) = (self.gpu.driver, self.gpu.enter()?);
        // SAFETY: both events are live.
        let milliseconds =
            unsafe { fetch!(driver, cuEventElapsedTime(_, start.handle(), self.handle())) }?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1000.0))
    }
}

impl Marker for Event {
    unsafe fn wait(&self, on: &StreamInfo) -> Result<()> {
        // SAFETY: the event is live, and the caller vouches for the stream.
        self.gpu.call(|it| unsafe { it.cuStreamWaitEvent(on.stream.0 as _, self.handle(), 0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        self.gpu.release(|driver| unsafe { driver.cuEventDestroy_v2(self.handle()) });
    }
}

/// Captured work, ready to be replayed.
#[derive(Debug)]
pub struct Graph {
    gpu: Gpu,
    executable: usize,
}

impl Graph {
    /// Enqueues the captured work.
    ///
    /// # Safety
    /// The memory that it names stays valid, and is not used by anything else, until it is done.
    /// So does the context of any collective in it.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the graph and the stream are live; the caller vouches for the memory.
        self.gpu.call(|it| unsafe { it.cuGraphLaunch(self.executable as _, stream.handle()) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let executable = self.executable as CUgraphExec;
        // SAFETY: the graph is ours. The driver lets launches in flight finish.
        self.gpu.release(|driver| unsafe { driver.cuGraphExecDestroy(executable) });
    }
}
