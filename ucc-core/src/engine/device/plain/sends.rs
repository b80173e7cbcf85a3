//! The sends of one round of a plain post.

use super::feeds::Feeds;
use super::turn::{Result, Turn};
use crate::device::{Space, Transfer};
use crate::endpoint::Completion;
use crate::endpoint::{SendHandle, Token};
use crate::engine::device::queue::Mark;
use crate::engine::device::steps::End;
use crate::engine::device::supplies::{Arena, Export};
use crate::engine::device::words::WordsName;

/// What a sender tells its receiver.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Offer {
    pub export: Export,
    pub lease: WordsName,
    /// The size of the ring that it goes through in pieces, or 0 if it is described whole.
    pub ring_bytes: u64,
    /// Where those pieces are counted.
    pub progress: WordsName,
}

const _: () = assert!(size_of::<Offer>() <= crate::transport::MIN_PACKET_BYTES);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    /// It waits for its copy in shareable memory.
    Withheld,
    /// It needs nothing from this side.
    Away,
    PushWanted,
    Pushing {
        download: usize,
        chunk: usize,
    },
}

struct Outbound {
    offer: Option<Offer>,
    ticket: Option<SendHandle>,
    state: Sending,
}

/// Bytes on their way to pinned memory, for any number of receivers.
struct Download {
    from: usize,
    bytes: usize,
    to: usize,
    /// The marks of the later chunks follow it.
    first_mark: Mark,
}

#[derive(Default)]
pub(super) struct Sends {
    pub feeds: Feeds,
    outbound: Vec<Outbound>,
    downloads: Vec<Download>,
    shareable_copies: Vec<Transfer>,
    shareable_mark: Option<Mark>,
    /// Messages and pieces that the protocol has yet to report.
    pending: usize,
}

impl Sends {
    pub fn are_done(&self) -> bool {
        self.pending == 0 && self.feeds.are_idle()
    }

    pub fn note(&mut self, event: Completion, step: usize) {
        match event {
            Completion::DataRequested => self.outbound[step].state = Sending::PushWanted,
            _ => self.pending -= 1,
        }
    }

    pub fn start(&mut self, ends: &[End], arena: &mut Arena, turn: &mut Turn) -> Result<()> {
        self.pending = 0;
        self.downloads.clear();
        self.shareable_copies.clear();
        self.outbound.clear();
        // The protocol points at the offers, so they must not move.
        self.outbound.reserve(ends.len());
        for (step, end) in ends.iter().enumerate() {
            self.start_one(*end, turn.owner(step), arena, turn)?;
        }
        self.shareable_mark = None;
        if !self.shareable_copies.is_empty() {
            let queue = &mut turn.run.supplies.station.queues.lock().main;
            // SAFETY: see `Turn`.
            unsafe { queue.copy(&self.shareable_copies) }?;
            self.shareable_mark = Some(queue.mark());
        }
        Ok(())
    }

    fn start_one(
        &mut self,
        end: End,
        owner: Token,
        arena: &mut Arena,
        turn: &mut Turn,
    ) -> Result<()> {
        let (End { rank, envelope, address, bytes }, pieces) = (end, turn.pieces());
        let (to, address, supplies) =
            (turn.roster.peers[rank], address.unwrap_or(0), &mut turn.run.supplies);
        if bytes == 0 || supplies.place(address, bytes)?.suits_host() {
            let (mut endpoint, data) = (turn.endpoint.lock()?, (address as *const u8, bytes));
            // SAFETY: see `Turn`.
            let is_done = unsafe { endpoint.send(to, envelope, data, Default::default(), owner) };
            self.pending += usize::from(!is_done);
            self.outbound.push(Outbound { offer: None, ticket: None, state: Sending::Away });
            return Ok(());
        }
        if !turn.roster.is_near(rank) {
            let (message, data) = ((envelope, bytes), address as *const u8);
            let mut endpoint = turn.endpoint.lock()?;
            // SAFETY: see `Turn`.
            let ticket = unsafe { endpoint.send_from_device(to, message, data, owner) };
            if ticket.is_some() {
                self.pending += 1;
                self.outbound.push(Outbound { offer: None, ticket, state: Sending::Away });
                return Ok(());
            }
        }
        let same_process = turn.roster.shares_process(rank);
        let span = (address, bytes);
        let shared = if !turn.roster.is_near(rank) {
            None
        } else if supplies.needs_ring(span, pieces, same_process) {
            let offer = self.feeds.offer(self.outbound.len(), span, same_process, arena, turn);
            offer.map(|offer| (offer, false))
        } else {
            let (lease, progress) = (turn.run.lease.name(), WordsName::default());
            let shared = supplies.share(arena, span, same_process, &mut self.shareable_copies);
            shared.map(|(export, is_copy)| {
                (Offer { export, lease, ring_bytes: 0, progress }, is_copy)
            })
        };
        let is_ready = shared.is_none_or(|(_, is_copy)| !is_copy);
        self.outbound.push(Outbound {
            offer: shared.map(|(offer, _)| offer),
            ticket: None,
            state: if is_ready { Sending::Away } else { Sending::Withheld },
        });
        let outbound = self.outbound.last_mut().expect("it has just been pushed");
        let description = outbound.offer.as_ref().map_or(&[][..], bytemuck::bytes_of);
        let mut endpoint = turn.endpoint.lock()?;
        // SAFETY: the round, and with it the offer, lasts until the answer.
        let ticket = unsafe {
            endpoint.send_descriptor(to, (envelope, bytes), description, is_ready, owner)
        };
        drop(endpoint);
        outbound.ticket = Some(ticket);
        self.pending += 1;
        if shared.is_some() {
            turn.run.counters.messages_sent += 1;
            turn.run.counters.bytes_sent += bytes as u64;
        } else {
            // The receiver can only ask for packets, so they are made ready meanwhile.
            self.download(address, bytes, arena, turn)?;
        }
        Ok(())
    }

    /// Starts to copy bytes to pinned memory unless that has begun, and returns which download it is.
    fn download(
        &mut self,
        from: usize,
        bytes: usize,
        arena: &mut Arena,
        turn: &mut Turn,
    ) -> Result<usize> {
        if let Some(index) =
            self.downloads.iter().position(|it| (it.from, it.bytes) == (from, bytes))
        {
            return Ok(index);
        }
        let supplies = &mut turn.run.supplies;
        let to = supplies.room(arena, Space::Pinned, bytes, from)?.address;
        let (queue, chunk) =
            (&mut supplies.station.queues.lock().download, supplies.fleet.policy.chunk_bytes);
        let first_mark = queue.next_mark();
        for at in (0..bytes).step_by(chunk) {
            let piece = Transfer {
                to: to + at,
                from: from + at,
                bytes: chunk.min(bytes - at),
                local: false,
            };
            // SAFETY: see `Turn`.
            unsafe { queue.copy(&[piece]) }?;
            queue.mark();
        }
        self.downloads.push(Download { from, bytes, to, first_mark });
        Ok(self.downloads.len() - 1)
    }

    /// Releases offers whose copy is made, and pushes chunks that have reached the host.
    pub fn serve(&mut self, ends: &[End], arena: &mut Arena, turn: &mut Turn) -> Result<()> {
        self.feeds.serve(turn)?;
        let is_copied = self.shareable_mark.map_or(Ok(false), |mark| turn.has_reached(mark))?;
        if is_copied {
            self.shareable_mark = None;
        }
        for (step, &End { address, bytes, .. }) in ends.iter().enumerate() {
            let Outbound { ticket: Some(ticket), state, .. } = self.outbound[step] else {
                continue;
            };
            self.outbound[step].state = match state {
                Sending::Withheld if is_copied => {
                    turn.endpoint.lock()?.mark_ready(ticket);
                    Sending::Away
                }
                Sending::PushWanted => {
                    self.feeds.excuse(step, turn);
                    if self.outbound[step].offer.is_some() {
                        turn.run.counters.messages_sent -= 1;
                        turn.run.counters.bytes_sent -= bytes as u64;
                    }
                    Sending::Pushing {
                        download: self.download(address.unwrap_or(0), bytes, arena, turn)?,
                        chunk: 0,
                    }
                }
                Sending::Pushing { download, chunk } => {
                    let Download { to, first_mark, .. } = self.downloads[download];
                    let supplies = &turn.run.supplies;
                    let mark = first_mark.plus(chunk);
                    if !supplies.station.queues.lock().download.has_reached(mark)? {
                        continue;
                    }
                    let chunk_bytes = supplies.fleet.policy.chunk_bytes;
                    let (at, owner) = (chunk * chunk_bytes, turn.owner(step));
                    let piece = chunk_bytes.min(bytes - at);
                    let mut endpoint = turn.endpoint.lock()?;
                    // SAFETY: see `Turn`.
                    unsafe { endpoint.send_fragment(ticket, (to + at) as *const u8, piece, owner) };
                    self.pending += 1;
                    if at + piece < bytes {
                        Sending::Pushing { download, chunk: chunk + 1 }
                    } else {
                        self.pending -= 1;
                        Sending::Away
                    }
                }
                Sending::Withheld | Sending::Away => continue,
            };
            turn.moved = true;
        }
        Ok(())
    }
}
