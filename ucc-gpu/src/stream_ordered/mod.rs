//! A stream-ordered post: the whole plan goes on the caller's stream at once.
//!
//! The ranks first agree on each message's path, in a [`handshake`]. The [`encoder`] then writes a
//! list of [`commands`], which a persistent request enqueues again without asking its peers. A
//! [`monitor`] watches it while it is on a stream or in a graph.
//!
//! A receiver's stream waits until a message is ready and reads it in place, and its sender's waits
//! until it is read. They tell each other by their [`counters`]. In a graph, and for each chunk of a
//! ring, a message has a flag of its own instead, which goes from `FULL` to `EMPTY` and back. For
//! anything else the stream asks the host for a proxy operation, and waits for it. No wait is
//! enqueued whose release needs a later driver call of this process.

mod commands;
mod counters;
mod encoder;
mod handshake;
mod monitor;
mod paths;
mod pins;
mod sequence;

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use ucc_base::lock::{LEAF, MONITORS, Mutex};
use ucc_base::{Error, Result};
use ucc_core::accelerator::{DeviceJob, Port, TaskId};
use ucc_proto::endpoint::DevicePause;
use ucc_proto::transport::Caller;

use crate::device::Devices;
use crate::hal::StreamInfo;
use crate::resources::CallResources;
use crate::round::{ResolvedRound, unroll};
use commands::CommandList;
use handshake::Handshake;
use monitor::StreamMonitor;
use paths::{Paths, capture_refusal};
use sequence::Sequence;

/// The shortest sleep while a waiting caller does the proxy's work.
const NAP_BESIDE_CALLERS: Duration = Duration::from_micros(200);

/// A context's stream-ordered posts.
#[derive(Default)]
pub struct StreamOrdered {
    /// The calls that are on a stream or in a graph.
    monitors: Mutex<FxHashMap<TaskId, StreamMonitor>, MONITORS>,
    /// The commands of each task that has been posted, until it is released.
    lists: Mutex<FxHashMap<TaskId, Arc<CommandList>>, LEAF>,
}

impl StreamOrdered {
    pub fn progress(&self, port: &dyn Port, caller: Caller) -> bool {
        let Some(mut monitors) = self.monitors.try_lock() else { return false };
        let mut moved = false;
        let over = monitors.extract_if(|_, monitor| {
            moved |= monitor.poll(port, caller);
            monitor.is_over()
        });
        over.for_each(|(_, monitor)| monitor.close(port));
        moved
    }

    /// One iteration of the proxy thread. It never calls the driver, nor runs a callback.
    pub fn run_proxy(&self, port: &dyn Port) {
        let (idle_polls, has_waiters) = port.poll_as_proxy();
        let nap = self.monitors.lock().values().map(|monitor| monitor.nap(idle_polls)).min();
        ucc_base::logging::flush();
        match nap {
            None => std::thread::park(),
            Some(nap) if has_waiters => std::thread::park_timeout(nap.max(NAP_BESIDE_CALLERS)),
            Some(Duration::ZERO) => std::thread::yield_now(),
            Some(nap) => std::thread::park_timeout(nap),
        }
    }

    pub fn on_failure(&self, team: u64, error: &Error) {
        let lists = self.lists.lock();
        let of_team = lists.values().filter(|list| list.call().job.envelope.key.team == team);
        of_team.for_each(|list| list.fail(error));
    }

    pub fn release(&self, task: TaskId) -> Option<Box<dyn Send>> {
        self.lists.lock().remove(&task).map(|list| Box::new(list) as _)
    }

    pub fn awaited_ranks(&self, task: TaskId) -> Vec<usize> {
        self.lists.lock().get(&task).map(|list| list.awaited_ranks()).unwrap_or_default()
    }
}

/// One post on a stream.
pub struct Post<'a> {
    pub of: &'a StreamOrdered,
    pub devices: &'a Devices,
    pub stream: StreamInfo,
    pub may_free: bool,
    pub port: &'a dyn Port,
}

impl Post<'_> {
    /// # Safety
    /// The stream is live, and the job's buffers are valid in its order.
    pub unsafe fn run(&self, job: DeviceJob) -> Result<()> {
        let (Self { of, stream, port, .. }, request) = (self, job.task);
        let pause = port.endpoint(request)?.pause_devices();
        let (task, list, run) = if stream.capturing {
            // The graph gets a task of its own, which outlives the request.
            let task = port.fork(request)?;
            let list = self.prepare(DeviceJob { task, ..job }, request);
            let (list, graph) = (list.inspect_err(|_| port.release_fork(task))?, Arc::new(()));
            let monitor = StreamMonitor::captured(list.clone(), graph.clone(), pause);
            of.monitors.lock().insert(task, monitor);
            // SAFETY: the caller's contract.
            unsafe { list.call().device.hal.tie_to_graph(stream, graph) };
            (task, list, 1)
        } else {
            let list = self.reusable_list(&job)?.map_or_else(|| self.prepare(job, request), Ok)?;
            (request, list.clone(), self.start_run(request, list, pause)?)
        };
        port.wake_proxy();
        // SAFETY: the caller's contract. The monitor holds the list until the stream is through it.
        let Err(cause) = (unsafe { list.enqueue(stream, run, *port) }) else { return Ok(()) };
        // SAFETY: as above.
        let can_end = unsafe { list.end_run(stream, run, &[]) }.is_ok();
        let error = port.fail(task, None, &cause);
        if !can_end {
            of.monitors.lock().get_mut(&task).into_iter().for_each(StreamMonitor::mark_dead);
        }
        // A run that has begun reports its error when the stream has left the buffers.
        if stream.capturing { Err(error) } else { Ok(()) }
    }

    /// The commands of an earlier post, if the peers are sure to use theirs again.
    fn reusable_list(&self, job: &DeviceJob) -> Result<Option<Arc<CommandList>>> {
        let Self { of, stream, port, .. } = self;
        // A send may meet another receive each time.
        let is_collective = job.envelope.signature.collective().is_some();
        let follows = of.monitors.lock().get(&job.task).map(|it| it.is_followed_on(stream));
        if follows.is_some_and(|follows| !(follows && is_collective)) {
            // A list's flags serve one run at a time, which only a single stream guarantees.
            port.wait_until(job.task, &mut || false)?;
        }
        let list = of.lists.lock().get(&job.task).filter(|_| is_collective).cloned();
        list.map(|list| list.call().check_reusable(stream.device).map(|()| list)).transpose()
    }

    /// Agrees on the paths with the peers, and writes the commands.
    fn prepare(&self, job: DeviceJob, request: TaskId) -> Result<Arc<CommandList>> {
        let (&Self { of, devices, stream, may_free, port }, task) = (self, job.task);
        // SAFETY: the driver has named the stream's device.
        let device = unsafe { devices.get(stream.device) };
        let call = device.and_then(|device| {
            let sequence = Sequence::of(&device, &stream);
            Ok((CallResources::new(job, device, may_free, Some(sequence.id))?, sequence))
        });
        // The peers are on their way to the handshake, and must hear if this rank cannot come.
        let (mut call, sequence) = call.map_err(|cause| port.fail(task, None, &cause))?;
        call.is_captured = stream.capturing;
        let rounds = unroll(&call.job);
        let mut spans = rounds.iter().flat_map(ResolvedRound::spans);
        spans.try_for_each(|span| call.check_for_streams(span))?;

        // The task runs during the handshake, so that timeouts and lost peers end its waits.
        port.begin(task)?;
        drop(of.release(task));
        let mut handshake = Handshake::new(&call, &devices.tasks, port);
        let list = handshake.cannot_capture(&call).and_then(|is_refused| {
            let encode = || {
                let paths = Paths::negotiate(&rounds, &mut call, &mut handshake)?;
                encoder::encode(&rounds, paths, call, sequence)
            };
            (!is_refused).then(encode).transpose()
        });
        let list = list.map_err(|cause| port.fail(task, None, &cause));
        port.finish(task, list.as_ref().map(drop).map_err(Error::clone));

        let list = Arc::new(list?.ok_or_else(capture_refusal)?);
        devices.tasks.set_staging(request, list.call().staging(), port);
        of.lists.lock().insert(task, list.clone());
        // `on_failure` has not found the list before this.
        port.endpoint(task).map(drop).unwrap_or_else(|failure| list.fail(&failure));
        Ok(list)
    }

    /// Notes that one more run is about to be enqueued, and returns its number.
    fn start_run(&self, task: TaskId, list: Arc<CommandList>, pause: DevicePause) -> Result<u32> {
        let mut monitors = self.of.monitors.lock();
        // Under this lock, so that the end of the last run cannot clear the pins of this one.
        if let (None, Err(rank)) = (list.failure(), list.pins().pin_mappings()) {
            return Err(self.explain_closed_mapping(&list.call().job, rank));
        }
        if monitors.contains_key(&task) {
            list.failure().map_or(Ok(()), Err)?;
            self.port.note_progress(task, true);
        } else {
            self.port.begin(task)?;
        }
        list.count_run();
        let monitor = monitors.entry(task).or_insert_with(|| StreamMonitor::direct(list, pause));
        Ok(monitor.add_run(&self.stream))
    }

    /// A mapping also closes if its owner dies, or frees its buffers after a failure.
    fn explain_closed_mapping(&self, job: &DeviceJob, rank: usize) -> Error {
        let (port, peer) = (self.port, job.members.peers[rank]);
        port.poll_endpoint(Caller::Program);
        let loss = port.endpoint(job.task).map(|mut endpoint| {
            endpoint.check(peer);
            endpoint.loss(peer).cloned()
        });
        match loss {
            Err(failure) => failure,
            Ok(Some(cause)) => port.fail(job.task, Some(rank), &cause),
            Ok(None) => Error::invalid(format!(
                "a buffer of rank {rank} has been freed since the request was first posted on a stream"
            )),
        }
    }
}
