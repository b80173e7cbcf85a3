//! The life of a task: it starts, moves on as its steps complete, ends, and is released.

use ucc_base::Result;
use ucc_proto::endpoint::{Completion, Token};
use ucc_proto::transport::Caller;

use super::{Engine, TeamSlot};
use crate::accelerator::TaskId;
use crate::callback::Notify;

impl Engine {
    /// Starts a task and runs it until it must wait. `Ok(true)` says that it has succeeded inline.
    /// After `Ok(false)`, it ends through `finish`. One on a device is only begun: the caller gives
    /// it to the accelerator.
    #[inline(always)]
    pub fn start(&mut self, id: TaskId) -> Result<bool> {
        let may_inline =
            self.fast_paths.inline.is_on && (!self.is_busy() || self.only_receives(id));
        let task = &mut self.tasks[id];
        task.check_idle()?;
        task.number_run(&mut self.teams);
        let mut unnoted = Some(task.job().call_envelope());
        // Before the first send, this would add to the call's latency.
        let mut note_call = || {
            if let Some(envelope) = unnoted.take() {
                self.recorder.note_call(envelope.key.team, envelope.signature);
            }
        };
        let first_step = match may_inline && !self.teams.has_failed(task.team()) {
            // SAFETY: the request's maker vouches for the buffers, and no task sends.
            true => unsafe { task.run_inline(&mut self.endpoint, &mut note_call) },
            false => Some(0),
        };
        note_call();
        let Some(first_step) = first_step else {
            self.fast_paths.inline.hits += 1;
            return Ok(true);
        };
        self.start_lanes(id, first_step).map(|()| false)
    }

    /// Counts a run of a task that this rank does not start.
    pub fn refuse_run(&mut self, id: TaskId) {
        self.tasks[id].refuse_run(&mut self.teams);
        self.compare_unexpected(self.tasks[id].team());
    }

    /// Posted receives need not keep a collective from running inline. Their keys are not its
    /// keys, and a packet of theirs in the way only makes it fall back.
    #[inline(never)]
    fn only_receives(&mut self, id: TaskId) -> bool {
        self.tasks.has_only_receivers()
            && self.tasks[id].job().compiled().is_short()
            && self.watchdog.may_skip_poll()
    }

    /// Marks a task as running. After `Ok`, it ends through `finish`.
    #[inline(always)]
    pub fn begin(&mut self, id: TaskId, is_offloaded: bool) -> Result<()> {
        self.tasks.begin(id, &self.teams, is_offloaded)?;
        self.watchdog.reset_idle();
        if self.profile.is_some() {
            self.profile_post(id);
        }
        Ok(())
    }

    #[inline(never)]
    fn start_lanes(&mut self, id: TaskId, first_step: usize) -> Result<()> {
        if self.tasks[id].is_transfer() {
            self.describe_transfer(id);
        }
        let is_offloaded = self.tasks[id].device().is_some();
        self.begin(id, is_offloaded)?;
        if is_offloaded {
            return Ok(());
        }
        let lanes = self.tasks[id].reset_lanes();
        if lanes == 0 {
            self.finish(id, Ok(()));
        }
        for lane in 0..lanes {
            // An earlier lane may have failed the team.
            if self.tasks[id].is_running() {
                self.advance(Token { task: id.0, lane, step: 0 }, Some(first_step));
            }
        }
        if self.endpoint.has_work() {
            self.endpoint.poll_peers();
            self.process_completions();
        }
        Ok(())
    }

    /// Moves one lane on, and ends the task with its last lane.
    #[inline(always)]
    fn advance(&mut self, token: Token, first_step: Option<usize>) {
        let (id, is_only_task) = (TaskId(token.task), self.tasks.running_count() == 1);
        let (task, io) = (&mut self.tasks[id], (&mut self.endpoint, &mut self.copier));
        match task.advance(token, first_step, io, is_only_task) {
            Ok(false) => {}
            Ok(true) => self.finish(id, Ok(())),
            Err(error) => self.fail_team(self.tasks[id].team(), error),
        }
    }

    /// Moves the host's tasks as far as they go without waiting, and says whether any did move.
    #[inline]
    pub fn poll_endpoint(&mut self, caller: Caller) -> bool {
        // Awaited packets come first: the transports' events are seldom urgent.
        let moved = self.endpoint.poll_peers() && self.watchdog.may_skip_transports()
            || self.endpoint.poll_transports(caller);
        self.process_completions() | moved
    }

    /// Acts on what the endpoint has reported, and says whether it had reported anything.
    #[inline]
    pub fn process_completions(&mut self) -> bool {
        let mut acted = false;
        loop {
            // Completions go first: a call whose data has all come succeeds, whatever follows.
            if let Some((token, what)) = self.endpoint.pop_completion() {
                self.on_completion(token, what);
            } else if !self.endpoint.has_events() {
                return acted;
            } else {
                self.process_event();
            }
            acted = true;
        }
    }

    #[inline]
    fn on_completion(&mut self, token: Token, what: Completion) {
        let task = &mut self.tasks[TaskId(token.task)];
        task.timer_mut().note_progress();
        match task.is_offloaded() {
            true => self.accelerator().on_completion(token, what),
            false => self.advance(token, None),
        }
    }

    /// Says whom to tell when a running task ends. With [`Notify::Release`] it then frees its slot.
    #[inline]
    pub fn set_notify(&mut self, id: TaskId, notify: Notify) {
        self.tasks[id].set_notify(notify, &mut self.callbacks);
    }

    #[inline]
    pub fn finish(&mut self, id: TaskId, outcome: Result<()>) {
        self.spell.end(&mut self.recorder);
        if !self.shown.is_empty() && self.shown.contains(&id) {
            self.hide_waits();
        }
        if self.profile.is_some() {
            self.profile_end(id, &outcome);
        }
        if let Some(notify) = self.tasks.finish(id, outcome.clone()) {
            let is_detached = matches!(notify, Notify::Release(_));
            self.callbacks.push(notify, outcome);
            if is_detached {
                self.release(id);
            }
        }
    }

    /// Frees the slot of a task that is not running.
    #[inline(always)]
    pub fn release(&mut self, id: TaskId) {
        let task = &self.tasks[id];
        let team = task.team();
        if task.may_hold_user_state() {
            self.release_user_state(id);
        }
        self.tasks.release(id);
        self.release_team(team);
    }

    /// Leaves what may run the user's destructors to be dropped outside the lock.
    #[inline(never)]
    fn release_user_state(&mut self, id: TaskId) {
        if self.tasks[id].drop_user_state(&mut self.callbacks)
            && let Some(held) = self.accelerator().release(id)
        {
            self.callbacks.push(Notify::Release(held), Ok(()));
        }
    }

    #[inline(always)]
    pub fn release_team(&mut self, slot: TeamSlot) {
        self.teams.remove_user(slot, &mut self.endpoint);
    }
}
