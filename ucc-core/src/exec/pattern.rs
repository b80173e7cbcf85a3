//! Describes each send of a round to the transport, which chooses its way by that.

use ucc_plan::{Area, Collective, Input, Message, Round, Topology};

use ucc_proto::transport::{Role, SendPattern};

/// What holds for all sends of a plan.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    /// The role of a message whose receiver sends nothing back in its round.
    one_way: Role,
    is_oversubscribed: bool,
}

impl Traffic {
    pub fn of(collective: Collective, topology: &Topology) -> Self {
        let one_way = if collective.reduces() { Role::OneWayInput } else { Role::OneWay };
        Self { one_way, is_oversubscribed: topology.oversubscribed }
    }

    pub fn of_transfers(topology: &Topology) -> Self {
        Self { one_way: Role::Transfer, is_oversubscribed: topology.oversubscribed }
    }
}

/// What holds for all sends of a round.
pub(super) struct RoundTraffic {
    common: SendPattern,
    two_way: Role,
    /// The ranks that the round receives from, sorted.
    pub sources: Vec<usize>,
}

impl RoundTraffic {
    /// Only the capacity of `sources` is used.
    pub fn new(
        traffic: Traffic,
        round: &Round,
        before: Option<&Round>,
        mut sources: Vec<usize>,
    ) -> Self {
        let mut inputs = round.reduces.iter().flat_map(|reduce| &reduce.inputs);
        sources.clear();
        if !round.sends.is_empty() {
            sources.extend(round.arrivals().map(|arrival| arrival.peer));
            sources.sort_unstable();
        }
        let is_shared = round.sends.windows(2).all(|pair| pair[0].span == pair[1].span);
        let is_reused = round.sends.first().is_some_and(|send| {
            is_shared && round.sends.len() > 1
                || round.copies.iter().any(|copy| copy.from == send.span)
                || inputs.any(|input| *input == Input::Local(send.span))
        });
        let sends_results = before.is_some_and(|round| !round.reduces.is_empty())
            && round.sends.iter().all(|send| send.span.area != Area::Src);
        let two_way = match (!round.reduces.is_empty(), is_reused) {
            (true, true) => Role::SharedInputExchange,
            (true, false) => Role::InputExchange,
            _ if sends_results => Role::ResultExchange,
            (false, true) => Role::SharedExchange,
            (false, false) => Role::Exchange,
        };
        let common = SendPattern {
            role: traffic.one_way,
            messages: round.sends.len().try_into().unwrap_or(u8::MAX),
            is_shared,
            only_sends: sources.is_empty(),
            may_be_away: traffic.one_way == Role::Transfer,
            is_oversubscribed: traffic.is_oversubscribed,
        };
        Self { common, two_way, sources }
    }

    pub fn pattern(&self, send: &Message) -> SendPattern {
        let is_two_way = self.sources.binary_search(&send.peer).is_ok();
        if is_two_way { SendPattern { role: self.two_way, ..self.common } } else { self.common }
    }
}
