//! What a call would cost on GPUs, counted from its plans.

use std::collections::BTreeSet;

use ucc_plan::{BlockTable, Extent, Message, Plan, Repeat, Round, Stage};

/// The cost of a call on a stream, whose ranks are processes with a GPU each. Sums saturate.
///
/// The signals are those outside a graph, where all ranks read each other in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceCost {
    /// The most fenced flag writes of one rank's stream.
    pub writes: usize,
    /// The most waits for flags of one rank's stream.
    pub waits: usize,
    /// The most bytes that leave one GPU, or enter one.
    pub busiest_link_bytes: usize,
}

impl DeviceCost {
    /// Counts the plans of all ranks, in their order. A vector call's blocks all have `block_bytes`.
    pub fn of(plans: impl Iterator<Item = Plan>, block_bytes: usize) -> Self {
        let block = vec![Extent { offset: 0, bytes: block_bytes }];
        let blocks = BlockTable { src: block.clone(), dst: block };
        plans.enumerate().fold(Self::default(), |most, (rank, plan)| {
            let mut counter = Counter { rank, ..Counter::default() };
            plan.lanes.iter().flat_map(|lane| &lane.stages).for_each(|it| counter.add(it, &blocks));
            Self {
                // One write starts each round, one says that the last is read, and one ends the run.
                writes: most.writes.max(counter.rounds.saturating_add(2)),
                waits: most.waits.max(counter.waits.saturating_add(counter.readers.len())),
                busiest_link_bytes: most.busiest_link_bytes.max(counter.sent.max(counter.received)),
            }
        })
    }
}

#[derive(Default)]
struct Counter {
    rank: usize,
    rounds: usize,
    waits: usize,
    sent: usize,
    received: usize,
    /// The receivers of the last round. One wait for a peer serves both as that and as a sender.
    readers: BTreeSet<usize>,
}

impl Counter {
    fn add(&mut self, stage: &Stage, blocks: &BlockTable) {
        // Passes are alike but for the first, and those round the end of a message.
        let passes = stage.passes(blocks);
        let mut starts = BTreeSet::from([0, 1, passes]);
        if let Repeat::Windowed { bytes } = stage.repeat {
            let ends =
                stage.rounds.iter().flat_map(|it| it.sends.iter().copied().chain(it.arrivals()));
            let lasts = ends.map(|message| message.span.whole_bytes(blocks) / bytes);
            starts.extend(lasts.flat_map(|last| [last, last + 1, last + 2]));
        }
        let starts = Vec::from_iter(starts.into_iter().filter(|&start| start <= passes));
        for pair in starts.windows(2) {
            let bytes = |it: &Message| Some(it.span.extent(blocks, stage.repeat, pair[0])?.bytes);
            stage.rounds.iter().for_each(|round| self.add_round(round, pair[1] - pair[0], bytes));
        }
    }

    /// `bytes` gives the size of a message, unless the pass skips it.
    fn add_round(
        &mut self,
        round: &Round,
        times: usize,
        bytes: impl Fn(&Message) -> Option<usize>,
    ) {
        let add = |total: &mut usize, each: usize| {
            *total = total.saturating_add(each.saturating_mul(times))
        };
        let peers = |messages: &mut dyn Iterator<Item = Message>, total: &mut usize| {
            let present = messages.filter_map(|it| Some((it.peer, bytes(&it)?)));
            let counted =
                present.inspect(|it| add(total, if it.0 == self.rank { 0 } else { it.1 }));
            BTreeSet::from_iter(counted.map(|it| it.0))
        };
        let senders = peers(&mut round.arrivals(), &mut self.received);
        let readers = peers(&mut round.sends.iter().copied(), &mut self.sent);
        add(&mut self.waits, senders.union(&self.readers).count());
        add(&mut self.rounds, 1);
        self.readers = readers;
    }
}
