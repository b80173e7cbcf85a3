//! The bounds check refuses every way to leave a buffer. The verifier holds it to good plans.

use ucc_plan::Area::{Dst, Scratch, Src};
use ucc_plan::Capacity::{self, Blocks, Bytes};
use ucc_plan::Repeat::{self, Once, Shifted, Windowed};
use ucc_plan::{Lane, Length, LocalCopy, Plan, Round, Span, Stage};

/// Whether rank 1, with 16 bytes of scratch, may make this copy.
fn allows(sides: [Capacity; 2], repeat: Repeat, from: Span, to: Span) -> bool {
    let rounds = vec![Round { copies: vec![LocalCopy { from, to }], ..Round::default() }];
    let lanes = vec![Lane { stages: vec![Stage { rounds, repeat }] }];
    Plan { lanes, scratch_bytes: 16 }.check_bounds(sides, 1).is_ok()
}

#[test]
fn fixed_spans_end_where_their_buffers_do() {
    let (copy, at) = (|repeat, from, to| allows([Bytes(32); 2], repeat, from, to), Span::fixed);
    assert!(copy(Once, at(Src, 24, 8), at(Dst, 24, 8)));
    assert!(!copy(Once, at(Src, 25, 8), at(Dst, 24, 8)));
    assert!(!copy(Once, at(Src, 24, 8), at(Dst, usize::MAX, 8)));
    assert!(!copy(Once, at(Src, 24, 8), at(Dst, 0, 9)));
    assert!(!copy(Once, at(Dst, 0, 8), at(Src, 0, 8)));
    assert!(!copy(Once, at(Src, 0, 17), at(Scratch, 0, 17)));
    assert!(copy(Shifted { times: 4, bytes: 8 }, at(Src, 0, 8), at(Scratch, 8, 8)));
    assert!(!copy(Shifted { times: 5, bytes: 8 }, at(Src, 0, 8), at(Scratch, 8, 8)));
    assert!(copy(Windowed { bytes: 16 }, at(Src, 0, 32), at(Scratch, 0, 32)));
    assert!(!copy(Windowed { bytes: 17 }, at(Src, 0, 32), at(Scratch, 0, 32)));
}

#[test]
fn blocks_exist_and_are_as_long_as_their_copies() {
    let copy = |repeat, from, to| allows([Blocks(1), Blocks(3)], repeat, from, to);
    let staged = |index| Span { length: Length::Block(Dst, index), ..Span::fixed(Scratch, 0, 0) };
    assert!(copy(Once, Span::block(Src, 0), Span::block(Dst, 1)));
    assert!(!copy(Once, Span::block(Src, 0), Span::block(Dst, 2)));
    assert!(!copy(Shifted { times: 2, bytes: 8 }, Span::block(Src, 0), Span::block(Dst, 1)));
    assert!(!copy(Once, Span::fixed(Src, 0, 1), Span::fixed(Dst, 0, 1)));
    assert!(copy(Windowed { bytes: 16 }, Span::block(Dst, 2), staged(2)));
    assert!(!copy(Windowed { bytes: 16 }, Span::block(Dst, 3), staged(3)));
    assert!(!copy(Once, Span::block(Dst, 2), staged(2)));
}
