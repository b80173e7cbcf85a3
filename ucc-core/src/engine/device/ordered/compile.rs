//! Settles a call's messages with its peers, and writes its script.

mod offers;
mod pipeline;
mod staged;

use std::sync::atomic::Ordering::SeqCst;

use super::super::pieces::{Arrived, Part, Ring};
use super::super::steps::{End, Steps};
use super::super::supplies::{Arena, Kind, Place, Supplies};
use super::super::words::Words;
use super::super::work::Work;
use super::Outline;
use super::rendezvous::Rendezvous;
use super::script::*;
use crate::Result;
use crate::device::{Signal, Target, Transfer};
use offers::{make_offers, take_up, word_count};
use staged::{Landing, chunks};

/// A message has its own word, and one for each end to announce its submissions in.
const WORDS_PER_MESSAGE: usize = 3;
const SENDER_ANNOUNCES: usize = 1;
const RECEIVER_ANNOUNCES: usize = 2;

/// How one message travels.
#[derive(Clone)]
struct Way {
    end: End,
    /// The sender's words and the message's place in them, if both ends can reach them.
    words: Option<(Words, usize)>,
    /// The address of its word for the device, if it is read in place.
    word: Option<usize>,
    /// Where a receiver finds it then.
    mapped: usize,
    /// Set if it is read there in pieces.
    ring: Option<Ring>,
    channel: u32,
}

pub(super) fn script(
    outline: Outline,
    mut supplies: Supplies,
    rendezvous: &mut Rendezvous,
    target: &Target,
) -> Result<Script> {
    let all = |ends: fn(&Steps) -> &Vec<End>| -> Vec<End> {
        outline.rounds.iter().flat_map(ends).copied().collect()
    };
    let (sends, arrivals) = (all(|steps| &steps.sends), all(|steps| &steps.arrivals));
    let (roster, station) = (&*outline.roster, supplies.station.clone());
    let pieces = outline.pieces;
    let sent =
        supplies.fleet.words.lock().take(sends.iter().map(|end| word_count(end, pieces)).sum())?;
    let sent_address = sent.address_on(station.id, &*station.device)?;

    let mut shareable = Arena::default();
    let (offers, rings, shareable_copies) =
        make_offers(&outline, &sent, &mut supplies, &mut shareable);
    let theirs = rendezvous.swap(roster, &sends, &offers, &arrivals)?;
    let mut regions = Vec::new();
    let inbound = arrivals
        .iter()
        .zip(&theirs)
        .map(|(end, offer)| take_up(*end, offer, &outline, &supplies, target, &mut regions));
    let inbound: Vec<Way> = inbound.collect::<Result<_>>()?;
    let is_taken = rendezvous.answer(roster, &arrivals, |step| inbound[step].word.is_some())?;
    let outbound = is_taken.into_iter().enumerate().map(|(step, is_taken)| {
        let (end, offer, ring) = (sends[step], &offers[step], rings[step].filter(|_| is_taken));
        let index = offer.index as usize;
        let word = is_taken.then_some(sent_address + index * 4);
        Way {
            end,
            words: Some((sent.clone(), index)),
            word,
            mapped: 0,
            ring,
            channel: offer.channel,
        }
    });
    let outbound: Vec<Way> = outbound.collect();

    let chunk_bytes = supplies.fleet.policy.chunk_bytes;
    let staged = inbound.iter().chain(&outbound).filter(|way| way.word.is_none());
    let most_chores = staged.map(|way| chunks(way.end.bytes, chunk_bytes).count()).sum::<usize>()
        + inbound.iter().map(|way| way.pieces(pieces)).sum::<usize>()
        + outline.rounds.len();
    let own = supplies.fleet.words.lock().take(FIRST_CHORE + most_chores)?;
    (0..FIRST_CHORE + most_chores).for_each(|index| own.get(index).store(0, SeqCst));
    let mut writer = Writer {
        script: Script {
            actions: Vec::new(),
            last_signals: Vec::new(),
            works: Vec::new(),
            chores: Vec::new(),
            waits: Vec::new(),
            sent,
            own_address: own.address_on(station.id, &*station.device)?,
            own,
            leases: Vec::new(),
            reducer: outline.reducer.clone(),
            buffers: outline.buffers.clone(),
            counters: Default::default(),
            meeting: 0.into(),
            supplies,
            _memory: ([shareable, Arena::default(), Arena::default()], regions),
        },
        outline: &outline,
        chunk_bytes,
        meets: !target.capturing,
        arena: Arena::default(),
        piece_arena: Arena::default(),
    };
    let (mut outbound, mut inbound) = (&outbound[..], &inbound[..]);
    for (steps, copies) in outline.rounds.iter().zip(shareable_copies) {
        let (sends, arrivals);
        (sends, outbound) = outbound.split_at(steps.sends.len());
        (arrivals, inbound) = inbound.split_at(steps.arrivals.len());
        writer.round(steps, copies, sends, arrivals)?;
    }
    Ok(writer.finish())
}

struct Writer<'a> {
    script: Script,
    outline: &'a Outline,
    chunk_bytes: usize,
    /// A graph's launch has no host side to meet on.
    meets: bool,
    arena: Arena,
    /// Room that one piece uses and the next uses again.
    piece_arena: Arena,
}

impl Writer<'_> {
    /// A round starts all its messages before it waits for any, as plans assume.
    fn round(
        &mut self,
        steps: &Steps,
        shareable: Vec<Transfer>,
        sends: &[Way],
        arrivals: &[Way],
    ) -> Result<()> {
        self.arena.reset();
        if !shareable.is_empty() {
            self.script.actions.push(Action::Copies(shareable));
        }
        let whole =
            |ways: &[Way]| Vec::from_iter(ways.iter().filter(|way| way.ring.is_none()).cloned());
        let (mut whole_sends, whole_arrivals) = (whole(sends), whole(arrivals));
        self.reach_position(&whole_arrivals, FULL);
        self.signal_each(&whole_sends, |word| Signal::Write { word, value: FULL });
        self.fill_rings(sends);
        let landings =
            arrivals.iter().map(|way| way.word.is_none().then(|| self.land(way)).transpose());
        let landings: Vec<Option<Landing>> = landings.collect::<Result<_>>()?;
        let first_send = self.script.chores.len();
        self.download(sends)?;
        let send_chores = first_send..self.script.chores.len();

        self.meet(&whole_sends, &whole_arrivals, SENDER_ANNOUNCES);
        self.signal_each(&whole_arrivals, |word| Signal::Wait { word, bits: FULL });
        let arrived = |step: usize| {
            let Way { mapped, ring, .. } = arrivals[step];
            let mapped = Place { address: mapped, kind: Kind::Peer };
            let start = landings[step].as_ref().map_or(mapped, |landing| landing.at);
            Arrived { start, ring_bytes: ring.map(|ring| ring.bytes) }
        };
        self.work(steps, arrived, &landings)?;
        whole_sends.extend(self.pipeline(steps, (sends, arrivals), arrived)?);

        self.hand_back(&whole_sends, &whole_arrivals);
        send_chores.for_each(|chore| self.await_chore(chore));
        self.count(sends, arrivals);
        Ok(())
    }

    /// Says that the arrivals have been read, and waits until the sends have.
    fn hand_back(&mut self, sends: &[Way], arrivals: &[Way]) {
        self.reach_position(sends, EMPTY);
        self.signal_each(arrivals, |word| Signal::Write { word, value: EMPTY });
        self.meet(arrivals, sends, RECEIVER_ANNOUNCES);
        self.signal_each(sends, |word| Signal::Wait { word, bits: EMPTY });
    }

    fn work(
        &mut self,
        steps: &Steps,
        arrived: impl Fn(usize) -> Arrived + Copy,
        landings: &[Option<Landing>],
    ) -> Result<()> {
        let (mut work, flow) = (Work::default(), self.outline.flow);
        let supplies = &mut self.script.supplies;
        work.add_reads(steps, arrived, Part::Whole, flow, supplies)?;
        work.add_copies(steps, flow, supplies, &mut self.arena)?;
        // What is at hand is copied while the staged messages travel.
        if landings.iter().any(Option::is_some) {
            self.add_work(std::mem::take(&mut work));
        }
        for (end, landing) in steps.arrivals.iter().zip(landings) {
            landing.iter().for_each(|landing| self.upload(*end, landing));
        }
        let (arithmetic, supplies) = (self.outline.arithmetic(), &mut self.script.supplies);
        work.add_folds(steps, arrived, Part::Whole, arithmetic, supplies, &mut self.arena)?;
        self.add_work(work);
        Ok(())
    }

    fn add_work(&mut self, work: Work) {
        let index = self.script.works.len();
        if !work.is_empty() {
            self.script.actions.push(Action::Work(index));
        }
        if work.needs_host() {
            let chore = self.ask(Chore::Fold { work: index });
            self.await_chore(chore);
            self.script.actions.push(Action::Results(index));
        }
        self.script.works.push(work);
    }

    fn ask(&mut self, chore: Chore) -> usize {
        let index = self.script.chores.len();
        self.script.chores.push(chore);
        self.signal(Signal::Write { word: self.own_word(FIRST_CHORE + index), value: WANTED });
        index
    }

    fn await_chore(&mut self, index: usize) {
        self.signal(Signal::Wait { word: self.own_word(FIRST_CHORE + index), bits: SERVED });
    }

    /// Tells the host that the stream is about to wait for `bits` in the words of these messages.
    fn reach_position(&mut self, ways: &[Way], bits: u32) {
        let in_place = ways.iter().filter(|way| way.word.is_some());
        let waits = in_place.filter_map(|way| self.awaited(way, 0, bits)).collect();
        self.script.waits.push(waits);
        self.signal(Signal::Write {
            word: self.own_word(POSITION),
            value: self.script.waits.len() as u32,
        });
    }

    fn meet(&mut self, announced: &[Way], awaited: &[Way], word: usize) {
        let (roster, meets) = (&self.outline.roster, self.meets);
        let is_local = |way: &&Way| {
            meets && way.end.rank != roster.rank && roster.shares_process(way.end.rank)
        };
        let announcements = announced.iter().filter(is_local).filter_map(|way| way.words.clone());
        let announcements =
            announcements.map(|(words, index)| Action::Announce(words, index + word));
        let meetings = awaited.iter().filter(is_local).filter_map(|way| self.awaited(way, word, 0));
        let actions: Vec<Action> = announcements.chain(meetings.map(Action::Meet)).collect();
        self.script.actions.extend(actions);
    }

    fn awaited(&self, way: &Way, word: usize, bits: u32) -> Option<Awaited> {
        let ((words, index), rank) = (way.words.clone()?, way.end.rank);
        Some(Awaited {
            rank,
            peer: self.outline.roster.peers[rank],
            words,
            index: index + word,
            bits,
        })
    }

    fn count(&mut self, sends: &[Way], arrivals: &[Way]) {
        let Script { counters, leases, .. } = &mut self.script;
        for way in sends.iter().filter(|way| way.word.is_some()) {
            counters.messages_sent += 1;
            counters.bytes_sent += way.end.bytes as u64;
        }
        for way in arrivals.iter().filter(|way| way.word.is_some()) {
            counters.messages_received += 1;
            counters.bytes_received += way.end.bytes as u64;
            if !leases.iter().any(|(rank, _)| *rank == way.end.rank) {
                leases.extend(way.words.clone().map(|(words, _)| (way.end.rank, words)));
            }
        }
    }

    fn own_word(&self, index: usize) -> usize {
        self.script.own_address + index * 4
    }

    fn signal_each(&mut self, ways: &[Way], signal: impl Fn(usize) -> Signal) {
        ways.iter().filter_map(|way| way.word).for_each(|word| self.signal(signal(word)));
    }

    /// Signals that follow each other are one submission, also across rounds.
    fn signal(&mut self, signal: Signal) {
        match self.script.actions.last_mut() {
            Some(Action::Signals(signals)) => signals.push(signal),
            _ => self.script.actions.push(Action::Signals(vec![signal])),
        }
    }

    fn finish(mut self) -> Script {
        let is_signals = |action: &mut Action| matches!(action, Action::Signals(_));
        if let Some(Action::Signals(signals)) = self.script.actions.pop_if(is_signals) {
            self.script.last_signals = signals;
        }
        self.script._memory.0[1] = self.arena;
        self.script._memory.0[2] = self.piece_arena;
        self.script
    }
}
