//! The messages that one round of a plain post receives, and how each comes.

use super::sends::Offer;
use super::turn::{Halt, Result, Turn};
use crate::device::{Flow, Region, Space, Transfer};
use crate::endpoint::Completion;
use crate::endpoint::{Kind, Sink};
use crate::engine::device::pieces::{Arrived, Pieces};
use crate::engine::device::steps::End;
use crate::engine::device::supplies::{Arena, Kind as Memory, Place, Supplies};
use crate::engine::device::words::Words;
use crate::engine::device::work::Work;

enum Inbound {
    Unmatched,
    Matched,
    Mapped {
        region: Region,
        lease: Words,
        /// If it comes in pieces: the size of its ring, and the words that count them.
        ring: Option<(usize, Words)>,
    },
    /// It comes as packets. `uploaded` of its bytes need no further copy.
    Landing {
        at: Place,
        uploaded: usize,
        is_whole: bool,
    },
}

#[derive(Default)]
pub(super) struct Arrivals {
    inbound: Vec<(End, Inbound)>,
    /// Answers that have yet to leave.
    answers: usize,
}

impl Arrivals {
    /// Gives back the mappings.
    pub fn let_go(&mut self) {
        self.inbound.clear();
        self.answers = 0;
    }

    pub fn note(&mut self, event: Completion, step: usize) {
        match (event, &mut self.inbound[step].1) {
            (Completion::Replied, _) => self.answers -= 1,
            (Completion::Matched, inbound) => *inbound = Inbound::Matched,
            (_, Inbound::Landing { is_whole, .. }) => *is_whole = true,
            _ => {}
        }
    }

    pub fn start(&mut self, ends: &[End], turn: &mut Turn) -> Result<()> {
        self.inbound.clear();
        for (step, &end) in ends.iter().enumerate() {
            let (from, End { envelope, bytes, .. }) = (turn.roster.peers[end.rank], end);
            let inbound = if let Some(at) = turn.run.supplies.place_on_host(&end)? {
                let (sink, owner) = (Sink::cached(at.address as _), turn.owner(step));
                let mut endpoint = turn.endpoint.lock()?;
                // SAFETY: see `Turn`.
                unsafe { endpoint.recv(from, envelope, sink, bytes, owner) };
                Inbound::Landing { at, uploaded: bytes, is_whole: false }
            } else {
                turn.endpoint.lock()?.mprobe(from, envelope, bytes, turn.owner(step));
                Inbound::Unmatched
            };
            self.inbound.push((end, inbound));
        }
        Ok(())
    }

    /// Takes up what has matched. Says whether all have, and whether all packets have landed.
    pub fn collect(&mut self, arena: &mut Arena, turn: &mut Turn) -> Result<(bool, bool)> {
        let (mut is_matched, mut is_landed) = (true, true);
        for (step, (end, inbound)) in self.inbound.iter_mut().enumerate() {
            if matches!(inbound, Inbound::Matched) {
                *inbound = match map(end, step, turn)? {
                    Some(mapped) => mapped,
                    None => land(end, step, arena, turn)?,
                };
                turn.moved = true;
            }
            match inbound {
                Inbound::Unmatched => is_matched = false,
                Inbound::Landing { at, uploaded, is_whole: false } => {
                    is_landed = false;
                    upload_chunks(end, step, at.address, uploaded, turn)?;
                }
                _ => {}
            }
        }
        Ok((is_matched, is_landed))
    }

    /// Where a message is found, once all have been taken up.
    pub fn arrived(&self, step: usize) -> Arrived {
        match &self.inbound[step].1 {
            Inbound::Mapped { region, ring, .. } => Arrived {
                start: Place { address: region.address, kind: Memory::Peer },
                ring_bytes: ring.as_ref().map(|ring| ring.0),
            },
            Inbound::Landing { at, .. } => Arrived { start: *at, ring_bytes: None },
            Inbound::Unmatched | Inbound::Matched => unreachable!("it has not been taken up"),
        }
    }

    /// Whether the device has a part in receiving any.
    pub fn use_the_device(&self) -> bool {
        self.inbound.iter().any(|(_, inbound)| {
            !matches!(inbound, Inbound::Landing { at: Place { kind: Memory::Host, .. }, .. })
        })
    }

    /// Adds the copies of what has landed and is not yet on the device.
    pub fn add_uploads(&self, work: &mut Work, supplies: &mut Supplies) -> Result<()> {
        for (end, inbound) in &self.inbound {
            if let (Some(to), &Inbound::Landing { at, uploaded, .. }) = (end.address, inbound)
                && uploaded < end.bytes
            {
                let (from, bytes) = (at.plus(uploaded), end.bytes - uploaded);
                work.copy(from, supplies.place(to + uploaded, bytes)?, bytes, Flow::CopyEngine);
            }
        }
        Ok(())
    }

    /// The words of each arrival that has more than `count` pieces.
    pub fn longer_than(&self, count: usize, pieces: Pieces) -> impl Iterator<Item = &Words> {
        self.inbound.iter().filter_map(move |(end, inbound)| match inbound {
            Inbound::Mapped { ring: Some((_, words)), .. } if pieces.count(end.bytes) > count => {
                Some(words)
            }
            _ => None,
        })
    }

    pub fn check_leases(&self) -> Result<()> {
        self.inbound.iter().try_for_each(|(end, inbound)| match inbound {
            Inbound::Mapped { lease, .. } if lease.is_revoked() => {
                Err(Halt::Revoked { rank: end.rank })
            }
            _ => Ok(()),
        })
    }

    /// Tells the senders that their bytes have been read.
    pub fn answer(&mut self, turn: &Turn) -> Result<()> {
        self.check_leases()?;
        let mut endpoint = turn.endpoint.lock()?;
        for (step, (end, inbound)) in self.inbound.iter().enumerate() {
            if matches!(inbound, Inbound::Mapped { .. }) {
                let owner = turn.owner(step);
                endpoint.mreply(turn.roster.peers[end.rank], Kind::Fin, owner);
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
fn map(&End { rank, bytes, .. }: &End, step: usize, turn: &mut Turn) -> Result<Option<Inbound>> {
    let (from, owner) = (turn.roster.peers[rank], turn.owner(step));
    let offer = bytemuck::try_pod_read_unaligned(turn.endpoint.lock()?.descriptor(from, owner));
    let Ok(Offer { export, lease, ring_bytes, progress }) = offer else { return Ok(None) };
    let supplies = &turn.run.supplies;
    let Some(lease) = supplies.open_words(&lease) else { return Ok(None) };
    if lease.is_revoked() {
        return Err(Halt::Revoked { rank });
    }
    let mut ring = None;
    if ring_bytes > 0 {
        let Some(words) = supplies.open_words(&progress) else { return Ok(None) };
        ring = Some((ring_bytes as usize, words));
    }
    let mapped_bytes = ring.as_ref().map_or(bytes, |ring| ring.0);
    let Some(region) = supplies.import(&export, mapped_bytes, rank) else { return Ok(None) };
    turn.run.counters.messages_received += 1;
    turn.run.counters.bytes_received += bytes as u64;
    Ok(Some(Inbound::Mapped { region, lease, ring }))
}

/// Has the transport fetch a message that has matched, or else lets it land in pinned memory.
fn land(end: &End, step: usize, arena: &mut Arena, turn: &mut Turn) -> Result<Inbound> {
    let End { rank, address, bytes, .. } = *end;
    let (from, owner) = (turn.roster.peers[rank], turn.owner(step));
    let supplies = &mut turn.run.supplies;
    if turn.endpoint.lock()?.can_get_to_device(from, owner) {
        let at = match address {
            Some(to) => supplies.place(to, bytes)?,
            None => supplies.room(arena, Space::Device, bytes, 0)?,
        };
        let mut endpoint = turn.endpoint.lock()?;
        // SAFETY: see `Turn`.
        unsafe { endpoint.get_to_device(from, at.address as *mut u8, owner) };
        return Ok(Inbound::Landing { at, uploaded: bytes, is_whole: false });
    }
    let at = supplies.room(arena, Space::Pinned, bytes, address.unwrap_or(0))?;
    let mut endpoint = turn.endpoint.lock()?;
    // SAFETY: see `Turn`.
    unsafe { endpoint.mrecv(from, at.address as *mut u8, owner) };
    // A reduction reads its input where it has landed.
    Ok(Inbound::Landing { at, uploaded: address.map_or(bytes, |_| 0), is_whole: false })
}

/// Copies what has landed `at` on to the device, while the rest still travels.
fn upload_chunks(
    end: &End,
    step: usize,
    at: usize,
    uploaded: &mut usize,
    turn: &mut Turn,
) -> Result<()> {
    let Supplies { fleet, station, .. } = &turn.run.supplies;
    let chunk = fleet.policy.chunk_bytes;
    let Some(to) = end.address.filter(|_| end.bytes - *uploaded > chunk) else { return Ok(()) };
    let owner = turn.owner(step);
    let landed = turn.endpoint.lock()?.received_bytes(turn.roster.peers[end.rank], owner);
    if landed >= *uploaded + chunk {
        let (to, from, bytes) = (to + *uploaded, at + *uploaded, landed - *uploaded);
        let queue = &station.queues.lock().main;
        // SAFETY: see `Turn`.
        unsafe { queue.copy(&[Transfer { to, from, bytes, local: false }]) }?;
        (*uploaded, turn.moved) = (landed, true);
    }
    Ok(())
}
