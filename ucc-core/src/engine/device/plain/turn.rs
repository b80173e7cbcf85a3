//! What the lanes of a plain post work with, each time that they are moved on.

use parking_lot::MappedMutexGuard;

use super::Run;
use crate::Error;
use crate::endpoint::{Endpoint, Token};
use crate::engine::device::lender::Lender;
use crate::engine::device::pieces::Pieces;
use crate::engine::device::queue::Mark;
use crate::engine::device::token;
use crate::engine::device::work::Arithmetic;
use crate::engine::operation::Job;
use crate::engine::{OperationId, TeamSlot};
use crate::roster::Roster;

/// Why a lane cannot go on.
pub(super) enum Halt {
    Failed(Error),
    Revoked { rank: usize },
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) type Result<T> = std::result::Result<T, Halt>;

/// The lanes' `unsafe` calls all rest on one fact: the request's maker vouches for the buffers, the
/// lane holds everything that it has mapped or borrowed, and the operation ends only once its steps
/// are done or cancelled and its queues have drained.
pub(super) struct Turn<'a> {
    pub id: OperationId,
    pub lane: u32,
    pub job: &'a Job,
    pub roster: &'a Roster,
    pub endpoint: LentExchange<'a>,
    pub run: &'a mut Run,
    pub moved: bool,
}

/// The protocol of an engine that is lent.
pub(super) struct LentExchange<'a> {
    pub lender: &'a Lender,
    pub team: TeamSlot,
}

impl LentExchange<'_> {
    /// No driver call is made while it is locked. A team that has failed meanwhile takes no step.
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, Endpoint>> {
        let engine = self.lender.borrow().expect("the engine is lent during a turn");
        engine.team_failure(self.team).map_or(Ok(()), Err)?;
        Ok(MappedMutexGuard::map(engine, |engine| &mut engine.endpoint))
    }
}

impl<'a> Turn<'a> {
    /// How the protocol names a step of the present lane.
    pub fn owner(&self, step: usize) -> Token {
        token(self.id, self.lane, step)
    }

    pub fn pieces(&self) -> Pieces {
        Pieces::new(&self.run.supplies.fleet.policy, self.job.reducer.as_ref())
    }

    pub fn arithmetic(&self) -> Option<Arithmetic<'a>> {
        Arithmetic::of(self.job.reducer.as_ref(), self.roster)
    }

    pub fn is_in_lockstep(&self) -> bool {
        // The answer is cached in a plan that the engine shares.
        let _engine = self.endpoint.lender.borrow();
        self.job.planned.lockstep.holds()
    }

    pub fn has_reached(&self, mark: Mark) -> Result<bool> {
        Ok(self.run.supplies.station.queues.lock().main.has_reached(mark)?)
    }
}
