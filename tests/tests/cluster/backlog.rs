//! Tags, very many calls in flight and senders that run ahead, between nodes.

use std::time::Duration;

use ucc_tests::Case;
use ucc_tests::in_flight::*;

use crate::on_nodes;

#[test]
#[ignore = "needs UCX"]
fn calls_in_flight_with_one_tag_or_a_late_rank() {
    on_nodes(&[0, 0, 1]).run(|context| check_one_tag(&[1, 40_000], context.world()));
    on_nodes(&[0, 1])
        .run(|context| check_many_sums(100_000, Duration::from_millis(400), context.world()));
}

#[test]
#[ignore = "needs UCX"]
fn a_backlog_is_bounded_and_received_in_any_order() {
    on_nodes(&[0, 1]).env("UCC_UNEXPECTED_MAX", "4M").run(|context| {
        check_flood(4000, 32 << 10, 32 << 10, context.world())?;
        check_reverse_order(1000, 3000, context.world())?;
        check_reverse_order(300, 20_000, context.world())
    });
}

#[test]
#[ignore = "needs UCX"]
fn every_collective_with_no_eager_message_at_all() {
    on_nodes(&[0, 0, 1]).env(NO_UNEXPECTED.0, NO_UNEXPECTED.1).run(|context| {
        spend_credit(context.world())?;
        Case::all(&[0, 700]).try_for_each(|case| case.check(context.world()).map(drop))
    });
}
