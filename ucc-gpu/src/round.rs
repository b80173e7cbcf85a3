//! Walks a plan, and gives each pass of each round with addresses for its spans.

use std::ops::Range;

use ucc_core::accelerator::DeviceJob;
use ucc_plan::{Input, Repeat, Round, Span};
use ucc_proto::endpoint::{Envelope, Key};
use ucc_proto::transport::PeerId;

/// This rank's end of a message.
#[derive(Clone, Copy)]
pub struct Message {
    pub rank: usize,
    pub peer: PeerId,
    pub envelope: Envelope,
    /// The bytes to send, or where they are received. An input of a reduction has no address.
    pub address: Option<usize>,
    pub bytes: usize,
}

impl Message {
    pub fn new(job: &DeviceJob, rank: usize, tag: u32, whole_bytes: usize) -> Self {
        let Envelope { key, signature } = job.envelope;
        let envelope =
            Envelope { key: Key { tag, ..key }, signature: signature.for_message(whole_bytes) };
        Self { rank, peer: job.members.peers[rank], envelope, address: None, bytes: 0 }
    }

    /// The address and the size of a send.
    pub fn span(&self) -> (usize, usize) {
        (self.address.unwrap_or(0), self.bytes)
    }
}

#[derive(Clone, Copy)]
pub struct CopyStep {
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
}

#[derive(Clone)]
pub struct ReduceStep {
    pub output: usize,
    pub bytes: usize,
    /// A part of [`ResolvedRound::operands`], and of their weights.
    pub operands: Range<usize>,
}

#[derive(Clone, Copy)]
pub enum Operand {
    Local(usize),
    /// An index into [`ResolvedRound::recvs`].
    Received(usize),
}

/// Copies and reductions of no bytes are left out. Empty messages are kept, since they synchronise.
#[derive(Default)]
pub struct ResolvedRound {
    pub sends: Vec<Message>,
    pub recvs: Vec<Message>,
    pub copies: Vec<CopyStep>,
    pub reduces: Vec<ReduceStep>,
    pub operands: Vec<Operand>,
    pub weights: Vec<usize>,
}

impl ResolvedRound {
    fn resolve(&mut self, job: &DeviceJob, round: &Round, repeat: Repeat, pass: usize) {
        let locate = |span: &Span| {
            let extent = span.extent(&job.blocks, repeat, pass)?;
            Some((job.bases[span.area as usize].wrapping_add(extent.offset), extent.bytes))
        };
        let message =
            |rank, tag, span: &Span| Message::new(job, rank, tag, span.whole_bytes(&job.blocks));
        let in_buffer = |it: &ucc_plan::Message| {
            let (address, bytes) = locate(&it.span)?;
            Some(Message { address: Some(address), bytes, ..message(it.peer, it.tag, &it.span) })
        };
        let Self { sends, recvs, copies, reduces, operands, weights } = self;
        sends.clear();
        recvs.clear();
        copies.clear();
        reduces.clear();
        operands.clear();
        weights.clear();

        sends.extend(round.sends.iter().filter_map(in_buffer));
        recvs.extend(round.recvs.iter().filter_map(in_buffer));
        copies.extend(round.copies.iter().filter_map(|copy| {
            let ((from, _), (to, bytes)) = (locate(&copy.from)?, locate(&copy.to)?);
            (bytes > 0 && from != to).then_some(CopyStep { from, to, bytes })
        }));
        for reduce in &round.reduces {
            let Some((output, bytes)) = locate(&reduce.output) else { continue };
            let first = operands.len();
            operands.extend(reduce.inputs.iter().filter_map(|input| match *input {
                Input::Local(span) => Some(Operand::Local(locate(&span)?.0)),
                Input::Peer { peer, tag } => {
                    recvs.push(Message { bytes, ..message(peer, tag, &reduce.output) });
                    Some(Operand::Received(recvs.len() - 1))
                }
            }));
            weights.extend(&reduce.weights);
            if bytes > 0 {
                let operands = first..operands.len();
                reduces.push(ReduceStep { output, bytes, operands });
            }
        }
    }

    /// The address and the size of all of this rank's memory that the round uses.
    pub fn spans(&self) -> impl Iterator<Item = (usize, usize)> {
        let messages = self.sends.iter().chain(&self.recvs);
        let messages = messages.filter_map(|it| Some((it.address?, it.bytes)));
        let copies = self.copies.iter().flat_map(|it| [(it.from, it.bytes), (it.to, it.bytes)]);
        let reduces = self.reduces.iter().flat_map(|reduce| {
            let inputs = self.operands[reduce.operands.clone()].iter().filter_map(|it| match it {
                Operand::Local(address) => Some(*address),
                Operand::Received(_) => None,
            });
            inputs.chain([reduce.output]).map(|address| (address, reduce.bytes))
        });
        messages.chain(copies).chain(reduces).filter(|span| span.1 > 0)
    }
}

/// The next round of a lane.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    stage: usize,
    pass: usize,
    passes: usize,
    round: usize,
}

impl Cursor {
    /// Resolves that round `into`, and moves on. Returns `false` at the lane's end.
    pub fn advance(&mut self, job: &DeviceJob, lane: usize, into: &mut ResolvedRound) -> bool {
        let Some(stage) = job.plan.plan.lanes[lane].stages.get(self.stage) else { return false };
        if (self.pass, self.round) == (0, 0) {
            self.passes = stage.passes(&job.blocks);
        }
        into.resolve(job, &stage.rounds[self.round], stage.repeat, self.pass);
        self.round = (self.round + 1) % stage.rounds.len();
        self.pass += usize::from(self.round == 0);
        if self.round == 0 && self.pass >= self.passes {
            (self.stage, self.pass) = (self.stage + 1, 0);
        }
        true
    }
}

/// All rounds of a call, lane after lane. The verifier checks that lanes can run in that order.
pub fn unroll(job: &DeviceJob) -> Vec<ResolvedRound> {
    let mut rounds = Vec::new();
    for lane in 0..job.plan.plan.lanes.len() {
        let (mut cursor, mut round) = (Cursor::default(), ResolvedRound::default());
        while cursor.advance(job, lane, &mut round) {
            rounds.push(std::mem::take(&mut round));
        }
    }
    rounds
}
