//! Starts operations, and moves their lanes on as steps finish.

use super::host::{HostLane, Position};
use super::operation::State;
use super::{Engine, OperationId};
use crate::endpoint::{Completion, Token};
use crate::{Error, ErrorKind, Result};

impl Engine {
    /// Marks an operation as running. After `Ok`, it ends through `finish`.
    #[inline(always)]
    pub(super) fn begin(&mut self, id: OperationId) -> Result<()> {
        let operation = &mut *self.operations[id.0 as usize];
        if operation.is_running() {
            return Err(Error::new(ErrorKind::InvalidArgument, "the request is still running"));
        }
        if let Some(Some(failure)) = self.teams[operation.team.0].as_ref().map(|team| &team.failure)
        {
            operation.state = State::Failed(failure.clone());
            return Err(failure.clone());
        }
        operation.state = State::Running;
        operation.restart_clock();
        self.running.insert(id, operation);
        self.watch.reset_idle();
        Ok(())
    }

    /// Starts an operation and runs it until it must wait. `Ok(true)` says that it has succeeded
    /// without ever counting as running. After `Ok(false)`, it ends through `finish`. One on a
    /// device is only begun: the caller gives it to the accelerator.
    #[inline(always)]
    pub fn start(&mut self, id: OperationId) -> Result<bool> {
        let operation = &mut *self.operations[id.0 as usize];
        let mut first_step = 0;
        if operation.may_sprint
            && self.running.count() == 0
            && self.failed_teams == 0
            && !self.endpoint.is_busy()
        {
            let job = &operation.job;
            // SAFETY: the request's maker vouches for the buffers, and the exchange is idle.
            match unsafe { job.planned.sprint.run(job, &mut self.endpoint, operation.spins) } {
                Some(step) => first_step = step,
                None => {
                    operation.state = State::Succeeded;
                    return Ok(true);
                }
            }
        }
        self.post_from(id, first_step).map(|()| false)
    }

    #[inline(never)]
    fn post_from(&mut self, id: OperationId, first_step: usize) -> Result<()> {
        if self.operation(id).device.is_some() {
            return self.begin_offloaded(id);
        }
        self.begin(id)?;
        let operation = &mut *self.operations[id.0 as usize];
        let lanes = operation.job.planned.program.lanes.len();
        operation.lanes_left = lanes;
        if operation.positions.len() < lanes {
            operation.positions.resize(lanes, Position::default());
        }
        if lanes == 0 {
            self.finish(id, Ok(()));
        }
        for lane in 0..lanes as u32 {
            // An earlier lane may have failed the team.
            if self.operation(id).is_running() {
                let owner = Token { task: id.0, lane, step: 0 };
                self.drive(owner, |lane| lane.start(first_step));
            }
        }
        if self.endpoint.has_work() {
            self.endpoint.poll_peers();
            self.settle();
        }
        Ok(())
    }

    #[inline]
    pub(super) fn step_done(&mut self, owner: Token, what: Completion) {
        let operation = &mut *self.operations[owner.task as usize];
        if operation.is_offloaded {
            operation.stall = None;
            self.accelerator().on_completion(owner, what);
        } else {
            self.drive(owner, |lane| lane.resume(owner.step as usize));
        }
    }

    /// Moves one lane on, and ends the operation with its last lane.
    #[inline(always)]
    fn drive(&mut self, owner: Token, advance: impl FnOnce(&mut HostLane) -> Result<bool>) {
        let operation = &mut *self.operations[owner.task as usize];
        operation.stall = None;
        let mut lane = HostLane {
            job: &operation.job,
            position: &mut operation.positions[owner.lane as usize],
            // Spinning for one message would hold up any other work.
            spins: if self.running.count() == 1 && operation.lanes_left == 1 {
                operation.spins
            } else {
                0
            },
            endpoint: &mut self.endpoint,
            copier: &mut self.copier,
            owner: Token { step: 0, ..owner },
        };
        match advance(&mut lane) {
            Ok(false) => {}
            Ok(true) => {
                operation.lanes_left -= 1;
                if operation.lanes_left == 0 {
                    self.finish(OperationId(owner.task), Ok(()));
                }
            }
            Err(error) => {
                let team = operation.team;
                self.fail_team(team, error);
            }
        }
    }
}
