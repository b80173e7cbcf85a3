//! The messages that one round of a host-driven post receives, and how each comes.

use ucc_base::Result;
use ucc_core::Direction;
use ucc_proto::endpoint::{self, Completion, Sink};

use super::ProgressContext;
use super::rings::RingCounts;
use crate::batch::{Batch, Source};
use crate::chunks::DeviceChunks;
use crate::hal::{CopyOp, Flow, Space};
use crate::negotiate::{BufferDescriptor, Import};
use crate::resources::{CallResources, Kind, Location};
use crate::round::Message;

enum State {
    Unmatched,
    Matched,
    /// It is read in place, or from a ring.
    Mapped(Import, Option<RingCounts>),
    /// It comes through the endpoint. `uploaded` of its bytes need no further copy.
    Staged {
        at: Location,
        uploaded: usize,
        is_whole: bool,
    },
}

#[derive(Default)]
pub struct Receives {
    all: Vec<(Message, State)>,
    /// Answers that have yet to leave.
    answers: usize,
}

impl Receives {
    /// Gives back the mappings.
    pub fn release(&mut self) {
        self.all.clear();
        self.answers = 0;
    }

    pub fn note(&mut self, what: Completion, step: usize) {
        match (what, &mut self.all[step].1) {
            (Completion::Replied, _) => self.answers -= 1,
            (Completion::Matched, state) => *state = State::Matched,
            (_, State::Staged { is_whole, .. }) => *is_whole = true,
            _ => {}
        }
    }

    pub fn start(&mut self, recvs: &[Message], context: &mut ProgressContext) -> Result<()> {
        self.all.clear();
        for (step, recv @ &Message { peer, envelope, bytes, .. }) in recvs.iter().enumerate() {
            let (on_host, token) = (context.call.locate_on_host(recv)?, context.token(step));
            let mut endpoint = context.endpoint()?;
            let state = if let Some(at) = on_host {
                let sink = Sink::cached(at.address as *mut u8);
                // SAFETY: see `ProgressContext`.
                unsafe { endpoint.recv(peer, envelope, sink, bytes, token) };
                State::Staged { at, uploaded: bytes, is_whole: false }
            } else {
                endpoint.mprobe(peer, envelope, bytes, token);
                State::Unmatched
            };
            self.all.push((*recv, state));
        }
        Ok(())
    }

    /// Maps or receives what has matched. Says whether all have, and whether all packets have come.
    pub fn collect(&mut self, context: &mut ProgressContext) -> Result<(bool, bool)> {
        let (mut is_matched, mut is_received) = (true, true);
        for (step, (recv, state)) in self.all.iter_mut().enumerate() {
            if matches!(state, State::Matched) {
                *state = match map(recv, step, context)? {
                    Some(mapped) => mapped,
                    None => receive(recv, step, context)?,
                };
                context.moved = true;
            }
            match state {
                State::Unmatched => is_matched = false,
                State::Staged { at, uploaded, is_whole: false } => {
                    is_received = false;
                    upload_chunks(recv, step, at.address, uploaded, context)?;
                }
                _ => {}
            }
        }
        Ok((is_matched, is_received))
    }

    /// Where a message is found, once all have matched.
    pub fn source(&self, step: usize) -> Source {
        match &self.all[step].1 {
            State::Mapped(import, _) => import.source(),
            State::Staged { at, .. } => Source { start: *at, ring_bytes: None },
            State::Unmatched | State::Matched => unreachable!("it has not been collected"),
        }
    }

    /// Whether the device has a part in receiving any.
    pub fn use_the_device(&self) -> bool {
        (0..self.all.len()).any(|step| self.source(step).start.kind != Kind::Host)
    }

    /// Adds the copies of what has come and is not yet on the device.
    pub fn add_uploads(&self, batch: &mut Batch, call: &mut CallResources) -> Result<()> {
        for (recv, state) in &self.all {
            if let (Some(to), &State::Staged { at, uploaded, .. }) = (recv.address, state)
                && uploaded < recv.bytes
            {
                let (from, bytes) = (at.plus(uploaded), recv.bytes - uploaded);
                batch.copy(from, call.locate(to + uploaded, bytes)?, bytes, Flow::CopyEngine);
            }
        }
        Ok(())
    }

    /// The counts of each message that comes through a ring, and has chunk number `chunk`.
    pub fn rings_with(&self, chunk: usize, of: DeviceChunks) -> impl Iterator<Item = &RingCounts> {
        self.all.iter().filter_map(move |(recv, state)| match state {
            State::Mapped(_, counts) if chunk < of.count(recv.bytes) => counts.as_ref(),
            _ => None,
        })
    }

    pub fn imports(&self) -> impl Iterator<Item = &Import> {
        self.all.iter().filter_map(|(_, state)| match state {
            State::Mapped(import, _) => Some(import),
            _ => None,
        })
    }

    /// Tells the senders that their bytes have been read.
    pub fn answer(&mut self, context: &ProgressContext) -> Result<()> {
        self.imports().try_for_each(|import| import.check(context.port))?;
        let mut endpoint = context.endpoint()?;
        for (step, (recv, state)) in self.all.iter().enumerate() {
            if matches!(state, State::Mapped(..)) {
                endpoint.mreply(recv.peer, endpoint::Kind::Fin, context.token(step));
                self.answers += 1;
            }
        }
        Ok(())
    }

    pub fn are_answered(&self) -> bool {
        self.answers == 0
    }
}

/// Maps a message that has matched, if it can be read in place.
fn map(recv: &Message, step: usize, context: &mut ProgressContext) -> Result<Option<State>> {
    let descriptor = BufferDescriptor::received(&*context.endpoint()?, recv, context.token(step));
    let mapped = descriptor.and_then(|descriptor| {
        let import = Import::new(&descriptor, recv, context.call)?;
        let counts = match import.source().ring_bytes {
            Some(_) => Some(RingCounts(context.call.device.flags.open(&descriptor.flags)?)),
            None => None,
        };
        Some(State::Mapped(import, counts))
    });
    Ok(mapped.inspect(|_| context.call.device.tasks.count(Direction::Recv, recv.bytes)))
}

/// Has the transport get a message that has matched, or else receives it in pinned memory.
fn receive(
    recv @ &Message { peer, address, bytes, .. }: &Message,
    step: usize,
    context: &mut ProgressContext,
) -> Result<State> {
    let token = context.token(step);
    if context.may_use_network_directly() && context.endpoint()?.can_get_to_device(peer, token) {
        let at = match address {
            Some(to) => context.call.locate(to, bytes)?,
            None => context.call.alloc_staging(Space::Device, recv.span())?,
        };
        // SAFETY: see `ProgressContext`.
        unsafe { context.endpoint()?.get_to_device(peer, at.address as *mut u8, token) };
        return Ok(State::Staged { at, uploaded: bytes, is_whole: false });
    }
    let at = context.call.alloc_staging(Space::Pinned, recv.span())?;
    // SAFETY: see `ProgressContext`.
    unsafe { context.endpoint()?.mrecv(peer, at.address as *mut u8, token) };
    // A reduction reads its input from the pinned memory.
    Ok(State::Staged { at, uploaded: address.map_or(bytes, |_| 0), is_whole: false })
}

/// Copies what has come `at` on to the device, while the rest still travels.
fn upload_chunks(
    recv: &Message,
    step: usize,
    at: usize,
    uploaded: &mut usize,
    context: &mut ProgressContext,
) -> Result<()> {
    let (device, chunk) = (&context.call.device, context.call.host_chunk_bytes());
    let Some(to) = recv.address.filter(|_| recv.bytes - *uploaded > chunk) else { return Ok(()) };
    let received = context.endpoint()?.received_bytes(recv.peer, context.token(step));
    if received >= *uploaded + chunk {
        let (to, from, bytes) = (to + *uploaded, at + *uploaded, received - *uploaded);
        let copy = CopyOp { to, from, bytes, local: false };
        // SAFETY: see `ProgressContext`.
        unsafe { device.hal.copy(&device.main_stream, &[copy], Flow::CopyEngine) }?;
        (*uploaded, context.moved) = (received, true);
    }
    Ok(())
}
