use bytemuck::Zeroable;

use super::*;
use crate::snapshot::{PastCall, Waits};
use WaitKind::{Recv, Send};
use ucc_proto::signature::Signature;

const LONG_MS: u32 = 5000;

fn token(rank: u32) -> Token {
    u64::from(rank) + 100
}

/// A blocked wait for `rank` in the collective number `call`.
fn collective(call: u64, kind: WaitKind, rank: u32) -> Wait {
    let (peer, flags) = (token(rank), Wait::flags(kind, true, false));
    Wait { peer, team: 1, call, world_rank: rank, flags, age_ms: LONG_MS, ..Wait::zeroed() }
}

fn transfer(kind: WaitKind, rank: u32, tag: u32) -> Wait {
    Wait { signature: Signature::TRANSFER, tag, ..collective(u64::MAX, kind, rank) }
}

fn unblocked(wait: Wait) -> Wait {
    Wait { flags: Wait::flags(wait.kind(), false, false), request: 9, ..wait }
}

fn waiting(waits: &[Wait]) -> Snapshot {
    let last_calls = [PastCall { age_ms: LONG_MS, ..PastCall::zeroed() }; _];
    let waits = Waits::new(waits, false);
    Snapshot {
        waits,
        last_calls,
        calls: 1,
        is_read: 1,
        held_age_ms: LONG_MS.into(),
        blocked_age_ms: LONG_MS.into(),
        ..Snapshot::unread(State::Running)
    }
}

fn outside() -> Snapshot {
    Snapshot { poll_age_ms: LONG_MS.into(), ..waiting(&[]) }
}

fn survey(ranks: &[Snapshot]) -> Survey {
    let mut survey = Survey::default();
    for (rank, &snapshot) in (0..).zip(ranks) {
        let mut card = Card::zeroed();
        (card.token, card.rank) = (token(rank), rank);
        survey.insert(card, snapshot);
    }
    survey
}

/// The verdict, as the ranks of a cycle and the culprit.
fn found(ranks: &[Snapshot]) -> (Vec<u32>, Option<u32>) {
    let survey = survey(ranks);
    let cause = verdict(&survey, SETTLED);
    let cycle = match &cause {
        Some(Cause::Deadlock(it)) => it.members().map(|(card, _)| card.rank).collect(),
        _ => Vec::new(),
    };
    (cycle, cause.as_ref().and_then(Cause::culprit).map(|card| card.rank))
}

#[test]
fn a_chain_is_followed_through_calls_and_teams() {
    let ranks = [
        waiting(&[collective(5, Recv, 1)]),
        waiting(&[collective(5, Recv, 2)]),
        waiting(&[transfer(Recv, 3, 0)]),
        outside(),
    ];
    assert_eq!(found(&ranks), (vec![], Some(3)));
}

#[test]
fn a_rank_that_has_posted_and_left_is_the_cause_whatever_its_calls_wait_for() {
    let left = Snapshot { poll_age_ms: LONG_MS.into(), ..waiting(&[collective(5, Recv, 0)]) };
    assert_eq!(found(&[waiting(&[collective(5, Recv, 1)]), left]), (vec![], Some(1)));
    // A progress thread polls for it.
    let computing = waiting(&[unblocked(transfer(Recv, 0, 1))]);
    assert_eq!(found(&[waiting(&[transfer(Recv, 1, 0)]), computing]), (vec![], Some(1)));
}

#[test]
fn a_standing_receive_and_a_short_wait_blame_nobody() {
    let short = Wait { age_ms: 100, ..collective(5, Recv, 1) };
    assert_eq!(
        found(&[waiting(&[unblocked(transfer(Recv, 1, 0)), short]), outside()]),
        (vec![], None)
    );
}

#[test]
fn a_rank_that_has_just_timed_out_passes_the_blame_on() {
    let failed = Snapshot { held_up_by: token(2), ..outside() };
    assert_eq!(found(&[waiting(&[collective(5, Recv, 1)]), failed, outside()]), (vec![], Some(2)));
}

#[test]
fn ranks_that_both_receive_or_differ_in_their_tags_deadlock() {
    for [first, second] in [[Recv, Recv], [Send, Send], [Send, Recv]] {
        let ranks = [waiting(&[transfer(first, 1, 3)]), waiting(&[transfer(second, 0, 4)])];
        assert_eq!(found(&ranks), (vec![0, 1], None));
    }
}

#[test]
fn a_cycle_counts_although_one_of_its_ranks_also_waits_for_a_slow_one() {
    let ranks = [
        waiting(&[collective(5, Recv, 2), collective(5, Recv, 1)]),
        waiting(&[transfer(Recv, 0, 0)]),
        outside(),
    ];
    assert_eq!(found(&ranks).0, [0, 1]);
}

#[test]
fn the_rank_in_another_call_than_the_rest_is_the_odd_one() {
    let ranks = [
        waiting(&[collective(5, Recv, 2)]),
        waiting(&[collective(6, Recv, 0)]),
        waiting(&[collective(5, Recv, 1)]),
    ];
    assert_eq!(found(&ranks), (vec![1, 0, 2], Some(1)));
}

#[test]
fn slow_messages_and_lanes_that_cross_are_no_deadlock() {
    let transferring = [waiting(&[transfer(Send, 1, 3)]), waiting(&[transfer(Recv, 0, 3)])];
    let exchanging = [waiting(&[collective(5, Recv, 1)]), waiting(&[collective(5, Recv, 0)])];
    assert_eq!([found(&transferring), found(&exchanging)], [(vec![], None), (vec![], None)]);
    let lanes = |other| waiting(&[collective(5, Recv, other), collective(5, Recv, 2)]);
    assert_eq!(found(&[lanes(1), lanes(0), outside()]), (vec![], Some(2)));
}

#[test]
fn a_rank_with_a_thread_that_may_go_on_is_in_no_deadlock() {
    let first = waiting(&[transfer(Recv, 1, 0)]);
    let other_thread = Wait { request: 1, ..transfer(Recv, 2, 0) };
    let second = waiting(&[transfer(Recv, 0, 0), other_thread]);
    assert_eq!(found(&[first, second, outside()]), (vec![], Some(2)));
    let mut busy = waiting(&[transfer(Recv, 0, 0)]);
    busy.last_calls[0].age_ms = 10;
    assert_eq!(found(&[first, busy]).0, []);
}

#[test]
fn a_delay_that_is_passing_through_blames_nobody_but_a_rank_that_keeps_busy_is_named() {
    let (first, mut busy) = (waiting(&[collective(5, Recv, 1)]), outside());
    let released = Snapshot { held_age_ms: 20, blocked_age_ms: 20, ..outside() };
    assert_eq!(found(&[first, released]), (vec![], None));
    busy.last_calls[0].age_ms = 10;
    assert_eq!(found(&[first, busy]), (vec![], Some(1)));
}

#[test]
fn a_ring_of_ten_thousand_is_one_cycle() {
    let ranks =
        Vec::from_iter((0..10_000).map(|rank| waiting(&[transfer(Recv, (rank + 1) % 10_000, 0)])));
    assert_eq!(found(&ranks).0.len(), 10_000);
}

#[test]
fn a_cycle_needs_each_link_to_have_been_empty_since_its_sender_began_to_wait() {
    for (quiet_age_ms, cycle) in [(u64::MAX, vec![]), (6000, vec![]), (4000, vec![0, 1])] {
        let first = waiting(&[Wait { quiet_age_ms, ..transfer(Recv, 1, 0) }]);
        assert_eq!(found(&[first, waiting(&[transfer(Recv, 0, 0)])]), (cycle, None));
    }
}

#[test]
fn a_rank_that_polls_a_stalled_collective_is_the_cause_only_if_that_leads_to_no_other() {
    let first = waiting(&[collective(5, Recv, 1)]);
    let polling = |rank| waiting(&[unblocked(collective(6, Recv, rank))]);
    assert_eq!(found(&[first, polling(2), outside()]), (vec![], Some(2)));
    assert_eq!(found(&[first, polling(0), outside()]), (vec![], Some(1)));
}

#[test]
fn a_blocked_rank_that_gets_no_core_passes_the_blame_on_unless_it_is_stopped() {
    let first = waiting(&[collective(5, Recv, 1)]);
    let starved = Snapshot { poll_age_ms: LONG_MS.into(), ..waiting(&[collective(5, Recv, 2)]) };
    assert_eq!(found(&[first, starved, outside()]), (vec![], Some(2)));
    let stopped = Snapshot { process: State::Stopped as u8, ..starved };
    assert_eq!(found(&[first, stopped, outside()]), (vec![], Some(1)));
}
