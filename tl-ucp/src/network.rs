//! A worker and its peers: progress, arriving packets, failures and closing.

use std::ptr::null_mut;
use std::task::Poll;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use ucc_base::{Error, ErrorKind};
use ucc_proto::transport::{Caller, Event, PeerId};

use crate::buffer::{Buffer, HEADROOM, Pool, capacity_for};
use crate::bulk::Transfers;
use crate::packet::{BULK_TAG, MAX_PACKET_BYTES, PacketBuf};
use crate::peer::{Local, Peer};
use crate::ucx::{Place, Request, Worker};

/// Any packet, whatever its key, so that strays do not pile up in UCX.
const ANY_PACKET: (u64, u64) = (0, BULK_TAG);
const ANY_MESSAGE: (u64, u64) = (0, 0);
/// Receives that are kept posted. UCX copies a packet once more if it finds none.
const PREPOSTED_RECVS: usize = 4;
/// A bound on the rounds of progress that are made in one go.
const MOST_ROUNDS: usize = 256;
/// How long closing waits for a peer that neither answers nor fails.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Network {
    /// It is dropped first, since UCX may use the buffers below until then.
    pub local: Local,
    peers: Vec<Option<Box<Peer>>>,
    peers_by_key: FxHashMap<u64, PeerId>,
    /// The peers that may [need attention](Peer::needs_attention).
    attended: Vec<PeerId>,
    preposted_recvs: Vec<(Request, Buffer)>,
    abandoned: Vec<PacketBuf>,
    pub events: Vec<Event>,
    /// Set if UCX would not let go of a user's buffer. Only dropping all of this stops it then.
    pub is_wedged: bool,
}

// SAFETY: the worker is made for use by one thread at a time, and all its handles move with it.
unsafe impl Send for Network {}

impl Network {
    pub fn new(worker: Worker, key: u64) -> Self {
        let mut network = Self {
            local: Local { worker, pool: Pool::default(), key, transfers: Transfers::new() },
            peers: Vec::new(),
            peers_by_key: FxHashMap::default(),
            attended: Vec::new(),
            preposted_recvs: Vec::new(),
            abandoned: Vec::new(),
            events: Vec::new(),
            is_wedged: false,
        };
        network.poll_packets();
        network
    }

    pub fn add_peer(&mut self, id: PeerId, key: u64, address: &[u8]) {
        if self.peers.len() <= id.0 {
            self.peers.resize_with(id.0 + 1, || None);
        }
        self.peers[id.0].get_or_insert_with(|| Box::new(Peer::new(key, address)));
        self.peers_by_key.insert(key, id);
    }

    pub fn peer_ids(&self) -> impl Iterator<Item = PeerId> {
        self.peers_by_key.values().copied()
    }

    /// Whether `caller` may poll. UCX may call the CUDA driver for a transfer of device memory.
    #[inline]
    pub fn may_poll(&self, caller: Caller) -> bool {
        caller == Caller::Program || !self.local.transfers.involve_devices()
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
        if peer.needs_attention() && !std::mem::replace(&mut peer.is_attended, true) {
            self.attended.push(id);
        }
        result
    }

    /// One round of progress. Says whether anything moved.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let moved = self.local.worker.progress() | self.poll_packets();
        if self.local.worker.has_failures() {
            self.note_failures();
        }
        if !self.attended.is_empty() {
            self.attend();
        }
        moved
    }

    /// Takes in all that has arrived. Says whether there was anything.
    pub fn catch_up(&mut self) -> bool {
        (0..MOST_ROUNDS).take_while(|_| self.poll()).count() > 0
    }

    #[inline]
    fn poll_packets(&mut self) -> bool {
        let mut moved = false;
        let mut index = 0;
        loop {
            while let Some((request, _)) = self.preposted_recvs.get(index) {
                let Poll::Ready(outcome) = self.local.worker.test_receive(request) else {
                    index += 1;
                    continue;
                };
                let (request, buffer) = self.preposted_recvs.remove(index);
                self.local.worker.release(request);
                match outcome {
                    Ok((tag, length)) if tag == self.local.key && length >= HEADROOM => {
                        self.deliver(PacketBuf { buffer, length });
                    }
                    // A stray, or the last packet of a peer that is lost.
                    _ => self.local.pool.give(buffer),
                }
                moved = true;
            }
            // A peer that stops in mid-packet holds its receive, so more are posted on demand.
            if self.preposted_recvs.len() >= PREPOSTED_RECVS
                && !self.local.worker.has_unexpected(ANY_PACKET)
            {
                return moved;
            }
            let buffer = self.local.pool.take(MAX_PACKET_BYTES);
            let room = (buffer.as_ptr(), MAX_PACKET_BYTES, Place::Host);
            // SAFETY: the buffer is kept with its request.
            match unsafe { self.local.worker.receive(ANY_PACKET, room) } {
                Ok(request) => self.preposted_recvs.push((request, buffer)),
                Err(_) => return moved,
            }
        }
    }

    #[inline]
    fn deliver(&mut self, mut packet: PacketBuf) {
        let pool = &mut self.local.pool;
        let Some(&id) = self.peers_by_key.get(&packet.prefix().sender) else {
            return pool.give(packet.buffer);
        };
        // A small packet may wait long, and must not hold a large buffer meanwhile.
        let length = packet.length;
        if capacity_for(length) < packet.buffer.capacity() {
            let mut fitting = pool.take(length);
            fitting.bytes_mut()[..length].copy_from_slice(&packet.buffer.bytes()[..length]);
            pool.give(std::mem::replace(&mut packet.buffer, fitting));
        }
        let (is_alerted, generation, ours) = self.with_peer(id, |peer, local| {
            // Whoever is heard from is watched, even if nothing is ever sent to it.
            peer.reach(&local.worker);
            let (is_alerted, generation) = peer.accept(&mut local.pool, packet);
            (is_alerted, generation, peer.bulk.generation)
        });
        if generation > ours {
            self.stop_bulk(id, generation);
        }
        let is_known = |event: &Event| matches!(event, Event::Alerted(peer) if *peer == id);
        if is_alerted && !self.events.iter().any(is_known) {
            self.events.push(Event::Alerted(id));
        }
    }

    #[cold]
    fn note_failures(&mut self) {
        for id in self.peer_ids().collect::<Vec<_>>() {
            let has_failed = self.with_peer(id, |peer, local| {
                peer.note_failures(&local.worker);
                peer.bulk.has_failed(&local.worker)
            });
            if has_failed {
                self.renew_bulk(id);
            }
        }
    }

    fn attend(&mut self) {
        self.attended.retain(|&id| {
            let Some(peer) = &mut self.peers[id.0] else { return false };
            peer.reap(&mut self.local);
            if let Some(error) = peer.give_up(&self.local.worker) {
                self.events.push(Event::Lost(id, error));
            }
            peer.is_attended = peer.needs_attention();
            peer.is_attended
        });
    }

    /// Stops all large transfers with a peer, and tells it so.
    #[cold]
    pub fn renew_bulk(&mut self, id: PeerId) {
        let generation = self.with_peer(id, |peer, _| peer.bulk.generation + 1);
        self.stop_bulk(id, generation);
        self.with_peer(id, Peer::send_credit_update);
    }

    #[cold]
    fn stop_bulk(&mut self, id: PeerId, generation: u32) {
        self.is_wedged |= !self.with_peer(id, |peer, local| {
            peer.bulk.generation = generation;
            peer.bulk.stop(&local.worker)
        });
    }

    /// Waits until the peers have the packets sent so far, have gone, or seem stuck.
    pub fn flush(&mut self) {
        let deadline = Instant::now() + LINGER;
        // A flush need not wait for a send that has not completed.
        self.poll_while(deadline, |network| {
            network.peers.iter().flatten().any(|it| it.is_sending())
        });
        let peers = self.peers.iter().flatten();
        let mut flushes: Vec<_> = peers.filter_map(|peer| peer.flush(&self.local.worker)).collect();
        self.poll_while(deadline, |network| {
            let worker = &network.local.worker;
            let ended = flushes.extract_if(.., |flush| worker.test(flush).is_ready());
            ended.for_each(|flush| worker.release(flush));
            !flushes.is_empty()
        });
        flushes.into_iter().for_each(|flush| self.local.worker.release(flush));
        // Closing a socket with unread bytes would discard those that have not left.
        self.catch_up();
    }

    fn poll_while(&mut self, deadline: Instant, mut must_wait: impl FnMut(&Self) -> bool) {
        while must_wait(self) && Instant::now() < deadline {
            if !self.poll() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let worker = &self.local.worker;
        let cause = Error::new(ErrorKind::Aborted, "the context is closed");
        self.peers.iter_mut().flatten().for_each(|peer| peer.disconnect(worker, &cause));
        self.catch_up();
        let worker = &self.local.worker;
        // UCX would warn of the sends that failed teams have left. A receive of nothing ends each.
        for _ in (0..1 << 16).take_while(|_| worker.has_unexpected(ANY_MESSAGE)) {
            // SAFETY: there is no byte to write.
            let discard = unsafe { worker.receive(ANY_MESSAGE, (null_mut(), 0, Place::Host)) };
            discard.into_iter().for_each(|request| worker.release(request));
        }
        self.preposted_recvs.iter().for_each(|(request, _)| worker.cancel(request));
        for peer in self.peers.iter_mut().flatten() {
            self.abandoned.extend(peer.abandon(worker));
            peer.bulk.abandon(worker);
        }
        for (request, buffer) in self.preposted_recvs.drain(..) {
            worker.release(request);
            self.abandoned.push(PacketBuf { buffer, length: 0 });
        }
    }
}
