//! One lane of a plain post on device memory.
//!
//! A round offers each send, collects the offers of its peers, and submits all their copies at once
//! with one marker behind them. When the marker is reached it answers "done". A message that cannot
//! be mapped goes through pinned memory in chunks, as ordinary packets. What comes in
//! pieces is read after the rest, with one submission and one marker for each piece.

use std::sync::atomic::Ordering::SeqCst;

use super::Run;
use super::feeds::{READ, STAGED};
use super::sends::{Offer, Sends};
use crate::Error;
use crate::device::{Flow, Region, Space, Target, Transfer};
use crate::engine::OperationId;
use crate::engine::device::Event;
use crate::engine::device::pieces::{Arrived, Part, Pieces};
use crate::engine::device::queue::Mark;
use crate::engine::device::station::ENQUEUING;
use crate::engine::device::steps::{End, Steps};
use crate::engine::device::supplies::{Arena, Kind as Memory, Place};
use crate::engine::device::words::Words;
use crate::engine::device::work::{Arithmetic, Work, submit_copies};
use crate::engine::operation::{Cursor, Job};
use crate::exchange::{Exchange, Kind, Sink};
use crate::roster::Roster;
use crate::transport::Counters;

/// Why a lane cannot go on.
pub(super) enum Halt {
    Failed(Error),
    Revoked { rank: usize },
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) type Result<T> = std::result::Result<T, Halt>;

/// What the lanes of an operation work with.
///
/// Their `unsafe` calls all rest on one fact: the request's maker vouches for the buffers, the
/// lane holds everything that it has mapped or borrowed, and the operation ends only once its steps
/// are done or cancelled and its queues have drained.
pub(super) struct Driver<'a> {
    pub id: OperationId,
    pub job: &'a Job,
    pub roster: &'a Roster,
    pub exchange: &'a mut Exchange,
    pub counters: &'a mut Counters,
    pub run: &'a mut Run,
    pub moved: bool,
}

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
pub(in crate::engine::device) struct LaneRun {
    cursor: Cursor,
    phase: Phase,
    steps: Steps,
    sends: Sends,
    inbound: Vec<Inbound>,
    /// Answers that have yet to leave.
    answers: usize,
    work: Work,
    arena: Arena,
    /// How many pieces of the round are submitted.
    pieces: usize,
    piece_arena: Arena,
}

impl LaneRun {
    pub(super) fn restart(&mut self) {
        (self.cursor, self.phase, self.answers) = (Cursor::default(), Phase::Unstarted, 0);
    }

    /// Gives back the mappings and the borrowed memory.
    pub(super) fn let_go(&mut self) {
        self.inbound.clear();
        self.arena.clear();
        self.piece_arena.clear();
        self.sends.feeds.abandon();
    }

    pub fn note(&mut self, event: Event, step: usize) {
        match event {
            Event::Taken | Event::Sent | Event::PushWanted => self.sends.note(event, step),
            Event::Answered => self.answers -= 1,
            Event::Matched => self.inbound[step] = Inbound::Matched,
            Event::Landed => {
                if let Inbound::Landing { is_whole, .. } = &mut self.inbound[step] {
                    *is_whole = true;
                }
            }
        }
    }

    /// Goes on until it must wait, and says whether the lane has ended.
    pub(super) fn advance(&mut self, lane: u32, driver: &mut Driver) -> Result<bool> {
        let (stages, blocks) = (&driver.job.planned.plan.lanes[lane as usize], &driver.job.blocks);
        loop {
            if !matches!(self.phase, Phase::Unstarted | Phase::Ended) {
                self.sends.serve(&self.steps.sends, &mut self.arena, lane, driver)?;
            }
            let next = match self.phase {
                Phase::Ended => return Ok(true),
                Phase::Unstarted => {
                    let has_round = self.cursor.enter_stage(stages, blocks);
                    Some(self.start_round(has_round, lane, driver)?)
                }
                Phase::Matching | Phase::Landing => self.collect(lane, driver)?,
                Phase::BeforeHost(mark) => {
                    driver.has_reached(mark)?.then(|| self.fold_on_host(driver)).transpose()?
                }
                Phase::Working(mark) => {
                    driver.has_reached(mark)?.then(|| self.end_work(lane, driver)).transpose()?
                }
                Phase::BeforePiece => self.read_piece(driver)?,
                Phase::Closing if self.answers > 0 || !self.sends.are_done() => None,
                Phase::Closing => {
                    self.sends.feeds.finish(driver);
                    let has_round = self.cursor.next_round(stages, blocks);
                    Some(self.start_round(has_round, lane, driver)?)
                }
            };
            let Some(next) = next else { return Ok(false) };
            (self.phase, driver.moved) = (next, true);
        }
    }

    fn start_round(&mut self, has_round: bool, lane: u32, driver: &mut Driver) -> Result<Phase> {
        if !has_round {
            return Ok(Phase::Ended);
        }
        let stage = &driver.job.planned.plan.lanes[lane as usize].stages[self.cursor.stage];
        self.steps.resolve(
            driver.job,
            &stage.rounds[self.cursor.round],
            stage.repeat,
            self.cursor.pass,
        );
        self.arena.reset();
        self.pieces = 0;
        self.sends.start(&self.steps.sends, &mut self.arena, lane, driver)?;

        self.inbound.clear();
        for (step, end) in self.steps.arrivals.iter().enumerate() {
            let from = driver.roster.peers[end.rank];
            let on_host = match end.address {
                _ if end.bytes == 0 => Some(Place { address: 0, kind: Memory::Host }),
                Some(to) => {
                    Some(driver.run.supplies.place(to, end.bytes)?).filter(|to| to.suits_host())
                }
                None => None,
            };
            self.inbound.push(if let Some(at) = on_host {
                let (sink, owner) =
                    (Sink::cached(at.address as *mut u8), Event::Landed.at(driver.id, lane, step));
                // SAFETY: see `Driver`.
                unsafe { driver.exchange.recv(from, end.envelope, sink, end.bytes, owner) };
                Inbound::Landing { at, uploaded: end.bytes, is_whole: false }
            } else {
                driver.exchange.hold(
                    from,
                    end.envelope,
                    end.bytes,
                    Event::Matched.at(driver.id, lane, step),
                );
                Inbound::Unmatched
            });
        }
        Ok(Phase::Matching)
    }

    /// Takes up what has matched or landed, and submits the round once it can.
    fn collect(&mut self, lane: u32, driver: &mut Driver) -> Result<Option<Phase>> {
        let (mut is_matched, mut is_landed) = (true, true);
        for step in 0..self.inbound.len() {
            if matches!(self.inbound[step], Inbound::Matched) {
                self.inbound[step] = self.take_up(step, lane, driver)?;
                driver.moved = true;
            }
            match self.inbound[step] {
                Inbound::Unmatched => is_matched = false,
                Inbound::Landing { is_whole: false, .. } => {
                    is_landed = false;
                    self.upload_chunks(step, lane, driver)?;
                }
                _ => {}
            }
        }
        let is_first = matches!(self.phase, Phase::Matching);
        if !is_matched || !(is_first || is_landed) {
            return Ok(None);
        }
        self.work.clear();
        if is_first {
            self.add_mapped_copies(driver)?;
        }
        if is_landed {
            self.add_the_rest(driver)?;
        }
        let queue = &mut driver.run.supplies.station.queues.lock().main;
        self.submit(&queue.target, driver)?;
        let on_device = |inbound: &Inbound| {
            !matches!(inbound, Inbound::Landing { at: Place { kind: Memory::Host, .. }, .. })
        };
        Ok(Some(if !is_landed {
            Phase::Landing
        } else if self.work.needs_host() {
            Phase::BeforeHost(queue.mark())
        } else if self.steps.copies.is_empty()
            && self.work.is_empty()
            && !self.inbound.iter().any(on_device)
        {
            Phase::Closing
        } else {
            Phase::Working(queue.mark())
        }))
    }

    fn submit(&self, on: &Target, driver: &Driver) -> Result<()> {
        let _enqueuing = ENQUEUING.read();
        self.check_leases()?;
        let device = &*driver.run.supplies.station.device;
        // SAFETY: see `Driver`.
        Ok(unsafe { self.work.submit(device, on, driver.job.reducer.as_ref()) }?)
    }

    /// The words of each arrival that has more than `count` pieces.
    fn longer_than(&self, count: usize, pieces: Pieces) -> impl Iterator<Item = &Words> {
        self.steps.arrivals.iter().zip(&self.inbound).filter_map(move |arrival| match arrival {
            (end, Inbound::Mapped { ring: Some((_, words)), .. })
                if pieces.count(end.bytes) > count =>
            {
                Some(words)
            }
            _ => None,
        })
    }

    /// Frees the slots that have been read, or ends the round's reading.
    fn end_work(&mut self, lane: u32, driver: &mut Driver) -> Result<Phase> {
        let mut next = None;
        for words in self.longer_than(self.pieces, driver.pieces()) {
            words.get(READ).store(self.pieces as u32, SeqCst);
            next = Some(Phase::BeforePiece);
        }
        next.map_or_else(|| self.answer(lane, driver), Ok)
    }

    /// Submits the next piece of every arrival that has one, once all of them are staged.
    fn read_piece(&mut self, driver: &mut Driver) -> Result<Option<Phase>> {
        let pieces = driver.pieces();
        let is_staged = |words: &Words| words.get(STAGED).load(SeqCst) as usize > self.pieces;
        if !self.longer_than(self.pieces, pieces).all(is_staged) {
            return Ok(None);
        }
        let (Run { supplies, flow, .. }, part) = (&mut *driver.run, pieces.nth(self.pieces));
        let (arrived, arena) = (|step: usize| self.inbound[step].arrived(), &mut self.piece_arena);
        arena.reset();
        self.work.clear();
        self.work.add_reads(&self.steps, arrived, part, *flow, supplies)?;
        if let Some(reducer) = &driver.job.reducer {
            let arithmetic = Arithmetic { reducer, ranks: driver.roster.peers.len() };
            self.work.add_folds(&self.steps, arrived, part, arithmetic, supplies, arena)?;
        }
        let queue = &mut driver.run.supplies.station.queues.lock().main;
        self.submit(&queue.target, driver)?;
        self.pieces += 1;
        let next = if self.work.needs_host() { Phase::BeforeHost } else { Phase::Working };
        Ok(Some(next(queue.mark())))
    }

    /// Maps or fetches a message that has matched, or else lets it land in pinned memory.
    fn take_up(&mut self, step: usize, lane: u32, driver: &mut Driver) -> Result<Inbound> {
        let End { rank, address, bytes, .. } = self.steps.arrivals[step];
        let (from, owner) = (driver.roster.peers[rank], Event::Landed.at(driver.id, lane, step));
        let supplies = &mut driver.run.supplies;
        let offer =
            bytemuck::try_pod_read_unaligned::<Offer>(driver.exchange.description(from, owner));
        let lease = offer.ok().and_then(|offer| supplies.fleet.words.lock().open(&offer.lease));
        if let (Ok(offer), Some(lease)) = (offer, lease) {
            if lease.is_revoked() {
                return Err(Halt::Revoked { rank });
            }
            let mapped = match offer.ring_bytes as usize {
                0 => Some((bytes, None)),
                ring_bytes => {
                    let words = supplies.fleet.words.lock().open(&offer.progress);
                    words.map(|words| (ring_bytes, Some((ring_bytes, words))))
                }
            };
            if let Some((mapped_bytes, ring)) = mapped
                && let Some(region) = supplies.import(&offer.descriptor, mapped_bytes, rank)
            {
                driver.counters.messages_received += 1;
                driver.counters.bytes_received += bytes as u64;
                return Ok(Inbound::Mapped { region, lease, ring });
            }
        }
        if driver.exchange.can_fetch_to_device(from, owner) {
            let at = match address {
                Some(to) => supplies.place(to, bytes)?,
                None => supplies.room(&mut self.arena, Space::Device, bytes, 0)?,
            };
            // SAFETY: see `Driver`.
            unsafe { driver.exchange.fetch_held(from, at.address as *mut u8, owner) };
            return Ok(Inbound::Landing { at, uploaded: bytes, is_whole: false });
        }
        let at = supplies.room(&mut self.arena, Space::Pinned, bytes, address.unwrap_or(0))?;
        // SAFETY: see `Driver`.
        unsafe { driver.exchange.land(from, at.address as *mut u8, owner) };
        // A reduction reads its input where it has landed.
        Ok(Inbound::Landing {
            at,
            uploaded: if address.is_some() { 0 } else { bytes },
            is_whole: false,
        })
    }

    /// Copies what has landed of a message on to the device, while the rest still travels.
    fn upload_chunks(&mut self, step: usize, lane: u32, driver: &mut Driver) -> Result<()> {
        let End { rank, address, bytes, .. } = self.steps.arrivals[step];
        let (Inbound::Landing { at, uploaded, .. }, Some(to)) = (&mut self.inbound[step], address)
        else {
            return Ok(());
        };
        let supplies = &driver.run.supplies;
        let chunk = supplies.fleet.policy.chunk_bytes;
        if bytes - *uploaded <= chunk {
            return Ok(());
        }
        let owner = Event::Landed.at(driver.id, lane, step);
        let landed = driver.exchange.landed_bytes(driver.roster.peers[rank], owner);
        if landed >= *uploaded + chunk {
            let (to, from) = (to + *uploaded, at.address + *uploaded);
            let piece = Transfer { to, from, bytes: landed - *uploaded, local: false };
            let on = supplies.station.queues.lock().main.target;
            // SAFETY: see `Driver`.
            unsafe { submit_copies(&*supplies.station.device, &on, &[piece], Flow::CopyEngine) }?;
            (*uploaded, driver.moved) = (landed, true);
        }
        Ok(())
    }

    fn add_mapped_copies(&mut self, driver: &mut Driver) -> Result<()> {
        let Run { supplies, flow, .. } = driver.run;
        let arrived = |step: usize| self.inbound[step].arrived();
        self.work.add_reads(&self.steps, arrived, Part::Whole, *flow, supplies)?;
        Ok(self.work.add_copies(&self.steps, *flow, supplies, &mut self.arena)?)
    }

    fn add_the_rest(&mut self, driver: &mut Driver) -> Result<()> {
        let supplies = &mut driver.run.supplies;
        for (end, inbound) in self.steps.arrivals.iter().zip(&self.inbound) {
            if let (Some(to), &Inbound::Landing { at, uploaded, .. }) = (end.address, inbound)
                && uploaded < end.bytes
            {
                let (from, bytes) =
                    (Place { address: at.address + uploaded, ..at }, end.bytes - uploaded);
                self.work.copy(
                    from,
                    supplies.place(to + uploaded, bytes)?,
                    bytes,
                    Flow::CopyEngine,
                );
            }
        }
        if let Some(reducer) = &driver.job.reducer {
            let arithmetic = Arithmetic { reducer, ranks: driver.roster.peers.len() };
            let arrived = |step: usize| self.inbound[step].arrived();
            self.work.add_folds(
                &self.steps,
                arrived,
                Part::Whole,
                arithmetic,
                supplies,
                &mut self.arena,
            )?;
        }
        Ok(())
    }

    fn fold_on_host(&mut self, driver: &mut Driver) -> Result<Phase> {
        let reducer =
            driver.job.reducer.as_ref().expect("only a reducing collective has reduce steps");
        let station = &driver.run.supplies.station;
        let queue = &mut station.queues.lock().main;
        // SAFETY: see `Driver`. The mark behind the submission has been reached.
        unsafe {
            self.work.fold_on_host(reducer)?;
            self.work.submit_results(&*station.device, &queue.target)?;
        }
        Ok(Phase::Working(queue.mark()))
    }

    /// Tells the senders that their bytes have been read.
    fn answer(&mut self, lane: u32, driver: &mut Driver) -> Result<Phase> {
        self.check_leases()?;
        for (step, (end, inbound)) in self.steps.arrivals.iter().zip(&self.inbound).enumerate() {
            if matches!(inbound, Inbound::Mapped { .. }) {
                let owner = Event::Answered.at(driver.id, lane, step);
                driver.exchange.answer_held(driver.roster.peers[end.rank], Kind::Done, owner);
                self.answers += 1;
            }
        }
        Ok(Phase::Closing)
    }

    fn check_leases(&self) -> Result<()> {
        let is_revoked = |inbound: &Inbound| matches!(inbound, Inbound::Mapped { lease, .. } if lease.is_revoked());
        match self.inbound.iter().position(is_revoked) {
            Some(step) => Err(Halt::Revoked { rank: self.steps.arrivals[step].rank }),
            None => Ok(()),
        }
    }
}

impl Inbound {
    fn arrived(&self) -> Arrived {
        match self {
            Self::Mapped { region, ring, .. } => Arrived {
                start: Place { address: region.address, kind: Memory::Peer },
                ring_bytes: ring.as_ref().map(|ring| ring.0),
            },
            Self::Landing { at, .. } => Arrived { start: *at, ring_bytes: None },
            Self::Unmatched | Self::Matched => {
                unreachable!("work is made once all have been taken up")
            }
        }
    }
}

impl Driver<'_> {
    pub fn pieces(&self) -> Pieces {
        Pieces::new(&self.run.supplies.fleet.policy, self.job.reducer.as_ref())
    }

    pub fn has_reached(&self, mark: Mark) -> Result<bool> {
        Ok(self.run.supplies.station.queues.lock().main.has_reached(mark)?)
    }
}
