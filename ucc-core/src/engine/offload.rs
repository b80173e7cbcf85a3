//! The engine's side of the tasks that the accelerator runs.

use std::time::Instant;

use ucc_base::{Error, ErrorKind, Result};
use ucc_proto::transport::PeerId;

use super::{Engine, TeamSlot};
use crate::accelerator::{Accelerator, DeviceJob, TaskId};

impl Engine {
    pub(super) fn accelerator(&self) -> &dyn Accelerator {
        self.accelerator.as_deref().expect("only an accelerator has offloaded tasks")
    }

    pub fn device_job(&mut self, id: TaskId) -> DeviceJob {
        self.tasks[id].offload(id, &self.teams)
    }

    /// The job for a post on a stream. It takes a number even if the last run is in flight, since
    /// ranks see that end at different times.
    pub fn stream_job(&mut self, id: TaskId) -> DeviceJob {
        let call = self.tasks[id].number_run(&mut self.teams);
        let mut job = self.device_job(id);
        job.envelope.key.call = call;
        self.recorder.note_call(job.envelope.key.team, job.envelope.signature);
        self.describe_transfer(id);
        job
    }

    pub fn note_progress(&mut self, id: TaskId, is_new_run: bool) {
        let timer = self.tasks[id].timer_mut();
        if is_new_run { timer.restart(Instant::now) } else { timer.note_progress() }
    }

    pub fn fork(&mut self, id: TaskId) -> Result<TaskId> {
        let team = &mut self.teams[self.tasks[id].team()];
        team.check()?;
        let ([original, fork], id) = self.tasks.with_next_free(id);
        fork.set_fork(original, team);
        self.tasks.claim(id);
        self.tasks.count_graphs(1);
        Ok(id)
    }

    pub fn release_fork(&mut self, id: TaskId) {
        self.tasks.count_graphs(-1);
        self.release(id);
    }

    /// Each running task with each peer that its stream waits for.
    pub(super) fn stream_waits(&self) -> Vec<(TaskId, PeerId)> {
        let offloaded = self.tasks.running().filter(|&id| self.tasks[id].is_offloaded());
        let waits = offloaded.flat_map(|id| {
            let peers = &self.members_of(id).peers;
            self.accelerator().awaited_ranks(id).into_iter().map(move |rank| (id, peers[rank]))
        });
        waits.collect()
    }

    #[cold]
    pub fn fail_offloaded(&mut self, id: TaskId, peer: Option<usize>, cause: &Error) -> Error {
        let (slot, call) = (self.tasks[id].team(), self.tasks[id].job().signature());
        let (team, rank) = (&self.teams[slot], self.members_of(id).rank);
        if let Some(peer) = peer {
            self.on_failed(team.members().peers[peer], team.id(), cause);
            self.process_completions();
        } else if cause.rank().is_some() {
            self.fail_team(slot, cause.clone());
        } else {
            let message = format!("{call} failed on rank {rank}'s GPU: {cause}");
            self.fail_team(slot, Error::at_rank(cause.kind(), rank, message));
        }
        self.teams[slot].check().err().unwrap_or_else(|| cause.clone())
    }

    /// Passes on why a call was refused. A faulted device also fails the team: this rank cannot try
    /// again, so its peers would wait in vain.
    #[cold]
    pub fn refuse(&mut self, slot: TeamSlot, cause: Error) -> Error {
        if cause.kind() != ErrorKind::Transport || cause.rank().is_some() {
            return cause;
        }
        let rank = self.teams[slot].members().rank;
        let error =
            Error::at_rank(cause.kind(), rank, format!("rank {rank}'s GPU has failed: {cause}"));
        self.fail_team(slot, error.clone());
        error
    }
}
