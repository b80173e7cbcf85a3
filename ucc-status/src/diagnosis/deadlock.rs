//! Finds cycles that cannot end by themselves.
//!
//! It starts from all waits, and strikes out each that may yet end until none is left to strike.
//! Among the rest it looks for a cycle through a rank that has not posted its part. Ranks that are
//! all in one call never deadlock, so there the data must be on its way.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt;
use std::time::Duration;

use super::{Next, next};
use crate::card::{Card, Token};
use crate::snapshot::{Snapshot, Wait, WaitKind};
use crate::survey::Survey;

/// Snapshots are taken one after another. Ranks that have been blocked for longer than a survey
/// takes were so at the same time.
pub const SETTLED: Duration = Duration::from_secs(2);
/// A shorter wait has sent no ping yet. Only a short timeout's error needs its cause so soon.
const FIRST_PONG: Duration = Duration::from_secs(1);
const RANKS_DESCRIBED: usize = 16;

/// A rank, and the index of one of its waits.
type Node = (Token, usize);

/// Ranks that each wait for the next, and the last for the first.
pub struct Deadlock<'a> {
    survey: &'a Survey,
    cycle: Vec<Node>,
}

/// The waits that are not known to be able to end.
struct Stuck<'a> {
    survey: &'a Survey,
    settled: Duration,
    waits: HashMap<Node, Next>,
}

impl<'a> Stuck<'a> {
    fn new(survey: &'a Survey, among: &HashSet<Node>, settled: Duration) -> Self {
        let with_next = |&node: &Node| {
            let wait = snapshot_of(survey, node.0).polled_waits().get(node.1)?;
            Some((node, next(node.0, wait, &survey.get(wait.peer)?.1)))
        };
        let mut this =
            Self { survey, settled, waits: among.iter().filter_map(with_next).collect() };
        let mut waiters: HashMap<Token, Vec<Node>> = HashMap::new();
        for &node in this.waits.keys() {
            waiters.entry(wait_at(survey, node).peer).or_default().push(node);
        }
        let mut open = Vec::from_iter(this.waits.keys().copied());
        while let Some(node) = open.pop() {
            if this.waits.contains_key(&node) && this.may_end(node) {
                this.waits.remove(&node);
                open.extend(waiters.get(&node.0).into_iter().flatten());
            }
        }
        this
    }

    fn may_end(&self, node: Node) -> bool {
        let wait = wait_at(self.survey, node);
        let peer = snapshot_of(self.survey, wait.peer);
        let is_stuck = |index: &usize| self.waits.contains_key(&(wait.peer, *index));
        // What the peer sent before it began to wait may still be on its way.
        let quiet_age = Duration::from_millis(wait.quiet_age_ms).saturating_add(self.settled / 4);
        let may_have_sent =
            |&index: &usize| self.settled >= FIRST_PONG && peer.waits()[index].age() < quiet_age;
        match &self.waits[&node] {
            _ if wait.age() < self.settled => true,
            Next::UnderWay => true,
            Next::SameCall(own) | Next::Elsewhere(own) if own.iter().any(may_have_sent) => true,
            // A stream may be behind other work, and any of the peer's waits may be the one needed.
            Next::SameCall(same) => {
                wait.kind() == WaitKind::Stream
                    || peer.waits.omits_waits()
                    || !same.iter().all(is_stuck)
            }
            // A request needs all that it waits for, and any thread that gets free may post.
            Next::Elsewhere(blocked) => {
                let request = |index: &usize| peer.waits()[*index].request;
                let is_held =
                    |one| blocked.iter().any(|it| request(it) == request(one) && is_stuck(it));
                blocked.is_empty()
                    || peer.call_age() < self.settled
                    || peer.waits.omits_collectives() && !wait.is_transfer()
                    || !blocked.iter().all(is_held)
            }
        }
    }

    fn successors(&self, node: Node) -> impl Iterator<Item = Node> {
        let (peer, next) = (wait_at(self.survey, node).peer, &self.waits[&node]);
        let indices =
            if let Next::SameCall(it) | Next::Elsewhere(it) = next { &it[..] } else { &[] };
        indices.iter().map(move |&index| (peer, index)).filter(|it| self.waits.contains_key(it))
    }

    /// The shortest cycle that starts with `first`.
    fn cycle_from(&self, first: Node) -> Option<Vec<Node>> {
        let (mut before, mut open) = (HashMap::new(), VecDeque::from([first]));
        while let Some(node) = open.pop_front() {
            for next in self.successors(node) {
                if next == first {
                    let backwards = std::iter::successors(Some(node), |it| before.get(it).copied());
                    return Some(Vec::from_iter(backwards).into_iter().rev().collect());
                }
                before.entry(next).or_insert_with(|| {
                    open.push_back(next);
                    node
                });
            }
        }
        None
    }
}

fn snapshot_of(survey: &Survey, token: Token) -> &Snapshot {
    &survey.get(token).expect("only ranks of the survey have nodes").1
}

fn wait_at(survey: &Survey, (token, index): Node) -> &Wait {
    &snapshot_of(survey, token).waits()[index]
}

impl<'a> Deadlock<'a> {
    /// All ranks of a cycle find the same one, since they try its waits in the same order.
    pub(super) fn find(
        survey: &'a Survey,
        among: &HashSet<Node>,
        settled: Duration,
    ) -> Option<Self> {
        let stuck = Stuck::new(survey, among, settled);
        let elsewhere = stuck.waits.iter().filter(|it| matches!(it.1, Next::Elsewhere(_)));
        let mut firsts = Vec::from_iter(elsewhere.map(|(&node, _)| node));
        firsts.sort_by_key(|&node| (survey.get(node.0).map(|it| it.0.rank), node));
        let cycle = firsts.into_iter().find_map(|first| stuck.cycle_from(first))?;
        Some(Self { survey, cycle })
    }

    /// Each rank of the cycle, with its wait.
    pub fn members(&self) -> impl Iterator<Item = (&'a Card, &'a Wait)> {
        let survey = self.survey;
        self.cycle
            .iter()
            .filter_map(move |&node| Some((&survey.get(node.0)?.0, wait_at(survey, node))))
    }

    /// The rank that has not posted its part, and has less company in its own call than any other
    /// such rank of the cycle.
    pub fn odd_one(&self) -> Option<&'a Card> {
        let ranks = self.survey.ranks();
        let company = |wait: &Wait| {
            let is_same = |it: &Wait| (it.team, it.call) == (wait.team, wait.call);
            let others = ranks.iter().filter(|(_, snapshot)| snapshot.waits().iter().any(is_same));
            if wait.is_transfer() { 1 } else { others.count() }
        };
        let members = Vec::from_iter(self.members());
        let before = members.iter().cycle().skip(members.len() - 1);
        let absent = members.iter().zip(before).filter(|((_, own), (_, theirs))| {
            own.is_transfer() || (own.team, own.call) != (theirs.team, theirs.call)
        });
        let mut absent = Vec::from_iter(absent.map(|(&(card, own), _)| (company(own), card)));
        absent.sort_by_key(|it| it.0);
        let stands_out = absent.get(1).is_none_or(|second| second.0 > absent[0].0);
        absent.first().filter(|_| stands_out).map(|it| it.1)
    }

    /// It differs from that of the same rank as a culprit, which may have been reported before.
    pub(super) fn identity(&self) -> (Token, u64) {
        (!self.cycle[0].0, snapshot_of(self.survey, self.cycle[0].0).calls)
    }
}

impl fmt::Display for Deadlock<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("deadlock")?;
        if let Some(card) = self.odd_one().filter(|_| self.cycle.len() > 1) {
            write!(formatter, ", in which world rank {} is the odd one out", card.rank)?;
        }
        for (index, (card, wait)) in self.members().enumerate().take(RANKS_DESCRIBED) {
            write!(formatter, "{} {card} {wait}", if index == 0 { ':' } else { ';' })?;
        }
        match self.cycle.len().saturating_sub(RANKS_DESCRIBED) {
            0 => Ok(()),
            more => write!(formatter, "; and {more} more ranks wait in turn"),
        }
    }
}
