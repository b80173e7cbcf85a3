//! The general way to run a program: each lane goes on until it must wait for a message.

use ucc_base::copy::Copier;
use ucc_base::{Reducer, Result};
use ucc_proto::endpoint::{Endpoint, SendHints, Sink, Token};
use ucc_proto::transport::PeerId;

use super::Job;
use super::job::Resolved;
use super::program::{Operand, Sharing, Step};

/// How far the lanes of a running task have got.
#[derive(Default)]
pub(crate) struct Lanes {
    positions: Vec<Position>,
    unfinished: usize,
}

#[derive(Clone, Copy, Default)]
struct Position {
    /// The step that waits for the pending ones.
    step: usize,
    pending: usize,
    pass: usize,
    passes: usize,
}

/// One lane while it runs. Its methods return whether their part is finished.
struct Lane<'a> {
    job: &'a Job,
    position: &'a mut Position,
    endpoint: &'a mut Endpoint,
    copier: &'a mut Copier,
    token: Token,
    /// How many more times the lane may look for a packet before it posts the receive.
    spins: u32,
}

impl Lanes {
    /// Gets ready for a run of `job`, and returns its number of lanes.
    #[inline(always)]
    pub fn reset(&mut self, job: &Job) -> u32 {
        self.unfinished = job.compiled().program.lanes.len();
        if self.positions.len() < self.unfinished {
            self.positions.resize(self.unfinished, Position::default());
        }
        self.unfinished as u32
    }

    /// Starts the token's lane at `first_step`, or without one resumes it after the token's step has
    /// completed. Says whether all lanes have ended.
    #[inline(always)]
    pub fn advance(
        &mut self,
        job: &Job,
        token: Token,
        first_step: Option<usize>,
        (endpoint, copier): (&mut Endpoint, &mut Copier),
        is_only_task: bool,
    ) -> Result<bool> {
        // Spinning for one message would hold up any other work.
        let spins = if is_only_task && self.unfinished == 1 { job.compiled().spins } else { 0 };
        let position = &mut self.positions[token.lane as usize];
        let mut lane =
            Lane { job, position, endpoint, copier, token: Token { step: 0, ..token }, spins };
        let has_ended = match first_step {
            Some(step) => lane.start(step)?,
            None => lane.resume(token.step as usize)?,
        };
        self.unfinished -= usize::from(has_ended);
        Ok(self.unfinished == 0)
    }
}

impl Lane<'_> {
    #[inline(always)]
    fn start(&mut self, first_step: usize) -> Result<bool> {
        self.position.pending = 0;
        self.run(
            self.job.compiled().program.lanes[self.token.lane as usize] + first_step,
            usize::MAX,
        )
    }

    /// If the completed step was a `RecvReduce`, `next` is the index after it. Otherwise it is 0.
    #[inline(always)]
    fn resume(&mut self, next: usize) -> Result<bool> {
        self.position.pending -= 1;
        let steps = &self.job.compiled().program.steps;
        if let Some(&Step::RecvReduce { later: later @ 1.., .. }) = steps.get(next.wrapping_sub(1))
        {
            self.run(next, next + later as usize)?;
        }
        if self.position.pending > 0 { Ok(false) } else { self.run(self.position.step, usize::MAX) }
    }

    /// Runs steps from `index` on, until the lane must wait or reaches `end`.
    #[inline(never)]
    fn run(&mut self, mut index: usize, end: usize) -> Result<bool> {
        let job = self.job;
        let steps = &job.compiled().program.steps[..];
        while index < end {
            match steps[index] {
                Step::Send { sharing, pattern, tag, peer, ref from } => {
                    if let Some(from) = self.resolve(from) {
                        let version = match sharing {
                            Sharing::Alone => 0,
                            Sharing::First => self.endpoint.new_version(),
                            Sharing::Again => self.endpoint.last_version(),
                        };
                        self.send(peer, tag, &from, SendHints { version, pattern });
                    }
                }
                Step::Copy { ref from, ref to } => {
                    if let (Some(from), Some(to)) = (self.resolve(from), self.resolve(to)) {
                        // SAFETY: see the module.
                        unsafe { self.copier.copy(from.data, to.data, to.bytes) };
                    }
                }
                Step::Recv { tag, peer, ref to } => {
                    if let Some(to) = self.resolve(to) {
                        self.recv(peer, tag, &to, Sink::copy(to.data, to.bytes), 0)?;
                    }
                }
                Step::RecvAtMost { tag, peer, ref to } => self.recv_at_most(peer, tag, to)?,
                Step::RecvReduce { peer_is_left, tag, later, peer, ref local, ref to } => {
                    if let Some(to) = self.resolve(to) {
                        let sink = match local.as_ref().and_then(|local| self.resolve(local)) {
                            Some(Resolved { data: local, .. }) => {
                                let (output, reducer) = (to.data, self.reducer());
                                Sink::Reduce { output, local, peer_is_left, reducer }
                            }
                            None => Sink::cached(to.data),
                        };
                        if !self.recv(peer, tag, &to, sink, index + 1)? {
                            index += later as usize;
                        }
                    }
                }
                Step::Reduce { ref left, ref right, ref to } => self.reduce([left, right, to])?,
                Step::RecvFold { tag, fold, peer, ref to } => {
                    if let Some(to) = self.resolve(to) {
                        let sink = Sink::Fold { folder: job, fold, pass: self.position.pass };
                        self.recv(peer, tag, &to, sink, 0)?;
                    }
                }
                // SAFETY: see the module.
                Step::Fold { fold } => unsafe { job.fold_local(fold, self.position.pass)? },
                Step::Divide { ref data } => self.divide(data),
                Step::EndRound | Step::EndLane if self.position.pending > 0 => {
                    self.position.step = index;
                    return Ok(false);
                }
                Step::EndRound => {}
                Step::EndLane => return Ok(true),
                Step::BeginPasses { stage } => {
                    let stage = &job.compiled().plan.lanes[self.token.lane as usize].stages[stage];
                    (self.position.pass, self.position.passes) = (0, stage.passes(job.blocks()));
                }
                Step::EndPass { first_step } => {
                    self.position.pass += 1;
                    if self.position.pass < self.position.passes {
                        index = first_step - 1;
                    }
                }
            }
            index += 1;
        }
        Ok(false)
    }

    #[inline(always)]
    fn resolve(&self, operand: &Operand) -> Option<Resolved> {
        self.job.resolve(operand, Some(self.position.pass))
    }

    #[inline(always)]
    fn send(&mut self, to: PeerId, tag: u32, from: &Resolved, hints: SendHints) {
        let (envelope, data) = (self.job.envelope(tag, from), (from.data.cast_const(), from.bytes));
        // SAFETY: see the module.
        if !unsafe { self.endpoint.send(to, envelope, data, hints, self.token) } {
            self.position.pending += 1;
        }
    }

    #[inline(always)]
    fn recv(
        &mut self,
        from: PeerId,
        tag: u32,
        to: &Resolved,
        sink: Sink,
        next: usize,
    ) -> Result<bool> {
        let (envelope, spins) = (self.job.envelope(tag, to), &mut self.spins);
        // SAFETY: see the module.
        if unsafe { self.endpoint.try_recv_eager(from, envelope, sink, to.bytes, spins)? } {
            return Ok(true);
        }
        let token = Token { step: next as u32, ..self.token };
        // SAFETY: see the module.
        unsafe { self.endpoint.recv(from, self.job.envelope(tag, to), sink, to.bytes, token) };
        self.position.pending += 1;
        Ok(false)
    }

    #[inline(never)]
    fn recv_at_most(&mut self, from: Option<PeerId>, tag: u32, to: &Operand) -> Result<()> {
        let Some(to) = self.resolve(to) else { return Ok(()) };
        let (envelope, room) = (self.job.envelope(tag, &to), (to.data, to.bytes));
        let (endpoint, sink) = (&mut *self.endpoint, Sink::copy(to.data, to.bytes));
        let senders = &self.job.compiled().program.senders;
        // SAFETY: see the module.
        unsafe {
            match from {
                Some(from)
                    if endpoint.try_recv_eager(from, envelope, sink, to.bytes, &mut 0)? =>
                {
                    return Ok(());
                }
                Some(from) => endpoint.recv_at_most(from, envelope, room, self.token),
                None => endpoint.recv_from_any(senders, envelope, room, self.token),
            }
        }
        self.position.pending += 1;
        Ok(())
    }

    #[inline(always)]
    fn reducer(&self) -> &Reducer {
        self.job.reducer().expect("only a reducing collective has reduce steps")
    }

    #[inline(never)]
    fn reduce(&self, operands: [&Operand; 3]) -> Result<()> {
        let [Some(left), Some(right), Some(to)] = operands.map(|it| self.resolve(it)) else {
            return Ok(());
        };
        // SAFETY: see the module.
        unsafe { self.reducer().combine(to.data, left.data, right.data, to.bytes) }
    }

    #[inline(always)]
    fn divide(&self, operand: &Operand) {
        if let Some(sum) = self.reducer().divides().then(|| self.resolve(operand)).flatten() {
            // SAFETY: see the module.
            unsafe {
                self.reducer().divide(sum.data, sum.bytes, self.job.compiled().program.ranks)
            };
        }
    }
}
