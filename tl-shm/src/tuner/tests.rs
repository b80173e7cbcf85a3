//! Two tuners, with times from tables.

use super::*;

const BYTES: usize = 64 << 10;
/// The single copy, vector loops and streaming stores.
const WAYS: WaySet = WaySet(0b1_0011);

/// Microseconds to read, to fill and to drain by vector loops, and the same in any other way.
type Times = [u64; 5];

struct Pair {
    tuners: [Tuner; 2],
    advice: [Advice; 2],
}

impl Pair {
    fn new() -> Self {
        let tuners = [true, false].map(|is_leader| Tuner::new(WAYS, true, is_leader));
        Self { tuners, advice: Default::default() }
    }

    fn choose(&mut self, side: usize, pattern: SendPattern) -> Label {
        let boards = Boards { own: &self.advice[side], theirs: &self.advice[1 - side] };
        self.tuners[side].choose(boards, BYTES, pattern)
    }

    fn receive(&mut self, side: usize, label: Label, times: Times) {
        let (fill, drain, cells) = match label.way.name() {
            "single_copy" => (0, times[0], 0),
            "vector" => (times[1], times[2], 2),
            _ => (times[3], times[4], 2),
        };
        let [fill, drain] = [fill, drain].map(Duration::from_micros);
        let sample = Sample { fill, drain, cells, bytes: BYTES, is_spoilt: false };
        let boards = Boards { own: &self.advice[side], theirs: &self.advice[1 - side] };
        if label.is_timed() {
            self.tuners[side].record(boards, label, &sample);
        }
    }

    /// The way that most of 1,000 messages from `side` take, once the deferred trials are over.
    fn send_many(&mut self, side: usize, pattern: SendPattern, times: Times) -> &'static str {
        let ways = Vec::from_iter((0..3000).map(|_| {
            let label = self.choose(side, pattern);
            self.receive(1 - side, label, times);
            label.way
        }));
        usual(ways.into_iter().skip(2000))
    }
}

fn usual(ways: impl Iterator<Item = Way>) -> &'static str {
    let mut counts = [0; Way::COUNT];
    ways.for_each(|way| counts[way.index()] += 1);
    Way::all().find(|way| counts[way.index()] > 900).map_or("none", Way::name)
}

fn pattern(role: Role) -> SendPattern {
    let only_sends = role == Role::OneWay;
    SendPattern { role, messages: 1, is_shared: true, only_sends, ..Default::default() }
}

#[test]
fn both_sides_of_an_exchange_take_the_leaders_way() {
    let (reads_win, streaming_wins) = ([5, 6, 4, 6, 6], [20, 12, 8, 4, 4]);
    for (times, expected) in
        [([reads_win, streaming_wins], "single_copy"), ([streaming_wins, reads_win], "streaming")]
    {
        let mut pair = Pair::new();
        let ways = (0..1000).map(|_| {
            let labels = [0, 1].map(|side| pair.choose(side, pattern(Role::Exchange)));
            assert_eq!(labels[0].way, labels[1].way);
            [0, 1].into_iter().for_each(|side| pair.receive(side, labels[1 - side], times[side]));
            labels[0].way
        });
        assert_eq!(usual(ways), expected);
    }
}

#[test]
fn cells_gain_from_a_sender_that_has_a_core_and_nothing_else_to_do() {
    let (times, one_way) = ([68, 40, 40, 60, 60], pattern(Role::OneWay));
    assert_eq!(Pair::new().send_many(0, one_way, times), "vector");
    let oversubscribed = SendPattern { is_oversubscribed: true, ..one_way };
    assert_eq!(Pair::new().send_many(0, oversubscribed, times), "single_copy");
    let scatter = SendPattern { messages: 4, is_shared: false, ..one_way };
    assert_eq!(Pair::new().send_many(0, scatter, times), "single_copy");
    let shared_cells = SendPattern { messages: 7, ..oversubscribed };
    assert_eq!(Pair::new().send_many(0, shared_cells, times), "vector");
}

#[test]
fn a_short_exchange_on_too_few_cores_finds_the_faster_of_cells_and_the_single_copy() {
    let cells = if claims_fast_string_move() { "rep_movsb" } else { "vector" };
    for role in [Role::Exchange, Role::SharedExchange, Role::InputExchange, Role::OneWay] {
        let pattern =
            SendPattern { role, messages: 3, is_oversubscribed: true, ..Default::default() };
        let if_reads_win = if role == Role::OneWay { cells } else { "single_copy" };
        for (times, expected) in [([8, 2, 2, 2, 2], cells), ([5, 9, 9, 9, 9], if_reads_win)] {
            let mut pair = Pair::new();
            pair.tuners.iter_mut().for_each(|tuner| tuner.allowed = WaySet::of(|_| true));
            let ways = Vec::from_iter((0..40).map(|_| {
                let label = pair.choose(0, pattern);
                pair.receive(1, label, times);
                label.way.name()
            }));
            assert_eq!((ways[0], &ways[12..]), (cells, &[expected; 28][..]), "{role:?}");
            assert!(ways.iter().all(|way| [cells, if_reads_win].contains(way)), "{ways:?}");
        }
    }
}

#[test]
fn a_class_that_the_leader_no_longer_gets_passes_to_its_peer() {
    let (mut pair, exchange) = (Pair::new(), pattern(Role::Exchange));
    assert_eq!(pair.send_many(1, exchange, [5, 6, 4, 6, 6]), "single_copy");
    pair.send_many(0, exchange, [20, 12, 8, 4, 4]);
    assert_eq!(pair.send_many(0, exchange, [20, 12, 8, 4, 4]), "streaming");
}

#[test]
fn a_side_that_may_not_read_never_asks_to() {
    let mut pair = Pair::new();
    pair.tuners[1].can_read = false;
    assert_eq!(pair.send_many(0, pattern(Role::OneWay), [1, 6, 4, 9, 9]), "vector");
}

#[test]
fn classes_end_at_powers_of_two_and_roles_do_not_meet() {
    let class = |role, bytes| Class::of(role, bytes).bytes();
    assert_eq!(
        [1024, 2048, 2049, 4096].map(|it| class(Role::OneWay, it)),
        [2048, 2048, 4096, 4096]
    );
    for (index, role) in ROLES.into_iter().enumerate() {
        assert_eq!(role as usize, index);
        assert_eq!(Class::of(role, usize::MAX).role(), role);
    }
}
