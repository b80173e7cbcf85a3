//! One lane of a plain post on device memory.
//!
//! A round offers each send, collects the offers of its peers, and submits all their copies at once
//! with one marker behind them. When the marker is reached it answers "done". A message that cannot
//! be mapped goes through pinned memory in chunks, as ordinary packets. What comes in
//! pieces is read after the rest, with one submission and one marker for each piece.

use std::sync::atomic::Ordering::SeqCst;

use super::Run;
use super::arrivals::Arrivals;
use super::feeds::{READ, STAGED};
use super::sends::Sends;
use super::turn::{Result, Turn};
use crate::endpoint::Completion;
use crate::engine::device::pieces::Part;
use crate::engine::device::queue::Mark;
use crate::engine::device::station::ENQUEUING;
use crate::engine::device::steps::Steps;
use crate::engine::device::supplies::Arena;
use crate::engine::device::words::Words;
use crate::engine::device::work::Work;
use crate::engine::operation::Cursor;

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    Unstarted,
    Matching,
    /// The copies from mapped memory are submitted, and the rest waits for packets.
    Landing,
    BeforeHost(Mark),
    Working(Mark),
    /// The next piece has yet to be staged by all its senders.
    BeforePiece,
    /// Only messages are left.
    Closing,
    Ended,
}

#[derive(Default)]
pub(super) struct LaneRun {
    cursor: Cursor,
    phase: Phase,
    steps: Steps,
    sends: Sends,
    arrivals: Arrivals,
    work: Work,
    arena: Arena,
    /// How many pieces of the round are submitted.
    pieces: usize,
    piece_arena: Arena,
}

impl LaneRun {
    pub fn restart(&mut self) {
        (self.cursor, self.phase) = (Cursor::default(), Phase::Unstarted);
    }

    /// Gives back the mappings and the borrowed memory.
    pub fn let_go(&mut self) {
        self.arrivals.let_go();
        self.arena.clear();
        self.piece_arena.clear();
        self.sends.feeds.abandon();
    }

    pub fn note(&mut self, event: Completion, step: usize) {
        match event {
            Completion::Accepted | Completion::Sent | Completion::DataRequested => {
                self.sends.note(event, step)
            }
            Completion::Matched | Completion::Received | Completion::Replied => {
                self.arrivals.note(event, step)
            }
        }
    }

    /// Goes on until it must wait, and says whether the lane has ended.
    pub fn advance(&mut self, turn: &mut Turn) -> Result<bool> {
        let (stages, blocks) = (&turn.job.planned.plan.lanes[turn.lane as usize], &turn.job.blocks);
        loop {
            if !matches!(self.phase, Phase::Unstarted | Phase::Ended) {
                self.sends.serve(&self.steps.sends, &mut self.arena, turn)?;
            }
            let next = match self.phase {
                Phase::Ended => return Ok(true),
                Phase::Unstarted => {
                    let has_round = self.cursor.enter_stage(stages, blocks);
                    Some(self.start_round(has_round, turn)?)
                }
                Phase::Matching | Phase::Landing => self.collect(turn)?,
                Phase::BeforeHost(mark) => {
                    turn.has_reached(mark)?.then(|| self.fold_on_host(turn)).transpose()?
                }
                Phase::Working(mark) => {
                    turn.has_reached(mark)?.then(|| self.end_work(turn)).transpose()?
                }
                Phase::BeforePiece => self.read_piece(turn)?,
                Phase::Closing if !self.arrivals.are_answered() || !self.sends.are_done() => None,
                Phase::Closing => {
                    self.sends.feeds.finish(turn);
                    let has_round = self.cursor.next_round(stages, blocks);
                    Some(self.start_round(has_round, turn)?)
                }
            };
            let Some(next) = next else { return Ok(false) };
            (self.phase, turn.moved) = (next, true);
        }
    }

    fn start_round(&mut self, has_round: bool, turn: &mut Turn) -> Result<Phase> {
        if !has_round {
            return Ok(Phase::Ended);
        }
        let Cursor { stage, pass, round, .. } = self.cursor;
        let stage = &turn.job.planned.plan.lanes[turn.lane as usize].stages[stage];
        self.steps.resolve(turn.job, &stage.rounds[round], stage.repeat, pass);
        self.arena.reset();
        self.pieces = 0;
        self.sends.start(&self.steps.sends, &mut self.arena, turn)?;
        self.arrivals.start(&self.steps.arrivals, turn)?;
        Ok(Phase::Matching)
    }

    /// Takes up what has matched or landed, and submits the round once it can.
    fn collect(&mut self, turn: &mut Turn) -> Result<Option<Phase>> {
        let Self { steps, arrivals, work, arena, .. } = self;
        let (is_matched, is_landed) = arrivals.collect(arena, turn)?;
        let is_first = matches!(self.phase, Phase::Matching);
        if !is_matched || !(is_first || is_landed) {
            return Ok(None);
        }
        let (arithmetic, arrived) = (turn.arithmetic(), |step| arrivals.arrived(step));
        let Run { supplies, flow, .. } = &mut *turn.run;
        work.clear();
        if is_first {
            work.add_reads(steps, arrived, Part::Whole, *flow, supplies)?;
            work.add_copies(steps, *flow, supplies, arena)?;
        }
        if is_landed {
            arrivals.add_uploads(work, supplies)?;
            work.add_folds(steps, arrived, Part::Whole, arithmetic, supplies, arena)?;
        }
        let is_on_host = steps.copies.is_empty() && work.is_empty() && !arrivals.use_the_device();
        self.submit(turn)?;
        Ok(Some(match is_landed {
            false => Phase::Landing,
            true if is_on_host => Phase::Closing,
            true => self.await_work(turn),
        }))
    }

    /// Submits the next piece of every arrival that has one, once all of them are staged.
    fn read_piece(&mut self, turn: &mut Turn) -> Result<Option<Phase>> {
        let (pieces, arithmetic) = (turn.pieces(), turn.arithmetic());
        let is_staged = |words: &Words| words.get(STAGED).load(SeqCst) as usize > self.pieces;
        if !self.arrivals.longer_than(self.pieces, pieces).all(is_staged) {
            return Ok(None);
        }
        let (Run { supplies, flow, .. }, part) = (&mut *turn.run, pieces.nth(self.pieces));
        let (arrived, arena) = (|step| self.arrivals.arrived(step), &mut self.piece_arena);
        arena.reset();
        self.work.clear();
        self.work.add_reads(&self.steps, arrived, part, *flow, supplies)?;
        self.work.add_folds(&self.steps, arrived, part, arithmetic, supplies, arena)?;
        self.submit(turn)?;
        self.pieces += 1;
        Ok(Some(self.await_work(turn)))
    }

    fn submit(&self, turn: &Turn) -> Result<()> {
        let station = &turn.run.supplies.station;
        let _enqueuing = ENQUEUING.read();
        self.arrivals.check_leases()?;
        // SAFETY: see `Turn`.
        unsafe {
            self.work.submit(&*station.device, &station.main_stream, turn.job.reducer.as_ref())
        }?;
        Ok(())
    }

    fn await_work(&self, turn: &Turn) -> Phase {
        let mark = turn.run.supplies.station.queues.lock().main.mark();
        if self.work.needs_host() { Phase::BeforeHost(mark) } else { Phase::Working(mark) }
    }

    fn fold_on_host(&mut self, turn: &Turn) -> Result<Phase> {
        let reducer =
            turn.job.reducer.as_ref().expect("only a reducing collective has reduce steps");
        let station = &turn.run.supplies.station;
        // SAFETY: see `Turn`. The mark behind the submission has been reached.
        unsafe { self.work.fold_on_host(reducer) }?;
        // SAFETY: see `Turn`.
        unsafe { self.work.submit_results(&*station.device, &station.main_stream) }?;
        Ok(Phase::Working(station.queues.lock().main.mark()))
    }

    /// Frees the slots that have been read, or ends the round's reading.
    fn end_work(&mut self, turn: &Turn) -> Result<Phase> {
        let mut has_more = false;
        for words in self.arrivals.longer_than(self.pieces, turn.pieces()) {
            words.get(READ).store(self.pieces as u32, SeqCst);
            has_more = true;
        }
        if has_more {
            Ok(Phase::BeforePiece)
        } else {
            self.arrivals.answer(turn).map(|()| Phase::Closing)
        }
    }
}
