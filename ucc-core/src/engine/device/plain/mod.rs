//! A plain post on device memory: the host starts each round, and sees it end.
//!
//! No stream ever waits for a peer, so ranks that share a GPU cannot hold each other up.

mod feeds;
mod lane;
mod sends;

use ucc_plan::Area;

pub(super) use lane::LaneRun;

use super::ordered::holds_any_stream;
use super::queue::Mark;
use super::station::revoke;
use super::supplies::Supplies;
use super::words::Words;
use crate::device::{DeviceId, Flow};
use crate::engine::{Engine, Notify, OperationId};
use crate::{Error, Result};
use lane::{Driver, Halt};

/// One start of an operation.
pub(super) struct Run {
    pub supplies: Supplies,
    pub flow: Flow,
    /// What readers check to know that the call's buffers are still theirs to read.
    pub lease: Words,
    failure: Option<Error>,
    /// After a failure: the ends of the two queues.
    last_marks: Option<[Mark; 2]>,
}

impl Run {
    /// Returns true, since copies that are queued must drain.
    pub fn fail(&mut self, error: &Error) -> bool {
        revoke(&self.lease);
        self.failure.get_or_insert_with(|| error.clone());
        true
    }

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
    /// Starts an operation that `post` has marked as running.
    #[inline(never)]
    pub(in crate::engine) fn start_on_device(&mut self, id: OperationId, device: DeviceId) {
        match self.make_run(id, device) {
            Ok(run) => {
                let operation = self.operation_mut(id);
                let lanes = operation.job.planned.plan.lanes.len();
                let state = operation.device_state();
                state.lanes.resize_with(lanes.max(state.lanes.len()), Default::default);
                state.lanes.iter_mut().for_each(|lane| lane.restart());
                state.run = Some(run);
                self.devices.plain.push(id);
                self.advance_run(id);
                // Offers may be waiting already, and then the post itself submits the copies.
                self.exchange.poll_peers();
                self.settle();
                self.poll_plain_runs();
            }
            Err(error) => self.fail_on_device(id, &error),
        }
    }

    fn make_run(&mut self, id: OperationId, device: DeviceId) -> Result<Run> {
        let fleet = self.devices.fleet()?;
        let operation = self.operation_mut(id);
        let (flow, station) = (fleet.flow_of(operation), fleet.station(device)?);
        let mut supplies = Supplies::new(fleet, station, !holds_any_stream());
        let job = &mut operation.job;
        job.bases[Area::Scratch as usize] =
            supplies.lend_scratch(job.planned.plan.scratch_bytes)?;
        let lease = supplies.fleet.words.lock().take(0)?;
        Ok(Run { supplies, flow, lease, failure: None, last_marks: None })
    }

    pub(super) fn poll_plain_runs(&mut self) -> bool {
        let mut moved = false;
        // From the back, since a run that ends takes itself out.
        for index in (0..self.devices.plain.len()).rev() {
            moved |= self.advance_run(self.devices.plain[index]);
        }
        moved
    }

    fn advance_run(&mut self, id: OperationId) -> bool {
        let operation = &mut *self.operations[id.0 as usize];
        let team = self.teams[operation.team.0].as_ref().expect("a team outlives its users");
        let state = operation.device_state.as_mut().expect("a listed operation has a run");
        let run = state.run.as_mut().expect("a listed operation has a run");
        if let Some(error) = run.failure.clone() {
            let has_drained = run.has_drained();
            if has_drained {
                self.end_run(id, Err(error));
            }
            return has_drained;
        }
        run.supplies.may_block = !holds_any_stream();
        let mut driver = Driver {
            id,
            job: &operation.job,
            roster: &team.roster,
            exchange: &mut self.exchange,
            counters: &mut self.devices.counters,
            run,
            moved: false,
        };
        let mut lanes =
            state.lanes.iter_mut().take(operation.job.planned.plan.lanes.len()).enumerate();
        let outcome = lanes.try_fold(true, |all_ended, (index, lane)| {
            Ok(lane.advance(index as u32, &mut driver)? & all_ended)
        });
        let moved = driver.moved;
        if moved {
            operation.stall = None;
        }
        match outcome {
            Ok(false) => return moved,
            Ok(true) => self.end_run(id, Ok(())),
            Err(Halt::Failed(error)) => self.fail_on_device(id, &error),
            Err(Halt::Revoked { rank }) => self.fail_revoked(id, rank),
        }
        true
    }

    fn end_run(&mut self, id: OperationId, outcome: Result<()>) {
        self.devices.plain.retain(|&other| other != id);
        let state = self.operation_mut(id).device_state();
        state.lanes.iter_mut().for_each(|lane| lane.let_go());
        let Some(Run { supplies, lease, .. }) = state.run.take() else { return };
        supplies.fleet.words.lock().give_back(lease);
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
