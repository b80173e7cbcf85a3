//! Runs one lane of a program on host memory.

use ucc_plan::Area;

use super::operation::Job;
use super::program::{Place, Sharing, Step};
use crate::copy::Copier;
use crate::endpoint::{Endpoint, Envelope, Key, SendHints, Sink, Token};
use crate::signature::Signature;
use crate::transport::{PeerId, SendPattern};
use crate::{Reducer, Result};

/// Where a lane has got to.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    /// The step that waits for the pending ones.
    step: usize,
    pending: usize,
    pass: usize,
    passes: usize,
}

/// One lane of a running operation. Its methods return whether their part is finished.
///
/// Its `unsafe` calls all rest on one fact: the request's maker vouches for the buffers until the
/// operation ends, a verified plan stays inside them, and failing a team cancels its steps.
pub(super) struct HostLane<'a> {
    pub job: &'a Job,
    pub position: &'a mut Position,
    pub endpoint: &'a mut Endpoint,
    pub copier: &'a mut Copier,
    pub owner: Token,
    /// How many more times the lane may look for a message before it posts the receive.
    pub spins: u32,
}

/// An operand in the present pass.
struct Located {
    data: *mut u8,
    bytes: usize,
    /// Its length before any window was taken.
    whole_bytes: usize,
}

impl HostLane<'_> {
    /// Starts the lane, with its first `skipped` steps already done.
    #[inline(always)]
    pub fn start(&mut self, skipped: usize) -> Result<bool> {
        self.position.pending = 0;
        self.run(self.job.planned.program.lanes[self.owner.lane as usize] + skipped, usize::MAX)
    }

    /// Goes on after a pending step is done. If that was a fold, `fold` is 1 more than its index.
    #[inline(always)]
    pub fn resume(&mut self, fold: usize) -> Result<bool> {
        self.position.pending -= 1;
        let steps = &self.job.planned.program.steps;
        if let Some(&Step::Fold { later: later @ 1.., .. }) = steps.get(fold.wrapping_sub(1)) {
            self.run(fold, fold + later as usize)?;
        }
        if self.position.pending > 0 { Ok(false) } else { self.run(self.position.step, usize::MAX) }
    }

    /// Runs steps from `index` on, until the lane must wait or reaches `end`.
    #[inline(never)]
    fn run(&mut self, mut index: usize, end: usize) -> Result<bool> {
        let job = self.job;
        let steps = &job.planned.program.steps[..];
        while index < end {
            match steps[index] {
                Step::Send { sharing, pattern, tag, peer, ref from } => {
                    if let Some(from) = self.locate(from) {
                        self.send(peer, tag, &from, sharing, pattern);
                    }
                }
                Step::Copy { ref from, ref to } => {
                    if let (Some(from), Some(to)) = (self.locate(from), self.locate(to)) {
                        // SAFETY: see the type.
                        unsafe { self.copier.copy(from.data, to.data, to.bytes) };
                    }
                }
                Step::Recv { tag, peer, ref to } => {
                    if let Some(to) = self.locate(to) {
                        self.recv(peer, tag, &to, Sink::copy(to.data, to.bytes), 0)?;
                    }
                }
                Step::Fold { peer_is_left, tag, later, peer, ref local, ref to } => {
                    if let Some(to) = self.locate(to) {
                        let sink = match local.as_ref().and_then(|local| self.locate(local)) {
                            Some(local) => Sink::Reduce {
                                output: to.data,
                                local: local.data,
                                peer_is_left,
                                reducer: self.reducer(),
                            },
                            None => Sink::cached(to.data),
                        };
                        if !self.recv(peer, tag, &to, sink, index + 1)? {
                            index += later as usize;
                        }
                    }
                }
                Step::Combine { ref left, ref right, ref to } => self.combine([left, right, to])?,
                Step::Divide { ref data } => self.divide(data),
                Step::EndRound | Step::EndLane if self.position.pending > 0 => {
                    self.position.step = index;
                    return Ok(false);
                }
                Step::EndRound => {}
                Step::EndLane => return Ok(true),
                Step::BeginPasses { stage } => {
                    let stage = &job.planned.plan.lanes[self.owner.lane as usize].stages[stage];
                    (self.position.pass, self.position.passes) = (0, stage.passes(&job.blocks));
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

    /// `None` means that the step is skipped in this pass.
    #[inline(always)]
    fn locate(&self, place: &Place) -> Option<Located> {
        let job = self.job;
        let at = |area: Area, offset, bytes, whole_bytes| Located {
            data: job.bases[area as usize].wrapping_add(offset),
            bytes,
            whole_bytes,
        };
        match *place {
            Place::Fixed { area, offset, bytes } => Some(at(area, offset, bytes, bytes)),
            Place::Block { area, index } => {
                let block = job.blocks.block(area, index);
                Some(at(area, block.offset, block.bytes, block.bytes))
            }
            Place::Moving(ref span, ref repeat) => {
                let (offset, bytes, whole_bytes) = self.locate_moving(span, repeat)?;
                Some(at(span.area, offset, bytes, whole_bytes))
            }
        }
    }

    #[inline(never)]
    fn locate_moving(
        &self,
        span: &ucc_plan::Span,
        repeat: &ucc_plan::Repeat,
    ) -> Option<(usize, usize, usize)> {
        let extent = span.extent(&self.job.blocks, *repeat, self.position.pass)?;
        Some((extent.offset, extent.bytes, span.whole_bytes(&self.job.blocks)))
    }

    #[inline(always)]
    fn envelope(&self, tag: u32, operand: &Located) -> Envelope {
        let job = self.job;
        let signature: Signature = job.signature.for_message(operand.whole_bytes);
        Envelope { key: Key { team: job.team_id, call: job.call, tag }, signature }
    }

    #[inline(always)]
    fn send(
        &mut self,
        to: PeerId,
        tag: u32,
        from: &Located,
        sharing: Sharing,
        pattern: SendPattern,
    ) {
        let (envelope, data) = (self.envelope(tag, from), (from.data.cast_const(), from.bytes));
        let version = match sharing {
            Sharing::Alone => 0,
            Sharing::First => self.endpoint.new_version(),
            Sharing::Again => self.endpoint.last_version(),
        };
        // SAFETY: see the type.
        if !unsafe {
            self.endpoint.send(to, envelope, data, SendHints { version, pattern }, self.owner)
        } {
            self.position.pending += 1;
        }
    }

    #[inline(always)]
    fn recv(
        &mut self,
        from: PeerId,
        tag: u32,
        to: &Located,
        sink: Sink,
        fold: usize,
    ) -> Result<bool> {
        let envelope = self.envelope(tag, to);
        // SAFETY: see the type.
        if unsafe { self.endpoint.try_recv_eager(from, envelope, sink, to.bytes, &mut self.spins)? }
        {
            return Ok(true);
        }
        let owner = Token { step: fold as u32, ..self.owner };
        // SAFETY: see the type.
        unsafe { self.endpoint.recv(from, self.envelope(tag, to), sink, to.bytes, owner) };
        self.position.pending += 1;
        Ok(false)
    }

    #[inline(always)]
    fn reducer(&self) -> &Reducer {
        self.job.reducer.as_ref().expect("only a reducing collective has reduce steps")
    }

    #[inline(never)]
    fn combine(&self, places: [&Place; 3]) -> Result<()> {
        let [Some(left), Some(right), Some(to)] = places.map(|place| self.locate(place)) else {
            return Ok(());
        };
        // SAFETY: see the type.
        unsafe { self.reducer().combine(to.data, left.data, right.data, to.bytes) }
    }

    #[inline(always)]
    fn divide(&self, place: &Place) {
        if let Some(sum) = self.reducer().averages().then(|| self.locate(place)).flatten() {
            // SAFETY: see the type.
            unsafe { self.reducer().divide(sum.data, sum.bytes, self.job.planned.program.ranks) };
        }
    }
}
