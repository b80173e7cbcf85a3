//! What the engine and the posts tell each other about tasks. It is all behind leaf locks.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustc_hash::FxHashMap;
use ucc_base::lock::{LEAF, Mutex};
use ucc_core::Staging;
use ucc_core::accelerator::{Port, TaskId};
use ucc_proto::endpoint::{Completion, Token};
use ucc_proto::transport::Counters;

/// What a post reads, and lets its peers read, in place.
#[derive(Clone, Copy, Default)]
pub struct Traffic(Counters);

impl Traffic {
    pub fn count_sent(&mut self, bytes: usize) {
        self.0.messages_sent += 1;
        self.0.bytes_sent += bytes as u64;
    }

    pub fn count_received(&mut self, bytes: usize) {
        self.0.messages_received += 1;
        self.0.bytes_received += bytes as u64;
    }
}

#[derive(Default)]
struct Record {
    /// What the endpoint has reported, and its post has not yet taken.
    completions: Vec<(Token, Completion)>,
    staging: Staging,
}

#[derive(Default)]
pub struct TaskTable {
    records: Mutex<FxHashMap<TaskId, Record>, LEAF>,
    /// What was read in place.
    counters: Mutex<Counters, LEAF>,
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

    pub fn counters(&self) -> Counters {
        *self.counters.lock()
    }

    pub fn count(&self, Traffic(more): Traffic) {
        let mut counters = self.counters.lock();
        counters.messages_sent += more.messages_sent;
        counters.bytes_sent += more.bytes_sent;
        counters.messages_received += more.messages_received;
        counters.bytes_received += more.bytes_received;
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
