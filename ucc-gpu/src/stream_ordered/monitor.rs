//! The host's side of a call that is on a stream or in a graph: it does the proxy operations, sees
//! the end, and after a failure releases the stream. None of this calls the driver.

use std::sync::Arc;
use std::time::Duration;

use ucc_base::Result;
use ucc_core::accelerator::Port;
use ucc_proto::endpoint::DevicePause;
use ucc_proto::transport::Caller;

use super::commands::CommandList;
use crate::hal::StreamInfo;
use crate::tasks::InFlightGuard;

/// How long the proxy sleeps while a stream may need it at any moment, and while it only watches.
const SHORT_NAP: Duration = Duration::from_micros(20);
const LONG_NAP: Duration = Duration::from_millis(2);
/// Idle polls that it makes between two proxy operations without sleeping.
const BUSY_POLLS: u32 = 4096;

pub struct StreamMonitor {
    list: Arc<CommandList>,
    /// The driver holds a clone for as long as a graph has the commands.
    graph: Option<Arc<()>>,
    /// Whether the task is. That of a graph runs while a replay is seen to be in the call.
    is_running: bool,
    /// The identity of the stream, and the number, of the last run that was enqueued.
    posted: (u64, u32),
    /// The position and the ended run that were last seen.
    seen: (u32, u32),
    next_op: usize,
    /// The device has faulted, so the stream will never reach the end.
    is_dead: bool,
    /// Set once the stream is through the last run, or the graph is destroyed.
    outcome: Option<Result<()>>,
    _in_flight: InFlightGuard,
    _pause: DevicePause,
}

impl StreamMonitor {
    /// For a task that has begun. It needs [`add_run`](Self::add_run).
    pub fn direct(list: Arc<CommandList>, pause: DevicePause) -> Self {
        let seen = list.observe();
        Self {
            list,
            graph: None,
            is_running: true,
            posted: (0, seen.1),
            seen,
            next_op: 0,
            is_dead: false,
            outcome: None,
            _in_flight: InFlightGuard::new(),
            _pause: pause,
        }
    }

    pub fn captured(list: Arc<CommandList>, graph: Arc<()>, pause: DevicePause) -> Self {
        Self { graph: Some(graph), is_running: false, posted: (0, 1), ..Self::direct(list, pause) }
    }

    /// Returns the number of the run.
    pub fn add_run(&mut self, stream: &StreamInfo) -> u32 {
        self.posted = (stream.identity, self.posted.1.wrapping_add(1));
        self.posted.1
    }

    /// Whether a run on this stream would come after the last.
    pub fn is_followed_on(&self, stream: &StreamInfo) -> bool {
        self.posted.0 == stream.identity
    }

    pub fn mark_dead(&mut self) {
        self.is_dead = true;
    }

    /// How long the proxy thread may sleep.
    pub fn nap(&self, idle_polls: u32) -> Duration {
        match (self.list.failure().is_some(), self.list.proxy_ops() > 0, self.seen.0 != 0) {
            (false, true, true) if idle_polls < BUSY_POLLS => Duration::ZERO,
            (false, true, _) | (true, _, true) => SHORT_NAP,
            _ => LONG_NAP,
        }
    }

    pub fn is_over(&self) -> bool {
        self.outcome.is_some()
    }

    /// Ends the task of a monitor that is over, or frees that of its graph.
    pub fn close(mut self, port: &dyn Port) {
        let (task, outcome) = (self.list.call().job.task, self.outcome.take());
        let outcome = outcome.filter(|_| self.graph.is_none());
        // First, so that the proxy thread never drops the last reference to the list.
        drop(self);
        outcome.map_or_else(|| port.release_fork(task), |outcome| port.finish(task, outcome));
    }

    /// Says whether the call has moved.
    pub fn poll(&mut self, port: &dyn Port, caller: Caller) -> bool {
        let task = self.list.call().job.task;
        // Before the flags, so that the last replay is seen.
        let is_destroyed = self.graph.as_ref().is_some_and(|graph| Arc::strong_count(graph) == 1);
        let mut moved = self.observe(port);
        let is_in_call = !self.is_dead
            && if self.graph.is_some() { self.seen.0 != 0 } else { self.seen.1 != self.posted.1 };
        if is_in_call {
            if self.list.failure().is_some() {
                self.list.release_stream(self.posted.1);
            } else {
                self.is_running = self.is_running || port.begin(task).is_ok();
                let is_served = self.is_running && self.list.proxy_ops() > 0;
                moved |= is_served && self.run_proxy_ops(port, caller);
            }
            if let Some(fault) = self.list.call().device.fault() {
                self.is_dead = true;
                port.fail(task, None, fault);
            }
        } else if self.is_running {
            return self.end(port, caller);
        } else if is_destroyed {
            self.outcome = Some(Ok(()));
        }
        moved
    }

    /// Looks at the stream, and says whether it has moved.
    fn observe(&mut self, port: &dyn Port) -> bool {
        let (before, is_graph) = (self.seen, self.graph.is_some());
        self.seen = self.list.observe();
        let has_ended_run = if is_graph { self.seen.1 != 0 } else { self.seen.1 != before.1 };
        let has_moved = has_ended_run || self.seen.0 != before.0;
        if has_moved {
            // A timeout is for one run.
            port.note_progress(self.list.call().job.task, has_ended_run || is_graph);
        }
        has_moved
    }

    /// A released stream passes on garbage. So before this rank relies on what its stream has got,
    /// it looks for a failure that a peer has reported.
    fn check_for_failure(&self, port: &dyn Port, caller: Caller) -> Result<()> {
        port.poll_endpoint(caller);
        self.list.failure().map_or_else(|| self.list.check_peers(port), Err)
    }

    fn run_proxy_ops(&mut self, port: &dyn Port, caller: Caller) -> bool {
        let (list, task, mut moved) = (&self.list, self.list.call().job.task, false);
        while list.is_requested(self.next_op) && self.check_for_failure(port, caller).is_ok() {
            // SAFETY: it is requested.
            if let Err(cause) = unsafe { list.start_proxy_op(self.next_op, port) } {
                port.fail(task, None, &cause);
            }
            self.next_op = (self.next_op + 1) % list.proxy_ops();
            moved = true;
        }
        let tasks = &list.call().device.tasks;
        tasks.take_completions(task, |token, _| list.complete(token.step as usize));
        moved
    }

    fn end(&mut self, port: &dyn Port, caller: Caller) -> bool {
        if self.graph.is_none() {
            self.list.pins().clear();
        }
        let outcome = self.check_for_failure(port, caller);
        if outcome.is_err() && self.list.has_readers() {
            return false;
        }
        if self.is_dead {
            self.list.abandon_flags();
        }
        self.is_running = false;
        match self.graph {
            Some(_) => port.finish(self.list.call().job.task, outcome),
            None => self.outcome = Some(outcome),
        }
        true
    }
}
