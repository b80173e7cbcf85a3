//! The short way through a small call.
//!
//! When nothing else is under way, a program's first steps run straight through, with no record
//! that anything is running. Between ranks that are in step that is the whole call. At the first
//! step that would have to wait, the general runner takes over.

use ucc_plan::Area;

use super::operation::Job;
use super::program::{Place, Program, Sharing, Step};
use crate::copy::{Method, copy};
use crate::endpoint::{Endpoint, Envelope, Key};
use crate::transport::{MIN_PACKET_BYTES, PeerId, SHORT_BYTES};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Send,
    Copy,
    Recv,
    /// Reduces the peer's bytes with `other`, which is the left input.
    FoldRight,
    FoldLeft,
    Combine,
}

/// A place that does not move between passes.
#[derive(Clone, Copy)]
struct Spot {
    area: Area,
    is_block: bool,
    /// The offset, or the index of the block.
    start: usize,
    bytes: usize,
}

/// A step whose operands are short enough for one packet, unless a vector call says otherwise.
#[derive(Clone, Copy)]
pub(super) struct ShortStep {
    action: Action,
    tag: u32,
    /// Its index in the program.
    index: usize,
    peer: PeerId,
    /// What is sent or written.
    spot: Spot,
    /// What a copy or reduction reads.
    other: Spot,
    right: Spot,
}

/// The short steps at the start of a program.
#[derive(Default)]
pub(super) struct Sprint {
    steps: Vec<ShortStep>,
    /// The step that follows them, if they are not the whole program.
    rest: Option<usize>,
}

impl Spot {
    fn of(place: Place) -> Option<Self> {
        match place {
            Place::Fixed { area, offset, bytes } if bytes <= SHORT_BYTES => {
                Some(Self { area, is_block: false, start: offset, bytes })
            }
            Place::Block { area, index } => {
                Some(Self { area, is_block: true, start: index, bytes: 0 })
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn locate(&self, job: &Job) -> (*mut u8, usize) {
        let (offset, bytes) = if self.is_block {
            let block = job.blocks.block(self.area, self.start);
            (block.offset, block.bytes)
        } else {
            (self.start, self.bytes)
        };
        (job.bases[self.area as usize].wrapping_add(offset), bytes)
    }
}

impl ShortStep {
    fn of(index: usize, step: Step) -> Option<Self> {
        let none = crate::endpoint::SELF;
        let (action, tag, peer, [spot, other, right]) = match step {
            // The general runner writes such bytes once for all their receivers.
            Step::Send { sharing, from: Place::Fixed { bytes, .. }, .. }
                if sharing != Sharing::Alone && bytes > MIN_PACKET_BYTES =>
            {
                return None;
            }
            Step::Send { tag, peer, from, .. } => (Action::Send, tag, peer, [from; 3]),
            Step::Copy { from, to } => (Action::Copy, 0, none, [to, from, from]),
            Step::Recv { tag, peer, to } | Step::Fold { tag, peer, to, local: None, .. } => {
                (Action::Recv, tag, peer, [to; 3])
            }
            Step::Fold { peer_is_left, tag, peer, to, local: Some(local), .. } => (
                if peer_is_left { Action::FoldLeft } else { Action::FoldRight },
                tag,
                peer,
                [to, local, local],
            ),
            Step::Combine { left, right, to } => (Action::Combine, 0, none, [to, left, right]),
            _ => return None,
        };
        let (spot, other, right) = (Spot::of(spot)?, Spot::of(other)?, Spot::of(right)?);
        Some(Self { action, tag, index, peer, spot, other, right })
    }
}

impl Sprint {
    /// Averages and custom reductions must not take it: it neither divides nor fails.
    pub fn new(program: &Program) -> Self {
        let mut sprint = Self { steps: Vec::new(), rest: Some(0) };
        if program.lanes.len() != 1 {
            return sprint;
        }
        for (index, &step) in program.steps.iter().enumerate() {
            match (step, ShortStep::of(index, step)) {
                (_, Some(short)) => sprint.steps.push(short),
                (Step::EndRound | Step::Divide { .. }, _) => {}
                (Step::EndLane, _) => sprint.rest = None,
                _ => return Self { rest: Some(index), ..sprint },
            }
        }
        sprint
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Returns the step at which the general runner must go on, if the call is not finished.
    ///
    /// # Safety
    /// The job's buffers are valid, and the exchange is not busy.
    #[inline(always)]
    pub unsafe fn run(&self, job: &Job, endpoint: &mut Endpoint, spins: u32) -> Option<usize> {
        for step in &self.steps {
            // SAFETY: the caller's contract, and a verified plan stays inside the buffers.
            if !unsafe { step.run(job, endpoint, spins) } {
                return Some(step.index);
            }
        }
        self.rest
    }
}

impl ShortStep {
    /// Does the step at once and wholly, or returns `false`.
    ///
    /// # Safety
    /// As for [`Sprint::run`].
    #[inline(always)]
    unsafe fn run(&self, job: &Job, endpoint: &mut Endpoint, spins: u32) -> bool {
        let (data, bytes) = self.spot.locate(job);
        if bytes > SHORT_BYTES {
            return false;
        }
        let envelope = || Envelope {
            key: Key { team: job.team_id, call: job.call, tag: self.tag },
            signature: job.signature.for_message(bytes),
        };
        if self.action == Action::Send {
            // SAFETY: the caller's contract.
            return unsafe { endpoint.send_short(self.peer, envelope(), data, bytes) };
        }
        // SAFETY: the caller's contract, and each use below has `bytes` to read.
        let copy_from = move |from, method| unsafe { copy(from, data, bytes, method) };
        if self.action == Action::Recv {
            let take = &mut move |from: &[u8], method| copy_from(from[..bytes].as_ptr(), method);
            return endpoint.recv_short(self.peer, envelope(), bytes, spins, take);
        }
        let other = self.other.locate(job).0.cast_const();
        if self.action == Action::Copy {
            copy_from(other, Method::Vector);
            return true;
        }
        let Some(reducer) = &job.reducer else { return false };
        let combine_with = move |input: *const u8| {
            let is_left = self.action == Action::FoldLeft;
            let (left, right) = if is_left { (input, other) } else { (other, input) };
            // SAFETY: as above. Only a custom reduction can fail.
            drop(unsafe { reducer.combine(data, left, right, bytes) });
        };
        if self.action == Action::Combine {
            combine_with(self.right.locate(job).0);
            return true;
        }
        let take = &mut move |from: &[u8], _| combine_with(from[..bytes].as_ptr());
        endpoint.recv_short(self.peer, envelope(), bytes, spins, take)
    }
}
