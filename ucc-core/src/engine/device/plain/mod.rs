//! A plain post on device memory: the host starts each round, and sees it end.
//!
//! No stream ever waits for a peer, so ranks that share a GPU cannot hold each other up. The driver
//! is called only while the engine is [lent](super::lender).

mod arrivals;
mod feeds;
mod lane;
mod sends;
mod turn;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use ucc_plan::Area;

use super::ordered::holds_any_stream;
use super::queue::Mark;
use super::station::{Fleet, revoke};
use super::supplies::Supplies;
use super::words::Words;
use crate::Result;
use crate::device::{DeviceId, Flow};
use crate::endpoint::Completion;
use crate::engine::operation::Job;
use crate::engine::{Engine, Notify, OperationId};
use crate::roster::Roster;
use crate::transport::Counters;
use lane::LaneRun;
use turn::{Halt, LentExchange, Turn};

/// The most runs that one poll moves on, so that its cost does not grow with the calls in flight.
const RUNS_PER_POLL: usize = 64;

/// What the engine knows of an operation's plain posts.
#[derive(Default)]
pub(super) struct Plain {
    /// Set while one runs. Readers check it to know that the buffers are still theirs to read.
    lease: Option<Words>,
    /// What the protocol has reported since the last turn, by lane and step.
    events: Vec<(u32, Completion, usize)>,
    /// Whoever borrows the engine leaves this alone.
    private: Rc<RefCell<Private>>,
}

#[derive(Default)]
struct Private {
    lanes: Vec<LaneRun>,
    /// With copies of what it needs of the engine.
    run: Option<(Run, Job, Arc<Roster>)>,
}

/// One start of an operation.
struct Run {
    supplies: Supplies,
    flow: Flow,
    lease: Words,
    /// What it reads, and lets read, in place.
    counters: Counters,
    /// After a failure: the ends of the two queues.
    last_marks: Option<[Mark; 2]>,
}

impl Plain {
    pub fn note(&mut self, lane: u32, event: Completion, step: usize) {
        self.events.push((lane, event, step));
    }

    /// Returns whether a post is running, whose queued copies must drain.
    pub fn fail(&self) -> bool {
        self.lease.as_ref().map(revoke).is_some()
    }
}

impl Run {
    /// A faulted device runs nothing more, so it counts as drained.
    fn has_drained(&mut self) -> bool {
        let queues = &mut *self.supplies.station.queues.lock();
        let marks =
            *self.last_marks.get_or_insert_with(|| [queues.main.mark(), queues.download.mark()]);
        queues.main.has_reached(marks[0]).unwrap_or(true)
            && queues.download.has_reached(marks[1]).unwrap_or(true)
    }
}

impl Engine {
    fn plain(&mut self, id: OperationId) -> &mut Plain {
        &mut self.operation_mut(id).device_state().plain
    }

    /// Starts an operation that `post` has marked as running.
    #[inline(never)]
    pub(in crate::engine) fn start_on_device(&mut self, id: OperationId, device: DeviceId) {
        if let Err(error) = self.start_run(id, device) {
            self.fail_on_device(id, &error);
        }
        if self.devices.plain.len() <= RUNS_PER_POLL {
            self.poll_plain_runs();
        } else if let (Ok(fleet), true) = (self.devices.fleet(), self.is_running(id)) {
            self.advance_run(id, &fleet);
        }
        // Offers may be waiting already, and then the post itself submits the copies.
        self.endpoint.poll_peers();
        self.settle();
        self.poll_plain_runs();
    }

    fn start_run(&mut self, id: OperationId, device: DeviceId) -> Result<()> {
        let fleet = self.devices.fleet()?;
        let lease = fleet.words.lock().take(0)?;
        self.plain(id).lease = Some(lease.clone());
        self.devices.plain.push_back(id);
        let scratch_bytes = self.operation(id).job.planned.plan.scratch_bytes;
        let equip = || -> Result<_> {
            let station = fleet.station(device)?;
            let mut supplies = Supplies::new(fleet.clone(), station, !holds_any_stream());
            Ok((supplies.lend_scratch(scratch_bytes)?, supplies))
        };
        // SAFETY: it touches nothing of the engine's.
        let (scratch, supplies) = unsafe { fleet.lender.lend(self, equip) }?;

        let operation = self.operation(id);
        let (mut job, roster) = (operation.job.clone(), self.team(operation.team).roster.clone());
        job.bases[Area::Scratch as usize] = scratch;
        let (flow, counters) = (fleet.flow_of(operation), Counters::default());
        let Private { lanes, run } = &mut *self.plain(id).private.borrow_mut();
        lanes.resize_with(job.planned.plan.lanes.len().max(lanes.len()), Default::default);
        lanes.iter_mut().for_each(LaneRun::restart);
        *run = Some((Run { supplies, flow, lease, counters, last_marks: None }, job, roster));
        Ok(())
    }

    pub(super) fn poll_plain_runs(&mut self) -> bool {
        let Some(fleet) = self.devices.fleet.clone() else { return false };
        let mut moved = false;
        // They take turns, in the order of the posts. A run that ends takes itself out.
        for _ in 0..self.devices.plain.len().min(RUNS_PER_POLL) {
            let Some(&id) = self.devices.plain.front() else { break };
            moved |= self.advance_run(id, &fleet);
            if self.devices.plain.front() == Some(&id) {
                self.devices.plain.rotate_left(1);
            }
        }
        moved
    }

    fn advance_run(&mut self, id: OperationId, fleet: &Fleet) -> bool {
        let private = self.plain(id).private.clone();
        if let Some(error) = self.team_failure(self.team_of(id)) {
            let has_drained =
                || private.borrow_mut().run.as_mut().is_none_or(|(run, ..)| run.has_drained());
            // SAFETY: it touches only what borrowers leave alone.
            let has_drained = unsafe { fleet.lender.lend(self, has_drained) };
            if has_drained {
                self.end_run(id, fleet, Err(error));
            }
            return has_drained;
        }
        let (outcome, moved) = self.take_turn(id, fleet, &mut private.borrow_mut());
        if moved {
            self.operation_mut(id).stall = None;
        }
        match outcome {
            Ok(false) => return moved,
            Ok(true) => self.end_run(id, fleet, Ok(())),
            Err(Halt::Failed(error)) => self.fail_on_device(id, &error),
            Err(Halt::Revoked { rank }) => self.fail_revoked(id, rank),
        }
        true
    }

    /// Moves each lane on. Says whether all have ended, and whether any has moved.
    fn take_turn(
        &mut self,
        id: OperationId,
        fleet: &Fleet,
        private: &mut Private,
    ) -> (turn::Result<bool>, bool) {
        let (run, job, roster) = private.run.as_mut().expect("a sound operation has a run");
        let lanes = &mut private.lanes[..job.planned.plan.lanes.len()];
        for (lane, event, step) in self.plain(id).events.drain(..) {
            lanes[lane as usize].note(event, step);
        }
        run.supplies.may_block = !holds_any_stream();
        let endpoint = LentExchange { lender: &fleet.lender, team: self.team_of(id) };
        let mut turn = Turn { id, lane: 0, job, roster, endpoint, run, moved: false };
        let advance = || {
            lanes.iter_mut().zip(0..).try_fold(true, |all_ended, (lane, index)| {
                turn.lane = index;
                Ok(lane.advance(&mut turn)? & all_ended)
            })
        };
        // SAFETY: the lanes only read the job's plan, apart from `Turn::is_in_lockstep`.
        let outcome = unsafe { fleet.lender.lend(self, advance) };
        (outcome, turn.moved)
    }

    fn end_run(&mut self, id: OperationId, fleet: &Fleet, outcome: Result<()>) {
        let runs = &mut self.devices.plain;
        runs.iter().position(|&other| other == id).and_then(|index| runs.remove(index));
        let Plain { lease, events, private } = self.plain(id);
        lease.take().into_iter().for_each(|lease| fleet.words.lock().give_back(lease));
        events.clear();
        private.borrow_mut().lanes.iter_mut().for_each(LaneRun::let_go);
        let run = private.borrow_mut().run.take().map(|(run, ..)| run);
        let Some(Run { supplies, counters, .. }) = run else { return self.finish(id, outcome) };
        self.devices.count(counters);
        self.note_staging(id, supplies.staging);
        self.finish(id, outcome);
        // Freeing may wait for the whole device, so it happens when no peer waits for this rank.
        if self.devices.plain.is_empty() {
            let retired = supplies.station.take_retired();
            if !retired.is_empty() {
                self.fired.push_back((Notify::Release(Box::new(retired)), Ok(())));
            }
        }
    }
}
