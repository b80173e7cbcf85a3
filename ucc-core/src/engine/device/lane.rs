//! One lane of a plain post on device memory.
//!
//! A round offers each send, collects the offers of its peers, and submits all their copies at once
//! with one marker behind them. When the marker is reached it answers "done". A message that cannot
//! be mapped goes through pinned memory in chunks, as ordinary packets.

use super::Event;
use super::plain::Run;
use super::queue::Mark;
use super::station::ENQUEUING;
use super::steps::{End, Steps};
use super::supplies::{Arena, Kind as Memory, Place};
use super::words::{Words, WordsName};
use super::work::{Arithmetic, Work, submit_copies};
use crate::Error;
use crate::device::{Descriptor, Flow, Region, Space, Transfer};
use crate::engine::OperationId;
use crate::engine::operation::{Cursor, Job};
use crate::exchange::{Exchange, Kind, Sink, Ticket};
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

type Result<T> = std::result::Result<T, Halt>;

/// What the lanes of an operation work with.
///
/// The `unsafe` calls below all rest on one fact: the request's maker vouches for the buffers, the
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

/// What a sender tells its receiver.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Offer {
    descriptor: Descriptor,
    lease: WordsName,
}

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
    ticket: Option<Ticket>,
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

enum Inbound {
    Unmatched,
    Matched,
    Mapped {
        region: Region,
        lease: Words,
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
    /// Only messages are left.
    Closing,
    Ended,
}

#[derive(Default)]
pub(super) struct LaneRun {
    cursor: Cursor,
    phase: Phase,
    steps: Steps,
    outbound: Vec<Outbound>,
    inbound: Vec<Inbound>,
    downloads: Vec<Download>,
    shareable_copies: Vec<Transfer>,
    shareable_mark: Option<Mark>,
    /// Sends, pieces and answers that the protocol has yet to report.
    pending: usize,
    work: Work,
    arena: Arena,
}

impl LaneRun {
    pub fn restart(&mut self) {
        (self.cursor, self.phase, self.pending) = (Cursor::default(), Phase::Unstarted, 0);
    }

    /// Gives back the mappings and the borrowed memory.
    pub fn let_go(&mut self) {
        self.inbound.clear();
        self.arena.clear();
    }

    pub fn note(&mut self, event: Event, step: usize) {
        match event {
            Event::Taken | Event::Sent | Event::Answered => self.pending -= 1,
            Event::PushWanted => self.outbound[step].state = Sending::PushWanted,
            Event::Matched => self.inbound[step] = Inbound::Matched,
            Event::Landed => {
                if let Inbound::Landing { is_whole, .. } = &mut self.inbound[step] {
                    *is_whole = true;
                }
            }
        }
    }

    /// Goes on until it must wait, and says whether the lane has ended.
    pub fn advance(&mut self, lane: u32, driver: &mut Driver) -> Result<bool> {
        let (stages, blocks) = (&driver.job.planned.plan.lanes[lane as usize], &driver.job.blocks);
        loop {
            if !matches!(self.phase, Phase::Unstarted | Phase::Ended) {
                self.serve_sends(lane, driver)?;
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
                    driver.has_reached(mark)?.then(|| self.answer(lane, driver)).transpose()?
                }
                Phase::Closing if self.pending > 0 => None,
                Phase::Closing => {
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
        self.downloads.clear();
        self.shareable_copies.clear();
        self.outbound.clear();
        // The protocol points at the offers, so they must not move.
        self.outbound.reserve(self.steps.sends.len());
        for step in 0..self.steps.sends.len() {
            self.start_send(step, lane, driver)?;
        }
        self.shareable_mark = None;
        if !self.shareable_copies.is_empty() {
            let station = &driver.run.supplies.station;
            let queue = &mut station.queues.lock().main;
            // SAFETY: see `Driver`.
            unsafe {
                station.device.copy(&queue.target, &self.shareable_copies, Flow::CopyEngine)
            }?;
            self.shareable_mark = Some(queue.mark());
        }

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

    fn start_send(&mut self, step: usize, lane: u32, driver: &mut Driver) -> Result<()> {
        let End { rank, envelope, address, bytes } = self.steps.sends[step];
        let (to, address, supplies) =
            (driver.roster.peers[rank], address.unwrap_or(0), &mut driver.run.supplies);
        if bytes == 0 || supplies.place(address, bytes)?.suits_host() {
            let owner = Event::Sent.at(driver.id, lane, step);
            // SAFETY: see `Driver`.
            let is_done = unsafe {
                driver.exchange.send(
                    to,
                    envelope,
                    (address as *const u8, bytes),
                    Default::default(),
                    owner,
                )
            };
            self.pending += usize::from(!is_done);
            self.outbound.push(Outbound { offer: None, ticket: None, state: Sending::Away });
            return Ok(());
        }
        let same_process = driver.roster.shares_process(rank);
        let share = || {
            supplies.share(
                &mut self.arena,
                (address, bytes),
                same_process,
                &mut self.shareable_copies,
            )
        };
        let shared = driver.roster.is_near(rank).then(share).flatten();
        let is_ready = shared.is_none_or(|(_, is_copy)| !is_copy);
        self.outbound.push(Outbound {
            offer: shared
                .map(|(descriptor, _)| Offer { descriptor, lease: driver.run.lease.name() }),
            ticket: None,
            state: if is_ready { Sending::Away } else { Sending::Withheld },
        });
        let outbound = &mut self.outbound[step];
        let description = outbound.offer.as_ref().map_or(&[][..], bytemuck::bytes_of);
        let owner = Event::Taken.at(driver.id, lane, step);
        // SAFETY: the round, and with it the offer, lasts until the answer.
        let ticket = unsafe {
            driver.exchange.describe(to, (envelope, bytes), description, is_ready, owner)
        };
        outbound.ticket = Some(ticket);
        self.pending += 1;
        if shared.is_some() {
            driver.counters.messages_sent += 1;
            driver.counters.bytes_sent += bytes as u64;
        } else {
            // The receiver can only ask for packets, so they are made ready meanwhile.
            self.download(address, bytes, driver)?;
        }
        Ok(())
    }

    /// Starts to copy bytes to pinned memory unless that has begun, and returns which download it is.
    fn download(&mut self, from: usize, bytes: usize, driver: &mut Driver) -> Result<usize> {
        if let Some(index) =
            self.downloads.iter().position(|it| (it.from, it.bytes) == (from, bytes))
        {
            return Ok(index);
        }
        let supplies = &mut driver.run.supplies;
        let to = supplies.room(&mut self.arena, Space::Pinned, bytes, from)?.address;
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
            // SAFETY: see `Driver`.
            unsafe { supplies.station.device.copy(&queue.target, &[piece], Flow::CopyEngine) }?;
            queue.mark();
        }
        self.downloads.push(Download { from, bytes, to, first_mark });
        Ok(self.downloads.len() - 1)
    }

    /// Releases offers whose copy is made, and pushes chunks that have reached the host.
    fn serve_sends(&mut self, lane: u32, driver: &mut Driver) -> Result<()> {
        let is_copied = self.shareable_mark.map_or(Ok(false), |mark| driver.has_reached(mark))?;
        if is_copied {
            self.shareable_mark = None;
        }
        for step in 0..self.outbound.len() {
            let Outbound { ticket: Some(ticket), state, .. } = self.outbound[step] else {
                continue;
            };
            let End { address, bytes, .. } = self.steps.sends[step];
            self.outbound[step].state = match state {
                Sending::Withheld if is_copied => {
                    driver.exchange.mark_ready(ticket);
                    Sending::Away
                }
                Sending::PushWanted => {
                    if self.outbound[step].offer.is_some() {
                        driver.counters.messages_sent -= 1;
                        driver.counters.bytes_sent -= bytes as u64;
                    }
                    Sending::Pushing {
                        download: self.download(address.unwrap_or(0), bytes, driver)?,
                        chunk: 0,
                    }
                }
                Sending::Pushing { download, chunk } => {
                    let Download { to, first_mark, .. } = self.downloads[download];
                    let supplies = &driver.run.supplies;
                    if !supplies
                        .station
                        .queues
                        .lock()
                        .download
                        .has_reached(first_mark.plus(chunk))?
                    {
                        continue;
                    }
                    let chunk_bytes = supplies.fleet.policy.chunk_bytes;
                    let (at, owner) = (chunk * chunk_bytes, Event::Sent.at(driver.id, lane, step));
                    let piece = chunk_bytes.min(bytes - at);
                    // SAFETY: see `Driver`.
                    unsafe { driver.exchange.push(ticket, (to + at) as *const u8, piece, owner) };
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
            driver.moved = true;
        }
        Ok(())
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
        let station = &driver.run.supplies.station;
        let queue = &mut station.queues.lock().main;
        {
            let _enqueuing = ENQUEUING.read();
            self.check_leases()?;
            // SAFETY: see `Driver`.
            unsafe {
                self.work.submit(&*station.device, &queue.target, driver.job.reducer.as_ref())
            }?;
        }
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

    /// Maps a message that has matched, or else lets it land in pinned memory.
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
            if let Some(region) = supplies.import(&offer.descriptor, bytes, rank) {
                driver.counters.messages_received += 1;
                driver.counters.bytes_received += bytes as u64;
                return Ok(Inbound::Mapped { region, lease });
            }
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
        for (end, inbound) in self.steps.arrivals.iter().zip(&self.inbound) {
            if let (Some(to), Inbound::Mapped { .. }) = (end.address, inbound) {
                self.work.copy(inbound.place(), supplies.place(to, end.bytes)?, end.bytes, *flow);
            }
        }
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
            let arrived = |step: usize| self.inbound[step].place();
            self.work.add_folds(&self.steps, arrived, arithmetic, supplies, &mut self.arena)?;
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
                self.pending += 1;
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
    fn place(&self) -> Place {
        match self {
            Self::Mapped { region, .. } => Place { address: region.address, kind: Memory::Peer },
            Self::Landing { at, .. } => *at,
            Self::Unmatched | Self::Matched => {
                unreachable!("work is made once all have been taken up")
            }
        }
    }
}

impl Driver<'_> {
    fn has_reached(&self, mark: Mark) -> Result<bool> {
        Ok(self.run.supplies.station.queues.lock().main.has_reached(mark)?)
    }
}
