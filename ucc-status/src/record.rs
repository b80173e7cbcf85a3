//! The page that a context keeps about itself, in a memory file. Its peers' cards follow it there.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use ucc_base::host;
use ucc_base::memfd::{self, Mapping};
use ucc_base::process::Process;
use ucc_proto::signature::Signature;

use crate::card::{Card, Token};
use crate::snapshot::{LAST_CALLS, PastCall, SLOWEST_PEERS, Snapshot, State, Waits};
use crate::system;

/// Its number changes with the layout.
pub(crate) const LABEL: &CStr = c"ucc-status-2";
const PAGE_BYTES: usize = 4096;
/// Twice what is shown, so that the calls that are read are not those being overwritten.
const RING: usize = 2 * LAST_CALLS;
/// The low bits of a time stamp are those of its call's number.
const NUMBER_BITS: u32 = 24;
const LONG_WAIT: Duration = Duration::from_millis(500);
const CLAIMS: usize = 32;
const BLAMES: usize = 32;
/// For how long a failure's culprit, or a peer's shortage, explains what happens next.
pub(crate) const EXPLAINS_FOR_MS: u64 = 10_000;

/// Only its context writes it, apart from the last three fields. Times are of [`system::clock`].
#[repr(C, align(64))]
pub(crate) struct Record {
    /// The team, the signature and the time stamp of the latest calls.
    ring: [[AtomicU64; 4]; RING],
    calls: AtomicU64,
    token: AtomicU64,
    created_at: AtomicU64,
    polled_at: AtomicU64,
    /// When a thread was last blocked on a call.
    blocked_at: AtomicU64,
    /// When it last showed a long, blocked wait.
    held_at: AtomicU64,
    /// A culprit, with the number of calls and the time when it was named.
    held_up_by: [AtomicU64; 3],
    waited_us: AtomicU64,
    slowest_peers: [[AtomicU64; 2]; SLOWEST_PEERS],
    /// Odd while the waits are written.
    version: AtomicU64,
    waits: [AtomicU64; size_of::<Waits>() / 8],
    /// What has been reported, and the id of the request that got the right to.
    claims: [[AtomicU64; 2]; CLAIMS],
    /// A peer, its shortage, and when it told of that.
    notice: [AtomicU64; 3],
    /// A peer, the culprit of a failure that it has had, and when it told of that.
    blames: [[AtomicU64; 3]; BLAMES],
}

const _: () = assert!(size_of::<Record>() <= PAGE_BYTES);

/// What a rank has run out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// Descriptors, with its limit.
    Descriptors(u64),
    /// Memory.
    Memory,
}

impl std::fmt::Display for Shortage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Descriptors(limit) => {
                write!(formatter, "file descriptors (ulimit -n is {limit})")
            }
            Self::Memory => formatter.write_str("memory"),
        }
    }
}

/// What is asked of a record. The answer is always its snapshot.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Request {
    pub subject: Token,
    /// The same when the request is repeated.
    pub id: u64,
    kind: u64,
    /// The rank that a claim, a notice or a blame is about.
    about: Token,
    numbers: [u64; 2],
}

const CLAIM: u64 = 1;
const NOTICE: u64 = 2;
const BLAME: u64 = 3;

impl Request {
    pub fn read(subject: Token) -> Self {
        Self { subject, id: host::unique_token(), ..Self::zeroed() }
    }

    /// Asks for the right to report `about`, which has made so many `calls` and held the asker up
    /// for `age`.
    pub fn claim(subject: Token, about: Token, calls: u64, age: Duration) -> Self {
        Self { kind: CLAIM, about, numbers: [calls, age.as_millis() as u64], ..Self::read(subject) }
    }

    pub fn notice(subject: Token, about: Token, shortage: Shortage) -> Self {
        let limit = if let Shortage::Descriptors(limit) = shortage { limit } else { 0 };
        Self { kind: NOTICE, about, numbers: [limit, 0], ..Self::read(subject) }
    }

    /// Says that a team of `about` has failed because of `culprit`.
    pub fn blame(subject: Token, about: Token, culprit: Token) -> Self {
        Self { kind: BLAME, about, numbers: [culprit, 0], ..Self::read(subject) }
    }
}

fn store<const N: usize>(words: &[AtomicU64; N], values: [u64; N]) {
    words.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
}

fn load<const N: usize>(words: &[AtomicU64; N]) -> [u64; N] {
    words.each_ref().map(|word| word.load(Relaxed))
}

fn told_by(peer: Token, words: &[AtomicU64; 3]) -> Option<u64> {
    let [about, what, told_at] = load(words);
    (about == peer && system::clock() < told_at + EXPLAINS_FOR_MS).then_some(what)
}

impl Record {
    /// Adds a call, and returns its number.
    #[inline(always)]
    pub fn add_call(&self, team: u64, signature: Signature) -> u64 {
        let number = self.calls.load(Relaxed) + 1;
        let (entry, [what, bytes]) = (self.entry(number), bytemuck::cast(signature));
        entry[0].store(team, Relaxed);
        entry[1].store(what, Relaxed);
        entry[2].store(bytes, Relaxed);
        self.calls.store(number, Release);
        number
    }

    #[inline(always)]
    fn entry(&self, number: u64) -> &[AtomicU64; 4] {
        &self.ring[number as usize % RING]
    }

    /// One of every [`LAST_CALLS`] calls in a row needs a time.
    pub fn stamp(&self, number: u64, now: u64) {
        self.entry(number)[3].store((now << NUMBER_BITS) | (number % (1 << NUMBER_BITS)), Relaxed);
    }

    #[inline]
    pub fn describe_transfer(&self, summary: u64) {
        self.entry(self.calls.load(Relaxed))[2].store(summary, Relaxed);
    }

    pub fn note_poll(&self, now: u64, is_blocked: bool) {
        is_blocked.then(|| self.blocked_at.store(now, Relaxed));
        self.polled_at.store(now, Relaxed);
    }

    pub fn set_waits(&self, waits: &Waits) {
        if waits.shown().iter().any(|wait| wait.is_blocked() && wait.age() >= LONG_WAIT) {
            self.held_at.store(system::clock(), Relaxed);
        }
        let version = self.version.load(Relaxed);
        self.version.store(version + 1, Relaxed);
        fence(Release);
        store(&self.waits, bytemuck::cast(*waits));
        self.version.store(version + 2, Release);
    }

    pub fn set_held_up_by(&self, culprit: Token) {
        store(&self.held_up_by, [culprit, self.calls.load(Relaxed), system::clock()]);
    }

    /// Sets the microseconds waited for all peers and for one, which is shown if it is among the
    /// slowest.
    pub fn set_waited(&self, in_all: u64, peer: Token, for_peer: u64) {
        self.waited_us.store(in_all, Relaxed);
        let mut slots = self.slowest_peers.iter();
        let slot = (slots.clone().find(|slot| slot[0].load(Relaxed) == peer))
            .or_else(|| slots.by_ref().min_by_key(|slot| slot[1].load(Relaxed)));
        if let Some(slot) = slot.filter(|slot| slot[1].load(Relaxed) < for_peer) {
            store(slot, [peer, for_peer]);
        }
    }

    /// What `peer` has lately said that it lacks.
    pub fn shortage_of(&self, peer: Token) -> Option<Shortage> {
        let limit = told_by(peer, &self.notice)?;
        Some(if limit == 0 { Shortage::Memory } else { Shortage::Descriptors(limit) })
    }

    /// Whom `peer` has lately blamed for a failure.
    pub fn blamed_by(&self, peer: Token) -> Option<Token> {
        self.blames.iter().find_map(|slot| told_by(peer, slot))
    }

    /// The slot that `peer` has, or else the oldest. Many peers tell of one failure at once.
    fn claim_blame_slot(&self, peer: Token, now: u64) -> &[AtomicU64; 3] {
        loop {
            let slots = self.blames.iter().map(|slot| (slot, load(slot)));
            let best = slots.min_by_key(|&(_, [about, _, told_at])| (about != peer, told_at));
            let (slot, [.., told_at]) = best.expect("there are slots");
            if slot[2].compare_exchange(told_at, now, Relaxed, Relaxed).is_ok() {
                return slot;
            }
        }
    }

    pub fn serve(&self, request: &Request) -> Snapshot {
        let told = [request.about, request.numbers[0], system::clock()];
        match request.kind {
            NOTICE => store(&self.notice, told),
            BLAME => store(self.claim_blame_slot(request.about, told[2]), told),
            _ => {}
        }
        let is_granted = request.kind == CLAIM && self.claim(request);
        Snapshot { is_granted: is_granted.into(), ..self.snapshot() }
    }

    /// Refuses if the same rank has been reported in the same call, or during the asker's wait.
    fn claim(&self, &Request { id, about, numbers: [calls, age], .. }: &Request) -> bool {
        let ([slot, owner], now) = (&self.claims[about as usize % CLAIMS], system::clock() as u32);
        let new = (about | 1 << 63) >> 48 << 48 | u64::from(calls as u16) << 32 | u64::from(now);
        let is_known = |old: u64| {
            let is_recent = u64::from(now.wrapping_sub(old as u32)) <= age;
            old >> 32 == new >> 32 || old >> 48 == new >> 48 && is_recent
        };
        if slot.fetch_update(Relaxed, Relaxed, |old| (!is_known(old)).then_some(new)).is_ok() {
            owner.store(id, Relaxed);
        }
        owner.load(Relaxed) == id
    }

    fn snapshot(&self) -> Snapshot {
        let (calls, waits) = (self.calls.load(Acquire), self.waits());
        let ([culprit, calls_then, named_at], now) = (load(&self.held_up_by), system::clock());
        let is_held_up = calls_then == calls && now < named_at + EXPLAINS_FOR_MS;
        Snapshot {
            waits,
            last_calls: std::array::from_fn(|back| {
                self.past_call(calls.wrapping_sub(back as u64), now)
            }),
            slowest_peers: self.slowest_peers.each_ref().map(load),
            waited_us: self.waited_us.load(Relaxed),
            calls,
            poll_age_ms: now.saturating_sub(self.polled_at.load(Relaxed)),
            blocked_age_ms: now.saturating_sub(self.blocked_at.load(Relaxed)),
            held_age_ms: now.saturating_sub(self.held_at.load(Relaxed)),
            lifetime_ms: now.saturating_sub(self.created_at.load(Relaxed)),
            held_up_by: if is_held_up { culprit } else { 0 },
            is_read: 1,
            ..Snapshot::unread(State::Running)
        }
    }

    /// A rank that was stopped as it wrote them shows none.
    fn waits(&self) -> Waits {
        let read = |_| {
            let (version, words) = (self.version.load(Acquire), load(&self.waits));
            fence(Acquire);
            (version % 2 == 0 && self.version.load(Relaxed) == version).then_some(words)
        };
        (0..100).find_map(read).map_or(Waits::zeroed(), bytemuck::cast)
    }

    fn past_call(&self, number: u64, now: u64) -> PastCall {
        let [team, what, bytes, _] = load(self.entry(number));
        let time_of = |back: u64| {
            let number = number.wrapping_sub(back);
            let stamp = self.entry(number)[3].load(Relaxed);
            (stamp ^ number)
                .is_multiple_of(1 << NUMBER_BITS)
                .then_some((back, stamp >> NUMBER_BITS))
        };
        // With no stamp left, the ring has been overwritten while it was read.
        let (back, time) = (0..LAST_CALLS as u64).find_map(time_of).unwrap_or((0, now));
        let age_ms = now.saturating_sub(time).min(u32::MAX.into()) as u32;
        let signature = bytemuck::cast([what, bytes]);
        PastCall { team, signature, age_ms, is_bound: (back > 0).into() }
    }
}

/// A record, and the memory that it lies in.
pub(crate) enum RecordFile {
    Shared(File, Mapping),
    /// Nobody else can read it.
    Private(Box<Record>),
}

impl RecordFile {
    pub fn private() -> Self {
        // SAFETY: a record is only integers.
        Self::Private(Box::new(unsafe { std::mem::zeroed() }))
    }

    pub fn create(token: Token) -> io::Result<Self> {
        let file = memfd::create(LABEL, PAGE_BYTES)?;
        if file.as_raw_fd() as u64 > (ucc_base::descriptors::limit() / 8 * 7).max(64) {
            return Err(io::Error::other("the program has few descriptors left (ulimit -n)"));
        }
        let this = Self::map(file)?;
        this.record().token.store(token, Relaxed);
        this.record().created_at.store(system::clock(), Relaxed);
        Ok(this)
    }

    pub fn open(pid: u32, fd: u32) -> io::Result<Self> {
        Self::map(memfd::open(pid, fd, LABEL)?)
    }

    fn map(file: File) -> io::Result<Self> {
        let mapping = Mapping::new(&file)?;
        let is_whole = mapping.bytes() >= PAGE_BYTES;
        is_whole.then_some(Self::Shared(file, mapping)).ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn record(&self) -> &Record {
        match self {
            // SAFETY: the page is mapped and cannot shrink, and any bytes are a record.
            Self::Shared(_, mapping) => unsafe { &*mapping.base().cast() },
            Self::Private(record) => record,
        }
    }

    pub fn file(&self) -> Option<&File> {
        if let Self::Shared(file, _) = self { Some(file) } else { None }
    }

    /// Serves a request for the record of `pid`, which has it open as `fd`.
    pub fn serve_at((pid, fd): (u32, u32), request: &Request) -> Snapshot {
        let is_stopped = || Process::new(pid).is_stopped();
        match Self::open(pid, fd) {
            Ok(file) if file.record().token.load(Relaxed) == request.subject => {
                let process = if is_stopped() { State::Stopped } else { State::Running };
                Snapshot { process: process as u8, ..file.record().serve(request) }
            }
            _ if system::has_ended(pid) => Snapshot::unread(State::Gone),
            _ if is_stopped() => Snapshot::unread(State::Stopped),
            Ok(_) => Snapshot::unread(State::Gone),
            Err(error) if error.kind() == io::ErrorKind::NotFound && fd != u32::MAX => {
                Snapshot::unread(State::Gone)
            }
            Err(_) => Snapshot::unread(State::Silent),
        }
    }

    /// The context's own card, and then those of its peers by their ids. Some may be zeros.
    pub fn cards(&self) -> Vec<Card> {
        let mut cards = vec![Card::zeroed(); self.card_count()];
        self.read_cards(0, &mut cards);
        cards
    }

    pub fn card_count(&self) -> usize {
        let bytes = self.file().and_then(|file| file.metadata().ok()).map_or(0, |it| it.len());
        (bytes as usize).saturating_sub(PAGE_BYTES) / size_of::<Card>()
    }

    pub fn card(&self, index: usize) -> Option<Card> {
        let mut card = [Card::zeroed()];
        self.read_cards(index, &mut card);
        Some(card[0]).filter(|card| card.token != 0)
    }

    fn read_cards(&self, first: usize, cards: &mut [Card]) {
        let offset = (PAGE_BYTES + first * size_of::<Card>()) as u64;
        let _ = self.file().map(|file| file.read_exact_at(bytemuck::cast_slice_mut(cards), offset));
    }

    /// Writes as many as the limit on a file's size allows.
    pub fn set_cards(&self, cards: &[Card]) {
        let room = host::max_file_bytes().saturating_sub(PAGE_BYTES as u64) as usize;
        let bytes = bytemuck::cast_slice(&cards[..cards.len().min(room / size_of::<Card>())]);
        let _ = self.file().map(|file| file.write_all_at(bytes, PAGE_BYTES as u64));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_reported_once_for_each_time_that_it_holds_the_job_up() {
        let file = RecordFile::private();
        let claim = |about, calls, age| Request::claim(1, about, calls, Duration::from_millis(age));
        let is_granted = |request: &Request| file.record().serve(request).is_granted == 1;
        let first = claim(7 << 48, 5, 0);
        assert!(is_granted(&first) && is_granted(&first), "a repeated request gets its answer");
        std::thread::sleep(Duration::from_millis(30));
        assert!(!is_granted(&claim(7 << 48, 5, 0)), "it has made no call since");
        assert!(!is_granted(&claim(7 << 48, 6, 60_000)), "the asker was waiting then");
        assert!(is_granted(&claim(7 << 48, 6, 0)) && is_granted(&claim(8 << 48, 6, 60_000)));
    }

    #[test]
    fn peers_whose_tokens_are_alike_keep_their_own_blames() {
        let (file, peers) = (RecordFile::private(), (1..=BLAMES as u64).map(|it| it << 32));
        for peer in peers.clone().chain([1 << 32; 3]) {
            file.record().serve(&Request::blame(1, peer, peer + 1));
        }
        peers.for_each(|peer| assert_eq!(file.record().blamed_by(peer), Some(peer + 1)));
    }

    #[test]
    fn a_call_without_a_time_stamp_has_the_age_of_an_earlier_one_as_its_bound() {
        let (file, now) = (RecordFile::private(), system::clock());
        for _ in 0..20 {
            let number = file.record().add_call(1, Signature::TRANSFER);
            (number % 8 == 1).then(|| file.record().stamp(number, now - 100 + number));
        }
        let ages = [20, 17, 13].map(|number| file.record().past_call(number, now));
        assert_eq!(ages.map(|call| (call.age_ms, call.is_bound)), [(83, 1), (83, 0), (91, 1)]);
    }
}
