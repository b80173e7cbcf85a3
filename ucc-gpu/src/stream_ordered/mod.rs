//! A stream-ordered post: the whole plan goes on the caller's stream at once.
//!
//! The ranks first agree on each message's path, in a [`handshake`]. The [`encoder`] then writes a
//! list of [`commands`], which a persistent request enqueues again without asking its peers. A
//! [`monitor`] watches it while it is on a stream or in a graph.
//!
//! A message that is read in place has one flag. Its sender's stream writes `FULL` and later waits
//! for `EMPTY`; its receiver's waits for `FULL`, reads, and writes `EMPTY`. The values never change,
//! so a graph can replay them. For anything else the stream asks the host for a proxy operation,
//! and waits for it. No wait is enqueued whose release needs a later driver call of this process.

mod commands;
mod encoder;
mod handshake;
mod monitor;
mod paths;
mod proxy;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use ucc_base::lock::{LEAF, MONITORS, Mutex};
use ucc_base::{Error, ErrorKind, Result};
use ucc_core::accelerator::{DeviceJob, Port, TaskId};
use ucc_proto::transport::Caller;

use crate::hal::StreamInfo;
use crate::resources::CallResources;
use crate::round::{ResolvedRound, unroll};
use crate::tasks::TaskTable;
use commands::CommandList;
use handshake::Handshake;
use monitor::{Status, StreamMonitor};
use paths::{Paths, capture_refusal};

/// Gives a job its resources on the stream's device.
type Equip<'a> = &'a dyn Fn(DeviceJob) -> Result<CallResources>;

/// A context's stream-ordered posts.
pub struct StreamOrdered {
    tasks: Arc<TaskTable>,
    /// The calls that are on a stream or in a graph.
    monitors: Mutex<FxHashMap<TaskId, StreamMonitor>, MONITORS>,
    /// The commands of each task that has been posted, until it is released.
    lists: Mutex<FxHashMap<TaskId, Arc<CommandList>>, LEAF>,
}

impl StreamOrdered {
    pub fn new(tasks: Arc<TaskTable>) -> Self {
        Self { tasks, monitors: Mutex::default(), lists: Mutex::default() }
    }

    /// # Safety
    /// The stream is live, and the job's buffers are valid in its order.
    pub unsafe fn post(
        &self,
        job: DeviceJob,
        stream: &StreamInfo,
        equip: Equip,
        port: &dyn Port,
    ) -> Result<()> {
        let request = job.task;
        let (task, list, run) = if stream.capturing {
            // The graph gets a task of its own, which outlives the request.
            let task = port.fork(request)?;
            let list = self.prepare(DeviceJob { task, ..job }, request, stream, equip, port);
            let list = list.inspect_err(|_| port.release_fork(task))?;
            let graph = Arc::new(());
            self.monitors.lock().insert(task, StreamMonitor::captured(list.clone(), graph.clone()));
            // SAFETY: the caller's contract.
            unsafe { list.call().device.hal.tie_to_graph(stream, graph) };
            (task, list, 1)
        } else {
            let list = match self.reusable_list(&job, stream, port)? {
                Some(list) => list,
                None => self.prepare(job, request, stream, equip, port)?,
            };
            let run = self.start_run(request, &list, stream, port)?;
            (request, list, run)
        };
        port.wake_proxy();
        // SAFETY: the caller's contract. The monitor holds the list until the stream is through it.
        let Err(cause) = (unsafe { list.enqueue(stream, run, port) }) else { return Ok(()) };
        // SAFETY: as above.
        let can_end = unsafe { list.enqueue_end(stream, run, &[]) }.is_ok();
        let error = port.fail(task, None, &cause);
        if !can_end {
            self.monitors.lock().get_mut(&task).into_iter().for_each(StreamMonitor::mark_dead);
        }
        // A run that has begun reports its error when the stream has left the buffers.
        if stream.capturing { Err(error) } else { Ok(()) }
    }

    /// The commands of an earlier post, if the peers are sure to use theirs again.
    fn reusable_list(
        &self,
        job: &DeviceJob,
        stream: &StreamInfo,
        port: &dyn Port,
    ) -> Result<Option<Arc<CommandList>>> {
        // A send may meet another receive each time.
        let is_collective = job.envelope.signature.collective().is_some();
        let follows = self.monitors.lock().get(&job.task).map(|it| it.is_followed_on(stream));
        if follows.is_some_and(|follows| !(follows && is_collective)) {
            // A list's flags serve one run at a time, which only a single stream guarantees.
            port.wait_until(job.task, &mut || false)?;
        }
        let list = self.lists.lock().get(&job.task).filter(|_| is_collective).cloned();
        list.map(|list| list.check_reusable(stream).map(|()| list)).transpose()
    }

    /// Agrees on the paths with the peers, and writes the commands.
    fn prepare(
        &self,
        job: DeviceJob,
        request: TaskId,
        stream: &StreamInfo,
        equip: Equip,
        port: &dyn Port,
    ) -> Result<Arc<CommandList>> {
        let task = job.task;
        // The peers are on their way to the handshake, and must hear if this rank cannot come.
        let mut call = equip(job).map_err(|cause| port.fail(task, None, &cause))?;
        let rounds = unroll(&call.job);
        let buffers = find_buffers(&rounds, &mut call)?;
        let list = Handshake::run(task, stream.capturing, &self.tasks, port, |handshake| {
            drop(self.release(task));
            if stream.capturing && handshake.finds_shared_context(&call)? {
                return Ok(None);
            }
            let paths = Paths::negotiate(&rounds, stream, &mut call, handshake)?;
            encoder::encode(&rounds, paths, call, buffers, stream.capturing).map(Some)
        });
        let list = Arc::new(list?.ok_or_else(capture_refusal)?);
        self.tasks.set_staging(request, list.call().staging(), port);
        self.lists.lock().insert(task, list.clone());
        // `on_failure` has not found the list before this.
        if let Some(failure) = port.endpoint(task).err() {
            list.fail(&failure);
        }
        Ok(list)
    }

    /// Notes that one more run is about to be enqueued, and returns its number.
    fn start_run(
        &self,
        task: TaskId,
        list: &Arc<CommandList>,
        stream: &StreamInfo,
        port: &dyn Port,
    ) -> Result<u32> {
        let mut monitors = self.monitors.lock();
        if monitors.contains_key(&task) {
            list.failure().map_or(Ok(()), Err)?;
            port.note_progress(task, true);
        } else {
            port.begin(task)?;
        }
        self.tasks.count(list.traffic());
        let monitor = monitors.entry(task).or_insert_with(|| StreamMonitor::direct(list.clone()));
        Ok(monitor.add_run(stream))
    }

    pub fn progress(&self, port: &dyn Port, caller: Caller) -> bool {
        let Some(mut monitors) = self.monitors.try_lock() else { return false };
        let (mut moved, mut ended) = (false, Vec::new());
        monitors.retain(|&task, monitor| {
            match monitor.poll(&self.tasks, port, caller) {
                Status::Idle => {}
                Status::Moved => moved = true,
                last => {
                    ended.push((task, last));
                    return false;
                }
            }
            true
        });
        moved |= !ended.is_empty();
        // The monitors have gone first, so that none holds the last reference to its list.
        for (task, last) in ended {
            match last {
                Status::Ended(outcome) => port.finish(task, outcome),
                _ => port.release_fork(task),
            }
        }
        moved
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

/// An address in each of the caller's allocations, with the allocation's id. It refuses memory
/// that a stream cannot reach by itself.
fn find_buffers(rounds: &[ResolvedRound], call: &mut CallResources) -> Result<Vec<(usize, u64)>> {
    let mut buffers: Vec<(usize, u64)> = Vec::new();
    for (address, bytes) in rounds.iter().flat_map(ResolvedRound::spans) {
        let Some((allocation, pool_lease)) = call.find(address)? else {
            let message = format!(
                "a call on a stream needs device or pinned memory, and {address:#x} is neither"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        };
        if pool_lease.is_none() && buffers.iter().all(|known| known.1 != allocation.id) {
            buffers.push((address, allocation.id));
        }
        call.locate(address, bytes)?;
    }
    Ok(buffers)
}
