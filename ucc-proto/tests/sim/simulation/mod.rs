//! One run: a random workload, a random fault or none, and a random order of everything.
//!
//! It panics unless each send and receive ends exactly once, with the right bytes or with its team's
//! failure, and unless nothing touches a buffer after that. The fuzzer includes this module too.

mod dice;
mod message;
mod network;
mod rank;

use std::sync::{Arc, Mutex, MutexGuard};

pub use dice::Dice;
use message::{ELEMENT_BYTES, Message, POISON, Side, State, WILDCARD_TAG};
use network::{Network, SimLink, peer_id};
use ucc_base::Reducer;
use ucc_base::copy::{Copier, Method};
use ucc_proto::endpoint::{Endpoint, FastPaths, Key};
use ucc_proto::transport::{Counters, Reach, TransportEntry};

const TEAMS: usize = 3;
/// With this many peers, a window of credit has its least size.
const PEERS: usize = 128;
/// Two such windows, and the messages that overdraw them.
const MOST_UNEXPECTED_BYTES: usize = 600 << 10;
const MOST_STEPS: usize = 1_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    Mismatch,
    Abort,
    Death,
}

struct World {
    network: Arc<Mutex<Network>>,
    endpoints: Vec<Endpoint>,
    messages: Vec<Message>,
    reducers: [Reducer; 2],
    /// Whether rank 0 sends rank 1 far more than its credit before any receive is posted.
    is_flooded: bool,
    /// Whether a rank posts one receive at a time, as blocking calls do.
    is_blocking: bool,
    has_fast_paths: bool,
    may_fail: [bool; TEAMS],
    has_failed: Vec<[bool; TEAMS]>,
}

/// Returns the cases that the run has met.
pub fn run(mut dice: Dice) -> Vec<&'static str> {
    let fault = dice.pick(&[Fault::None, Fault::None, Fault::Mismatch, Fault::Abort, Fault::Death]);
    let (fault_step, faulty_team) = (dice.below(1000), dice.below(TEAMS));
    let mut world = World::new(dice, fault);
    let faulty_rank = world.pick_rank();
    if fault == Fault::Mismatch {
        let message = &mut world.messages[0];
        message.target.extend([0; ELEMENT_BYTES]);
        world.may_fail[message.key.team as usize] = true;
    }
    for step in 0.. {
        if step == fault_step && fault == Fault::Abort {
            world.may_fail[faulty_team] = true;
            world.fail_team(faulty_rank, faulty_team as u64);
        } else if step == fault_step && fault == Fault::Death {
            world.may_fail = [true; TEAMS];
            world.net().dead = Some(faulty_rank);
        }
        let unfinished = world.unfinished();
        if unfinished.is_empty() {
            break;
        }
        assert!(step < MOST_STEPS, "these never end: {unfinished:?}");
        world.step(&unfinished, step);
    }
    world.check_end();
    std::mem::take(&mut world.net().seen)
}

fn workload(dice: &mut Dice, ranks: usize, is_flooded: bool) -> Vec<Message> {
    let count = if is_flooded { 60 } else { 1 + dice.below(40) };
    let calls = [0, dice.pick(&[0, 1, 1 << 40])];
    // Many alike in one direction are what the fast paths are for.
    let are_alike = dice.one_in(6);
    let message = |_| {
        let mut pair = (dice.below(ranks), dice.below(ranks));
        let most_bytes =
            if dice.one_in(100) { 300_000 } else { dice.pick(&[24, 500, 2000, 20_000]) };
        let mut bytes = dice.below(most_bytes);
        if is_flooded && !dice.one_in(5) {
            (pair, bytes) = ((0, 1), 24_000);
        } else if are_alike {
            (pair, bytes) = ((0, 1), 240);
        }
        let (team, tag) = (dice.below(TEAMS) as u64, dice.below(2) as u32);
        let key = Key { team, call: dice.pick(&calls), tag };
        let key = if are_alike { Key { team: 0, call: 0, tag: 0 } } else { key };
        Message::new(dice, pair, key, bytes / ELEMENT_BYTES * ELEMENT_BYTES)
    };
    (0..count).map(message).collect()
}

impl World {
    fn new(mut dice: Dice, fault: Fault) -> Self {
        let (ranks, is_flooded, has_fast_paths) =
            (2 + dice.below(3), dice.one_in(10), !dice.one_in(4));
        let is_blocking = dice.one_in(3);
        let mut messages = workload(&mut dice, ranks, is_flooded);
        // A receive from any peer outlasts a death while another peer lives. The first message is
        // the one that mismatches.
        if dice.one_in(3) && (fault != Fault::Death || ranks == 2) {
            let others = messages[1..].iter_mut().filter(|it| it.from != it.to && dice.one_in(2));
            others.for_each(|message| message.key.tag = WILDCARD_TAG);
        }
        let eager_max = if is_flooded { 32 << 10 } else { dice.pick(&[0, 1000, 32 << 10]) };
        let (reach, unexpected_max) = (dice.pick(&[Reach::Node, Reach::Network]), dice.below(2));
        let network = Arc::new(Mutex::new(Network::new(dice, ranks, eager_max)));
        let endpoint = |me| {
            // A forced method keeps the copier from reading the clock.
            let mut endpoint = Endpoint::new(unexpected_max, Copier::new(Some(Method::Vector)));
            let [short_send, short_recv, eager_recv] = [has_fast_paths; 3];
            endpoint.set_fast_paths(FastPaths { short_send, short_recv, eager_recv });
            let entry = TransportEntry::built_in("sim", reach, |_| unreachable!("it is open"));
            let link = endpoint.add_link(&entry, Box::new(SimLink::new(me, network.clone())));
            (0..PEERS).for_each(|_| _ = endpoint.add_peer());
            let others = (0..ranks).filter(|&rank| rank != me);
            others.for_each(|rank| endpoint.set_route(peer_id(me, rank), link));
            endpoint
        };
        Self {
            endpoints: (0..ranks).map(endpoint).collect(),
            network,
            messages,
            reducers: message::reducers(),
            is_flooded,
            is_blocking,
            has_fast_paths,
            may_fail: [false; TEAMS],
            has_failed: vec![[false; TEAMS]; ranks],
        }
    }

    fn net(&self) -> MutexGuard<'_, Network> {
        self.network.try_lock().unwrap()
    }

    fn pick_rank(&self) -> usize {
        self.net().dice.below(self.endpoints.len())
    }

    /// The sends and receives of living ranks that have not ended.
    fn unfinished(&self) -> Vec<(usize, Side)> {
        let dead = self.net().dead;
        let all =
            (0..self.messages.len()).flat_map(|index| [(index, Side::Send), (index, Side::Recv)]);
        let is_unfinished = |&(index, side): &(usize, Side)| {
            let message = &self.messages[index];
            message.states[side as usize] != State::Ended && Some(message.rank(side)) != dead
        };
        all.filter(is_unfinished).collect()
    }

    fn step(&mut self, unfinished: &[(usize, Side)], step: usize) {
        let (index, side) = self.net().dice.pick(unfinished);
        let choice = self.net().dice.below(8);
        // Without a failure to pass on, a rank whose messages have ended makes no further call.
        let rank = match self.may_fail.contains(&true) && choice > 4 {
            true => self.pick_rank(),
            false => self.messages[index].rank(side),
        };
        match choice {
            _ if self.net().dead == Some(rank) => {}
            0..2 => self.net().step(),
            2..4 if self.is_flooded && (rank, side) == (1, Side::Recv) && step < 3000 => {
                self.endpoints[1].drain(peer_id(1, 0));
                self.check_backlog();
            }
            2..4 => self.act(self.next_in_order(index, side), side),
            _ => self.poll(rank),
        }
        if self.net().dead != Some(rank) {
            self.process_completions(rank);
        }
    }

    /// Equal keys match in order, so each side posts them in order.
    fn next_in_order(&self, index: usize, side: Side) -> usize {
        let line = |it: &Message| (it.from, it.to, it.key, it.states[side as usize]);
        let own = line(&self.messages[index]);
        let first = self.messages.iter().position(|message| line(message) == own);
        first.filter(|_| own.3 == State::Unposted).unwrap_or(index)
    }

    /// Rank 1 has posted no receive, so all that it has read is unexpected.
    fn check_backlog(&self) {
        let bytes = self.net().bytes_read(0, 1);
        let is_bounded = bytes <= MOST_UNEXPECTED_BYTES || self.may_fail.contains(&true);
        assert!(is_bounded, "{bytes} unexpected bytes are kept");
    }

    fn check_end(&mut self) {
        // A receive that was cancelled must ignore what is still on its way.
        for _ in 0..50 {
            self.net().step();
            let rank = self.pick_rank();
            if self.net().dead != Some(rank) {
                self.poll(rank);
                self.process_completions(rank);
            }
        }
        for (index, message) in self.messages.iter().enumerate() {
            let is_untouched = message.target.iter().all(|&byte| byte == POISON);
            let has_ended = message.states[Side::Recv as usize] == State::Ended;
            assert!(is_untouched || !has_ended, "message {index} was written after its end");
        }
        let fast = self.endpoints.iter().flat_map(Endpoint::path_counters);
        let fast: Vec<_> = fast.filter(|(_, count)| *count > 0).map(|(name, _)| name).collect();
        for case in ["short send", "short recv", "eager recv"] {
            let has_run = self.net().seen.contains(&case);
            assert_eq!(fast.contains(&format!("fast.{}", case.replace(' ', "_"))), has_run);
            assert!(self.has_fast_paths || !has_run, "{case} has run although it is off");
        }
        if !self.may_fail.contains(&true) {
            let carried = self.messages.iter().filter(|message| message.is_carried);
            let bytes = carried.clone().map(|message| message.source.len() as u64).sum();
            let links = || self.endpoints.iter().flat_map(Endpoint::counters);
            let sum = |field: fn(Counters) -> u64| links().map(|link| field(link.1)).sum::<u64>();
            let expected = (carried.count() as u64, bytes);
            assert_eq!((sum(|it| it.messages_sent), sum(|it| it.bytes_sent)), expected);
            assert_eq!((sum(|it| it.messages_received), sum(|it| it.bytes_received)), expected);
        }
    }
}
