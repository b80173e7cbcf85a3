//! What can be checked before plans run: their form, and that messages pair up.

use super::FaultKind::{Malformed, Unmatched};
use super::{Fault, Flaw};
use crate::{
    Accumulation, Area, BlockTable, Input, Length, Plan, Repeat, Round, Shape, Span, Stage, Start,
};

/// Names a message among those to one rank: its sender and its tag.
pub(super) type Key = (usize, u32);

/// How a message is cut into passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Cut {
    whole_bytes: usize,
    passes: usize,
    pass_bytes: usize,
}

impl Cut {
    fn of(span: Span, table: &BlockTable, repeat: Repeat) -> Self {
        let whole_bytes = span.whole_bytes(table);
        let (passes, pass_bytes) = match repeat {
            Repeat::Once => (1, whole_bytes),
            Repeat::Shifted { times, .. } => (times, whole_bytes),
            Repeat::Windowed { bytes } => {
                (whole_bytes.div_ceil(bytes).max(1), bytes.min(whole_bytes))
            }
        };
        Self { whole_bytes, passes, pass_bytes }
    }
}

/// Checks the plans and returns, for each rank, the sorted keys of the messages to it.
pub(super) fn check(
    plans: &[Plan],
    tables: &[BlockTable],
    shape: &Shape,
) -> Result<Vec<Vec<Key>>, Fault> {
    let (mut sent, mut awaited) = (vec![Vec::new(); plans.len()], vec![Vec::new(); plans.len()]);
    for (rank, (plan, table)) in plans.iter().zip(tables).enumerate() {
        for stage in plan.lanes.iter().flat_map(|lane| &lane.stages) {
            check_stage(stage, table, shape).map_err(|flaw| flaw.on(rank))?;
            let cut = |span| Cut::of(span, table, stage.repeat);
            for round in &stage.rounds {
                let mut peers = round.sends.iter().copied().chain(round.arrivals());
                if let Some(stray) = peers.find(|end| end.peer == rank || end.peer >= plans.len()) {
                    return Err(Malformed.because(format!("{stray:?} has no peer")).on(rank));
                }
                for send in &round.sends {
                    sent[send.peer].push(((rank, send.tag), cut(send.span)));
                }
                let arrivals = round.arrivals();
                awaited[rank].extend(arrivals.map(|end| ((end.peer, end.tag), cut(end.span))));
            }
        }
    }
    let ends = sent.into_iter().zip(awaited).enumerate();
    ends.map(|(rank, (sent, awaited))| pair(sent, awaited).map_err(|flaw| flaw.on(rank))).collect()
}

fn pair(mut sent: Vec<(Key, Cut)>, mut awaited: Vec<(Key, Cut)>) -> Result<Vec<Key>, Flaw> {
    for ends in [&mut sent, &mut awaited] {
        ends.sort_unstable_by_key(|&(key, _)| key);
        if let Some(twins) = ends.windows(2).find(|twins| twins[0].0 == twins[1].0) {
            let (peer, tag) = twins[0].0;
            return Err(Malformed.because(format!("two messages from rank {peer} have tag {tag}")));
        }
    }
    let mut ends = (0..sent.len().max(awaited.len())).map(|at| (sent.get(at), awaited.get(at)));
    match ends.find(|(sent, awaited)| sent != awaited) {
        Some((sent, awaited)) => Err(Unmatched
            .because(format!("as ((sender, tag), cut), it awaits {awaited:?} and gets {sent:?}"))),
        None => Ok(sent.into_iter().map(|(key, _)| key).collect()),
    }
}

fn check_stage(stage: &Stage, table: &BlockTable, shape: &Shape) -> Result<(), Flaw> {
    let repeats_soundly = match stage.repeat {
        Repeat::Once => true,
        Repeat::Shifted { times, .. } => times > 0,
        Repeat::Windowed { bytes } => bytes > 0 && bytes.is_multiple_of(shape.element_bytes),
    };
    require(repeats_soundly, || format!("{:?} is not a way to repeat", stage.repeat))?;
    require(!stage.rounds.is_empty(), || "a stage has no round".into())?;
    let mut reduces = stage.rounds.iter().flat_map(|round| &round.reduces);
    let can_be_staged = shape.accumulation == Accumulation::Pairwise
        || reduces.all(|it| it.inputs.len() <= 2 || it.output.longest_pass(stage.repeat).is_some());
    require(can_be_staged, || "inputs that are staged have no bound on their length".into())?;
    stage.rounds.iter().try_for_each(|round| check_round(round, table))
}

fn check_round(round: &Round, table: &BlockTable) -> Result<(), Flaw> {
    let equally_long = |first: Span, second: Span| {
        check_span(first, table)?;
        check_span(second, table)?;
        let equal = first.whole_bytes(table) == second.whole_bytes(table);
        require(equal, || format!("{first:?} and {second:?} differ in length"))
    };
    round.sends.iter().chain(&round.recvs).try_for_each(|end| check_span(end.span, table))?;
    round.copies.iter().try_for_each(|copy| equally_long(copy.from, copy.to))?;
    for reduce in &round.reduces {
        require(!reduce.inputs.is_empty(), || "a reduce has no input".into())?;
        require(reduce.weights.len() == reduce.inputs.len(), || "an input has no weight".into())?;
        check_span(reduce.output, table)?;
        for input in &reduce.inputs {
            if let Input::Local(span) = *input {
                equally_long(span, reduce.output)?;
            }
        }
    }
    Ok(())
}

fn check_span(span: Span, table: &BlockTable) -> Result<(), Flaw> {
    let known = |area, index| {
        let blocks = match area {
            Area::Src => table.src.len(),
            Area::Dst => table.dst.len(),
            Area::Scratch => 0,
        };
        blocks == 1 || index < blocks
    };
    let start_known = !matches!(span.start, Start::Block(index) if !known(span.area, index));
    let length_known = !matches!(span.length, Length::Block(area, index) if !known(area, index));
    require(start_known && length_known, || format!("{span:?} names a block that the rank lacks"))
}

fn require(condition: bool, detail: impl FnOnce() -> String) -> Result<(), Flaw> {
    if condition { Ok(()) } else { Err(Malformed.because(detail())) }
}
