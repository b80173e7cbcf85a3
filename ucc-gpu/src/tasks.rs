//! What the engine and the posts tell each other about tasks. It takes only leaf locks.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};

use rustc_hash::FxHashMap;
use ucc_base::lock::{LEAF, Mutex};
use ucc_core::accelerator::{Port, TaskId};
use ucc_core::{Direction, Staging};
use ucc_proto::endpoint::{Completion, Token};
use ucc_proto::transport::Counters;

#[derive(Default)]
struct Record {
    /// What the endpoint has reported, and its post has not yet taken.
    completions: Vec<(Token, Completion)>,
    staging: Staging,
}

#[derive(Default)]
pub struct TaskTable {
    records: Mutex<FxHashMap<TaskId, Record>, LEAF>,
    /// The messages and the bytes that were read in place: sent, and received.
    traffic: [[AtomicU64; 2]; 2],
}

impl TaskTable {
    pub fn add_completion(&self, token: Token, what: Completion) {
        self.records.lock().entry(TaskId(token.task)).or_default().completions.push((token, what));
    }

    /// Takes a task's completions, in order. `each` runs under a leaf lock.
    pub fn take_completions(&self, task: TaskId, mut each: impl FnMut(Token, Completion)) {
        if let Some(record) = self.records.lock().get_mut(&task) {
            record.completions.drain(..).for_each(|(token, what)| each(token, what));
        }
    }

    pub fn staging(&self, task: TaskId) -> Staging {
        self.records.lock().get(&task).map(|record| record.staging).unwrap_or_default()
    }

    /// Records what a post has staged, and traces it if that is news.
    pub fn set_staging(&self, task: TaskId, staging: Staging, port: &dyn Port) {
        if self.staging(task) != staging {
            self.records.lock().entry(task).or_default().staging = staging;
            port.trace(task);
        }
    }

    pub fn remove(&self, task: TaskId) {
        self.records.lock().remove(&task);
    }

    /// Counts a message that is read in place.
    pub fn count(&self, direction: Direction, bytes: usize) {
        let [messages, all_bytes] = &self.traffic[usize::from(direction == Direction::Recv)];
        messages.fetch_add(1, Relaxed);
        all_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub fn counters(&self) -> Counters {
        let mut it = Counters::default();
        [[it.messages_sent, it.bytes_sent], [it.messages_received, it.bytes_received]] =
            self.traffic.each_ref().map(|pair| pair.each_ref().map(|count| count.load(Relaxed)));
        it
    }
}

static IN_FLIGHT: AtomicUsize = AtomicUsize::new(0);

/// Counts a call that is on a stream or in a graph, in any context of the process.
pub struct InFlightGuard(());

impl InFlightGuard {
    pub fn new() -> Self {
        IN_FLIGHT.fetch_add(1, SeqCst);
        Self(())
    }

    /// Whether a stream may be waiting for this process, so that waiting for a device could deadlock.
    pub fn any_exists() -> bool {
        IN_FLIGHT.load(SeqCst) > 0
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        IN_FLIGHT.fetch_sub(1, SeqCst);
    }
}

static HOST_DRIVEN: AtomicUsize = AtomicUsize::new(0);

/// Counts a host-driven post, in any context of the process.
pub struct HostDrivenGuard(());

impl HostDrivenGuard {
    pub fn new() -> Self {
        HOST_DRIVEN.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for HostDrivenGuard {
    fn drop(&mut self) {
        HOST_DRIVEN.fetch_sub(1, SeqCst);
    }
}

/// Whether a thread of the library's may wait for a whole device. Calls on streams end by
/// themselves, unless a peer first waits for a host-driven post, which needs the driver.
pub fn may_free_beside_posts() -> bool {
    !InFlightGuard::any_exists() || HOST_DRIVEN.load(SeqCst) == 0
}
