//! A plan laid out flat for the host, with all that does not depend on the call worked out once.

use ucc_plan::{Area, Input, Length, Plan, Reduce, Repeat, Round, Span, Start};

use super::pattern::{RoundTraffic, Traffic};
use crate::transport::{PeerId, SendPattern};

/// An operand. Most never move, and finding them is one addition.
#[derive(Clone, Copy)]
pub(super) enum Place {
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
    Moving(Span, Repeat),
}

/// How a send relates to its neighbours, which may have the same bytes for other peers.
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
        from: Place,
    },
    Copy {
        from: Place,
        to: Place,
    },
    Recv {
        tag: u32,
        peer: PeerId,
        to: Place,
    },
    /// An input of a reduction that comes from a peer, and is combined with `local` if there is
    /// one. The reduction's `later` steps wait for it, which fixes their order and needs no scratch.
    Fold {
        peer_is_left: bool,
        tag: u32,
        later: u32,
        peer: PeerId,
        local: Option<Place>,
        to: Place,
    },
    Combine {
        left: Place,
        right: Place,
        to: Place,
    },
    /// Turns a finished sum into an average, if that is the operation.
    Divide {
        data: Place,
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

#[derive(Default)]
pub(super) struct Program {
    pub steps: Vec<Step>,
    /// The first step of each lane.
    pub lanes: Vec<usize>,
    pub ranks: usize,
    traffic: Traffic,
    sources: Vec<usize>,
}

impl Place {
    fn new(span: Span, repeat: Repeat) -> Self {
        match (span.start, span.length, repeat) {
            (Start::At(offset), Length::Bytes(bytes), Repeat::Once) => {
                Self::Fixed { area: span.area, offset, bytes }
            }
            (Start::Block(index), length, Repeat::Once)
                if length == Length::Block(span.area, index) =>
            {
                Self::Block { area: span.area, index }
            }
            _ => Self::Moving(span, repeat),
        }
    }
}

impl Program {
    /// Replaces the program by that of `plan`, for a team of these peers.
    pub fn compile(&mut self, plan: &Plan, peers: &[PeerId], traffic: Traffic) {
        self.traffic = traffic;
        self.steps.clear();
        self.lanes.clear();
        self.ranks = peers.len();
        for lane in &plan.lanes {
            self.lanes.push(self.steps.len());
            for (index, stage) in lane.stages.iter().enumerate() {
                let repeats = stage.repeat != Repeat::Once;
                self.steps.extend(repeats.then_some(Step::BeginPasses { stage: index }));
                let first_step = self.steps.len();
                let mut before = None;
                for round in &stage.rounds {
                    self.add_round(round, before.replace(round), stage.repeat, peers);
                }
                self.steps.extend(repeats.then_some(Step::EndPass { first_step }));
            }
            self.steps.pop_if(|step| matches!(step, Step::EndRound));
            self.steps.push(Step::EndLane);
        }
    }

    /// Sends go first and receives last, so that the local work is done while the messages travel.
    fn add_round(
        &mut self,
        round: &Round,
        before: Option<&Round>,
        repeat: Repeat,
        peers: &[PeerId],
    ) {
        let place = |span| Place::new(span, repeat);
        let traffic =
            RoundTraffic::new(self.traffic, round, before, std::mem::take(&mut self.sources));
        for (index, send) in round.sends.iter().enumerate() {
            let is_same =
                |other: usize| round.sends.get(other).is_some_and(|it| it.span == send.span);
            let sharing = match (is_same(index.wrapping_sub(1)), is_same(index + 1)) {
                (true, _) => Sharing::Again,
                (false, true) => Sharing::First,
                (false, false) => Sharing::Alone,
            };
            self.steps.push(Step::Send {
                sharing,
                pattern: traffic.pattern(send),
                tag: send.tag,
                peer: peers[send.peer],
                from: place(send.span),
            });
        }
        self.sources = traffic.sources;
        for copy in &round.copies {
            self.steps.push(Step::Copy { from: place(copy.from), to: place(copy.to) });
        }
        for recv in &round.recvs {
            self.steps.push(Step::Recv {
                tag: recv.tag,
                peer: peers[recv.peer],
                to: place(recv.span),
            });
        }
        round.reduces.iter().for_each(|reduce| self.add_reduce(reduce, repeat, peers));
        self.steps.push(Step::EndRound);
    }

    fn add_reduce(&mut self, reduce: &Reduce, repeat: Repeat, peers: &[PeerId]) {
        let place = |span| Place::new(span, repeat);
        let (to, first_step) = (place(reduce.output), self.steps.len());
        let fold = |peer: usize, tag, local, peer_is_left| Step::Fold {
            peer_is_left,
            tag,
            later: 0,
            peer: peers[peer],
            local,
            to,
        };
        // A local input among the first two may be the output, so it is used in the first write.
        let (mut so_far, rest) = match reduce.inputs[..] {
            [Input::Local(only)] => {
                self.steps.push(Step::Copy { from: place(only), to });
                (to, 1)
            }
            [Input::Local(first), ..] => (place(first), 1),
            [Input::Peer { peer, tag }, Input::Local(second), ..] => {
                self.steps.push(fold(peer, tag, Some(place(second)), true));
                (to, 2)
            }
            [Input::Peer { peer, tag }, ..] => {
                self.steps.push(fold(peer, tag, None, true));
                (to, 1)
            }
            [] => return,
        };
        for input in &reduce.inputs[rest..] {
            self.steps.push(match *input {
                Input::Local(span) => Step::Combine { left: so_far, right: place(span), to },
                Input::Peer { peer, tag } => fold(peer, tag, Some(so_far), false),
            });
            so_far = to;
        }
        self.steps.extend(reduce.completes.then_some(Step::Divide { data: to }));
        for (count, step) in self.steps[first_step..].iter_mut().rev().enumerate() {
            if let Step::Fold { later, .. } = step {
                *later = count as u32;
            }
        }
    }
}
