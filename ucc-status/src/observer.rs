//! Takes snapshots of a job's ranks.

use std::collections::{HashMap, HashSet};
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use crate::card::{Card, Token};
use crate::datagram::{self, Answer};
use crate::diagnosis::{self, Cause};
use crate::record::{RecordFile, Request};
use crate::snapshot::{Snapshot, State};
use crate::survey::Survey;

/// How long a request may go unanswered. It is sent so many times meanwhile.
const PATIENCE: Duration = Duration::from_millis(300);
const TRIES: u32 = 4;
/// How many neighbours of a rank that has not answered are asked at each further try.
const NEIGHBOURS: usize = 2;
/// A search along the waits ends after so many ranks, or so much time.
const MAX_FOLLOWED: usize = 1024;
const MAX_SEARCH: Duration = Duration::from_millis(500);

/// Knows a job's ranks, and where it looks from.
pub struct Observer {
    /// Has the node and the network that it is on.
    own: Card,
    cards: HashMap<Token, Card>,
    /// The process and descriptor of the records that were found here, whatever their cards say.
    found: HashMap<Token, (u32, u32)>,
}

impl Observer {
    pub(crate) fn new(own: Card, cards: impl IntoIterator<Item = Card>) -> Self {
        let mut this = Self { own, cards: HashMap::new(), found: HashMap::new() };
        this.add_cards(cards);
        this
    }

    pub(crate) fn add_cards(&mut self, cards: impl IntoIterator<Item = Card>) {
        for card in cards.into_iter().filter(|card| card.token != 0) {
            self.cards.entry(card.token).or_insert(card);
        }
    }

    pub(crate) fn add_found(&mut self, card: Card, place: (u32, u32)) {
        self.cards.insert(card.token, card);
        self.found.insert(card.token, place);
    }

    pub(crate) fn knows(&self, token: Token) -> bool {
        self.cards.contains_key(&token)
    }

    pub(crate) fn size(&self) -> usize {
        self.cards.len()
    }

    fn place_of(&self, card: &Card) -> Option<(u32, u32)> {
        let on_node = (card.node == self.own.node).then_some((card.pid, card.fd));
        self.found.get(&card.token).copied().or(on_node)
    }

    /// Asks all ranks.
    pub fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        self.extend(&mut survey, self.cards.keys().copied());
        survey
    }

    /// Asks these ranks, those that they wait for, and so on.
    pub fn follow(&mut self, first: impl IntoIterator<Item = Token>) -> Survey {
        let (start, mut survey, mut next) =
            (Instant::now(), Survey::default(), Vec::from_iter(first));
        while !next.is_empty() && survey.len() < MAX_FOLLOWED && start.elapsed() < MAX_SEARCH {
            let asked = self.extend(&mut survey, next.drain(..).take(MAX_FOLLOWED));
            for (card, snapshot) in asked.into_iter().filter_map(|token| survey.get(token)) {
                let peers =
                    snapshot.waits().iter().map(|wait| wait.peer).chain([snapshot.held_up_by]);
                let peers = Vec::from_iter(peers.filter(|&peer| peer != 0));
                // Contexts that meet team by team may not all know each other.
                if !peers.iter().all(|&peer| self.knows(peer))
                    && let Some(Ok(file)) =
                        self.place_of(card).map(|it| RecordFile::open(it.0, it.1))
                {
                    self.add_cards(file.cards());
                }
                next.extend(peers);
            }
        }
        // Which rank of a cycle is the odd one shows only among the others.
        let is_cycle =
            matches!(diagnosis::verdict(&survey, Duration::ZERO), Some(Cause::Deadlock(_)));
        if is_cycle && self.size() <= MAX_FOLLOWED {
            self.extend(&mut survey, self.cards.keys().copied());
        }
        survey
    }

    /// Adds the known ranks that are missing, and returns them.
    fn extend(&self, survey: &mut Survey, tokens: impl Iterator<Item = Token>) -> HashSet<Token> {
        let new: HashSet<_> =
            tokens.filter(|&it| self.knows(it) && survey.get(it).is_none()).collect();
        let requests = Vec::from_iter(new.iter().copied().map(Request::read));
        for (request, snapshot) in requests.iter().zip(self.ask(&requests, PATIENCE)) {
            survey.insert(self.cards[&request.subject], snapshot);
        }
        new
    }

    /// Says whether this rank is the first of its job to ask about `cause`, which has held it up
    /// for `age`. Ranks 0, 1, 3, 7 and so on keep track, then the last rank and one of this node.
    /// The first that answers decides, so the loss of a node does not matter.
    pub fn claim(&self, survey: &Survey, cause: Option<&Cause>, age: Duration) -> bool {
        let (about, calls) = cause.map_or((0, 0), Cause::identity);
        let mut ranks = Vec::from_iter(self.cards.values());
        ranks.sort_unstable_by_key(|card| (card.rank, card.token));
        let spread = (0..usize::BITS).map_while(|power| ranks.get((1 << power) - 1));
        let may_answer = |card: &&&Card| survey.get(card.token).is_none_or(|it| it.1.is_read != 0);
        let on_node = ranks.iter().filter(|card| card.node == self.own.node).find(may_answer);
        let claim = |card: &&Card| Request::claim(card.token, about, calls, age);
        let claims =
            Vec::from_iter(spread.chain(ranks.last()).filter(may_answer).chain(on_node).map(claim));
        let answer = self.ask(&claims, PATIENCE).into_iter().find(|answer| answer.is_read != 0);
        answer.is_none_or(|answer| answer.is_granted != 0)
    }

    /// Serves each request on this node if it can, and sends the rest.
    pub(crate) fn ask(&self, requests: &[Request], patience: Duration) -> Vec<Snapshot> {
        let serve = |request: &Request| {
            let place = self.place_of(&self.cards[&request.subject]);
            place.map_or(Snapshot::unread(State::Silent), |it| RecordFile::serve_at(it, request))
        };
        let mut answers = Vec::from_iter(requests.iter().map(serve));
        let needs_network = |&index: &usize| {
            answers[index].state() == State::Silent
                && self.cards[&requests[index].subject].port != 0
        };
        let mut open: HashMap<u64, usize> =
            (0..requests.len()).filter(needs_network).map(|it| (requests[it].id, it)).collect();
        let is_loopback = || self.cards.values().all(|card| card.network == self.own.network);
        let Some(Ok(socket)) = (!open.is_empty()).then(|| datagram::bind(is_loopback())) else {
            return answers;
        };
        let mut by_node: HashMap<u64, Vec<&Card>> = HashMap::new();
        self.cards.values().for_each(|card| by_node.entry(card.node).or_default().push(card));
        for tries in 0..TRIES as usize {
            for index in Vec::from_iter(open.values().copied()) {
                let (request, subject) = (&requests[index], &self.cards[&requests[index].subject]);
                let others = by_node[&subject.node].iter().filter(|it| it.token != subject.token);
                let skipped = tries.saturating_sub(1) * NEIGHBOURS;
                let neighbours = others.skip(skipped).take(NEIGHBOURS * tries.min(1));
                neighbours.chain([&subject]).for_each(|card| self.send(&socket, request, card));
                // The socket holds only some dozens of answers.
                self.receive(&socket, Instant::now(), &mut open, &mut answers);
            }
            self.receive(&socket, Instant::now() + patience / TRIES, &mut open, &mut answers);
        }
        answers
    }

    pub(crate) fn send(&self, socket: &UdpSocket, request: &Request, to: &Card) {
        let bytes = datagram::sign(request, to);
        // An address that cannot be reached is like one that does not answer.
        to.sockets_from(&self.own).into_iter().for_each(|at| _ = socket.send_to(&bytes, at));
    }

    /// Takes answers until none is open, or none has come by `end`.
    fn receive(
        &self,
        socket: &UdpSocket,
        end: Instant,
        open: &mut HashMap<u64, usize>,
        answers: &mut [Snapshot],
    ) {
        let mut bytes = [0; datagram::MAX_BYTES];
        while !open.is_empty() {
            let left =
                Some(end.saturating_duration_since(Instant::now())).filter(|it| !it.is_zero());
            let ready = socket.set_nonblocking(left.is_none()).and(socket.set_read_timeout(left));
            let length = match ready.and_then(|()| socket.recv(&mut bytes)) {
                Ok(length) => length,
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => continue,
                Err(_) => return,
            };
            let signer = |answer: &Answer| self.cards.get(&answer.from).copied();
            match datagram::verify(&bytes[..length], signer) {
                Some(Answer { id, snapshot, .. }) if snapshot.state() != State::Silent => {
                    open.remove(&id).into_iter().for_each(|index| answers[index] = snapshot)
                }
                None if left.is_none() => return,
                _ => {}
            }
        }
    }
}
