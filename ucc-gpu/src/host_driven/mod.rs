//! A host-driven post: the host starts each round, and sees it end.
//!
//! No stream ever waits for a peer, so ranks that share a GPU cannot hold each other up.

mod lane;
mod receives;
mod rings;
mod sends;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ucc_base::Result;
use ucc_base::lock::{HOST_DRIVEN, Mutex};
use ucc_core::accelerator::{EndpointGuard, Port};
use ucc_proto::endpoint::Token;
use ucc_proto::transport::Caller;

use crate::device::{self, DeferredFrees, DeviceContext, Streams};
use crate::flags::Flags;
use crate::negotiate::IMPORTERS;
use crate::resources::CallResources;
use crate::stream::FenceValue;
use crate::tasks::{HostDrivenGuard, InFlightGuard};
use lane::Lane;

/// The most runs that one poll moves on, so that its cost does not grow with the calls in flight.
const RUNS_PER_POLL: usize = 64;

/// A context's host-driven posts.
#[derive(Default)]
pub struct HostDriven {
    /// Its holder may be blocked in the driver, so pollers never wait for it.
    runs: Mutex<Runs, HOST_DRIVEN>,
    running: AtomicUsize,
}

#[derive(Default)]
struct Runs {
    /// They take turns, in the order of the posts.
    queue: VecDeque<Box<Run>>,
    /// Kept for their allocations.
    spare_lanes: Vec<Lane>,
}

/// One post of a task.
struct Run {
    call: CallResources,
    lanes: Vec<Lane>,
    /// Readers check it to know that the buffers are still theirs to read.
    lease: Flags,
    /// After a failure: the ends of both streams of each device that may use the buffers.
    last_fences: Option<Vec<(Arc<DeviceContext>, [FenceValue; 2])>>,
    _counted: HostDrivenGuard,
}

impl HostDriven {
    pub fn is_idle(&self) -> bool {
        self.running.load(SeqCst) == 0
    }

    /// Starts the first round, so that messages keep the order of their posts. After `Ok`, the task
    /// ends through [`Port::finish`].
    ///
    /// # Safety
    /// The call's buffers are valid until then.
    pub unsafe fn post(&self, call: CallResources, port: &dyn Port) -> Result<()> {
        let lease = call.device.flags.take(IMPORTERS + 1)?;
        self.running.fetch_add(1, SeqCst);
        let runs = &mut *self.runs.lock();
        let lanes = call.job.plan.plan.lanes.iter();
        let lanes = lanes.map(|_| runs.spare_lanes.pop().unwrap_or_default()).collect();
        let run = Run { call, lanes, lease, last_fences: None, _counted: HostDrivenGuard::new() };
        self.advance(Box::new(run), runs, port);
        // Descriptors may be waiting already, and then the post itself submits the copies.
        port.poll_endpoint(Caller::Program);
        self.advance_some(runs, port);
        Ok(())
    }

    pub fn progress(&self, port: &dyn Port) -> bool {
        let runs = (!self.is_idle()).then(|| self.runs.try_lock()).flatten();
        runs.is_some_and(|mut runs| self.advance_some(&mut runs, port))
    }

    fn advance_some(&self, runs: &mut Runs, port: &dyn Port) -> bool {
        (0..runs.queue.len().min(RUNS_PER_POLL)).fold(false, |moved, _| {
            runs.queue.pop_front().is_some_and(|run| self.advance(run, runs, port)) | moved
        })
    }

    /// Moves a run on, and queues it again unless it has ended. Says whether it has moved.
    fn advance(&self, mut run: Box<Run>, runs: &mut Runs, port: &dyn Port) -> bool {
        let task = run.call.job.task;
        let (outcome, moved) = match port.endpoint(task).map(drop) {
            Ok(()) => run.advance_lanes(port),
            Err(failure) => (run.has_drained().then_some(Err(failure)), false),
        };
        let Some(outcome) = outcome else {
            runs.queue.push_back(run);
            return moved;
        };
        let Run { call, mut lanes, lease, .. } = *run;
        lanes.iter_mut().for_each(Lane::release);
        runs.spare_lanes.append(&mut lanes);
        call.device.flags.free(lease);
        call.device.tasks.set_staging(task, call.staging(), port);
        // Freeing may wait for the whole device, so it happens when no peer waits for this rank.
        let is_last = self.running.fetch_sub(1, SeqCst) == 1;
        let frees = (is_last && !call.may_free).then(|| DeferredFrees(call.device.clone()));
        // The task's own reference to a custom reduction must be the last.
        drop(call);
        port.finish(task, outcome);
        frees.into_iter().for_each(|frees| port.drop_later(Box::new(frees)));
        true
    }
}

impl Run {
    /// Returns `Some` once all lanes have ended, and whether any has moved. An error fails the team.
    fn advance_lanes(&mut self, port: &dyn Port) -> (Option<Result<()>>, bool) {
        let Self { call, lanes, lease, .. } = self;
        let (task, tasks) = (call.job.task, &*call.device.tasks);
        tasks.take_completions(task, |token, what| {
            lanes[token.lane as usize].note(what, token.step as usize, tasks);
        });
        call.may_free = !InFlightGuard::any_exists();
        let mut context = ProgressContext { port, call, lease, lane: 0, moved: false };
        let have_ended = lanes.iter_mut().enumerate().try_fold(true, |all, (index, lane)| {
            context.lane = index;
            Ok(lane.advance(&mut context)? & all)
        });
        match have_ended {
            Ok(true) => return (Some(Ok(())), true),
            Ok(false) if context.moved => port.note_progress(task, false),
            Ok(false) => return (None, false),
            Err(cause) => drop(port.fail(task, None, &cause)),
        }
        (None, true)
    }

    /// After a failure: whether every device of the process has left the buffers. Freeing them waits
    /// only for their own GPU, and a reader's thread may not be polling, so this asks its streams.
    /// A faulted device runs nothing more, so it counts as drained.
    fn has_drained(&mut self) -> bool {
        self.lease.revoke();
        if self.last_fences.is_none() && !self.lease.has_readers() {
            let users = self.lease.get(IMPORTERS).load(SeqCst) | self.call.device.bit;
            let users = device::all().into_iter().filter(|device| device.bit & users != 0);
            let fence = |it: &mut Streams| [it.main.fence(), it.download.fence()];
            self.last_fences =
                Some(users.map(|device| (device.clone(), fence(&mut device.streams()))).collect());
        }
        self.last_fences.as_ref().is_some_and(|fences| {
            fences.iter().all(|(device, fences)| {
                let Streams { main, download } = &mut *device.streams();
                let mut both = [main, download].into_iter().zip(*fences);
                both.all(|(stream, fence)| stream.has_reached(fence).unwrap_or(true))
            })
        })
    }
}

/// What the lanes work with, each time that they are moved on.
///
/// Their `unsafe` calls all rest on one fact: the request's maker vouches for the buffers, the
/// lane holds everything that it has mapped or borrowed, and the task ends only once its steps are
/// done or cancelled and its streams have drained.
pub struct ProgressContext<'a> {
    port: &'a dyn Port,
    call: &'a mut CallResources,
    lease: &'a Flags,
    lane: usize,
    moved: bool,
}

impl<'a> ProgressContext<'a> {
    /// A network that moves device memory calls the driver under the engine's lock, where it could
    /// block behind a stream of any context. So beside stream posts, messages are staged.
    fn may_use_network_directly(&self) -> bool {
        !InFlightGuard::any_exists()
    }

    /// We make no driver call while it is locked. A team that has failed meanwhile takes no step.
    fn endpoint(&self) -> Result<EndpointGuard<'a>> {
        self.port.endpoint(self.call.job.task)
    }

    /// How the endpoint names a step of the present lane.
    fn token(&self, step: usize) -> Token {
        Token { task: self.call.job.task.0, lane: self.lane as u32, step: step as u32 }
    }

    /// Whether the main stream has reached `fence`.
    fn has_reached(&self, fence: FenceValue) -> Result<bool> {
        self.call.device.streams().main.has_reached(fence)
    }
}
