//! Runs the plans, round by round.

use std::collections::VecDeque;
use std::{fmt, mem};

use super::FaultKind::Deadlock;
use super::memory::{Access, Memory, Region};
use super::structure::Key;
use super::symbols::{RankSet, Run, Symbols};
use super::{Fault, Flaw};
use crate::{Accumulation, BlockTable, Input, Plan, Round, Span, Stage};

/// What a lane has learnt from messages. A finished send teaches nothing: it may be buffered.
#[derive(Clone, Default)]
pub(super) struct History {
    pub heard_from: RankSet,
    pub depth: usize,
}

impl History {
    fn add(&mut self, other: &Self) {
        self.heard_from.add(&other.heard_from);
        self.depth = self.depth.max(other.depth);
    }
}

/// A message whose sender waits.
struct Parcel {
    runs: Vec<Run>,
    history: History,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    lane: usize,
    stage: usize,
    pass: usize,
    round: usize,
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lane, stage, pass, round } = self;
        write!(formatter, "lane {lane}, stage {stage}, pass {pass}, round {round}")
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Entering,
    Receiving,
    Sending,
}

/// One round in one pass.
#[derive(Clone, Copy)]
struct Turn<'a> {
    stage: &'a Stage,
    round: &'a Round,
    table: &'a BlockTable,
    pass: usize,
}

impl Turn<'_> {
    fn region(self, span: Span) -> Option<Region> {
        Some(Region::new(span.area, span.extent(self.table, self.stage.repeat, self.pass)?))
    }

    fn accesses(self, accumulation: Accumulation) -> Vec<Access> {
        let Round { sends, recvs, copies, reduces } = self.round;
        let mut spans: Vec<_> = sends.iter().map(|send| (send.span, false)).collect();
        spans.extend(recvs.iter().map(|recv| (recv.span, true)));
        spans.extend(copies.iter().flat_map(|copy| [(copy.from, false), (copy.to, true)]));
        let overwritable = if accumulation == Accumulation::Pairwise { 2 } else { usize::MAX };
        for reduce in reduces {
            spans.push((reduce.output, true));
            let inputs = reduce.inputs.iter().enumerate();
            spans.extend(inputs.filter_map(|(index, input)| match *input {
                Input::Local(span) if index >= overwritable || span != reduce.output => {
                    Some((span, false))
                }
                _ => None,
            }));
        }
        let access = |(span, writes)| Some(Access { region: self.region(span)?, writes });
        spans.into_iter().filter_map(access).collect()
    }
}

/// One rank and how far it has come.
pub(super) struct Process<'a> {
    plan: &'a Plan,
    table: &'a BlockTable,
    pub memory: Memory,
    /// Of the lanes that have ended.
    pub history: History,
    lane_history: History,
    /// The history that a lane starts with.
    itself: History,
    keys: Vec<Key>,
    mailbox: Vec<Option<Parcel>>,
    cursor: Cursor,
    phase: Phase,
    awaited: Vec<usize>,
    sends_out: usize,
}

impl<'a> Process<'a> {
    /// Word of the ranks in `announces` travels with this one's messages.
    pub fn new(
        plan: &'a Plan,
        table: &'a BlockTable,
        memory: Memory,
        keys: Vec<Key>,
        announces: RankSet,
    ) -> Self {
        let itself = History { heard_from: announces, depth: 0 };
        Self {
            plan,
            table,
            memory,
            history: itself.clone(),
            lane_history: itself.clone(),
            itself,
            mailbox: keys.iter().map(|_| None).collect(),
            keys,
            cursor: Cursor::default(),
            phase: Phase::Entering,
            awaited: Vec::new(),
            sends_out: 0,
        }
    }

    fn slot(&self, key: Key) -> usize {
        self.keys.binary_search(&key).expect("all messages were paired")
    }

    /// The turn at the cursor, after carrying over the end of a pass, stage or lane.
    fn turn(&mut self) -> Option<Turn<'a>> {
        loop {
            let at = self.cursor;
            let Some(stage) = self.plan.lanes.get(at.lane)?.stages.get(at.stage) else {
                self.memory.end_lane();
                self.history.add(&mem::replace(&mut self.lane_history, self.itself.clone()));
                self.cursor = Cursor { lane: at.lane + 1, ..Cursor::default() };
                continue;
            };
            if let Some(round) = stage.rounds.get(at.round) {
                return Some(Turn { stage, round, table: self.table, pass: at.pass });
            }
            self.cursor = match at.pass + 1 < stage.passes(self.table) {
                true => Cursor { pass: at.pass + 1, round: 0, ..at },
                false => Cursor { stage: at.stage + 1, pass: 0, round: 0, ..at },
            };
        }
    }
}

pub(super) struct Machine<'a> {
    pub processes: Vec<Process<'a>>,
    pub symbols: Symbols,
    accumulation: Accumulation,
    /// The ranks that may be able to go on.
    ready: VecDeque<usize>,
}

impl<'a> Machine<'a> {
    pub fn run(
        processes: Vec<Process<'a>>,
        symbols: Symbols,
        accumulation: Accumulation,
    ) -> Result<Self, Fault> {
        let ready = (0..processes.len()).collect();
        let mut machine = Self { ready, processes, symbols, accumulation };
        while let Some(rank) = machine.ready.pop_front() {
            let outcome = machine.advance(rank);
            outcome.map_err(|flaw| flaw.within(machine.processes[rank].cursor).on(rank))?;
        }
        for (rank, process) in machine.processes.iter_mut().enumerate() {
            if process.turn().is_some() {
                let detail = match process.awaited.last().map(|&slot| process.keys[slot]) {
                    Some((peer, tag)) => format!("rank {peer} never sends tag {tag}"),
                    None => format!("{} sends are never taken", process.sends_out),
                };
                return Err(Deadlock.because(detail).within(process.cursor).on(rank));
            }
        }
        Ok(machine)
    }

    fn advance(&mut self, rank: usize) -> Result<(), Flaw> {
        while let Some(turn) = self.processes[rank].turn() {
            if self.processes[rank].phase == Phase::Entering {
                self.enter(rank, turn)?;
            }
            let Process { awaited, mailbox, phase, .. } = &mut self.processes[rank];
            while awaited.pop_if(|slot| mailbox[*slot].is_some()).is_some() {}
            if *phase == Phase::Receiving && awaited.is_empty() {
                self.take_batch(rank, turn)?;
            }
            let process = &mut self.processes[rank];
            if process.phase == Phase::Receiving || process.sends_out > 0 {
                break;
            }
            process.cursor.round += 1;
            process.phase = Phase::Entering;
        }
        Ok(())
    }

    fn enter(&mut self, rank: usize, turn: Turn) -> Result<(), Flaw> {
        let process = &mut self.processes[rank];
        let lanes_follow = process.cursor.lane + 1 < process.plan.lanes.len();
        process.memory.admit(turn.accesses(self.accumulation), lanes_follow)?;
        let arrivals = turn.round.arrivals().filter(|end| turn.region(end.span).is_some());
        process.awaited = arrivals.map(|end| process.slot((end.peer, end.tag))).collect();
        process.phase = Phase::Receiving;

        for send in &turn.round.sends {
            let Some(region) = turn.region(send.span) else { continue };
            let sender = &mut self.processes[rank];
            let mut history = sender.lane_history.clone();
            history.depth += 1;
            let parcel = Parcel { runs: sender.memory.read(&region)?, history };
            sender.sends_out += 1;
            let receiver = &mut self.processes[send.peer];
            let slot = receiver.slot((rank, send.tag));
            receiver.mailbox[slot] = Some(parcel);
            if receiver.awaited.last() == Some(&slot) {
                self.ready.push_back(send.peer);
            }
        }
        Ok(())
    }

    /// Does all of a round but its sends. The steps do not race, so their order is free.
    fn take_batch(&mut self, rank: usize, turn: Turn) -> Result<(), Flaw> {
        for recv in &turn.round.recvs {
            let Some(region) = turn.region(recv.span) else { continue };
            let runs = self.take(rank, (recv.peer, recv.tag));
            self.processes[rank].memory.write(&region, &runs);
        }
        for copy in &turn.round.copies {
            let Some((from, to)) = turn.region(copy.from).zip(turn.region(copy.to)) else {
                continue;
            };
            let memory = &mut self.processes[rank].memory;
            memory.write(&to, &memory.read(&from)?);
        }
        for reduce in &turn.round.reduces {
            let Some(output) = turn.region(reduce.output) else { continue };
            let mut sum = None;
            for (&input, &weight) in reduce.inputs.iter().zip(&reduce.weights) {
                let mut operand = self.operand(rank, turn, input)?;
                self.symbols.weigh(&mut operand, weight)?;
                sum = Some(match sum {
                    Some(sum) => self.symbols.fold(sum, operand)?,
                    None => operand,
                });
            }
            self.processes[rank].memory.write(&output, &sum.unwrap_or_default());
        }
        self.processes[rank].phase = Phase::Sending;
        Ok(())
    }

    fn operand(&mut self, rank: usize, turn: Turn, input: Input) -> Result<Vec<Run>, Flaw> {
        match input {
            Input::Peer { peer, tag } => Ok(self.take(rank, (peer, tag))),
            Input::Local(span) => {
                let region = turn.region(span).expect("an input is as long as its output");
                self.processes[rank].memory.read(&region)
            }
        }
    }

    fn take(&mut self, rank: usize, key: Key) -> Vec<Run> {
        let receiver = &mut self.processes[rank];
        let slot = receiver.slot(key);
        let parcel = receiver.mailbox[slot].take().expect("the batch waited for its senders");
        receiver.lane_history.add(&parcel.history);
        let sender = &mut self.processes[key.0];
        sender.sends_out -= 1;
        if sender.sends_out == 0 {
            self.ready.push_back(key.0);
        }
        parcel.runs
    }
}
