//! One pass of one round, with addresses for spans.

use std::ops::Range;

use ucc_plan::{Input, Message, Repeat, Round};

use crate::endpoint::Envelope;
use crate::engine::operation::Job;

/// This rank's end of a message.
#[derive(Clone, Copy)]
pub(super) struct End {
    pub rank: usize,
    pub envelope: Envelope,
    /// The bytes to send or their place on arrival. An input of a reduction has none.
    pub address: Option<usize>,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
pub(super) struct CopyStep {
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
}

#[derive(Clone)]
pub(super) struct FoldStep {
    pub output: usize,
    pub bytes: usize,
    pub completes: bool,
    /// A part of [`Steps::operands`].
    pub operands: Range<usize>,
}

#[derive(Clone, Copy)]
pub(super) enum Operand {
    Local(usize),
    /// An index into [`Steps::arrivals`].
    Arrival(usize),
}

/// Copies and reductions of no bytes are left out. Messages of none are kept, since they order.
#[derive(Default)]
pub(super) struct Steps {
    pub sends: Vec<End>,
    pub arrivals: Vec<End>,
    pub copies: Vec<CopyStep>,
    pub folds: Vec<FoldStep>,
    pub operands: Vec<Operand>,
}

impl Steps {
    pub fn resolve(&mut self, job: &Job, round: &Round, repeat: Repeat, pass: usize) {
        let locate =
            |span| job.locate(span, repeat, pass).map(|(data, bytes)| (data as usize, bytes));
        let end = |message: &Message| {
            let (data, bytes) = job.locate(&message.span, repeat, pass)?;
            let envelope = job.envelope(message.tag, &message.span);
            Some(End { rank: message.peer, envelope, address: Some(data as usize), bytes })
        };
        let Self { sends, arrivals, copies, folds, operands } = self;
        sends.clear();
        arrivals.clear();
        copies.clear();
        folds.clear();
        operands.clear();

        sends.extend(round.sends.iter().filter_map(end));
        arrivals.extend(round.recvs.iter().filter_map(end));
        for copy in &round.copies {
            if let Some(((from, _), (to, bytes))) = locate(&copy.from).zip(locate(&copy.to))
                && bytes > 0
                && from != to
            {
                copies.push(CopyStep { from, to, bytes });
            }
        }
        for reduce in &round.reduces {
            let Some((output, bytes)) = locate(&reduce.output) else { continue };
            let first = operands.len();
            for input in &reduce.inputs {
                match input {
                    Input::Local(span) => {
                        operands.extend(locate(span).map(|at| Operand::Local(at.0)))
                    }
                    &Input::Peer { peer, tag } => {
                        operands.push(Operand::Arrival(arrivals.len()));
                        let envelope = job.envelope(tag, &reduce.output);
                        arrivals.push(End { rank: peer, envelope, address: None, bytes });
                    }
                }
            }
            if bytes > 0 {
                let operands = first..operands.len();
                folds.push(FoldStep { output, bytes, completes: reduce.completes, operands });
            }
        }
    }
}
