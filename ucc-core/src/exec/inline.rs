//! The fast path of a small call.
//!
//! A program's first short steps run in a straight line, and the task is never marked as running.
//! Between ranks that are in step, that is the whole call. The lanes take over at the first step
//! that would have to wait.

use ucc_base::Op;
use ucc_base::copy::{Method, copy};
use ucc_proto::endpoint::{Endpoint, Folder, SELF, Sink};
use ucc_proto::transport::{MIN_PACKET_BYTES, PeerId, SHORT_BYTES};

use super::Job;
use super::program::{Operand, Program, Sharing, Step};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Send,
    Copy,
    Recv,
    RecvReduce { peer_is_left: bool },
    Reduce,
    RecvFold(u32),
}

/// A step whose operands fit one packet, unless a vector call's counts say otherwise.
struct InlineStep {
    action: Action,
    tag: u32,
    /// Its index in the program.
    index: usize,
    peer: PeerId,
    /// What is sent or written.
    operand: Operand,
    /// What a copy or a reduction reads of this rank's.
    inputs: [Operand; 2],
}

pub(super) struct InlineProgram {
    steps: Vec<InlineStep>,
    /// The step that follows them, if they are not the whole program.
    rest: Option<usize>,
}

impl InlineProgram {
    /// It never divides and cannot fail, so it takes no average and no custom reduction.
    #[inline(always)]
    pub fn supports(op: Option<&Op>) -> bool {
        !matches!(op, Some(Op::Avg | Op::Custom(_)))
    }

    /// `None` if no step of the program can run inline with this operation.
    pub fn new(program: &Program, op: Option<&Op>) -> Option<Self> {
        if !Self::supports(op) || program.lanes.len() != 1 {
            return None;
        }
        let (mut steps, mut rest) = (Vec::new(), None);
        for (index, &step) in program.steps.iter().enumerate() {
            if let Some(step) = InlineStep::new(index, step) {
                steps.push(step);
            } else if !matches!(step, Step::EndRound | Step::Divide { .. } | Step::EndLane) {
                rest = Some(index);
                break;
            }
        }
        (!steps.is_empty()).then_some(Self { steps, rest })
    }
}

impl Job {
    /// Runs what it can inline. Returns the step at which the lanes go on, unless the call is done.
    /// It calls `after_sends` before each step that is no send, while the messages travel.
    ///
    /// # Safety
    /// The job's buffers are valid, the job is not running, and no other send is in flight.
    #[inline(always)]
    pub unsafe fn run_inline(
        &self,
        endpoint: &mut Endpoint,
        mut after_sends: impl FnMut(),
    ) -> Option<usize> {
        let Some(inline) = &self.compiled().inline else { return Some(0) };
        let spins = self.compiled().spins;
        for step in &inline.steps {
            if step.action != Action::Send {
                after_sends();
            }
            // SAFETY: the caller's contract.
            if unsafe { step.run(self, endpoint, spins) } != Some(true) {
                return Some(step.index);
            }
        }
        inline.rest
    }
}

impl InlineStep {
    fn new(index: usize, step: Step) -> Option<Self> {
        let (action, tag, peer, operands) = match step {
            // The lanes write such bytes once for all their receivers.
            Step::Send { sharing, from: Operand::Fixed { bytes, .. }, .. }
                if sharing != Sharing::Alone && bytes > MIN_PACKET_BYTES =>
            {
                return None;
            }
            Step::Send { tag, peer, from, .. } => (Action::Send, tag, peer, [from; 3]),
            Step::Copy { from, to } => (Action::Copy, 0, SELF, [to, from, from]),
            Step::Recv { tag, peer, to } | Step::RecvReduce { tag, peer, to, local: None, .. } => {
                (Action::Recv, tag, peer, [to; 3])
            }
            Step::RecvReduce { peer_is_left, tag, peer, to, local: Some(local), .. } => {
                (Action::RecvReduce { peer_is_left }, tag, peer, [to, local, local])
            }
            Step::Reduce { left, right, to } => (Action::Reduce, 0, SELF, [to, left, right]),
            Step::RecvFold { tag, fold, peer, to } => (Action::RecvFold(fold), tag, peer, [to; 3]),
            _ => return None,
        };
        let is_short = operands.iter().all(|operand| match *operand {
            Operand::Fixed { bytes, .. } => bytes <= SHORT_BYTES,
            Operand::Block { .. } => true,
            Operand::Moving(_) => false,
        });
        let [operand, inputs @ ..] = operands;
        is_short.then_some(Self { action, tag, index, peer, operand, inputs })
    }

    /// Does the whole step at once and returns `Some(true)`, or does nothing.
    ///
    /// # Safety
    /// As for [`Job::run_inline`].
    #[inline(always)]
    unsafe fn run(&self, job: &Job, endpoint: &mut Endpoint, spins: u32) -> Option<bool> {
        let operand = job.resolve(&self.operand, None).filter(|it| it.bytes <= SHORT_BYTES)?;
        let (data, bytes) = (operand.data, operand.bytes);
        let envelope = || job.envelope(self.tag, &operand);
        if self.action == Action::Send {
            // SAFETY: the caller's contract.
            return Some(unsafe { endpoint.send_short(self.peer, envelope(), data, bytes) });
        }
        // SAFETY: the caller's contract, and each use below has `bytes` to read.
        let copy_from = move |from, method| unsafe { copy(from, data, bytes, method) };
        if self.action == Action::Recv {
            let take = &mut move |from: &[u8], method| copy_from(from[..bytes].as_ptr(), method);
            return Some(endpoint.recv_short(self.peer, envelope(), bytes, spins, take));
        }
        let local = job.resolve(&self.inputs[0], None)?.data.cast_const();
        if self.action == Action::Copy {
            copy_from(local, Method::Vector);
            return Some(true);
        }
        if let Action::RecvFold(fold) = self.action {
            let take = &mut move |from: &[u8], _| {
                // SAFETY: as above. Only a custom reduction can fail, and `new` takes none.
                drop(unsafe { job.fold(fold, 0, 0, from[..bytes].as_ptr(), bytes) });
            };
            return Some(endpoint.recv_short(self.peer, envelope(), bytes, spins, take));
        }
        let reducer = job.reducer()?;
        let peer_is_left = self.action == Action::RecvReduce { peer_is_left: true };
        let reduce_with = move |input: *const u8| {
            let sink = Sink::Reduce { output: data, local, peer_is_left, reducer };
            // SAFETY: as above. Only a custom reduction can fail, and `new` takes none.
            drop(unsafe { sink.put(0, input, bytes, None) });
        };
        if self.action == Action::Reduce {
            reduce_with(job.resolve(&self.inputs[1], None)?.data);
            return Some(true);
        }
        let take = &mut move |from: &[u8], _| reduce_with(from[..bytes].as_ptr());
        Some(endpoint.recv_short(self.peer, envelope(), bytes, spins, take))
    }
}
