//! A worker and its peers: progress, arriving messages, stopping transfers, and closing.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use ucc_base::{Error, ErrorKind};
use ucc_proto::transport::{Caller, Event, Header, PeerId};

use crate::address::AddressHeader;
use crate::descriptor::Descriptor;
use crate::fabric::{Policy, Route};
use crate::lease::Lessor;
use crate::packet::{Headers, Kind, PacketBuf};
use crate::peer::{Local, Peer};
use crate::queue_check::{Finding, QueueCheck};
use crate::rendezvous::{Side, discard_one};
use crate::tcp::{self, Keepalive};
use crate::ucx::Worker;

/// A bound on the rounds of progress that are made in one go.
const MOST_ROUNDS: usize = 256;
/// How long a peer gets to help stop a transfer, if closing the endpoint would stop it too.
const HELP_TIME: Duration = Duration::from_millis(100);
/// How long a transfer gets to stop in all.
const STOP_TIME: Duration = Duration::from_secs(2);
/// How long closing waits for a peer that neither answers nor fails.
const LINGER: Duration = Duration::from_secs(1);
/// Up to so many connections, each is kept from child processes at once. That looks at every
/// descriptor, so later ones are left to the thread.
const FEW_CONNECTIONS: usize = 64;

pub(crate) struct Network {
    /// It is dropped first, since UCX may use the buffers below until then.
    pub local: Local,
    peers: Vec<Option<Box<Peer>>>,
    peers_by_pair: FxHashMap<u64, PeerId>,
    /// The peers that may [need attention](Peer::needs_attention).
    attended: Vec<PeerId>,
    abandoned: Vec<PacketBuf>,
    keepalive: Keepalive,
    queue_check: QueueCheck,
    /// How many connections there were when all were last made to close on `exec`.
    sealed_connections: usize,
    pub events: Vec<Event>,
    /// Set if UCX would not let go of a user's buffer. Only dropping all of this stops it then.
    pub is_wedged: bool,
}

// SAFETY: the worker is made for use by one thread at a time, and all its handles move with it.
unsafe impl Send for Network {}

impl Network {
    pub fn new(worker: Worker, policy: Policy, lessor: Lessor, keepalive: Keepalive) -> Self {
        let (pool, on_device) = Default::default();
        Self {
            local: Local { worker, pool, policy, lessor, on_device, connections: 0 },
            peers: Vec::new(),
            peers_by_pair: FxHashMap::default(),
            attended: Vec::new(),
            abandoned: Vec::new(),
            keepalive,
            queue_check: QueueCheck::default(),
            sealed_connections: 0,
            events: Vec::new(),
            is_wedged: false,
        }
    }

    pub fn add_peer(&mut self, id: PeerId, header: AddressHeader, address: &[u8]) -> Route {
        if self.peers.len() <= id.0 {
            self.peers.resize_with(id.0 + 1, || None);
        }
        self.peers_by_pair.insert(self.local.lessor.key ^ header.key, id);
        let new_peer = || Box::new(Peer::new(header, address, &self.local));
        self.peers[id.0].get_or_insert_with(new_peer).route()
    }

    pub fn peer_ids(&self) -> impl Iterator<Item = PeerId> {
        self.peers_by_pair.values().copied()
    }

    /// Whether `caller` may poll. UCX may call the CUDA driver for a transfer of device memory.
    #[inline]
    pub fn may_poll(&self, caller: Caller) -> bool {
        caller == Caller::Program || !self.local.on_device.exist()
    }

    #[inline(always)]
    pub fn with_peer<T>(
        &mut self,
        id: PeerId,
        action: impl FnOnce(&mut Peer, &mut Local) -> T,
    ) -> T {
        let peer =
            self.peers[id.0].as_mut().expect("the endpoint names only peers that it has connected");
        let result = action(peer, &mut self.local);
        attend_if_needed(&mut self.attended, id, peer);
        result
    }

    /// One round of progress. Says whether anything moved.
    #[inline]
    pub fn poll(&mut self) -> bool {
        self.poll_with(|_, _, _, _| false)
    }

    /// As [`poll`](Self::poll), without the messages that `takes` says it has dealt with.
    #[inline(always)]
    fn poll_with(
        &mut self,
        mut takes: impl FnMut(PeerId, &mut Peer, &Headers, &[u8]) -> bool,
    ) -> bool {
        let Self { local, peers, peers_by_pair, attended, events, .. } = self;
        let mut moved = local.worker.progress(&mut |headers, payload| {
            // Anything else is a stray.
            if let Ok(headers) = bytemuck::try_pod_read_unaligned::<Headers>(headers)
                && let Some(&id) = peers_by_pair.get(&{ headers.pair })
                && let Some(peer) = &mut peers[id.0]
                && !takes(id, peer, &headers, payload)
            {
                let is_known = |event: &Event| matches!(event, Event::Alerted(peer) if *peer == id);
                if peer.accept(&mut local.pool, &headers, payload) && !events.iter().any(is_known) {
                    events.push(Event::Alerted(id));
                }
                attend_if_needed(attended, id, peer);
            }
        });
        if self.local.worker.has_new_failures() {
            self.note_failures();
        }
        if !self.attended.is_empty() {
            moved |= self.attend();
        }
        moved
    }

    /// Takes in all that has arrived. Says whether there was anything.
    pub fn catch_up(&mut self) -> bool {
        (0..MOST_ROUNDS).take_while(|_| self.poll()).count() > 0
    }

    /// Gives the peer's next packet to `take` if it has this header and length, within so many
    /// polls. One that arrives meanwhile is read where UCX has it.
    #[inline]
    pub fn receive_short(
        &mut self,
        id: PeerId,
        (header, bytes): (&Header, usize),
        polls: u32,
        mut take: impl FnMut(&[u8]),
    ) -> bool {
        let is_meant = |theirs: &Header, payload: &[u8]| theirs == header && payload.len() == bytes;
        let mut owes_credit = None;
        for _ in 0..polls {
            if owes_credit.is_some() || !self.with_peer(id, |peer, _| peer.inbox.is_empty()) {
                break;
            }
            self.poll_with(|from, peer, headers, payload| {
                if owes_credit.is_some() || from != id || !is_meant(&headers.header, payload) {
                    return false;
                }
                owes_credit = peer.accept_in_place(headers, bytes).inspect(|_| take(payload));
                owes_credit.is_some()
            });
        }
        let from_inbox = |peer: &mut Peer, local: &mut Local| {
            let next = peer.inbox.front()?.packet();
            is_meant(next.header, next.payload).then(|| take(next.payload))?;
            peer.inbox.pop_front().map(|packet| peer.release(&mut local.pool, packet))
        };
        let owes_credit = owes_credit.or_else(|| self.with_peer(id, from_inbox));
        if owes_credit == Some(true) {
            self.return_credit(id);
        }
        owes_credit.is_some()
    }

    /// Frees a packet that has been read.
    #[inline]
    pub fn release(&mut self, id: PeerId, packet: PacketBuf) {
        if self.with_peer(id, |peer, local| peer.release(&mut local.pool, packet)) {
            self.return_credit(id);
        }
    }

    #[cold]
    fn return_credit(&mut self, id: PeerId) {
        // Writing to a peer that has exited closes the socket, with all that is unread.
        if self.may_poll(Caller::Proxy) {
            self.catch_up();
        }
        self.with_peer(id, Peer::send_credit_update);
    }

    #[cold]
    fn note_failures(&mut self) {
        for id in self.peer_ids().collect::<Vec<_>>() {
            self.with_peer(id, Peer::note_failures);
        }
    }

    #[inline(never)]
    fn attend(&mut self) -> bool {
        let mut moved = false;
        self.attended.retain(|&id| {
            let Some(peer) = &mut self.peers[id.0] else { return false };
            moved |= peer.attend(&mut self.local);
            if let Some(error) = peer.give_up(&self.local.worker) {
                self.events.push(Event::Lost(id, error));
            }
            peer.is_attended = peer.needs_attention();
            peer.is_attended
        });
        if self.local.connections <= FEW_CONNECTIONS {
            self.seal_connections();
        }
        moved
    }

    /// Gives up the peers in UCX's shared memory, if a dead one has blocked what they send.
    #[cold]
    pub fn check_queue(&mut self) {
        let now = Instant::now();
        if !self.local.policy.shares_memory || !self.queue_check.is_due(now) {
            return;
        }
        let shares = |peer: &Peer| peer.route().is_shared_memory;
        let sharers = || self.peers.iter().flatten().filter(|peer| shares(peer));
        sharers().for_each(|peer| self.queue_check.on_pong(peer.last_pong));
        let ended = sharers().filter(|peer| peer.has_ended()).count() as u64;
        let timeout = self.keepalive.timeout();
        let Some(finding) = self.queue_check.scan(now, timeout, ended) else {
            return;
        };
        for id in self.peer_ids().collect::<Vec<_>>() {
            self.with_peer(id, |peer, local| match finding {
                _ if !shares(peer) || !peer.is_fine() || peer.has_ended() => {}
                Finding::NewDeath(number) => peer.post(local, Kind::Ping, &[number, 0, 0, 0, 0], &[]),
                Finding::Blocked => {
                    let cause = "nothing arrives since another rank died, which can block UCX's shared memory";
                    peer.suspect(Error::new(ErrorKind::PeerLost, cause));
                }
            });
        }
    }

    /// Makes new connections close on `exec`, so that no child hides this process's death.
    pub fn seal_connections(&mut self) {
        let connections = self.local.connections;
        if std::mem::replace(&mut self.sealed_connections, connections) != connections {
            tcp::close_on_exec(self.keepalive);
        }
    }

    /// Gives up a message that goes by rendezvous, and waits until UCX has let go of its buffer.
    #[cold]
    pub fn stop(&mut self, id: PeerId, side: Side, descriptor: &Descriptor) {
        let is_moving = |peer: &mut Peer, local: &mut Local| {
            peer.rendezvous.is_moving(&local.worker, side, descriptor)
        };
        self.with_peer(id, |peer, local| match side {
            Side::Receive => peer.rendezvous.cancel(&local.worker, descriptor),
            Side::Send if is_moving(peer, local) => {
                peer.post(local, Kind::Revoke, &Headers::about(descriptor, 0), &[]);
            }
            Side::Send => {}
        });
        let start = Instant::now();
        while self.with_peer(id, is_moving) {
            let waited = start.elapsed();
            let is_cut_off = self.with_peer(id, |peer, local| {
                if local.worker.can_close() && (waited > HELP_TIME || !peer.is_fine()) {
                    peer.close_rendezvous(local);
                }
                peer.is_cut_off(&local.worker, side)
            });
            self.catch_up();
            if is_cut_off {
                break;
            } else if waited > STOP_TIME && self.with_peer(id, is_moving) {
                self.is_wedged = true;
                return;
            }
            std::thread::yield_now();
        }
        self.with_peer(id, |peer, local| peer.rendezvous.forget(&local.worker, side, descriptor));
    }

    /// Waits until the peers have the packets sent so far, have gone, or seem stuck.
    pub fn flush(&mut self) {
        // A flush need not wait for a send that has not completed.
        let backlog = |network: &Self| network.peers.iter().flatten().map(|it| it.backlog()).sum();
        let mut last_movement = Instant::now();
        self.poll_until_none(&mut last_movement, backlog);
        let peers = self.peers.iter().flatten();
        let mut flushes: Vec<_> = peers.filter_map(|peer| peer.flush(&self.local.worker)).collect();
        self.poll_until_none(&mut last_movement, |network| {
            let worker = &network.local.worker;
            let ended = flushes.extract_if(.., |flush| worker.test(flush).is_ready());
            ended.for_each(|flush| worker.release(flush));
            flushes.len()
        });
        flushes.into_iter().for_each(|flush| self.local.worker.release(flush));
        // Closing a socket with unread bytes would discard those that have not left.
        self.catch_up();
    }

    /// Polls until nothing is left, for as long as that count or the sockets' bytes move.
    fn poll_until_none(
        &mut self,
        last_movement: &mut Instant,
        mut left: impl FnMut(&Self) -> usize,
    ) {
        let (mut seen, mut last_look) = (None, Instant::now());
        while let count @ 1.. = left(self) {
            if !self.poll() {
                std::thread::sleep(Duration::from_micros(100));
            }
            if last_look.elapsed() < LINGER / 10 {
                continue;
            }
            let sockets = tcp::Outflow::of(self.keepalive);
            last_look = Instant::now();
            if seen.replace((count, sockets)).is_some_and(|before| before != (count, sockets)) {
                *last_movement = last_look;
            }
            // Lost segments may be sent again only after seconds.
            let patience = if sockets.is_queued { self.keepalive.timeout() } else { LINGER };
            if last_movement.elapsed() > patience {
                return;
            }
        }
        *last_movement = Instant::now();
    }
}

#[inline(always)]
fn attend_if_needed(attended: &mut Vec<PeerId>, id: PeerId, peer: &mut Peer) {
    if peer.needs_attention() && !std::mem::replace(&mut peer.is_attended, true) {
        attended.push(id);
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let worker = &self.local.worker;
        let cause = Error::new(ErrorKind::Aborted, "the context is closed");
        self.peers.iter_mut().flatten().for_each(|peer| peer.disconnect(worker, &cause));
        self.catch_up();
        let worker = &self.local.worker;
        // UCX would warn of the sends that failed teams have left.
        (0..1 << 16).take_while(|_| discard_one(worker, None)).for_each(drop);
        for peer in self.peers.iter_mut().flatten() {
            self.abandoned.extend(peer.abandon(worker));
        }
    }
}
