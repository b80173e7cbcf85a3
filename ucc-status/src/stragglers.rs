//! How long the ranks have waited for each other since they met.

use std::collections::HashMap;
use std::time::Duration;

use crate::card::{Card, Token};
use crate::survey::Survey;

/// A straggler is late by this share of its time and by this much, and so many times as late as
/// any other rank.
const LEAST_SHARE: f64 = 0.02;
const LEAST_LATENESS: Duration = Duration::from_millis(100);
const LEAST_RATIO: u32 = 3;

/// One rank's part in the waiting.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    /// How long it has been blocked.
    pub own: Duration,
    /// How long the others have been blocked on it, added up.
    pub by_others: Duration,
    /// The most that another has waited for it, beyond what it has waited itself. So a rank that
    /// only passes a delay on is not late.
    pub lateness: Duration,
    /// Its lateness as a share of its time in the job.
    pub share: f64,
}

/// The waiting of each rank whose record was read.
pub fn waiting(survey: &Survey) -> HashMap<Token, Waiting> {
    let (ranks, micros) = (survey.ranks(), Duration::from_micros);
    let read = ranks.iter().filter(|(_, snapshot)| snapshot.calls().is_some());
    let own = read.map(|(card, it)| {
        (card.token, Waiting { own: micros(it.waited_us), ..Waiting::default() })
    });
    let mut all: HashMap<_, _> = own.collect();
    for (_, waiter) in &ranks {
        for [peer, waited] in waiter.slowest_peers {
            let Some((entry, (_, late))) = all.get_mut(&peer).zip(survey.get(peer)) else {
                continue;
            };
            let excess = micros(waiter.waited_us).saturating_sub(entry.own);
            entry.by_others += micros(waited);
            entry.lateness = entry.lateness.max(excess.min(micros(waited)));
            entry.share = entry.lateness.as_secs_f64() * 1000.0 / late.lifetime_ms.max(1) as f64;
        }
    }
    all
}

/// The rank that is much later than all others, if there is one.
pub fn straggler(survey: &Survey) -> Option<(&Card, Waiting)> {
    let mut all = Vec::from_iter(waiting(survey));
    all.sort_by_key(|(_, waiting)| waiting.lateness);
    let [.., (_, second), (token, latest)] = all[..] else { return None };
    let stands_out = latest.share >= LEAST_SHARE
        && latest.lateness >= LEAST_LATENESS.max(second.lateness * LEAST_RATIO);
    survey.get(token).filter(|_| stands_out).map(|(card, _)| (card, latest))
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::snapshot::Snapshot;

    /// The straggler of a job of 100 s, in which each rank has waited so many seconds for one other.
    fn straggler_among(waits: &[(u64, u64)]) -> Option<(u32, f64)> {
        let mut survey = Survey::default();
        for (rank, &(peer, seconds)) in (0..).zip(waits) {
            let (mut card, mut it) = (Card::zeroed(), Snapshot::zeroed());
            (card.token, card.rank) = (u64::from(rank) + 1, rank);
            (it.is_read, it.lifetime_ms, it.waited_us) = (1, 100_000, seconds * 1_000_000);
            it.slowest_peers[0] = [peer + 1, it.waited_us];
            survey.insert(card, it);
        }
        straggler(&survey).map(|(card, waiting)| (card.rank, waiting.share))
    }

    #[test]
    fn the_late_leaf_is_named_and_not_the_root_that_all_wait_for() {
        assert_eq!(straggler_among(&[(3, 15), (0, 15), (0, 15), (0, 10)]), Some((3, 0.05)));
    }

    #[test]
    fn ranks_that_are_late_by_turns_have_no_straggler() {
        assert_eq!(straggler_among(&[(1, 30), (2, 31), (0, 30)]), None);
    }
}
