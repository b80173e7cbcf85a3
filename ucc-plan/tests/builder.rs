//! What the builder promises the engine.

use ucc_plan::compose::{Pipeline, Term};
use ucc_plan::{Area, Builder, Plan, Repeat, Span};

const WORD: Span = Span::fixed(Area::Dst, 0, 4);

#[test]
fn tags_count_by_lane_direction_and_peer_and_outlive_empty_lanes() {
    let mut plan = Builder::new(3, 4);
    plan.round().round().lane().lane();
    plan.send(1, [WORD, WORD]).send(2, [WORD]).recv(1, [WORD]).reduce([(Term::Peer(1), 1)], WORD);
    plan.round().windowed(8, |_| {});
    let plan = plan.finish();

    assert_eq!((plan.lanes.len(), plan.lanes[0].stages.len()), (1, 1));
    let [round] = &plan.lanes[0].stages[0].rounds[..] else { panic!("{plan:?}") };
    let ends = round.sends.iter().copied().chain(round.arrivals());
    let ordinals: Vec<_> = ends.map(|end| end.tag - (2 << 24)).collect();
    assert_eq!(ordinals, [0, 1, 0, 0, 1]);
}

#[test]
fn a_copy_onto_itself_leaves_no_plan() {
    let mut plan = Builder::new(1, 4);
    plan.copy(WORD, WORD).accumulate((WORD, 1), [], WORD);
    assert_eq!(plan.finish(), Plan::default());
}

#[test]
fn scratch_is_aligned_and_shared_by_stages_but_not_by_lanes() {
    let mut plan = Builder::new(1, 4);
    let scratch = |offset, bytes| Span::fixed(Area::Scratch, offset, bytes);
    assert_eq!(plan.scratch(3), scratch(0, 3));
    for _ in 0..2 {
        let long = Span::fixed(Area::Src, 0, 1000);
        plan.windowed(103, |plan| assert_eq!(plan.scratch_for(long), scratch(64, 1000)));
    }
    assert_eq!(plan.lane().scratch(1), scratch(192, 1));
    assert_eq!(plan.finish().scratch_bytes, 193);
}

#[test]
fn lanes_take_fragments_in_turn() {
    let mut plan = Builder::new(2, 4);
    plan.pipelined(5 * 16 + 4, Pipeline { fragment_bytes: 19, depth: 2 }, |plan, part| {
        plan.round().send(1, [Span::fixed(Area::Src, part.offset, part.bytes)]);
    });
    let plan = plan.finish();
    let stages = plan.lanes.iter().flat_map(|lane| &lane.stages);
    let found: Vec<_> = stages.map(|stage| (stage.repeat, stage.rounds[0].sends[0].span)).collect();
    let shifted = |times| Repeat::Shifted { times, bytes: 32 };
    let span = |offset, bytes| Span::fixed(Area::Src, offset, bytes);
    let last = (Repeat::Once, span(80, 4));
    assert_eq!(found, [(shifted(3), span(0, 16)), (shifted(2), span(16, 16)), last]);
}
