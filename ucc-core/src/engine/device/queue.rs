//! A stream of the library's own, whose progress the host reads without calling the driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Acquire};
use std::time::{Duration, Instant};

use crate::Result;
use crate::device::{Device, Flow, Owner, Signal, Space, Target, Transfer};

/// A faulted device writes no marker, so a marker this late is followed up with the driver.
const PATIENCE: Duration = Duration::from_millis(2);
const POLLS_PER_CLOCK_READING: u32 = 64;

/// A point in a [`Queue`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Mark(u32);

impl Mark {
    /// The mark that was made so many after this one.
    pub fn plus(self, later: usize) -> Self {
        Self(self.0.wrapping_add(later as u32))
    }
}

pub(super) struct Queue {
    pub target: Target,
    device: Arc<dyn Device>,
    /// Pinned memory that the stream writes each mark to.
    marker: usize,
    /// Some drivers refuse signals. Then the stream is asked each time.
    can_signal: bool,
    marked: u32,
    reached: u32,
    polls: u32,
    quiet_since: Option<Instant>,
    _owners: [Owner; 2],
}

impl Queue {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let (target, stream) = device.create_stream()?;
        let (memory, marker) = device.allocate(Space::Pinned, size_of::<u32>())?;
        // SAFETY: the memory is new, aligned, and the host's.
        unsafe { (memory.start as *mut u32).write(0) };
        Ok(Self {
            target,
            device: device.clone(),
            marker: memory.start,
            can_signal: true,
            marked: 0,
            reached: 0,
            polls: 0,
            quiet_since: None,
            _owners: [stream, marker],
        })
    }

    /// Enqueues at least one copy by the driver.
    ///
    /// # Safety
    /// The memory stays valid until the copies are done.
    pub unsafe fn copy(&self, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the queue owns the stream, and the caller vouches for the memory.
        unsafe { self.device.copy(&self.target, transfers, Flow::CopyEngine) }
    }

    /// What [`mark`](Self::mark) returns next.
    pub fn next_mark(&self) -> Mark {
        Mark(self.marked).plus(1)
    }

    /// Marks the end of what has been enqueued.
    pub fn mark(&mut self) -> Mark {
        self.marked = self.marked.wrapping_add(1);
        if self.can_signal {
            let write = Signal::Write { word: self.marker, value: self.marked };
            // SAFETY: the queue owns the stream and the marker.
            self.can_signal = unsafe { self.device.signal(&self.target, &[write]) }.is_ok();
        }
        Mark(self.marked)
    }

    /// Whether the work before `mark` is done.
    pub fn has_reached(&mut self, mark: Mark) -> Result<bool> {
        let is_before = |early: u32, late: u32| (early.wrapping_sub(late) as i32) < 0;
        if !is_before(self.reached, mark.0) {
            return Ok(true);
        }
        // SAFETY: the queue owns the marker, which the device writes whole.
        let written = unsafe { AtomicU32::from_ptr(self.marker as *mut u32) }.load(Acquire);
        if is_before(self.reached, written) {
            (self.reached, self.quiet_since) = (written, None);
        } else if (!self.can_signal || self.is_overdue()) && self.device.is_idle(&self.target)? {
            self.reached = self.marked;
        }
        Ok(!is_before(self.reached, mark.0))
    }

    fn is_overdue(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        if !self.polls.is_multiple_of(POLLS_PER_CLOCK_READING) {
            return false;
        }
        let is_overdue = self.quiet_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE;
        self.quiet_since = self.quiet_since.filter(|_| !is_overdue);
        is_overdue
    }
}
