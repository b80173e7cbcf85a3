//! Runs a plan's rounds on host memory.

use ucc_plan::{Input, Lane, Reduce, Repeat, Round};

use super::device::DEVICE_LANE;
use super::operation::{Cursor, Job, State};
use super::{Engine, OperationId};
use crate::exchange::{Exchange, Owner, Sink, copy_bytes};
use crate::transport::PeerId;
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
        self.running += 1;
        self.watch.reset_idle();
        Ok(())
    }

    /// Starts an operation and runs it until it must wait. After `Ok`, it ends through `finish`.
    #[inline]
    pub fn post(&mut self, id: OperationId) -> Result<()> {
        self.begin(id)?;
        let operation = &mut *self.operations[id.0 as usize];
        if let Some(device) = operation.device {
            self.start_on_device(id, device);
            return Ok(());
        }
        let lanes = operation.job.planned.plan.lanes.len();
        operation.lanes_left = lanes;
        operation.cursors.clear();
        operation.cursors.resize(lanes, Cursor::default());
        if lanes == 0 {
            self.finish(id, Ok(()));
        }
        for lane in 0..lanes {
            // An earlier lane may have failed the team.
            if lane == 0 || self.operation(id).is_running() {
                self.drive(
                    Owner { operation: id.0, lane: lane as u32, reduce: 0, resume: 0 },
                    true,
                );
            }
        }
        self.exchange.poll_peers();
        self.settle();
        Ok(())
    }

    #[inline]
    pub(super) fn step_done(&mut self, owner: Owner) {
        if owner.lane & DEVICE_LANE == 0 {
            self.drive(owner, false)
        } else {
            self.device_step_done(owner)
        }
    }

    /// Moves one lane on, from its start or from a finished step.
    #[inline]
    fn drive(&mut self, owner: Owner, is_start: bool) {
        let id = OperationId(owner.operation);
        let operation = &mut *self.operations[owner.operation as usize];
        let slot = operation.team;
        let team = self.teams[slot.0].as_ref().expect("a team outlives its users");
        operation.stall = None;
        let mut runner = Runner {
            job: &operation.job,
            lane: &operation.job.planned.plan.lanes[owner.lane as usize],
            cursor: &mut operation.cursors[owner.lane as usize],
            peers: &team.roster.peers,
            exchange: &mut self.exchange,
            owner: Owner { reduce: 0, resume: 0, ..owner },
        };
        match if is_start { runner.start() } else { runner.resume(owner) } {
            Ok(false) => {}
            Ok(true) => {
                operation.lanes_left -= 1;
                if operation.lanes_left == 0 {
                    self.finish(id, Ok(()));
                }
            }
            Err(error) => self.fail_team(slot, error),
        }
    }
}

/// One lane of a running operation. Its methods return whether their part is finished.
///
/// Its `unsafe` calls all rest on one fact: the request's maker vouches for the buffers until the
/// operation ends, a verified plan stays inside them, and failing a team cancels its steps.
struct Runner<'a> {
    job: &'a Job,
    lane: &'a Lane,
    cursor: &'a mut Cursor,
    peers: &'a [PeerId],
    exchange: &'a mut Exchange,
    owner: Owner,
}

impl Runner<'_> {
    #[inline(always)]
    fn start(&mut self) -> Result<bool> {
        if self.cursor.enter_stage(self.lane, &self.job.blocks) {
            self.run_rounds()
        } else {
            Ok(true)
        }
    }

    #[inline(always)]
    fn resume(&mut self, step: Owner) -> Result<bool> {
        if step.resume > 0 {
            let stage = &self.lane.stages[self.cursor.stage];
            let reduce = &stage.rounds[self.cursor.round].reduces[step.reduce as usize];
            if !self.fold(reduce, stage.repeat, step.reduce, step.resume as usize)? {
                return Ok(false);
            }
        }
        self.cursor.pending -= 1;
        if self.cursor.pending > 0 {
            return Ok(false);
        }
        if self.next_round() { self.run_rounds() } else { Ok(true) }
    }

    /// Runs rounds from the cursor on, until one must wait.
    #[inline(always)]
    fn run_rounds(&mut self) -> Result<bool> {
        loop {
            let stage = &self.lane.stages[self.cursor.stage];
            self.cursor.pending =
                self.start_round(&stage.rounds[self.cursor.round], stage.repeat)?;
            if self.cursor.pending > 0 {
                return Ok(false);
            }
            if !self.next_round() {
                return Ok(true);
            }
        }
    }

    #[inline(always)]
    fn next_round(&mut self) -> bool {
        self.cursor.next_round(self.lane, &self.job.blocks)
    }

    /// Returns how many steps are left pending. Sends go first and receives last, so that the
    /// local work is done while the messages travel.
    fn start_round(&mut self, round: &Round, repeat: Repeat) -> Result<usize> {
        let (job, pass) = (self.job, self.cursor.pass);
        let mut pending = 0;
        let mut next_version = 0;
        for (index, send) in round.sends.iter().enumerate() {
            let Some((data, bytes)) = job.locate(&send.span, repeat, pass) else { continue };
            let envelope = job.envelope(send.tag, &send.span);
            let mut version = std::mem::take(&mut next_version);
            if round.sends.get(index + 1).is_some_and(|next| next.span == send.span) {
                version = if version == 0 { self.exchange.new_version() } else { version };
                next_version = version;
            }
            let to = self.peers[send.peer];
            // SAFETY: see the type.
            let is_done =
                unsafe { self.exchange.send(to, envelope, (data, bytes), version, self.owner) };
            pending += usize::from(!is_done);
        }
        for copy in &round.copies {
            let ends = job.locate(&copy.from, repeat, pass).zip(job.locate(&copy.to, repeat, pass));
            if let Some(((from, _), (to, bytes))) = ends {
                // SAFETY: see the type.
                unsafe { copy_bytes(from, to, bytes) };
            }
        }
        for recv in &round.recvs {
            let Some((to, bytes)) = job.locate(&recv.span, repeat, pass) else { continue };
            let envelope = job.envelope(recv.tag, &recv.span);
            let from = self.peers[recv.peer];
            // SAFETY: see the type.
            unsafe { self.exchange.recv(from, envelope, Sink::Copy { to }, bytes, self.owner) };
            pending += 1;
        }
        for (index, reduce) in round.reduces.iter().enumerate() {
            pending += usize::from(!self.fold(reduce, repeat, index as u32, 0)?);
        }
        Ok(pending)
    }

    /// Folds a reduction's inputs from `first` on, until one has to come from a peer. Each peer's
    /// receive is posted only in its turn, which fixes the order and needs no scratch.
    fn fold(&mut self, reduce: &Reduce, repeat: Repeat, index: u32, first: usize) -> Result<bool> {
        let (job, pass) = (self.job, self.cursor.pass);
        let Some((output, bytes)) = job.locate(&reduce.output, repeat, pass) else {
            return Ok(true);
        };
        let reducer = job.reducer.as_ref().expect("only a reducing collective has reduce steps");
        let local = |position: usize| match reduce.inputs.get(position)? {
            Input::Local(span) => job.locate(span, repeat, pass).map(|(data, _)| data.cast_const()),
            Input::Peer { .. } => None,
        };
        for (position, input) in reduce.inputs.iter().enumerate().skip(first) {
            let so_far = if position == 1 { local(0).unwrap_or(output) } else { output };
            let &Input::Peer { peer, tag } = input else {
                let Some(data) = local(position) else { continue };
                if position > 0 {
                    // SAFETY: see the type.
                    unsafe { reducer.combine(output, so_far, data, bytes)? };
                } else if reduce.inputs.len() == 1 {
                    // SAFETY: see the type.
                    unsafe { copy_bytes(data, output, bytes) };
                }
                continue;
            };
            let (sink, resume) = match (position, local(1)) {
                (0, None) => (Sink::Copy { to: output }, 1),
                (0, Some(local)) => (Sink::Fold { output, local, peer_is_left: true, reducer }, 2),
                _ => (
                    Sink::Fold { output, local: so_far, peer_is_left: false, reducer },
                    position + 1,
                ),
            };
            let owner = Owner { reduce: index, resume: resume as u32, ..self.owner };
            let envelope = job.envelope(tag, &reduce.output);
            // SAFETY: see the type.
            unsafe { self.exchange.recv(self.peers[peer], envelope, sink, bytes, owner) };
            return Ok(false);
        }
        if reduce.completes && reducer.averages() {
            // SAFETY: see the type.
            unsafe { reducer.divide(output, bytes, self.peers.len()) };
        }
        Ok(true)
    }
}
