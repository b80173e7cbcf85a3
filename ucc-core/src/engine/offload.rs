//! The engine's side of the tasks that the accelerator runs.

use std::sync::{Arc, LazyLock};

use super::operation::Planned;
use super::{Engine, OperationId, TeamSlot};
use crate::accelerator::{Accelerator, DeviceId, DeviceJob, SharedPlan};
use crate::endpoint::{Envelope, Key};
use crate::roster::Roster;
use crate::transport::PeerId;
use crate::{Error, ErrorKind, Result};

impl Planned {
    fn share(&self, members: &Arc<Roster>) -> Arc<SharedPlan> {
        let share = || {
            let (origin, team) = (self.origin, Arc::clone(members));
            let compare = move || {
                origin.is_some_and(|(shape, algorithm, knobs)| {
                    ucc_plan::rounds_are_aligned(shape, team.peers.len(), |shape, rank| {
                        algorithm.plan(shape, &team.topology, rank, &knobs)
                    })
                })
            };
            let rounds_are_aligned = LazyLock::new(Box::new(compare) as _);
            Arc::new(SharedPlan { plan: self.plan.clone(), rounds_are_aligned })
        };
        Arc::clone(self.shared.get_or_init(share))
    }
}

impl Engine {
    pub(super) fn accelerator(&self) -> &dyn Accelerator {
        self.accelerator.as_deref().expect("only an accelerator has offloaded tasks")
    }

    /// Whether the accelerator has running tasks or graphs to poll.
    #[inline(always)]
    pub fn has_offloaded(&self) -> bool {
        self.offloaded > 0
    }

    /// The device of a task that `post` has begun and left to the accelerator.
    #[inline(always)]
    pub fn offloaded_to(&self, id: OperationId) -> Option<DeviceId> {
        self.operation(id).device
    }

    pub fn device_job(&mut self, id: OperationId) -> DeviceJob {
        self.operation_mut(id).was_offloaded = true;
        let (job, members) = (&self.operation(id).job, &self.team(self.team_of(id)).roster);
        let key = Key { team: job.team_id, call: job.call, tag: 0 };
        DeviceJob {
            task: id,
            plan: job.planned.share(members),
            members: Arc::clone(members),
            envelope: Envelope { key, signature: job.signature },
            bases: job.bases.map(|base| base as usize),
            blocks: job.blocks.clone(),
            reducer: job.reducer.clone(),
        }
    }

    #[inline(never)]
    pub fn begin_offloaded(&mut self, id: OperationId) -> Result<()> {
        self.begin(id)?;
        self.operation_mut(id).is_offloaded = true;
        self.offloaded += 1;
        Ok(())
    }

    pub fn finish_offloaded(&mut self, id: OperationId, outcome: Result<()>) {
        self.operation_mut(id).is_offloaded = false;
        self.offloaded -= 1;
        self.finish(id, outcome);
    }

    pub fn note_progress(&mut self, id: OperationId, is_new_run: bool) {
        let operation = self.operation_mut(id);
        if is_new_run { operation.restart_clock() } else { operation.stall = None }
    }

    pub fn fork(&mut self, id: OperationId) -> Result<OperationId> {
        let operation = self.operation(id);
        let (slot, job, timeout) = (operation.team, operation.job.clone(), operation.timeout);
        self.team_failure(slot).map_or(Ok(()), Err)?;
        let fork = self.next_free();
        let operation = self.operation_mut(fork);
        (operation.job, operation.timeout) = (job, timeout);
        (operation.is_blocking, operation.was_offloaded) = (false, true);
        self.claim(fork, slot);
        self.offloaded += 1;
        Ok(fork)
    }

    pub fn release_fork(&mut self, id: OperationId) {
        self.offloaded -= 1;
        self.release(id);
    }

    /// Each running task with each peer that its stream waits for.
    pub(super) fn stream_waits(&self) -> Vec<(OperationId, PeerId)> {
        let offloaded = self.running.iter().filter(|&id| self.operation(id).is_offloaded);
        let waits = offloaded.flat_map(|id| {
            let peers = &self.team(self.team_of(id)).roster.peers;
            self.accelerator().awaited_ranks(id).into_iter().map(move |rank| (id, peers[rank]))
        });
        waits.collect()
    }

    #[cold]
    pub fn fail_offloaded(&mut self, id: OperationId, peer: Option<usize>, cause: &Error) -> Error {
        let (slot, call) = (self.team_of(id), self.operation(id).job.signature);
        let (team, rank) = (self.team(slot), self.team(slot).roster.rank);
        if let Some(peer) = peer {
            self.on_failed(team.roster.peers[peer], team.id, cause);
            self.settle();
        } else if cause.rank().is_some() {
            self.fail_team(slot, cause.clone());
        } else {
            let message = format!("{call} failed on rank {rank}'s GPU: {cause}");
            self.fail_team(slot, Error::at_rank(cause.kind(), rank, message));
        }
        self.team_failure(slot).unwrap_or_else(|| cause.clone())
    }

    /// Passes on why a call was refused. A faulted device also fails the team: this rank cannot try
    /// again, so its peers would wait in vain.
    #[cold]
    pub fn refuse(&mut self, slot: TeamSlot, cause: Error) -> Error {
        if cause.kind() != ErrorKind::Transport || cause.rank().is_some() {
            return cause;
        }
        let rank = self.team(slot).roster.rank;
        let error =
            Error::at_rank(cause.kind(), rank, format!("rank {rank}'s GPU has failed: {cause}"));
        self.fail_team(slot, error.clone());
        error
    }
}
