//! The meeting on the host before a call first goes on a stream: each sender describes its
//! message, and its receiver answers whether it will read it in place.

use super::super::steps::End;
use super::super::{STREAM_LANE, token};
use crate::device::DeviceId;
use crate::endpoint::{Completion, Envelope, Key, Kind};
use crate::engine::numbering::TRANSFER_CALL;
use crate::engine::{Engine, OperationId};
use crate::roster::Roster;
use crate::{Context, Error, ErrorKind, Result};

/// No plan has so many messages.
const GREETING_TAG: u32 = u32::MAX;

/// What the protocol has reported of a rendezvous.
#[derive(Default)]
pub(in super::super) struct Tally {
    unmatched: usize,
    /// Answers that have yet to come, or to leave.
    unanswered: usize,
    /// For each send, whether its receiver reads it in place.
    is_taken: Vec<bool>,
}

impl Tally {
    pub fn note(&mut self, event: Completion, step: usize) {
        match event {
            Completion::Matched => self.unmatched -= 1,
            _ => self.unanswered -= 1,
        }
        if event == Completion::Accepted {
            self.is_taken[step] = true;
        }
    }
}

/// The operation runs while this is open, so timeouts and lost peers end its waits.
pub(super) struct Rendezvous<'a> {
    context: &'a Context,
    id: OperationId,
    is_capture: bool,
    is_open: bool,
    /// The protocol points at them until they are answered.
    descriptions: Vec<u8>,
}

impl<'a> Rendezvous<'a> {
    pub fn open(context: &'a Context, id: OperationId, is_capture: bool) -> Result<Self> {
        let mut engine = context.shared().lock();
        engine.begin(id)?;
        engine.operation_mut(id).device_state().program = None;
        Ok(Self { context, id, is_capture, is_open: true, descriptions: Vec::new() })
    }

    /// Describes each send, and returns the description of each arrival.
    pub fn swap<T: bytemuck::Pod>(
        &mut self,
        roster: &Roster,
        sends: &[End],
        descriptions: &[T],
        arrivals: &[End],
    ) -> Result<Vec<T>> {
        self.descriptions = bytemuck::cast_slice(descriptions).to_vec();
        let (id, mut engine) = (self.id, self.context.shared().lock());
        self.check(&engine)?;
        engine.operation_mut(id).device_state().tally = Tally {
            unmatched: arrivals.len(),
            unanswered: sends.len() + arrivals.len(),
            is_taken: vec![false; sends.len()],
        };
        // So ranks that post in different ways get an error.
        let mark = |end: &End| Envelope {
            signature: end.envelope.signature.on_stream(self.is_capture),
            ..end.envelope
        };
        for (step, (end, description)) in
            sends.iter().zip(self.descriptions.chunks(size_of::<T>())).enumerate()
        {
            let (to, owner) = (roster.peers[end.rank], token(id, STREAM_LANE, step));
            // SAFETY: the descriptions are kept until all are answered, or the team has failed.
            unsafe {
                engine.endpoint.send_descriptor(
                    to,
                    (mark(end), end.bytes),
                    description,
                    true,
                    owner,
                )
            };
        }
        let owner = |step| token(id, STREAM_LANE, step);
        for (step, end) in arrivals.iter().enumerate() {
            engine.endpoint.mprobe(roster.peers[end.rank], mark(end), end.bytes, owner(step));
        }
        drop(engine);
        self.wait(|tally| tally.unmatched == 0)?;

        let engine = self.context.shared().lock();
        self.check(&engine)?;
        let described = arrivals.iter().enumerate().map(|(step, end)| {
            let description = engine.endpoint.descriptor(roster.peers[end.rank], owner(step));
            bytemuck::try_pod_read_unaligned(description).map_err(|_| {
                let message = format!("rank {} described a message in an unknown form", end.rank);
                Error::at_rank(ErrorKind::Mismatch, end.rank, message)
            })
        });
        described.collect()
    }

    /// Says of each arrival whether it is read in place, and returns the same for each send.
    pub fn answer(
        &mut self,
        roster: &Roster,
        arrivals: &[End],
        is_taken: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let mut engine = self.context.shared().lock();
        self.check(&engine)?;
        for (step, end) in arrivals.iter().enumerate() {
            let answer = if is_taken(step) { Kind::Fin } else { Kind::Cts };
            let owner = token(self.id, STREAM_LANE, step);
            engine.endpoint.mreply(roster.peers[end.rank], answer, owner);
        }
        drop(engine);
        self.wait(|tally| tally.unanswered == 0)?;
        let mut engine = self.context.shared().lock();
        Ok(std::mem::take(&mut engine.operation_mut(self.id).device_state().tally.is_taken))
    }

    /// Whether two ranks of a collective share a device context. All ranks get the same answer.
    pub fn finds_shared_context(&mut self, roster: &Roster, device: DeviceId) -> Result<bool> {
        let has_twins = |mut names: Vec<(u64, u64)>| {
            names.sort_unstable();
            names.windows(2).any(|pair| pair[0] == pair[1])
        };
        let envelope = {
            let engine = self.context.shared().lock();
            let job = &engine.operation(self.id).job;
            Envelope {
                key: Key { team: job.team_id, call: job.call, tag: GREETING_TAG },
                signature: job.signature,
            }
        };
        let processes = roster.processes.iter().copied();
        if envelope.key.call == TRANSFER_CALL
            || !has_twins(processes.clone().map(|it| (it, 0)).collect())
        {
            return Ok(false);
        }
        let all: Vec<End> = (0..roster.peers.len())
            .map(|rank| End { rank, envelope, address: None, bytes: 0 })
            .collect();
        let contexts = self.swap(roster, &all, &vec![device.0 as u64; all.len()], &all);
        let contexts = contexts.map_err(|error| self.fail(&error))?;
        self.answer(roster, &all, |_| true)?;
        Ok(has_twins(processes.zip(contexts).collect()))
    }

    fn wait(&self, is_over: impl Fn(&Tally) -> bool) -> Result<()> {
        let shared = self.context.shared();
        loop {
            let mut engine = shared.lock();
            let idle_polls = engine.poll();
            self.check(&engine)?;
            if is_over(&engine.operation_mut(self.id).device_state().tally) {
                return Ok(());
            }
            drop(engine);
            if idle_polls >= shared.pace.spins() {
                shared.pace.pause(idle_polls, || crate::pace::Rest::Sleep);
            }
        }
    }

    /// The operation ends early only by an error.
    fn check(&self, engine: &Engine) -> Result<()> {
        engine.outcome(self.id).unwrap_or(Ok(()))
    }

    /// Fails the team, whose other ranks may be counting on this one, and returns its error.
    pub fn fail(&mut self, cause: &Error) -> Error {
        self.is_open = false;
        self.context.shared().lock().device_failure(self.id, cause)
    }

    pub fn close(mut self) -> Result<()> {
        self.is_open = false;
        let mut engine = self.context.shared().lock();
        self.check(&engine)?;
        engine.finish(self.id, Ok(()));
        Ok(())
    }
}

impl Drop for Rendezvous<'_> {
    /// Another request's callback may panic in the middle of a wait.
    fn drop(&mut self) {
        if self.is_open {
            self.fail(&Error::new(ErrorKind::Aborted, "it was interrupted"));
        }
    }
}

/// Their replays could share one queue of the device, where each would wait for the one behind it.
pub(super) fn capture_refusal() -> Error {
    let message = "a call cannot be captured in a graph while two of its ranks share a GPU context";
    Error::new(ErrorKind::NotSupported, message)
}
