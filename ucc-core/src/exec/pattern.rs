//! Describes each send of a round to the transport, which chooses its way by that.

use ucc_plan::{Area, Collective, Input, Message, Round, Topology};

use ucc_proto::transport::{Role, SendPattern};

/// What holds for all sends of a plan.
#[derive(Clone, Copy, Default)]
pub(super) struct Traffic {
    is_transfer: bool,
    reduces: bool,
    is_oversubscribed: bool,
}

impl Traffic {
    pub fn of(collective: Collective, topology: &Topology) -> Self {
        let (reduces, is_oversubscribed) = (collective.reduces(), topology.oversubscribed);
        Self { is_transfer: false, reduces, is_oversubscribed }
    }

    pub fn of_transfers(topology: &Topology) -> Self {
        Self { is_transfer: true, reduces: false, is_oversubscribed: topology.oversubscribed }
    }
}

/// What holds for all sends of a round.
pub(super) struct RoundTraffic {
    common: SendPattern,
    one_way: Role,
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
        let inputs = || round.reduces.iter().flat_map(|reduce| &reduce.inputs);
        sources.clear();
        if !round.sends.is_empty() {
            sources.extend(round.recvs.iter().map(|recv| recv.peer));
            sources.extend(inputs().filter_map(|input| match *input {
                Input::Peer { peer, .. } => Some(peer),
                Input::Local(_) => None,
            }));
            sources.sort_unstable();
        }
        let is_shared = round.sends.windows(2).all(|pair| pair[0].span == pair[1].span);
        let is_reused = round.sends.first().is_some_and(|send| {
            is_shared && round.sends.len() > 1
                || round.copies.iter().any(|copy| copy.from == send.span)
                || inputs().any(|input| *input == Input::Local(send.span))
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
        let one_way = match traffic {
            Traffic { is_transfer: true, .. } => Role::Transfer,
            Traffic { reduces: true, .. } => Role::OneWayInput,
            _ => Role::OneWay,
        };
        let common = SendPattern {
            role: one_way,
            messages: round.sends.len().try_into().unwrap_or(u8::MAX),
            is_shared,
            only_sends: sources.is_empty(),
            may_be_away: traffic.is_transfer,
            is_oversubscribed: traffic.is_oversubscribed,
        };
        Self { common, one_way, two_way, sources }
    }

    pub fn pattern(&self, send: &Message) -> SendPattern {
        let is_two_way = self.sources.binary_search(&send.peer).is_ok();
        SendPattern { role: if is_two_way { self.two_way } else { self.one_way }, ..self.common }
    }
}
