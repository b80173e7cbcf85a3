//! Decides where each rank waits for its calls, and proves that no rank waits for ever.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::Program;
use super::entry::{Call, Ending, Entry};
use super::matching::{Matched, Rank};

/// How many collectives that the trace never waits for may be in flight. PyTorch records no wait
/// where a stream does the waiting, and all such calls together might not fit in memory.
const UNWAITED: usize = 16;

/// Each holds an index into [`Program::calls`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Post(usize),
    Wait(usize),
}

pub fn schedule(matched: Matched, blocking: bool) -> Result<Vec<Program>> {
    let programs: Vec<_> = matched.ranks.into_iter().map(|rank| program(rank, blocking)).collect();
    let stuck = stuck_calls(&programs, matched.meetings);
    if !stuck.is_empty() {
        let show = |&(rank, call): &(usize, &Call)| {
            format!("rank {rank} waits at {}", programs[rank].describe(call))
        };
        let waits: Vec<_> = stuck.iter().take(4).map(show).collect();
        bail!("the ranks would wait for each other for ever: {}", waits.join("; "));
    }
    Ok(programs)
}

fn program(rank: Rank, blocking: bool) -> Program {
    let is_awaited = awaited(&rank.entries);
    let (mut calls, mut steps) = (Vec::new(), Vec::new());
    let (mut running, mut unwaited) = (BTreeSet::new(), VecDeque::new());
    let mut by_ending: HashMap<Ending, Vec<usize>> = HashMap::new();
    for (entry, is_awaited) in rank.entries.into_iter().zip(is_awaited) {
        let due = match entry {
            // A wait for a request from before the recording finds nothing.
            Entry::Wait(Some(ending)) => by_ending.remove(&ending).unwrap_or_default(),
            Entry::Wait(None) => running.iter().copied().collect(),
            Entry::Call { call, ending, .. } => {
                let (index, is_collective) = (calls.len(), !call.kind.is_transfer());
                calls.push(call);
                steps.push(Step::Post(index));
                running.insert(index);
                if ending == Ending::AtOnce || (blocking && is_collective) {
                    vec![index]
                } else if is_awaited || !is_collective {
                    by_ending.entry(ending).or_default().push(index);
                    continue;
                } else {
                    unwaited.push_back(index);
                    unwaited.drain(..unwaited.len().saturating_sub(UNWAITED)).collect()
                }
            }
        };
        steps.extend(due.into_iter().filter(|call| running.remove(call)).map(Step::Wait));
    }
    steps.extend(running.into_iter().map(Step::Wait));
    let source = format!("{}: {}", rank.recording.file, rank.recording.format.unit());
    Program { source, groups: rank.groups, calls, steps }
}

/// For each entry, whether a later wait names it.
fn awaited(entries: &[Entry]) -> Vec<bool> {
    let mut named = HashSet::new();
    let backwards = entries.iter().rev().map(|entry| match entry {
        Entry::Call { ending, .. } => named.contains(&Some(ending)),
        Entry::Wait(ending) => named.insert(ending.as_ref()),
    });
    let mut awaited: Vec<_> = backwards.collect();
    awaited.reverse();
    awaited
}

/// Runs the programs with calls that end once all their ranks have posted them, and gives the call
/// at which each rank that cannot finish is left.
fn stuck_calls(programs: &[Program], meetings: usize) -> Vec<(usize, &Call)> {
    let mut missing = vec![0; meetings];
    for call in programs.iter().flat_map(|program| &program.calls) {
        missing[call.meeting] += 1;
    }
    let mut waiting: HashMap<usize, Vec<(usize, usize)>> = HashMap::new();
    let mut ready: Vec<_> = (0..programs.len()).map(|rank| (rank, 0)).collect();
    while let Some((rank, first)) = ready.pop() {
        let Program { calls, steps, .. } = &programs[rank];
        for (at, &step) in steps.iter().enumerate().skip(first) {
            let (Step::Post(call) | Step::Wait(call)) = step;
            let meeting = calls[call].meeting;
            if step == Step::Post(call) {
                missing[meeting] -= 1;
                if missing[meeting] == 0 {
                    ready.extend(waiting.remove(&meeting).unwrap_or_default());
                }
            } else if missing[meeting] > 0 {
                waiting.entry(meeting).or_default().push((rank, at));
                break;
            }
        }
    }
    let call_at = |(rank, at): (usize, usize)| {
        let (Step::Post(call) | Step::Wait(call)) = programs[rank].steps[at];
        (rank, &programs[rank].calls[call])
    };
    let mut stuck: Vec<_> = waiting.into_values().flatten().map(call_at).collect();
    stuck.sort_by_key(|(rank, _)| *rank);
    stuck
}
