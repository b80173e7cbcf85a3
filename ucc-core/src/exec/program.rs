//! A plan as a flat list of steps, with all that does not depend on the call worked out once.

use ucc_base::copy::LINE;
use ucc_plan::{Area, Input, Length, Plan, Reduce, Repeat, Round, Span, Start};
use ucc_proto::endpoint::SELF;
use ucc_proto::transport::{PeerId, SendPattern};

use super::pattern::{RoundTraffic, Traffic};

/// Where a step reads or writes.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Fixed {
        area: Area,
        offset: usize,
        bytes: usize,
    },
    /// A whole block of a vector call.
    Block {
        area: Area,
        index: usize,
    },
    /// This entry of [`Program::moving`].
    Moving(usize),
}

/// Whether a send has the same bytes as its neighbours, which the transport then writes once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    Alone,
    First,
    Again,
}

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Step {
    Send {
        sharing: Sharing,
        pattern: SendPattern,
        tag: u32,
        peer: PeerId,
        from: Operand,
    },
    Copy {
        from: Operand,
        to: Operand,
    },
    Recv {
        tag: u32,
        peer: PeerId,
        to: Operand,
    },
    /// Receives a message that may be shorter than `to`. Without a peer, any other may send it.
    RecvAtMost {
        tag: u32,
        peer: Option<PeerId>,
        to: Operand,
    },
    /// Receives an input of a reduction, and reduces it with `local` if there is one. The
    /// reduction's `later` steps wait for it, which fixes their order and needs no scratch.
    RecvReduce {
        peer_is_left: bool,
        tag: u32,
        later: u32,
        peer: PeerId,
        local: Option<Operand>,
        to: Operand,
    },
    Reduce {
        left: Operand,
        right: Operand,
        to: Operand,
    },
    /// Receives the last input of this entry of [`Program::folds`], and runs it.
    RecvFold {
        tag: u32,
        fold: u32,
        peer: PeerId,
        to: Operand,
    },
    /// Runs an entry that has no input from a peer.
    Fold {
        fold: u32,
    },
    /// Turns a finished sum into an integer average, if that is the operation.
    Divide {
        data: Operand,
    },
    /// Waits for the round's pending steps.
    EndRound,
    /// Starts a stage that repeats.
    BeginPasses {
        stage: usize,
    },
    /// Goes back for the next pass, if there is one.
    EndPass {
        first_step: usize,
    },
    /// Waits for the last round, and ends the lane.
    EndLane,
}

/// A reduction that takes all its inputs at once.
pub(super) struct FoldStep {
    /// `None` stands for the one that is read as it arrives.
    pub inputs: Vec<Option<Operand>>,
    pub weights: Vec<usize>,
    pub output: Operand,
}

#[derive(Default)]
pub(super) struct Program {
    pub steps: Vec<Step>,
    /// The first step of each lane.
    pub lanes: Vec<usize>,
    /// The spans that differ between passes.
    pub moving: Vec<(Span, Repeat)>,
    pub folds: Vec<FoldStep>,
    accumulates: bool,
    pub ranks: usize,
    /// The plan's scratch, and after it the room to stage the inputs of reductions.
    pub scratch_bytes: usize,
    /// The team's peers, if a step receives from any.
    pub senders: Vec<PeerId>,
    /// Keeps its capacity, since a group of transfers is compiled for each call.
    sources: Vec<usize>,
}

fn operand(span: Span, repeat: Repeat, moving: &mut Vec<(Span, Repeat)>) -> Operand {
    let area = span.area;
    match (span.start, span.length, repeat) {
        (Start::At(offset), Length::Bytes(bytes), Repeat::Once) => {
            Operand::Fixed { area, offset, bytes }
        }
        (Start::Block(index), _, Repeat::Once) if span == Span::block(area, index) => {
            Operand::Block { area, index }
        }
        _ => {
            moving.push((span, repeat));
            Operand::Moving(moving.len() - 1)
        }
    }
}

/// Room for a span `like` this one, in scratch from `top` on, which it moves past that.
fn stage(like: Span, repeat: Repeat, top: &mut usize) -> Span {
    let offset = top.next_multiple_of(LINE);
    *top = offset + like.longest_pass(repeat).expect("the verifier requires a bound");
    Span { area: Area::Scratch, start: Start::At(offset), ..like }
}

/// Callers also make a reduce_scatter's destination their own block of its source, as with NCCL.
fn may_be_output(input: Input, output: Span) -> bool {
    let Input::Local(span) = input else { return false };
    let is_one_of_many = span.start != output.start || matches!(span.start, Start::Block(_));
    span == output || (span.area, output.area) == (Area::Src, Area::Dst) && is_one_of_many
}

impl Program {
    /// Replaces the program by that of `plan`, for a team of these peers. If its reducer
    /// `accumulates`, reductions become folds.
    pub fn compile(&mut self, plan: &Plan, accumulates: bool, peers: &[PeerId], traffic: Traffic) {
        self.steps.clear();
        self.lanes.clear();
        self.moving.clear();
        self.folds.clear();
        self.accumulates = accumulates;
        (self.ranks, self.scratch_bytes) = (peers.len(), plan.scratch_bytes);
        for lane in &plan.lanes {
            self.lanes.push(self.steps.len());
            // A lane's rounds share their room for staging.
            let staging = self.scratch_bytes;
            for (index, stage) in lane.stages.iter().enumerate() {
                let repeats = stage.repeat != Repeat::Once;
                self.steps.extend(repeats.then_some(Step::BeginPasses { stage: index }));
                let (first_step, mut before) = (self.steps.len(), None);
                for round in &stage.rounds {
                    let sources = std::mem::take(&mut self.sources);
                    let traffic = RoundTraffic::new(traffic, round, before.replace(round), sources);
                    self.add_round(round, &traffic, stage.repeat, peers, staging);
                    self.sources = traffic.sources;
                }
                self.steps.extend(repeats.then_some(Step::EndPass { first_step }));
            }
            self.steps.pop_if(|step| matches!(step, Step::EndRound));
            self.steps.push(Step::EndLane);
        }
    }

    /// Lets a program that is one receive take a shorter message, and from any of `senders` if given.
    pub fn open_receive(&mut self, senders: Option<&[PeerId]>) {
        let Step::Recv { tag, peer, to } = self.steps[0] else { unreachable!("it only receives") };
        self.steps[0] = Step::RecvAtMost { tag, peer: senders.is_none().then_some(peer), to };
        senders.unwrap_or_default().clone_into(&mut self.senders);
    }

    /// Sends go first and receives last, so that the local work is done while the messages travel.
    fn add_round(
        &mut self,
        round: &Round,
        traffic: &RoundTraffic,
        repeat: Repeat,
        peers: &[PeerId],
        mut staging: usize,
    ) {
        let mut operand = |span| operand(span, repeat, &mut self.moving);
        for (index, send) in round.sends.iter().enumerate() {
            let is_same =
                |other: usize| round.sends.get(other).is_some_and(|it| it.span == send.span);
            let sharing = match (is_same(index.wrapping_sub(1)), is_same(index + 1)) {
                (true, _) => Sharing::Again,
                (false, true) => Sharing::First,
                (false, false) => Sharing::Alone,
            };
            let (pattern, peer, from) =
                (traffic.pattern(send), peers[send.peer], operand(send.span));
            self.steps.push(Step::Send { sharing, pattern, tag: send.tag, peer, from });
        }
        for copy in &round.copies {
            self.steps.push(Step::Copy { from: operand(copy.from), to: operand(copy.to) });
        }
        for recv in &round.recvs {
            let (peer, to) = (peers[recv.peer], operand(recv.span));
            self.steps.push(Step::Recv { tag: recv.tag, peer, to });
        }
        for reduce in &round.reduces {
            let first_step = self.steps.len();
            match self.accumulates && reduce.weights != [1, 1] {
                true => self.add_fold(reduce, repeat, peers, &mut staging),
                false => self.add_pairwise(reduce, repeat, peers, &mut staging),
            }
            self.scratch_bytes = self.scratch_bytes.max(staging);
            for (count, step) in self.steps[first_step..].iter_mut().rev().enumerate() {
                if let Step::RecvReduce { later, .. } = step {
                    *later = count as u32;
                }
            }
        }
        self.steps.push(Step::EndRound);
    }

    fn add_fold(&mut self, reduce: &Reduce, repeat: Repeat, peers: &[PeerId], top: &mut usize) {
        let mut operand = |span| operand(span, repeat, &mut self.moving);
        let (to, fold) = (operand(reduce.output), self.folds.len() as u32);
        let (mut inputs, mut arrivals) = (Vec::new(), Vec::new());
        for (index, input) in reduce.inputs.iter().enumerate() {
            inputs.push(match *input {
                Input::Local(span) => Some(operand(span)),
                Input::Peer { peer, tag } => {
                    arrivals.push((index, peer, tag));
                    None
                }
            });
        }
        // Ranks send to those ahead of them in turn, so the nearest one behind is ready first.
        let rank = peers.iter().position(|&peer| peer == SELF).unwrap_or(0);
        arrivals.sort_by_key(|&(_, peer, _)| (rank + peers.len() - peer) % peers.len());
        let last = arrivals.pop();
        for (index, peer, tag) in arrivals {
            let to = operand(stage(reduce.output, repeat, top));
            let (peer, local) = (peers[peer], None);
            self.steps.push(Step::RecvReduce {
                peer_is_left: true,
                tag,
                later: 0,
                peer,
                local,
                to,
            });
            inputs[index] = Some(to);
        }
        self.folds.push(FoldStep { inputs, weights: reduce.weights.clone(), output: to });
        self.steps.push(match last {
            Some((_, peer, tag)) => Step::RecvFold { tag, fold, peer: peers[peer], to },
            None => Step::Fold { fold },
        });
    }

    fn add_pairwise(&mut self, reduce: &Reduce, repeat: Repeat, peers: &[PeerId], top: &mut usize) {
        let mut operand = |span| operand(span, repeat, &mut self.moving);
        let output = operand(reduce.output);
        // If a later input may be the output, the result so far waits in scratch until its turn.
        let overwritten = reduce.inputs.iter().position(|&it| may_be_output(it, reduce.output));
        let overwritten = overwritten.filter(|&index| index > 1);
        let mut to = overwritten.map_or(output, |_| operand(stage(reduce.output, repeat, top)));
        let recv = |peer: usize, tag, local, peer_is_left, to| {
            let peer = peers[peer];
            Step::RecvReduce { peer_is_left, tag, later: 0, peer, local, to }
        };
        // A local input among the first two may be the output, so it is used in the first write.
        let (first, mut so_far, rest) = match reduce.inputs[..] {
            [Input::Local(first), ..] => (None, operand(first), 1),
            [Input::Peer { peer, tag }, Input::Local(second), ..] => {
                (Some(recv(peer, tag, Some(operand(second)), true, to)), to, 2)
            }
            [Input::Peer { peer, tag }, ..] => (Some(recv(peer, tag, None, true, to)), to, 1),
            [] => return,
        };
        self.steps.extend(first);
        for (index, input) in reduce.inputs.iter().enumerate().skip(rest) {
            if overwritten == Some(index) {
                to = output;
            }
            self.steps.push(match *input {
                Input::Local(span) => Step::Reduce { left: so_far, right: operand(span), to },
                Input::Peer { peer, tag } => recv(peer, tag, Some(so_far), false, to),
            });
            so_far = to;
        }
        let completes = reduce.weights.iter().sum::<usize>() == self.ranks;
        self.steps.extend(completes.then_some(Step::Divide { data: to }));
    }
}
