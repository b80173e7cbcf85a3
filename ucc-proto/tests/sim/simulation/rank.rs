//! What a rank does with its endpoint, in the engine's place.

use ucc_base::copy::Method;
use ucc_proto::endpoint::{Completion, Envelope, Kind, ProtocolEvent, SELF, Sink, Token};
use ucc_proto::transport::{CHUNK_MULTIPLE, Caller, SHORT_BYTES};

use super::World;
use super::message::{POISON, Side, State, WILDCARD_TAG};
use super::network::peer_id;

fn token(index: usize, side: Side) -> Token {
    Token { task: index as u32, lane: side as u32, step: 0 }
}

impl World {
    /// Takes the next step that one side of a message has to take.
    pub(super) fn act(&mut self, index: usize, side: Side) {
        match (self.messages[index].states[side as usize], side) {
            (State::Unposted, Side::Send) => self.post_send(index),
            (State::Unposted, Side::Recv) => self.post_recv(index),
            (State::Withheld, _) => {
                let message = &mut self.messages[index];
                (message.states[0], message.descriptor) = (State::Posted, [1; 40]);
                self.endpoints[message.from].mark_ready(message.handle.unwrap());
            }
            (State::Requested(offset), _) => self.send_fragment(index, offset),
            (State::Matched, _) => self.take_matched(index),
            (State::Posted | State::Replying | State::Ended, _) => {}
        }
    }

    fn has_posted(&self, rank: usize, side: Side) -> bool {
        let mut own = self.messages.iter().filter(|message| message.rank(side) == rank);
        own.any(|message| !matches!(message.states[side as usize], State::Unposted | State::Ended))
    }

    fn post_send(&mut self, index: usize) {
        let is_alone = !self.has_posted(self.messages[index].from, Side::Send);
        let way = self.net().dice.below(if self.is_flooded { 60 } else { 10 });
        let message = &mut self.messages[index];
        let (endpoint, to) = (&mut self.endpoints[message.from], peer_id(message.from, message.to));
        let (envelope, token) = (message.envelope(Side::Send), token(index, Side::Send));
        let (data, bytes) = (message.source.as_ptr(), message.source.len());
        message.states[0] = State::Posted;
        // SAFETY: the buffers stay in place for the whole run, and unchanged until `end`.
        unsafe {
            if way == 0 && bytes > 0 {
                message.handle = endpoint.send_from_device(to, (envelope, bytes), data, token);
            } else if way == 1 || way == 2 {
                if way == 2 {
                    (message.states[0], message.descriptor) = (State::Withheld, [0; 40]);
                    self.network.try_lock().unwrap().note("withheld");
                }
                let (sized, descriptor) = ((envelope, bytes), &message.descriptor);
                message.handle =
                    Some(endpoint.send_descriptor(to, sized, descriptor, way == 1, token));
            }
            if message.handle.is_some() {
                return;
            }
            if is_alone && bytes <= SHORT_BYTES && endpoint.send_short(to, envelope, data, bytes) {
                self.net().note("short send");
            } else if !endpoint.send(to, envelope, (data, bytes), Default::default(), token) {
                return message.sends_in_flight = 1;
            }
        }
        self.end(index, Side::Send);
    }

    fn post_recv(&mut self, index: usize) {
        let is_alone = !self.has_posted(self.messages[index].to, Side::Recv);
        if self.is_blocking && !is_alone {
            return;
        }
        let way = self.net().dice.below(11);
        let message = &self.messages[index];
        if message.key.tag == WILDCARD_TAG
            || way == 10 && message.target.len() == message.source.len()
        {
            return self.post_open_recv(index);
        }
        let message = &mut self.messages[index];
        let (endpoint, from) = (&mut self.endpoints[message.to], peer_id(message.to, message.from));
        let (envelope, token) = (message.envelope(Side::Recv), token(index, Side::Recv));
        let bytes = message.target.len();
        message.states[1] = State::Posted;
        let sink = match way {
            0..4 if bytes == message.source.len() => {
                message.reducing_sink(&self.reducers[way % 2], way < 2)
            }
            4..7 => return endpoint.mprobe(from, envelope, bytes, token),
            _ => Sink::copy(message.target.as_mut_ptr(), bytes),
        };
        // SAFETY: the buffers and the reducers stay in place for the whole run.
        let case = unsafe {
            let take =
                &mut |data: &[u8], _: Method| sink.put(0, data.as_ptr(), bytes, None).unwrap();
            if is_alone && endpoint.recv_short(from, envelope, bytes, 0, take) {
                "short recv"
            } else if endpoint.try_recv_eager(from, envelope, sink, bytes, &mut 1).unwrap() {
                "eager recv"
            } else {
                return endpoint.recv(from, envelope, sink, bytes, token);
            }
        };
        self.net().note(case);
        self.end_received(index);
    }

    /// Posts a receive that has room for any message of the run.
    fn post_open_recv(&mut self, index: usize) {
        let longest = self.messages.iter().map(|message| message.source.len()).max().unwrap();
        let message = &mut self.messages[index];
        let peers = Vec::from_iter((0..self.endpoints.len()).map(|rank| peer_id(message.to, rank)));
        let (room, token) = (message.make_room(longest), token(index, Side::Recv));
        let (endpoint, envelope) = (&mut self.endpoints[message.to], message.envelope(Side::Recv));
        message.states[1] = State::Posted;
        // SAFETY: as in `post_recv`.
        let case = unsafe {
            if message.key.tag == WILDCARD_TAG {
                endpoint.recv_from_any(&peers, envelope, room, token);
                "from any"
            } else {
                endpoint.recv_at_most(peers[message.from], envelope, room, token);
                "at most"
            }
        };
        self.net().note(case);
    }

    fn send_fragment(&mut self, index: usize, offset: usize) {
        let most = CHUNK_MULTIPLE << self.net().dice.below(12);
        self.net().note("fragments");
        let message = &mut self.messages[index];
        let rest = &message.source[offset..];
        let bytes = most.min(rest.len());
        message.sends_in_flight += 1;
        message.states[0] =
            if bytes < rest.len() { State::Requested(offset + bytes) } else { State::Posted };
        let (handle, token) = (message.handle.unwrap(), token(index, Side::Send));
        // SAFETY: as in `post_send`.
        unsafe { self.endpoints[message.from].send_fragment(handle, rest.as_ptr(), bytes, token) };
    }

    fn take_matched(&mut self, index: usize) {
        let goes_directly = !self.net().dice.one_in(3);
        let message = &mut self.messages[index];
        let (endpoint, from) = (&mut self.endpoints[message.to], peer_id(message.to, message.from));
        let (token, to) = (token(index, Side::Recv), message.target.as_mut_ptr());
        let descriptor = endpoint.descriptor(from, token);
        assert_ne!(descriptor, [0; 40], "a descriptor left before it was ready");
        message.states[1] = State::Posted;
        // A real receiver learns from a lease that the sender has taken its buffer back.
        if goes_directly && descriptor == [1; 40] && message.states[0] != State::Ended {
            message.target.copy_from_slice(&message.source);
            (message.states[1], message.is_carried) = (State::Replying, false);
            endpoint.mreply(from, Kind::Fin, token);
            self.net().note("accepted descriptor");
        } else if goes_directly && endpoint.can_get_to_device(from, token) {
            self.network.try_lock().unwrap().may_call_driver = true;
            // SAFETY: as in `post_recv`.
            unsafe { endpoint.get_to_device(from, to, token) };
            self.net().may_call_driver = false;
            self.net().note("get to device");
        } else {
            // SAFETY: as in `post_recv`.
            unsafe { endpoint.mrecv(from, to, token) };
        }
    }

    /// Makes one of the calls that move an endpoint on.
    pub(super) fn poll(&mut self, rank: usize) {
        let other = self.pick_rank();
        let choice = self.net().dice.below(16);
        self.net().may_call_driver = choice < 4;
        let endpoint = &mut self.endpoints[rank];
        match choice {
            0..4 => _ = endpoint.poll_transports(Caller::Program),
            4..6 => _ = endpoint.poll_transports(Caller::Proxy),
            6 => endpoint.recall_rendezvous(other + 1),
            7 => endpoint.drain(peer_id(rank, other)),
            8 => Vec::from_iter(endpoint.waits()).into_iter().for_each(|it| endpoint.check(it.0)),
            _ => _ = endpoint.poll_peers(),
        }
        self.net().may_call_driver = false;
    }

    /// Acts on all that the endpoint has reported.
    pub(super) fn process_completions(&mut self, rank: usize) {
        loop {
            if let Some((token, what)) = self.endpoints[rank].pop_completion() {
                self.complete(token, what);
            } else if let Some(event) = self.endpoints[rank].pop_event() {
                self.on_event(rank, event);
            } else {
                return;
            }
        }
    }

    fn complete(&mut self, token: Token, what: Completion) {
        let (index, side) = (token.task as usize, [Side::Send, Side::Recv][token.lane as usize]);
        let message = &mut self.messages[index];
        let is_external = message.handle.is_some();
        match (what, side, message.states[side as usize]) {
            (Completion::Sent, Side::Send, state @ (State::Posted | State::Requested(_))) => {
                message.sends_in_flight =
                    message.sends_in_flight.checked_sub(1).expect("sent twice");
                if state == State::Posted && message.sends_in_flight == 0 {
                    self.end(index, side);
                }
            }
            (Completion::Accepted, Side::Send, State::Posted) if is_external => {
                self.end(index, side)
            }
            (Completion::DataRequested, Side::Send, State::Posted) if is_external => {
                message.states[0] = State::Requested(0);
            }
            (Completion::Matched, Side::Recv, State::Posted) => message.states[1] = State::Matched,
            (Completion::Received, Side::Recv, State::Posted)
            | (Completion::Replied, Side::Recv, State::Replying) => self.end_received(index),
            wrong => panic!("message {index} has completed out of turn: {wrong:?}"),
        }
    }

    fn end_received(&mut self, index: usize) {
        let message = &self.messages[index];
        if message.key.tag == WILDCARD_TAG {
            // Receives that match in order may end in another.
            let source = self.endpoints[message.to].source(token(index, Side::Recv));
            let sent = self.messages.iter().position(|sent| {
                (sent.to, sent.key, sent.is_taken) == (message.to, message.key, false)
                    && Some(peer_id(sent.to, sent.from)) == source
                    && message.holds(&sent.expected)
            });
            self.messages[sent.expect("a receive from any peer has wrong data")].is_taken = true;
        } else {
            assert!(message.holds(&message.expected), "message {index} has wrong data");
        }
        self.end(index, Side::Recv);
    }

    /// The owner takes its buffer back.
    fn end(&mut self, index: usize, side: Side) {
        let message = &mut self.messages[index];
        message.states[side as usize] = State::Ended;
        message.buffer(side).fill(POISON);
        self.network.try_lock().unwrap().release(message.buffer(side));
    }

    fn on_event(&mut self, rank: usize, event: ProtocolEvent) {
        let (case, team) = match event {
            ProtocolEvent::Unexpected { peer, envelope, .. } => {
                if self.has_failed[rank][envelope.key.team as usize] {
                    self.endpoints[rank].drop_unexpected(envelope.key.team, peer);
                }
                return self.net().note("unexpected");
            }
            ProtocolEvent::Shortened { .. } => unreachable!("no call here allows that"),
            ProtocolEvent::Mismatch { ours, .. } => ("mismatch", ours.key.team),
            ProtocolEvent::Aborted { team, .. } => ("aborted", team),
            ProtocolEvent::Failed { team, .. } if self.net().dead.is_some() => ("lost", team),
            ProtocolEvent::Failed { team, .. } => ("revoked", team),
        };
        assert!(self.may_fail[team as usize], "a team without a fault has failed: {event:?}");
        self.net().note(case);
        self.fail_team(rank, team);
    }

    /// Tells the other ranks, cancels, and takes all buffers back at once.
    pub(super) fn fail_team(&mut self, rank: usize, team: u64) {
        if std::mem::replace(&mut self.has_failed[rank][team as usize], true) {
            return;
        }
        for peer in (0..self.endpoints.len()).map(|other| peer_id(rank, other)) {
            if peer != SELF {
                self.endpoints[rank].send_control(
                    peer,
                    Kind::Abort,
                    Envelope::about_team(team),
                    &[],
                );
            }
            self.endpoints[rank].cancel(team, peer);
        }
        self.endpoints[rank]
            .retain_completions(|it| self.messages[it.task as usize].key.team != team);
        for (index, side) in self.unfinished() {
            if (self.messages[index].rank(side), self.messages[index].key.team) == (rank, team) {
                self.end(index, side);
            }
        }
    }
}
