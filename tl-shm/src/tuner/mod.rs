//! Chooses the way of each message between two contexts, for each role and size class.
//!
//! The sender times its fills, and says in each packet what they took. The receiver adds its own
//! drains or reads, so waiting for a late rank counts for nothing. It runs a [`Chooser`] on those
//! costs, and publishes the way that it wants next as [`Advice`].
//!
//! If one of two ranks reads while the other asks for cells, the first does both copies in turn. So
//! in an exchange one rank of the pair, its leader, advises for both directions.

use std::time::{Duration, Instant};

use ucc_base::chooser::{Chooser, Sampling};
use ucc_base::copy::{METHOD_MIN_BYTES, Method, claims_fast_string_move};
use ucc_proto::transport::{Choice, Role, SendPattern};

use crate::advice::Advice;
use crate::cells;
use crate::way::{Way, WaySet};

const CLASSES: usize = Advice::ENTRIES / Role::COUNT;
const ROLES: [Role; Role::COUNT] = [
    Role::Transfer,
    Role::OneWay,
    Role::OneWayInput,
    Role::Exchange,
    Role::SharedExchange,
    Role::InputExchange,
    Role::SharedInputExchange,
    Role::ResultExchange,
];
/// In advice: time every message.
const ON_TRIAL: u8 = 0x80;
/// What its RTS adds to a single copy, and what the RTS and the FIN add where each must wait
/// for a core.
const HANDSHAKE: Duration = Duration::from_nanos(600);
const OVERSUBSCRIBED_HANDSHAKE: Duration = Duration::from_nanos(6000);
/// A leader that sends this many messages of a class, and gets none, leaves the class to its peer.
const UNANSWERED_SENDS: u8 = 64;

/// How many smaller classes a new one may learn from.
const LIKE_CLASSES: usize = 4;

/// A role and a size class. Each class spans a factor of two.
#[derive(Clone, Copy, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
struct Class(u8);

impl Class {
    #[inline(always)]
    fn of(role: Role, bytes: usize) -> Self {
        // A message of one small cell always travels in it, so its role changes little.
        let role = if bytes <= cells::SMALL_BYTES { Role::Transfer } else { role };
        let size = ((bytes - 1) / METHOD_MIN_BYTES).max(1).ilog2() as usize;
        Self((role as usize * CLASSES + size.min(CLASSES - 1)) as u8)
    }

    #[inline(always)]
    fn index(self) -> usize {
        usize::from(self.0) % Advice::ENTRIES
    }

    fn role(self) -> Role {
        ROLES[self.index() / CLASSES]
    }

    #[inline(always)]
    fn is_two_way(self) -> bool {
        self.index() >= Role::Exchange as usize * CLASSES
    }

    /// The largest message in it.
    #[inline(always)]
    fn bytes(self) -> usize {
        (2 * METHOD_MIN_BYTES) << (self.index() % CLASSES)
    }
}

/// What a sender has decided for one message. It travels with the RTS and with each cell.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Label {
    pub way: Way,
    class: Class,
    flags: u8,
    /// How many messages share the sender's time, or this message's cells.
    messages: u8,
}

impl Label {
    const TIMED: u8 = 1;
    /// The sender has a core and nothing to receive, so its fills run beside the drains.
    const OVERLAPS: u8 = 2;
    const OVERSUBSCRIBED: u8 = 4;
    const SHARED: u8 = 8;
    /// It could have been eager, and is a rendezvous only because that is faster.
    pub const RECALLABLE: u8 = 16;
    /// The packet is the message's last cell.
    pub const LAST: u8 = 32;

    /// For a message whose way is not measured.
    #[inline(always)]
    pub fn fixed(way: Way) -> Self {
        Self { way, ..bytemuck::Zeroable::zeroed() }
    }

    #[inline(always)]
    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub fn with(self, flag: u8, is_set: bool) -> Self {
        Self { flags: self.flags | if is_set { flag } else { 0 }, ..self }
    }

    #[inline(always)]
    pub fn is_timed(self) -> bool {
        self.has(Self::TIMED)
    }

    /// Whether the sender has no other message to go on with.
    pub fn is_alone(self) -> bool {
        self.messages <= 1 && !self.has(Self::OVERSUBSCRIBED)
    }

    /// A guess at a way's cost beside the others', which only sets the order of the first trials.
    fn expected_cost(self, way: Way) -> f32 {
        let bytes = self.class.bytes();
        // Where ranks outnumber cores, and for short messages to many peers, times are noisy. So
        // the trials of all but the likeliest ways are put off.
        if self.has(Self::OVERSUBSCRIBED) || bytes <= cells::SMALL_BYTES && self.messages > 1 {
            let prefers_rep_movsb = bytes > cells::SMALL_BYTES && claims_fast_string_move();
            return match way {
                // Unlike a loop, it need not fetch a cell from the core that last read it.
                Way::REP_MOVSB if prefers_rep_movsb => 1.0,
                Way::VECTOR if prefers_rep_movsb => 1.6,
                Way::VECTOR => 1.0,
                // It makes the sender wait for the receiver, as one in an exchange does anyway.
                Way::SINGLE_COPY if self.class.is_two_way() && bytes >= 64 << 10 => 1.1,
                _ => 2.6,
            };
        }
        match way {
            // The kernel's copy cannot go past the cache, as that of a long result should.
            Way::SINGLE_COPY if Method::for_block(bytes) == Method::Streaming => 1.3,
            Way::SINGLE_COPY if bytes > 128 << 10 => 0.9,
            Way::SINGLE_COPY => 1.1,
            _ => way.drain().expected_cost(bytes),
        }
    }

    /// How long a message took, from the times of its parts.
    fn time_of(self, sample: &Sample) -> Duration {
        let Sample { fill, drain, cells, .. } = *sample;
        // A loop's last stores overlap with the work that follows it, which its time does not show.
        let fill =
            if self.way.fill() == Method::RepMovsb { fill + (fill + drain) / 10 } else { fill };
        let messages = u32::from(self.messages.max(1));
        match (cells, self.has(Self::OVERLAPS), self.has(Self::SHARED)) {
            (0, ..) if self.has(Self::OVERSUBSCRIBED) => drain + OVERSUBSCRIBED_HANDSHAKE,
            (0, ..) => drain + HANDSHAKE,
            (_, true, is_shared) => {
                let fill = if is_shared { fill } else { fill * messages };
                fill.max(drain) + fill.min(drain) / cells
            }
            (_, false, true) => fill / messages + drain,
            (_, false, false) => fill + drain,
        }
    }
}

impl From<Choice> for Label {
    #[inline(always)]
    fn from(choice: Choice) -> Self {
        bytemuck::cast(choice)
    }
}

impl From<Label> for Choice {
    #[inline(always)]
    fn from(label: Label) -> Self {
        bytemuck::cast(label)
    }
}

/// The parts so far of a message that is being timed.
#[derive(Clone, Copy, Default)]
struct Sample {
    fill: Duration,
    drain: Duration,
    cells: u32,
    bytes: usize,
    /// Whether it includes page faults.
    is_spoilt: bool,
}

/// The advice of both sides of a pair.
#[derive(Clone, Copy)]
pub struct Boards<'a> {
    pub own: &'a Advice,
    pub theirs: &'a Advice,
}

#[derive(Default)]
struct ClassState {
    sends: u8,
    /// The advice as it was last read.
    advice: u8,
    unanswered_sends: u8,
    chooser: Option<Box<Chooser>>,
}

impl ClassState {
    #[inline]
    fn read_advice(&mut self, boards: Boards, class: Class, leads: bool, is_sampled: bool) {
        self.advice = if leads { boards.own.get(class.index()) } else { 0 };
        if self.advice == 0 {
            self.advice = boards.theirs.get(class.index());
        } else if is_sampled || self.advice & ON_TRIAL != 0 {
            self.unanswered_sends += 1;
            if self.unanswered_sends == UNANSWERED_SENDS {
                self.unanswered_sends = 0;
                boards.own.set(class.index(), 0);
            }
        }
    }
}

/// One side of a pair.
pub struct Tuner {
    /// What both sides allow. With `can_read`, what this side may ask for.
    allowed: WaySet,
    can_read: bool,
    is_leader: bool,
    /// By the class's index, as far as any has been used.
    classes: Vec<ClassState>,
    sample: Sample,
    /// When this side began to drain or read what is being timed.
    start: Option<Instant>,
    /// A read that is timed until the peer has answered this side's RTS, and when it ended.
    unanswered_read: Option<(Label, Sample, Instant)>,
}

impl Tuner {
    pub fn new(allowed: WaySet, can_read: bool, is_leader: bool) -> Self {
        let (classes, sample) = (Vec::new(), Sample::default());
        Self { allowed, can_read, is_leader, classes, sample, start: None, unanswered_read: None }
    }

    #[inline(always)]
    fn state(&mut self, class: Class) -> &mut ClassState {
        if self.classes.len() <= class.index() {
            self.classes.resize_with(class.index() + 1, ClassState::default);
        }
        &mut self.classes[class.index()]
    }

    /// Whether the peer can be expected to read this side's memory. A refusal holds both ways.
    pub fn has_single_copy(&self) -> bool {
        self.can_read && self.allowed.contains(Way::SINGLE_COPY)
    }

    /// Decides for a message that this side sends.
    #[inline]
    pub fn choose(&mut self, boards: Boards, bytes: usize, pattern: SendPattern) -> Label {
        match self.allowed.only() {
            _ if bytes < METHOD_MIN_BYTES => return Label::fixed(Way::VECTOR),
            Some(way) => return Label::fixed(way),
            None => {}
        }
        let class = Class::of(pattern.role, bytes);
        let leads = self.is_leader && class.is_two_way();
        let state = self.state(class);
        state.sends = state.sends.wrapping_add(1);
        let is_sampled = state.sends & (Sampling::for_bytes(bytes).interval - 1) == 0;
        // A short message cannot afford a look at shared memory, and settled advice changes only
        // after a sample.
        let is_settled = state.advice != 0 && state.advice & ON_TRIAL == 0;
        if bytes > cells::SMALL_BYTES || !is_settled || state.sends % 16 == 4 {
            state.read_advice(boards, class, leads, is_sampled);
        }
        let advice = state.advice;
        let way = Way((advice & !ON_TRIAL).wrapping_sub(1));
        let label = Label { way, class, flags: 0, messages: pattern.messages }
            .with(Label::TIMED, is_sampled || advice == 0 || advice & ON_TRIAL != 0)
            .with(Label::OVERLAPS, pattern.only_sends && !pattern.is_oversubscribed)
            .with(Label::OVERSUBSCRIBED, pattern.is_oversubscribed)
            .with(Label::SHARED, pattern.is_shared);
        if advice != 0 && self.allowed.contains(way) { label } else { self.with_first_way(label) }
    }

    #[cold]
    fn with_first_way(&self, label: Label) -> Label {
        let ways = self.allowed.candidates(label.class.role(), label.class.bytes());
        let way = ways.min_by(|&a, &b| label.expected_cost(a).total_cmp(&label.expected_cost(b)));
        Label { way: way.unwrap_or(Way::VECTOR), ..label }
    }

    /// Starts the clock for a drain or a read.
    #[inline]
    pub fn start_timing(&mut self) {
        self.start = Some(Instant::now());
    }

    /// Discards the time of the message that is being drained, which uses a cell for the first time.
    #[cold]
    pub fn spoil_sample(&mut self) {
        self.sample.is_spoilt = true;
    }

    /// Stops the clock after a cell, which took `fill` to write.
    #[inline(never)]
    pub fn note_cell(&mut self, boards: Boards, label: Label, bytes: usize, fill: Duration) {
        let Some(start) = self.start.take() else { return };
        let sample = &mut self.sample;
        sample.drain += start.elapsed();
        sample.fill += fill;
        sample.cells += 1;
        sample.bytes += bytes;
        if label.has(Label::LAST) {
            let sample = std::mem::take(sample);
            if !sample.is_spoilt {
                self.record(boards, label, &sample);
            }
        }
    }

    /// Stops the clock after a single copy. In an exchange, the call ends only once the peer has
    /// read too, so with `awaits_answer` the time until then counts as well.
    #[inline(never)]
    pub fn note_read(&mut self, boards: Boards, label: Label, bytes: usize, awaits_answer: bool) {
        let Some(start) = self.start.take() else { return };
        let end = Instant::now();
        let sample = Sample { drain: end - start, bytes, ..Sample::default() };
        if awaits_answer && label.is_alone() && label.class.is_two_way() {
            self.unanswered_read = Some((label, sample, end));
        } else {
            self.record(boards, label, &sample);
        }
    }

    /// Takes in that the peer has answered an RTS.
    #[inline]
    pub fn note_answer(&mut self, boards: Boards) {
        if let Some((label, mut sample, end)) = self.unanswered_read.take() {
            // A peer that takes much longer was held up by something else.
            sample.drain += end.elapsed().min(sample.drain / 2);
            self.record(boards, label, &sample);
        }
    }

    fn record(&mut self, boards: Boards, label: Label, sample: &Sample) {
        let class = label.class;
        if class.is_two_way() && !self.is_leader && boards.theirs.get(class.index()) != 0 {
            return;
        }
        let known = self.state(class).chooser.take();
        let mut chooser = known.unwrap_or_else(|| self.new_chooser(label));
        chooser.record(label.way.0, label.time_of(sample).as_secs_f32() / sample.bytes as f32);
        let advice = (chooser.way() + 1) | if chooser.is_on_trial() { ON_TRIAL } else { 0 };
        let state = self.state(class);
        (state.chooser, state.unanswered_sends) = (Some(chooser), 0);
        boards.own.set(class.index(), advice);
    }

    #[cold]
    fn new_chooser(&self, label: Label) -> Box<Chooser> {
        let class = label.class;
        let is_possible = |way| self.can_read || way != Way::SINGLE_COPY;
        let ways = WaySet::of(|way| self.allowed.contains(way) && is_possible(way));
        // The next smaller sizes of the same role have had far more messages to learn from.
        let smaller = &self.classes[class.index() - class.index() % CLASSES..class.index()];
        let like = smaller.iter().rev().take(LIKE_CLASSES).find_map(|it| it.chooser.as_deref());
        let like = like.filter(|_| !label.has(Label::OVERSUBSCRIBED));
        let ways = ways.candidates(class.role(), class.bytes()).map(|way| {
            let known =
                like.and_then(|like| like.ratio(way.0).or(like.ratio(way.with_cached_drain().0)));
            (way.0, known.unwrap_or(1.0) * label.expected_cost(way))
        });
        // Where ranks outnumber cores, a slow pair also takes time from those that share its core.
        let sharers =
            label.messages.saturating_mul(if label.has(Label::OVERSUBSCRIBED) { 2 } else { 1 });
        Box::new(Chooser::new(ways, Sampling::for_bytes(class.bytes()).shared_by(sharers)))
    }
}

#[cfg(test)]
mod tests;
