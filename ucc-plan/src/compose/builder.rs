//! Writes a plan step by step.

use std::mem;

use crate::{
    Accumulation, Area, Extent, Input, Lane, Length, LocalCopy, Message, Plan, Reduce, Repeat,
    Round, Span, Stage,
};

const SCRATCH_ALIGNMENT: usize = 64;
const LANE_SHIFT: u32 = 24;

/// An input of a reduction, before it has a tag.
#[derive(Clone, Copy, Debug)]
pub enum Term {
    /// Bytes of this rank.
    Local(Span),
    /// The next message from this team rank.
    Peer(usize),
}

/// How a long vector is cut into fragments.
#[derive(Clone, Copy, Debug)]
pub struct Pipeline {
    /// The size of a fragment.
    pub fragment_bytes: usize,
    /// How many lanes take fragments in turn.
    pub depth: usize,
}

/// Writes one rank's plan.
///
/// Within a lane, a rank's `k`th send to a peer meets that peer's `k`th receive from it. Lanes
/// meet the lane of the same number, so all ranks open the same lanes, even those they leave empty.
#[derive(Debug, Default)]
pub struct Builder {
    element_bytes: usize,
    pub(crate) accumulation: Accumulation,
    plan: Plan,
    lane_number: u32,
    stages: Vec<Stage>,
    repeat: Repeat,
    rounds: Vec<Round>,
    round: Round,
    /// Whether some span of the open stage may be longer than its window.
    exceeds_window: bool,
    sent: Vec<u32>,
    received: Vec<u32>,
    scratch_top: usize,
}

impl Builder {
    /// An empty plan for a rank of a team of `team_size`.
    pub fn new(team_size: usize, element_bytes: usize) -> Self {
        let (sent, received) = (vec![0; team_size], vec![0; team_size]);
        Self { element_bytes, sent, received, ..Self::default() }
    }

    /// The size of an element, which no span may cut.
    pub fn element_bytes(&self) -> usize {
        self.element_bytes
    }

    /// Opens a round, which starts when the steps so far are done.
    pub fn round(&mut self) -> &mut Self {
        let Round { sends, recvs, copies, reduces } = &self.round;
        if sends.len() + recvs.len() + copies.len() + reduces.len() > 0 {
            self.rounds.push(mem::take(&mut self.round));
        }
        self
    }

    /// Sends each span to `peer` as a message of its own.
    pub fn send(&mut self, peer: usize, spans: impl IntoIterator<Item = Span>) -> &mut Self {
        for span in spans {
            self.measure(span);
            let tag = next_tag(self.lane_number, &mut self.sent[peer]);
            self.round.sends.push(Message { peer, tag, span });
        }
        self
    }

    /// Sends each span to all `peers` in a row, which lets shared memory write it once.
    pub fn multicast(
        &mut self,
        peers: impl Iterator<Item = usize> + Clone,
        spans: impl IntoIterator<Item = Span>,
    ) -> &mut Self {
        for span in spans {
            for peer in peers.clone() {
                self.send(peer, [span]);
            }
        }
        self
    }

    /// Receives a message from `peer` into each span.
    pub fn recv(&mut self, peer: usize, spans: impl IntoIterator<Item = Span>) -> &mut Self {
        for span in spans {
            self.measure(span);
            let tag = next_tag(self.lane_number, &mut self.received[peer]);
            self.round.recvs.push(Message { peer, tag, span });
        }
        self
    }

    /// Copies within this rank, unless the bytes are in their place already.
    pub fn copy(&mut self, from: Span, to: Span) -> &mut Self {
        if from == to || to.length == Length::Bytes(0) {
            return self;
        }
        self.measure(to);
        if !matches!(self.repeat, Repeat::Windowed { .. })
            && let Some(last) = self.round.copies.last_mut()
            && let Some(from) = last.from.joined(from)
            && let Some(to) = last.to.joined(to)
        {
            *last = LocalCopy { from, to };
        } else {
            self.round.copies.push(LocalCopy { from, to });
        }
        self
    }

    /// Folds `terms` in order. Each comes with its weight: how many ranks' contributions it holds.
    pub fn reduce(
        &mut self,
        terms: impl IntoIterator<Item = (Term, usize)>,
        output: Span,
    ) -> &mut Self {
        let tagged = terms.into_iter().map(|(term, weight)| match term {
            Term::Local(span) => (Input::Local(span), weight),
            Term::Peer(peer) => {
                let tag = next_tag(self.lane_number, &mut self.received[peer]);
                (Input::Peer { peer, tag }, weight)
            }
        });
        let (inputs, weights): (Vec<_>, _) = tagged.unzip();
        if let [Input::Local(only)] = inputs[..] {
            return self.copy(only, output);
        }
        self.measure(output);
        self.round.reduces.push(Reduce { inputs, weights, output });
        self
    }

    /// Folds what `peers` send into this rank's `own` bytes, which `output` may overwrite. Each
    /// comes with its weight.
    pub fn accumulate(
        &mut self,
        (own, weight): (Span, usize),
        peers: impl IntoIterator<Item = (usize, usize)>,
        output: Span,
    ) -> &mut Self {
        let peers = peers.into_iter().map(|(peer, weight)| (Term::Peer(peer), weight));
        self.reduce([(Term::Local(own), weight)].into_iter().chain(peers), output)
    }

    /// Lends `bytes` of scratch until the end of the enclosing repeat or lane.
    pub fn scratch(&mut self, bytes: usize) -> Span {
        let offset = self.scratch_top.next_multiple_of(SCRATCH_ALIGNMENT);
        self.scratch_top = offset + bytes;
        self.plan.scratch_bytes = self.plan.scratch_bytes.max(self.scratch_top);
        Span::fixed(Area::Scratch, offset, bytes)
    }

    /// Lends scratch as long as `like`. In a windowed stage that takes one window.
    ///
    /// # Panics
    /// If `like` is a block of a vector call and the stage has no window.
    pub fn scratch_for(&mut self, like: Span) -> Span {
        let bytes = like.longest_pass(self.repeat).expect("a vector call's block needs a window");
        Span { length: like.length, ..self.scratch(bytes) }
    }

    /// Repeats `body` for each window of its spans. Spans that overlap must be equal.
    pub fn windowed(&mut self, window_bytes: usize, body: impl FnOnce(&mut Self)) {
        self.repeated(Repeat::Windowed { bytes: self.whole_elements(window_bytes) }, body);
    }

    /// Repeats `body` for each fragment of `total_bytes`, in this lane and new ones.
    pub fn pipelined(
        &mut self,
        total_bytes: usize,
        pipeline: Pipeline,
        mut body: impl FnMut(&mut Self, Extent),
    ) {
        let bytes = self.whole_elements(pipeline.fragment_bytes);
        if total_bytes <= bytes {
            return body(self, Extent { offset: 0, bytes: total_bytes });
        }
        let (full, rest) = (total_bytes / bytes, total_bytes % bytes);
        let lanes = pipeline.depth.clamp(1, total_bytes.div_ceil(bytes));
        for lane in 0..lanes {
            if lane > 0 {
                self.lane();
            }
            if lane < full {
                let times = (full - lane).div_ceil(lanes);
                let first = Extent { offset: lane * bytes, bytes };
                let repeat = Repeat::Shifted { times, bytes: lanes * bytes };
                self.repeated(repeat, |plan| body(plan, first));
            }
            if rest > 0 && lane == full % lanes {
                body(self, Extent { offset: full * bytes, bytes: rest });
            }
        }
    }

    /// Opens a lane, which runs beside those so far.
    pub fn lane(&mut self) -> &mut Self {
        self.close_lane();
        self.lane_number += 1;
        assert!(self.lane_number >> (u32::BITS - LANE_SHIFT) == 0, "too many lanes for a tag");
        self.sent.fill(0);
        self.received.fill(0);
        self.scratch_top = self.plan.scratch_bytes;
        self
    }

    /// The plan, without empty rounds, stages and lanes.
    pub fn finish(mut self) -> Plan {
        self.close_lane();
        self.plan
    }

    fn repeated(&mut self, repeat: Repeat, body: impl FnOnce(&mut Self)) {
        assert_eq!(self.repeat, Repeat::Once, "repeats do not nest");
        self.close_stage();
        let scratch_top = self.scratch_top;
        self.repeat = repeat;
        body(self);
        self.close_stage();
        self.scratch_top = scratch_top;
    }

    fn close_stage(&mut self) {
        self.round();
        let exceeds_window = mem::take(&mut self.exceeds_window);
        let repeat = match mem::replace(&mut self.repeat, Repeat::Once) {
            Repeat::Shifted { times: 1, .. } => Repeat::Once,
            Repeat::Windowed { .. } if !exceeds_window => Repeat::Once,
            repeat => repeat,
        };
        let rounds = mem::take(&mut self.rounds);
        match self.stages.last_mut() {
            _ if rounds.is_empty() => {}
            Some(last) if (last.repeat, repeat) == (Repeat::Once, Repeat::Once) => {
                last.rounds.extend(rounds);
            }
            _ => self.stages.push(Stage { rounds, repeat }),
        }
    }

    fn close_lane(&mut self) {
        self.close_stage();
        if !self.stages.is_empty() {
            self.plan.lanes.push(Lane { stages: mem::take(&mut self.stages) });
        }
    }

    fn measure(&mut self, span: Span) {
        if let Repeat::Windowed { bytes: window } = self.repeat {
            self.exceeds_window |= !matches!(span.length, Length::Bytes(bytes) if bytes <= window);
        }
    }

    fn whole_elements(&self, bytes: usize) -> usize {
        (bytes / self.element_bytes).max(1) * self.element_bytes
    }
}

fn next_tag(lane: u32, messages: &mut u32) -> u32 {
    assert!(*messages >> LANE_SHIFT == 0, "too many messages to one peer for a tag");
    *messages += 1;
    lane << LANE_SHIFT | (*messages - 1)
}
