//! One rank at one moment. It is plain data that fits one unfragmented datagram, and its times are
//! ages in milliseconds, so that no two clocks are compared.

use std::fmt;
use std::time::Duration;

use bytemuck::{Contiguous, Pod, Zeroable};
use ucc_proto::signature::Signature;

use crate::card::Token;

/// The most waits that a rank shows.
pub const MAX_WAITS: usize = 10;
pub(crate) const LAST_CALLS: usize = 8;
/// For how many peers a rank shows the time that it has waited.
pub(crate) const SLOWEST_PEERS: usize = 12;
/// A rank that has not polled for so long has left the library. One that waits polls at least
/// twice as often.
const POLL_GAP_MS: u64 = 600;
/// A rank that has been in a call so recently counts as running.
const CALL_GAP_MS: u64 = 100;

/// What a wait is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u8)]
pub enum WaitKind {
    /// For the peer to take a message.
    Send,
    /// For the peer's message.
    Recv,
    /// For the peer's GPU.
    Stream,
    /// For the rank's own GPU.
    Device,
    /// For a message from any rank.
    AnyRank,
}

/// A running call, and one thing that it waits for.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Wait {
    /// The context that is waited for, if any.
    pub peer: Token,
    /// The team's id.
    pub team: u64,
    /// The call's number in its team.
    pub call: u64,
    /// What was called.
    pub signature: Signature,
    /// The time since nothing was last known to be under way between the two.
    pub quiet_age_ms: u64,
    /// The tag of the message.
    pub tag: u32,
    /// For how long the call has not moved. If it is blocked, for how long it has been that too.
    pub age_ms: u32,
    /// The peer's world rank.
    pub world_rank: u32,
    /// The peer's rank in the team.
    pub team_rank: u32,
    /// The number of ranks in the team.
    pub team_size: u32,
    /// The user's tag for a collective, if `flags` say that it has one.
    pub call_tag: u16,
    /// Equal for the waits of one request.
    pub request: u8,
    /// From [`flags`](Self::flags).
    pub flags: u8,
}

const IS_BLOCKED: u8 = 0x10;
const IS_TAGGED: u8 = 0x20;

impl Wait {
    /// A call is blocked while a thread does nothing but wait for it.
    pub fn flags(kind: WaitKind, is_blocked: bool, is_tagged: bool) -> u8 {
        kind as u8 | (u8::from(is_blocked) * IS_BLOCKED) | (u8::from(is_tagged) * IS_TAGGED)
    }

    /// What it is for.
    pub fn kind(&self) -> WaitKind {
        WaitKind::from_integer(self.flags & 0xf).unwrap_or(WaitKind::Device)
    }

    /// See [`flags`](Self::flags).
    pub fn is_blocked(&self) -> bool {
        self.flags & IS_BLOCKED != 0
    }

    /// Whether the call is a send or receive.
    pub fn is_transfer(&self) -> bool {
        self.signature.collective().is_none()
    }

    /// Whether nothing suggests that the program needs it soon.
    pub fn is_standing(&self) -> bool {
        self.is_transfer() && !self.is_blocked() && self.kind() != WaitKind::Send
    }

    /// See [`age_ms`](Self::age_ms).
    pub fn age(&self) -> Duration {
        Duration::from_millis(self.age_ms.into())
    }

    /// The tag that the program gave.
    pub fn user_tag(&self) -> Option<u32> {
        match self.is_transfer() {
            true => Some(self.tag),
            false => (self.flags & IS_TAGGED != 0).then_some(self.call_tag.into()),
        }
    }

    /// The call with its tag and team, as in `barrier on team 3fa2 of 4 ranks`.
    pub fn describe_call(&self) -> String {
        let call = match self.kind() {
            _ if !self.is_transfer() => self.signature.to_string(),
            WaitKind::Send => "a send".into(),
            WaitKind::Recv | WaitKind::AnyRank => "a receive".into(),
            _ => self.signature.to_string(),
        };
        let tag = self.user_tag().map(|tag| format!(" with tag {tag}")).unwrap_or_default();
        format!("{call}{tag} on team {} of {} ranks", team_name(self.team), self.team_size)
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.world_rank;
        match self.kind() {
            WaitKind::Send => write!(formatter, "waits to send to world rank {rank}"),
            WaitKind::Recv => write!(formatter, "waits to receive from world rank {rank}"),
            WaitKind::Stream => write!(formatter, "waits for the GPU of world rank {rank}"),
            WaitKind::Device => write!(formatter, "waits for its own GPU"),
            WaitKind::AnyRank => write!(formatter, "waits to receive from any rank"),
        }?;
        write!(formatter, " in {}", self.describe_call())
    }
}

/// Enough of a team's id to tell a job's teams apart.
pub(crate) fn team_name(id: u64) -> String {
    format!("{:04x}", id as u16)
}

/// The waits that a rank shows: first one for each request, the blocked ones before the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Waits {
    shown: [Wait; MAX_WAITS],
    count: u32,
    /// Whether some running collective, or some wait at all, is not shown.
    omits_collectives: u16,
    omits_waits: u16,
}

impl Waits {
    /// Keeps the first of `all`. `omits_collectives` says that a running one has none of those.
    pub fn new(all: &[Wait], omits_collectives: bool) -> Self {
        let count = all.len().min(MAX_WAITS);
        let mut shown = [Wait::zeroed(); MAX_WAITS];
        shown[..count].copy_from_slice(&all[..count]);
        let omits_waits = (omits_collectives || all.len() > count).into();
        Self {
            shown,
            count: count as u32,
            omits_collectives: omits_collectives.into(),
            omits_waits,
        }
    }

    /// Those that are shown.
    pub fn shown(&self) -> &[Wait] {
        &self.shown[..MAX_WAITS.min(self.count as usize)]
    }

    pub(crate) fn omits_collectives(&self) -> bool {
        self.omits_collectives != 0
    }

    pub(crate) fn omits_waits(&self) -> bool {
        self.omits_waits != 0
    }
}

/// A call that a rank has posted.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PastCall {
    pub(crate) team: u64,
    /// For sends and receives, its bytes are from [`transfer`](Self::transfer).
    pub(crate) signature: Signature,
    pub(crate) age_ms: u32,
    /// Whether the age is that of an earlier call, since this one came in a burst.
    pub(crate) is_bound: u32,
}

impl PastCall {
    /// Sums up a group of sends and receives by its first, whose peer is a world rank or any.
    #[inline]
    pub fn transfer(is_send: bool, peer: Option<u32>, tag: u32, has_more: bool) -> u64 {
        let peer = u64::from(peer.map_or(0, |rank| rank + 1));
        u64::from(tag) << 32 | peer << 2 | u64::from(has_more) << 1 | u64::from(is_send)
    }

    /// How long ago it was posted, at most.
    pub fn age(&self) -> Duration {
        Duration::from_millis(self.age_ms.into())
    }

    /// As in `2.0 s ago`, at a time `later` than the snapshot.
    pub fn describe_age(&self, later: Duration) -> String {
        let bound = if self.is_bound == 0 { "" } else { "at most " };
        format!("{bound}{:.1} s ago", (self.age() + later).as_secs_f64())
    }
}

impl fmt::Display for PastCall {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (team, word) = (team_name(self.team), self.signature.bytes);
        if self.signature.collective().is_some() {
            return write!(formatter, "{} on team {team}", self.signature);
        }
        let call = if word & 1 == 1 { "a send to" } else { "a receive from" };
        let peer = (word as u32 >> 2).checked_sub(1);
        let peer = peer.map_or("any rank".into(), |rank| format!("world rank {rank}"));
        let (tag, more) = (word >> 32, if word & 2 == 0 { "" } else { ", and others," });
        write!(formatter, "{call} {peer} with tag {tag}{more} on team {team}")
    }
}

/// What a rank is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Contiguous)]
#[repr(u8)]
pub enum State {
    /// Nothing is known of it.
    Silent,
    /// Its process has ended, or has closed the context.
    Gone,
    /// A signal or a debugger has stopped its process.
    Stopped,
    /// It is in its own code. Calls that it has posted may be in flight.
    Outside,
    /// It makes calls, and they move.
    Running,
    /// A thread of it does nothing but wait for a call.
    Blocked,
}

/// What a record holds, and what the kernel adds.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Snapshot {
    pub(crate) waits: Waits,
    /// The latest first.
    pub(crate) last_calls: [PastCall; LAST_CALLS],
    /// A peer, and the microseconds that this rank has waited for it.
    pub(crate) slowest_peers: [[u64; 2]; SLOWEST_PEERS],
    pub(crate) waited_us: u64,
    pub(crate) calls: u64,
    pub(crate) poll_age_ms: u64,
    pub(crate) blocked_age_ms: u64,
    /// The time since it was last held up for long itself.
    pub(crate) held_age_ms: u64,
    pub(crate) lifetime_ms: u64,
    /// The culprit of a timeout that has just ended its last call.
    pub(crate) held_up_by: Token,
    /// Its limit on descriptors, if it has reached it.
    pub(crate) exhausted_descriptors: u32,
    /// What the kernel says: silent, gone, stopped or running.
    pub(crate) process: u8,
    /// Whether the record could be read.
    pub(crate) is_read: u8,
    /// The answer to a claim.
    pub(crate) is_granted: u16,
}

impl Snapshot {
    /// That of a rank whose record cannot be read.
    pub(crate) fn unread(process: State) -> Self {
        Self { process: process as u8, ..Self::zeroed() }
    }

    /// What it is doing.
    pub fn state(&self) -> State {
        match State::from_integer(self.process).unwrap_or(State::Silent) {
            State::Running if self.polled_waits().iter().any(Wait::is_blocked) => State::Blocked,
            State::Running if self.absence() < Duration::from_millis(CALL_GAP_MS) => State::Running,
            State::Running => State::Outside,
            other => other,
        }
    }

    /// What its running calls waited for when it last polled.
    pub fn waits(&self) -> &[Wait] {
        self.waits.shown()
    }

    /// The same, if it still polls, so that they would end if they could.
    pub(crate) fn polled_waits(&self) -> &[Wait] {
        let polls = self.process == State::Running as u8 && self.poll_age_ms < POLL_GAP_MS;
        if polls { self.waits() } else { &[] }
    }

    /// How many calls it has posted, if that is known.
    pub fn calls(&self) -> Option<u64> {
        (self.is_read != 0).then_some(self.calls)
    }

    /// The latest of them first.
    pub fn last_calls(&self) -> &[PastCall] {
        &self.last_calls[..self.calls.min(LAST_CALLS as u64) as usize]
    }

    /// The time since it last posted a call or was blocked on one.
    pub(crate) fn absence(&self) -> Duration {
        self.call_age().min(Duration::from_millis(self.blocked_age_ms))
    }

    /// The time since its last call, or else since it joined the job.
    pub(crate) fn call_age(&self) -> Duration {
        self.last_calls().first().map_or(Duration::from_millis(self.lifetime_ms), PastCall::age)
    }
}
