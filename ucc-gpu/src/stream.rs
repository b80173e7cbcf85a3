//! A stream of the library's own, whose progress the host reads without calling the driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};
use std::time::{Duration, Instant};

use ucc_base::Result;

use crate::hal::{CopyOp, Device, Flow, KeepAlive, Space, StreamInfo, StreamMemOp};

/// A faulted device writes no fence, so the driver is asked about one that is this late.
const QUERY_INTERVAL: Duration = Duration::from_millis(2);
const POLLS_PER_CLOCK_READING: u32 = 64;
/// How long a stream that is dropped waits for its last fence.
const LAST_WAIT: Duration = Duration::from_secs(1);

/// A point in an [`InternalStream`].
#[derive(Clone, Copy, Debug, Default)]
pub struct FenceValue(u32);

impl FenceValue {
    /// The fence that was enqueued so many after this one.
    pub fn plus(self, later: usize) -> Self {
        Self(self.0.wrapping_add(later as u32))
    }
}

pub struct InternalStream {
    info: StreamInfo,
    device: Arc<dyn Device>,
    /// Pinned memory that the stream writes each fence's value to.
    fence: usize,
    /// Some drivers refuse stream memory operations. Then the stream is queried each time.
    has_mem_ops: bool,
    enqueued: u32,
    reached: u32,
    polls: u32,
    quiet_since: Option<Instant>,
    resources: [KeepAlive; 2],
}

impl InternalStream {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let (info, stream) = device.create_stream()?;
        let (fence, memory) = device.allocate(Space::Pinned, size_of::<u32>())?;
        // SAFETY: the memory is new, aligned, and the host's.
        unsafe { (fence.start as *mut u32).write(0) };
        Ok(Self {
            info,
            device: device.clone(),
            fence: fence.start,
            has_mem_ops: true,
            enqueued: 0,
            reached: 0,
            polls: 0,
            quiet_since: None,
            resources: [stream, memory],
        })
    }

    pub fn info(&self) -> StreamInfo {
        self.info
    }

    /// Enqueues at least one copy by the driver, and a fence behind the copies.
    ///
    /// # Safety
    /// The memory stays valid until the copies are done.
    pub unsafe fn copy(&mut self, copies: &[CopyOp]) -> Result<FenceValue> {
        // SAFETY: this owns the stream, and the caller vouches for the memory.
        unsafe { self.device.copy(&self.info, copies, Flow::CopyEngine) }.map(|()| self.fence())
    }

    /// Whether the driver takes stream memory operations, which only an attempt can tell.
    pub fn try_mem_ops(&mut self) -> bool {
        self.fence();
        self.has_mem_ops
    }

    /// What [`fence`](Self::fence) returns next.
    pub fn next_fence(&self) -> FenceValue {
        FenceValue(self.enqueued).plus(1)
    }

    /// Marks the end of what has been enqueued.
    pub fn fence(&mut self) -> FenceValue {
        self.enqueued = self.enqueued.wrapping_add(1);
        if self.has_mem_ops {
            let write = StreamMemOp::Write { flag: self.fence, value: self.enqueued };
            // SAFETY: this owns the stream and the fence's memory.
            self.has_mem_ops = unsafe { self.device.mem_ops(&self.info, &[write]) }.is_ok();
        }
        FenceValue(self.enqueued)
    }

    /// Whether the work before `fence` is done.
    pub fn has_reached(&mut self, fence: FenceValue) -> Result<bool> {
        let is_before = |early: u32, late: u32| (early.wrapping_sub(late) as i32) < 0;
        if !is_before(self.reached, fence.0) {
            return Ok(true);
        }
        // SAFETY: this owns the memory, which the device writes whole.
        let written = unsafe { AtomicU32::from_ptr(self.fence as *mut u32) }.load(Acquire);
        if is_before(self.reached, written) {
            (self.reached, self.quiet_since) = (written, None);
        } else if (!self.has_mem_ops || self.is_overdue())
            // SAFETY: this owns the stream.
            && unsafe { self.device.is_idle(&self.info) }?
        {
            self.reached = self.enqueued;
        }
        Ok(!is_before(self.reached, fence.0))
    }

    fn is_overdue(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        if !self.polls.is_multiple_of(POLLS_PER_CLOCK_READING) {
            return false;
        }
        let since = *self.quiet_since.get_or_insert_with(Instant::now);
        self.quiet_since.take_if(|_| since.elapsed() > QUERY_INTERVAL).is_some()
    }
}

impl Drop for InternalStream {
    /// A fence that nobody has waited for would be written to freed memory.
    fn drop(&mut self) {
        let (last, start) = (FenceValue(self.enqueued), Instant::now());
        while matches!(self.has_reached(last), Ok(false)) {
            if start.elapsed() > LAST_WAIT {
                // It may share a hardware queue with a stream that waits.
                return std::mem::forget(self.resources.clone());
            }
            std::thread::yield_now();
        }
    }
}
