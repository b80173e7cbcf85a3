//! What the two ends of a message settle before a script is written.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use bytemuck::Zeroable;

use super::super::Outline;
use super::super::rendezvous::capture_refusal;
use super::{EMPTY, WORDS_PER_MESSAGE, Way};
use crate::device::{Region, Target, Transfer};
use crate::engine::device::pieces::{Pieces, Ring};
use crate::engine::device::steps::End;
use crate::engine::device::supplies::{Arena, Export, Supplies};
use crate::engine::device::words::{Words, WordsName};
use crate::{Error, ErrorKind, Result};

/// What a sender tells its receiver.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Offer {
    export: Export,
    words: WordsName,
    /// Where the message's words begin.
    pub index: u32,
    /// The tag of its chunks, if it is staged.
    pub channel: u32,
    device: u64,
    may_be_read: u64,
    /// The size of the ring that it goes through in pieces, or 0 if it is described whole.
    ring_bytes: u64,
}

const _: () = assert!(size_of::<Offer>() <= crate::transport::MIN_PACKET_BYTES);

/// A send has words for as many pieces as it could go in.
pub(super) fn word_count(end: &End, pieces: Pieces) -> usize {
    pieces.count(end.bytes).max(1) * WORDS_PER_MESSAGE
}

/// Describes every send. Returns its ring too if it has one, and for each round the copies that
/// make its other sends shareable.
pub(super) fn make_offers(
    outline: &Outline,
    sent: &Words,
    supplies: &mut Supplies,
    arena: &mut Arena,
) -> (Vec<Offer>, Vec<Option<Ring>>, Vec<Vec<Transfer>>) {
    static CHANNELS: AtomicU32 = AtomicU32::new(0);
    let (mut offers, mut all_copies) = (Vec::new(), Vec::new());
    let (mut rings, mut next_word, pieces) = (Vec::<Option<Ring>>::new(), 0, outline.pieces);
    for steps in &outline.rounds {
        let (mut copies, first) = (Vec::new(), rings.len());
        // A round with one message waits for nobody but its receiver in any case.
        let may_wait = outline.is_in_lockstep || steps.sends.len() + steps.arrivals.len() == 1;
        arena.reset();
        for end @ &End { rank, address, bytes, .. } in &steps.sends {
            let (span, same_process) =
                ((address.unwrap_or(0), bytes), outline.roster.shares_process(rank));
            let mut ring = None;
            let export = match bytes {
                _ if !outline.roster.is_near(rank) => None,
                0 => Some(Export::zeroed()),
                _ if supplies.needs_ring(span, pieces, same_process) => {
                    let ring_bytes = if may_wait { pieces.ring_bytes(bytes) } else { bytes };
                    let known = rings[first..].iter().flatten().find(|ring| ring.span == span);
                    ring = known.copied().or_else(|| Ring::new(span, ring_bytes, supplies, arena));
                    ring.and_then(|ring| supplies.export(ring.address, same_process))
                }
                _ => supplies.share(arena, span, same_process, &mut copies).map(|shared| shared.0),
            };
            let index = next_word;
            next_word += word_count(end, pieces);
            for word in index..next_word {
                let is_flag = word.is_multiple_of(WORDS_PER_MESSAGE);
                sent.get(word).store(if is_flag { EMPTY } else { 0 }, SeqCst);
            }
            rings.push(ring);
            offers.push(Offer {
                export: export.unwrap_or(Export::zeroed()),
                words: sent.name(),
                index: index as u32,
                channel: CHANNELS.fetch_add(1, SeqCst),
                device: supplies.station.id.0 as u64,
                may_be_read: export.is_some().into(),
                ring_bytes: ring.map_or(0, |ring| ring.bytes as u64),
            });
        }
        all_copies.push(copies);
    }
    (offers, rings, all_copies)
}

/// Maps an offered message and its word, if that can be done.
pub(super) fn take_up(
    end: End,
    offer: &Offer,
    outline: &Outline,
    supplies: &Supplies,
    target: &Target,
    regions: &mut Vec<Region>,
) -> Result<Way> {
    let roster = &outline.roster;
    let is_local = roster.shares_process(end.rank);
    if target.capturing
        && is_local
        && end.rank != roster.rank
        && offer.device == target.device.0 as u64
    {
        return Err(capture_refusal());
    }
    let (index, may_be_read) = (offer.index as usize, offer.may_be_read != 0);
    let words = (is_local || may_be_read).then(|| supplies.open_words(&offer.words));
    let words =
        words.flatten().filter(|words| words.has(index + word_count(&end, outline.pieces) - 1));
    let ring_bytes = Some(offer.ring_bytes as usize).filter(|&bytes| bytes > 0);
    if is_local && words.is_none() {
        return Err(Error::new(
            ErrorKind::NoResource,
            "cannot map the flags of a rank in this process",
        ));
    }
    let station = &supplies.station;
    let in_place = words.as_ref().filter(|_| may_be_read).and_then(|words| {
        let word = words.address_on(station.id, &*station.device).ok()? + index * 4;
        let empty = Some(Region { address: 0, owner: None }).filter(|_| end.bytes == 0);
        let bytes = ring_bytes.unwrap_or(end.bytes);
        let region = empty.or_else(|| supplies.import(&offer.export, bytes, end.rank))?;
        let mapped = region.address;
        regions.push(region);
        Some((word, mapped))
    });
    let (word, mapped) = (in_place.map(|it| it.0), in_place.map_or(0, |it| it.1));
    let ring =
        word.and(ring_bytes).map(|bytes| Ring { span: (0, end.bytes), address: mapped, bytes });
    Ok(Way {
        end,
        words: words.map(|words| (words, index)),
        word,
        mapped,
        ring,
        channel: offer.channel,
    })
}
