//! One lane of a host-driven post.
//!
//! A round describes each send, collects the descriptors of its peers, and submits all their copies
//! at once with one fence behind them. When the fence is reached, it tells the senders. A message
//! that cannot be mapped goes through pinned memory, as ordinary packets. What comes through rings
//! is read after the rest, with one submission and one fence for each chunk.

use ucc_base::Result;
use ucc_proto::endpoint::Completion;

use super::ProgressContext;
use super::receives::Receives;
use super::sends::Sends;
use crate::batch::Batch;
use crate::chunks::Part;
use crate::negotiate::Import;
use crate::resources::{Arena, CallResources};
use crate::round::{Cursor, ResolvedRound};
use crate::stream::FenceValue;
use crate::tasks::TaskTable;

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    Unstarted,
    Matching,
    /// The copies from mapped memory are submitted, and the rest waits for packets.
    Receiving,
    BeforeHostReduction(FenceValue),
    OnDevice(FenceValue),
    /// The next chunk has yet to be staged by all its senders.
    BeforeChunk,
    /// Only messages are left.
    Closing,
    Ended,
}

#[derive(Default)]
pub struct Lane {
    cursor: Cursor,
    phase: Phase,
    round: ResolvedRound,
    sends: Sends,
    receives: Receives,
    batch: Batch,
    /// How many chunks of the round are submitted.
    chunks: usize,
}

impl Lane {
    /// Gives back the mappings, and makes the lane ready for another post.
    pub fn release(&mut self) {
        (self.cursor, self.phase) = Default::default();
        self.receives.release();
        self.sends.rings.abandon();
    }

    pub fn note(&mut self, what: Completion, step: usize, tasks: &TaskTable) {
        match what {
            Completion::Accepted | Completion::Sent | Completion::DataRequested => {
                self.sends.note(what, step, tasks)
            }
            Completion::Matched | Completion::Received | Completion::Replied => {
                self.receives.note(what, step)
            }
        }
    }

    /// Goes on until it must wait, and says whether the lane has ended.
    pub fn advance(&mut self, context: &mut ProgressContext) -> Result<bool> {
        loop {
            context.call.select_arena(Arena::Round(context.lane));
            if !matches!(self.phase, Phase::Unstarted | Phase::Ended) {
                self.sends.advance(context)?;
            }
            let next = match self.phase {
                Phase::Ended => return Ok(true),
                Phase::Matching | Phase::Receiving => self.collect(context)?,
                Phase::BeforeHostReduction(fence) | Phase::OnDevice(fence)
                    if !context.has_reached(fence)? =>
                {
                    None
                }
                Phase::BeforeHostReduction(_) => Some(self.reduce_on_host(context.call)?),
                Phase::OnDevice(_) => Some(self.end_batch(context)?),
                Phase::BeforeChunk => self.read_chunk(context)?,
                Phase::Closing if !self.receives.are_answered() || !self.sends.are_done() => None,
                Phase::Closing | Phase::Unstarted => Some(self.start_round(context)?),
            };
            let Some(next) = next else { return Ok(false) };
            (self.phase, context.moved) = (next, true);
        }
    }

    fn start_round(&mut self, context: &mut ProgressContext) -> Result<Phase> {
        self.sends.rings.finish(context);
        if !self.cursor.advance(&context.call.job, context.lane, &mut self.round) {
            return Ok(Phase::Ended);
        }
        context.call.reset_arena(Arena::Round(context.lane));
        self.chunks = 0;
        self.sends.start(&self.round.sends, context)?;
        self.receives.start(&self.round.recvs, context)?;
        Ok(Phase::Matching)
    }

    /// Imports what has matched or arrived, and submits the round once it can.
    fn collect(&mut self, context: &mut ProgressContext) -> Result<Option<Phase>> {
        let Self { round, receives, batch, .. } = self;
        let (is_matched, is_received) = receives.collect(context)?;
        let is_first = matches!(self.phase, Phase::Matching);
        if !is_matched || !(is_first || is_received) {
            return Ok(None);
        }
        let source = |step| receives.source(step);
        batch.clear();
        if is_first {
            batch.add_copies(round, Part::Whole, &source, context.call)?;
        }
        if is_received {
            receives.add_uploads(batch, context.call)?;
            batch.add_reductions(round, Part::Whole, &source, context.call)?;
        }
        let is_on_host = round.copies.is_empty() && batch.is_empty() && !receives.use_the_device();
        self.submit(context)?;
        Ok(Some(match is_received {
            false => Phase::Receiving,
            true if is_on_host => Phase::Closing,
            true => self.await_batch(context),
        }))
    }

    /// Submits the next chunk of every message that has one, once all of them are staged.
    fn read_chunk(&mut self, context: &mut ProgressContext) -> Result<Option<Phase>> {
        let chunks = context.call.device_chunks();
        if !self.receives.rings_with(self.chunks, chunks).all(|ring| ring.staged() > self.chunks) {
            return Ok(None);
        }
        let (chunk, source) = (chunks.nth(self.chunks), |step| self.receives.source(step));
        context.call.reset_arena(Arena::Chunk(context.lane));
        self.batch.clear();
        self.batch.add_copies(&self.round, chunk, &source, context.call)?;
        self.batch.add_reductions(&self.round, chunk, &source, context.call)?;
        self.submit(context)?;
        self.chunks += 1;
        Ok(Some(self.await_batch(context)))
    }

    fn submit(&self, context: &ProgressContext) -> Result<()> {
        let call = &*context.call;
        let _pinned = Import::pin_all(self.receives.imports(), context.port)?;
        // SAFETY: see `ProgressContext`.
        unsafe { self.batch.submit(call, &call.device.main_stream) }
    }

    fn await_batch(&self, context: &ProgressContext) -> Phase {
        let next =
            if self.batch.needs_host() { Phase::BeforeHostReduction } else { Phase::OnDevice };
        next(context.call.device.streams().main.fence())
    }

    fn reduce_on_host(&mut self, call: &CallResources) -> Result<Phase> {
        // SAFETY: see `ProgressContext`. The fence behind the submission has been reached.
        unsafe {
            self.batch.reduce_on_host(call)?;
            self.batch.submit_results(call, &call.device.main_stream)?;
        }
        Ok(Phase::OnDevice(call.device.streams().main.fence()))
    }

    /// Frees the slots that have been read, or ends the round's reading.
    fn end_batch(&mut self, context: &ProgressContext) -> Result<Phase> {
        let rings = self.receives.rings_with(self.chunks, context.call.device_chunks());
        if rings.inspect(|ring| ring.set_read(self.chunks)).count() > 0 {
            return Ok(Phase::BeforeChunk);
        }
        self.receives.answer(context).map(|()| Phase::Closing)
    }
}
