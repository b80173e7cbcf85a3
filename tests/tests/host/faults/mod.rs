//! Errors, never hangs and never wrong data: every fault, between real processes.

mod chaos;
mod footprint;
mod isolation;
mod leaks;
mod lost;
mod mismatch;
mod resources;
mod shrink;
mod slow;
mod system;

use ucc::{Allreduce, Error, ErrorKind, Op, Result, Team};

/// Counts of 4-byte elements that travel inline, in cells, and by a direct read.
const COUNTS: [usize; 3] = [2, 9_000, 1 << 19];

/// Sums `count` elements that hold each rank's number plus 1, and checks the result.
fn sum(team: &Team, count: usize) -> Result<()> {
    let mut data = vec![team.rank() as u32 + 1; count];
    team.run(Allreduce::in_place(&mut data, Op::Sum))?;
    assert!(data == vec![(1..=team.size() as u32).sum::<u32>(); count]);
    Ok(())
}

#[track_caller]
fn assert_says(error: &Error, kind: ErrorKind, parts: &[&str]) {
    let text = error.to_string();
    assert!(error.kind() == kind && parts.iter().all(|part| text.contains(part)), "{error:?}");
}

#[track_caller]
fn assert_lost(error: &Error, rank: usize) {
    assert_says(error, ErrorKind::PeerLost, &[&format!("rank {rank} is gone")]);
    assert_eq!(error.rank(), Some(rank));
}

/// The whole job has logged one warning, which has these parts.
#[track_caller]
fn assert_one_warning(outputs: &[String], parts: &[&str]) {
    let lines = outputs.iter().flat_map(|output| output.lines());
    let warnings = Vec::from_iter(lines.filter(|line| line.contains("WARN")));
    let is_right = |warning: &str| parts.iter().all(|part| warning.contains(part));
    assert!(matches!(warnings[..], [only] if is_right(only)), "{warnings:?}");
}
