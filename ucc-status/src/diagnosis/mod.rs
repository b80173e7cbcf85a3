//! Follows who waits for whom to its end: a rank that waits for nobody, or a cycle.
//!
//! A wait leads to its peer. If the peer is in the same call, it leads on to that call's waits.
//! Otherwise the peer has yet to post its part, which it cannot while it is blocked in another
//! call, so the wait leads on to that one's. A peer that only polls a stalled call may be waiting for
//! that too, so it is the cause only if that call leads to no better one.

mod deadlock;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::time::Duration;

pub use deadlock::{Deadlock, SETTLED};

use crate::card::{Card, Token};
use crate::snapshot::{Snapshot, State, Wait, WaitKind};
use crate::survey::Survey;

/// Why a wait does not end.
pub enum Cause<'a> {
    /// This rank waits for no other.
    Rank(&'a (Card, Snapshot)),
    /// Ranks wait for each other.
    Deadlock(Deadlock<'a>),
}

impl Cause<'_> {
    /// The rank at fault, if one stands out.
    pub fn culprit(&self) -> Option<&Card> {
        match self {
            Self::Rank(rank) => Some(&rank.0).filter(|_| !is_out_of_reach(rank)),
            Self::Deadlock(deadlock) => deadlock.odd_one(),
        }
    }

    /// A rank and its number of calls, which are the same whoever has found the cause.
    pub(crate) fn identity(&self) -> (Token, u64) {
        match self {
            Self::Rank((card, snapshot)) => (card.token, snapshot.calls),
            Self::Deadlock(deadlock) => deadlock.identity(),
        }
    }

    /// A sentence without its full stop, for a time `later` than the survey.
    pub fn describe(&self, later: Duration) -> String {
        let (card, snapshot) = match self {
            Self::Rank(rank @ (card, _)) if is_out_of_reach(rank) => {
                return format!("the search ends at {card}, which cannot be asked from here");
            }
            Self::Rank(rank) => rank,
            Self::Deadlock(deadlock) => return deadlock.to_string(),
        };
        let own_wait = snapshot.polled_waits().iter().find(|it| it.peer == 0 && !it.is_standing());
        let state = match (snapshot.state(), own_wait) {
            (_, Some(wait)) => wait.to_string(),
            (State::Silent, _) => "does not answer: it is stopped, or cut off".into(),
            (State::Gone, _) => "has ended, or has closed its context".into(),
            (State::Stopped, _) => "is stopped".into(),
            (State::Outside, _) => "is outside the library".into(),
            (State::Running | State::Blocked, _) => "is busy with other calls".into(),
        };
        let last_call = match (snapshot.calls(), snapshot.last_calls().first()) {
            (None, _) => String::new(),
            (_, Some(call)) => format!("; its last call, {}, was {call}", call.describe_age(later)),
            (_, None) => {
                let age = (snapshot.call_age() + later).as_secs_f64();
                format!("; it has made no call since it joined, {age:.1} s ago")
            }
        };
        format!("the cause is {card}, which {state}{last_call}")
    }
}

/// Whether its silence says nothing about it, as with `UCC_STATUS_NETWORK=n`.
fn is_out_of_reach((card, snapshot): &(Card, Snapshot)) -> bool {
    snapshot.state() == State::Silent && card.port == 0
}

/// Where a wait leads.
enum Next {
    /// The peer has posted the other end of the message, and polls.
    UnderWay,
    /// The peer is in the same collective, with these of its waits.
    SameCall(Vec<usize>),
    /// The peer has not posted its part, and these of its waits are blocked.
    Elsewhere(Vec<usize>),
}

/// The indices of some of the waits that a rank polls for.
fn select(rank: &Snapshot, is_wanted: impl Fn(&Wait) -> bool) -> Vec<usize> {
    let waits = rank.polled_waits();
    (0..waits.len()).filter(|&index| is_wanted(&waits[index])).collect()
}

/// The waits that may be what keeps a rank which is not known to be blocked. One that was blocked
/// and has stopped polling may only lack a core.
fn possible_waits(rank: &Snapshot, settled: Duration) -> Vec<usize> {
    let (waits, polls) = (rank.waits(), !rank.polled_waits().is_empty());
    let is_possible = |wait: &Wait| match polls {
        true => !wait.is_standing() && wait.age() >= settled,
        false => wait.is_blocked() && rank.state() != State::Stopped,
    };
    (0..waits.len()).filter(|&index| waits[index].peer != 0 && is_possible(&waits[index])).collect()
}

fn next(from: Token, wait: &Wait, peer: &Snapshot) -> Next {
    let is_same_call = |other: &Wait| (other.team, other.call) == (wait.team, wait.call);
    let is_other_end = |other: &Wait| {
        let is_pair = match (wait.kind(), other.kind()) {
            (WaitKind::Send, WaitKind::Recv) | (WaitKind::Recv, WaitKind::Send) => {
                other.peer == from
            }
            _ => false,
        };
        is_pair && is_same_call(other) && other.tag == wait.tag
    };
    match select(peer, is_same_call) {
        _ if peer.polled_waits().iter().any(is_other_end) => Next::UnderWay,
        same if !wait.is_transfer() && !same.is_empty() => Next::SameCall(same),
        _ => Next::Elsewhere(select(peer, Wait::is_blocked)),
    }
}

/// How good the case against a rank is, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// It ends a chain of waits, and has long been as it is.
    Lasting,
    /// It has long been waited for, and has made other calls.
    Busy,
    /// It has long posted nothing, and may be waiting for a call that has stalled.
    Polling,
    /// It ends a chain at this moment, as any rank does while a delay passes through the job.
    Passing,
}

/// The cause of some waits, each with the rank that has it. A cycle counts if its ranks have been
/// blocked for `settled`. `None` means that the data is on its way, or that the survey ends early.
pub fn cause_of<'a>(
    survey: &'a Survey,
    waits: &[(Token, Wait)],
    settled: Duration,
) -> Option<Cause<'a>> {
    follow(survey, waits, settled).map(|(cause, _)| cause)
}

/// As [`cause_of`], if the cause itself has lasted for `settled`.
pub fn lasting_cause_of<'a>(
    survey: &'a Survey,
    waits: &[(Token, Wait)],
    settled: Duration,
) -> Option<Cause<'a>> {
    follow(survey, waits, settled).filter(|it| it.1 != Evidence::Passing).map(|(cause, _)| cause)
}

fn follow<'a>(
    survey: &'a Survey,
    waits: &[(Token, Wait)],
    settled: Duration,
) -> Option<(Cause<'a>, Evidence)> {
    let mut open = waits.to_vec();
    let (mut seen, mut held_up, mut suspects) = (HashSet::new(), HashSet::new(), Vec::new());
    while let Some((from, wait)) = open.pop() {
        let Some(rank @ (card, peer)) = survey.get(if wait.peer == 0 { from } else { wait.peer })
        else {
            continue;
        };
        let is_free = Duration::from_millis(peer.held_age_ms) >= settled;
        let is_lasting = match peer.state() {
            _ if wait.peer == 0 => wait.age() >= settled,
            State::Silent | State::Gone | State::Stopped => true,
            _ => peer.absence() >= settled,
        };
        let as_end = (if is_lasting { Evidence::Lasting } else { Evidence::Passing }, rank);
        let next = next(from, &wait, peer);
        if matches!(next, Next::Elsewhere(_))
            && is_free
            && wait.age() >= settled
            && peer.call_age() < settled
        {
            suspects.push((Evidence::Busy, rank));
        }
        let onward = match next {
            _ if wait.peer == 0 => {
                suspects.push(as_end);
                continue;
            }
            Next::UnderWay => continue,
            Next::SameCall(indices) | Next::Elsewhere(indices) if !indices.is_empty() => indices,
            _ if survey.get(peer.held_up_by).is_some() => {
                let passed_on = (card.token, Wait { peer: peer.held_up_by, team: 0, ..wait });
                open.extend(held_up.insert(card.token).then_some(passed_on));
                continue;
            }
            _ => {
                let stalled = possible_waits(peer, settled);
                let least = if stalled.is_empty() { Evidence::Lasting } else { Evidence::Polling };
                suspects.push((as_end.0.max(least), rank));
                stalled
            }
        };
        let new = onward.into_iter().filter(|&index| seen.insert((card.token, index)));
        open.extend(new.map(|index| (card.token, peer.waits()[index])));
    }
    if let Some(deadlock) = Deadlock::find(survey, &seen, settled) {
        return Some((Cause::Deadlock(deadlock), Evidence::Lasting));
    }
    // One that is known to be away comes before one that may only be out of reach.
    let blame = |&(evidence, (card, snapshot)): &(Evidence, &(Card, Snapshot))| {
        let class = match snapshot.state() {
            State::Gone | State::Stopped => 0,
            State::Outside => 1,
            State::Silent => 2,
            State::Running | State::Blocked => 3,
        };
        (evidence, class, Reverse(snapshot.absence().as_secs()), card.rank)
    };
    suspects.into_iter().min_by_key(blame).map(|(evidence, rank)| (Cause::Rank(rank), evidence))
}

/// The cause of all the waits that have lasted for `patience`, if it has lasted as long.
pub fn verdict(survey: &Survey, patience: Duration) -> Option<Cause<'_>> {
    let waits = survey.ranks().into_iter().flat_map(|(card, snapshot)| {
        let long =
            snapshot.polled_waits().iter().filter(|it| it.age() >= patience && !it.is_standing());
        long.map(|&wait| (card.token, wait))
    });
    lasting_cause_of(survey, &Vec::from_iter(waits), patience)
}
