//! The [`Link`] that the endpoint sees.

use std::task::Poll;

use ucc_base::config::Config;
use ucc_base::copy::Method;
use ucc_base::{Error, ErrorKind, Result, host, logging};
use ucc_proto::transport::{
    Access, Caller, Choice, Event, Header, Link, MemoryRange, Packet, PeerId, Protocol, RemoteKey,
    Role, SendPattern, Sent, Transport,
};

use crate::address::AddressHeader;
use crate::async_progress::AsyncProgress;
use crate::descriptor::{Descriptor, SHORTEST_BYTES};
use crate::fabric::Route;
use crate::lease::{Lease, Lessor};
use crate::network::Network;
use crate::packet::{Headers, Kind, PacketBuf};
use crate::peer::{Local, Peer};
use crate::rendezvous::Side;
use crate::tcp::{self, Keepalive};
use crate::{settings, tuning};

/// The eager limit, and those of a collective's messages on a zero-copy route. A user's send keeps the
/// first, since programs come to rely on a short one returning before its receive is posted.
const EAGER_BYTES: usize = 128 << 10;
const RDMA_EAGER_BYTES: usize = 16 << 10;
/// Beyond it, two copies win only between cores that share a cache.
const SHARED_MEMORY_EAGER_BYTES: usize = 32 << 10;
/// Over TCP a poll is a system call. Elsewhere it is quick, and a packet takes longer to come than
/// through this library's own shared memory.
const TCP_SPINS: u32 = 16;
const POLLS_PER_SPIN: u32 = 4;

pub(crate) struct Ucp {
    progress: AsyncProgress,
    /// Tells the peers on this machine that the context is open.
    _lease: Lease,
    header: AddressHeader,
    worker_address: Vec<u8>,
    eager_max: Option<usize>,
    reaches_devices: bool,
    keepalive: Keepalive,
    next_tag: u64,
    peers: Vec<Unlocked>,
    /// How many large messages have been offered for a pull, and for a rendezvous.
    offers: [u64; 2],
    /// What is left to report of a network that had to be dropped.
    last_events: Vec<Event>,
}

/// What is kept of a peer outside the lock.
#[derive(Default)]
struct Unlocked {
    route: Route,
    /// Its oldest packet, while the endpoint reads that.
    packet: Option<PacketBuf>,
}

fn wedged() -> Error {
    let message =
        "UCX would not stop a transfer of a failed team, so all its connections are closed";
    Error::new(ErrorKind::Transport, message)
}

impl Ucp {
    pub fn open(config: &Config) -> Result<Self> {
        let (context, policy) = tuning::open_context(config)?;
        logging::emit!(Debug, "using {context}: {policy:?}");
        let reaches_devices = tuning::takes_device_memory(config, &context, &policy)?;
        let lessor = Lessor::new(host::unique_token(), policy.shares_memory);
        let (lease, keepalive) = (lessor.lease(), tuning::keepalive(config)?);
        let header = AddressHeader::new(&lease, context.version(), policy.has_peer_failure)
            .sharing_memory(policy.shares_memory);
        let (worker, worker_address) = tuning::open_worker(config, context, &policy)?;
        Ok(Self {
            _lease: lease,
            header,
            worker_address,
            eager_max: config.get(&settings::EAGER_MAX)?.map(|bytes| bytes.0),
            reaches_devices,
            keepalive,
            // A random start keeps two senders from using the same tags.
            next_tag: host::unique_token(),
            peers: Vec::new(),
            offers: [0; 2],
            last_events: Vec::new(),
            progress: AsyncProgress::start(
                Network::new(worker, policy, lessor, keepalive),
                keepalive,
            )?,
        })
    }

    /// `None` means that the network is closed.
    #[inline(always)]
    fn with_peer<T>(
        &mut self,
        id: PeerId,
        action: impl FnOnce(&mut Peer, &mut Local) -> T,
    ) -> Option<T> {
        self.progress.lock().network.as_mut().map(|network| network.with_peer(id, action))
    }

    #[cold]
    fn stop(&mut self, id: PeerId, side: Side, descriptor: &Descriptor) {
        let network = &mut self.progress.lock().network;
        network.iter_mut().for_each(|network| network.stop(id, side, descriptor));
        if let Some(network) = network.take_if(|network| network.is_wedged) {
            self.last_events.extend(network.peer_ids().map(|peer| Event::Lost(peer, wedged())));
        }
    }
}

impl Transport for Ucp {
    fn address(&self) -> Vec<u8> {
        self.header.with_address(&self.worker_address)
    }

    fn connect(&mut self, id: PeerId, address: &[u8]) -> Result<()> {
        let (header, address) = self.header.admit(address)?;
        tcp::cover(address, self.keepalive);
        self.peers.resize_with(self.peers.len().max(id.0 + 1), Unlocked::default);
        let network = &mut self.progress.lock().network;
        self.peers[id.0].route = network.as_mut().ok_or_else(wedged)?.add_peer(id, header, address);
        Ok(())
    }

    fn send(&mut self, id: PeerId, header: &Header, payload: &[u8], _: u64) -> Result<Sent> {
        let bytes = payload.len().min(self.peers[id.0].route.packet_bytes);
        let sent = self.with_peer(id, |peer, local| {
            if !peer.reach(&local.worker)? || !peer.has_credit() {
                return Ok(Sent::NoRoom);
            }
            peer.send(local, header, &payload[..bytes]);
            Ok(if peer.is_flushed() { Sent::Taken(bytes) } else { Sent::Queued(bytes) })
        });
        sent.unwrap_or_else(|| Err(wedged()))
    }

    fn receive(&mut self, id: PeerId) -> Option<Packet<'_>> {
        if self.peers[id.0].packet.is_none() {
            self.peers[id.0].packet = self.with_peer(id, |peer, _| peer.inbox.pop_front())?;
        }
        self.peers[id.0].packet.as_ref().map(PacketBuf::packet)
    }

    fn release(&mut self, id: PeerId) {
        if let Some(packet) = self.peers[id.0].packet.take()
            && let Some(network) = &mut self.progress.lock().network
        {
            network.release(id, packet);
        }
    }

    fn is_flushed(&mut self, id: PeerId) -> bool {
        self.with_peer(id, |peer, _| peer.is_flushed()) == Some(true)
    }

    fn alert(&mut self, id: PeerId) {
        self.with_peer(id, Peer::alert);
    }

    fn check(&mut self, id: PeerId) -> Result<()> {
        self.progress.lock().network.iter_mut().for_each(Network::check_queue);
        let checked = self.with_peer(id, |peer, local| {
            peer.check(local);
            peer.reach(&local.worker).map(drop)
        });
        checked.unwrap_or_else(|| Err(wedged()))
    }
}

// SAFETY: a piece is reported only once it is filled. `unexpose` and `cancel_get` stop their
// transfers, or else drop the whole network.
unsafe impl Link for Ucp {
    fn progress_as(&mut self, caller: Caller, events: &mut Vec<Event>) -> bool {
        let state = &mut *self.progress.lock();
        state.was_polled = true;
        let Some(network) = &mut state.network else {
            events.append(&mut self.last_events);
            return false;
        };
        let moved = network.may_poll(caller) && network.poll();
        if !network.events.is_empty() {
            events.append(&mut network.events);
        }
        moved
    }

    /// The one packet that finds UCX's queue full is left to later progress, or to the thread.
    fn send_short(&mut self, id: PeerId, header: &Header, payload: &[u8]) -> bool {
        let fits = payload.len() <= self.peers[id.0].route.packet_bytes;
        let send = |peer: &mut Peer, local: &mut Local| {
            (fits && peer.is_clear()).then(|| peer.send(local, header, payload))
        };
        self.with_peer(id, send).flatten().is_some()
    }

    fn receive_short(
        &mut self,
        id: PeerId,
        header: &Header,
        bytes: usize,
        spins: u32,
        take: &mut dyn FnMut(&[u8], Method),
    ) -> bool {
        let (Unlocked { route, packet }, state) = (&self.peers[id.0], &mut *self.progress.lock());
        let (None, Some(network)) = (packet, &mut state.network) else { return false };
        state.was_polled = true;
        let spins = if route.is_tcp { spins.min(TCP_SPINS) } else { spins * POLLS_PER_SPIN };
        network.receive_short(id, (header, bytes), spins + 1, |from| take(from, Method::Vector))
    }

    fn protocol(&mut self, id: PeerId, _: *const u8, bytes: usize, how: SendPattern) -> Protocol {
        let Route { is_zero_copy, is_shared_memory, .. } = self.peers[id.0].route;
        let default = match (is_zero_copy && how.role != Role::Transfer, is_shared_memory) {
            (false, _) => EAGER_BYTES,
            (true, false) => RDMA_EAGER_BYTES,
            (true, true) => SHARED_MEMORY_EAGER_BYTES,
        };
        Protocol { is_rendezvous: bytes > self.eager_max.unwrap_or(default), choice: 0 }
    }

    unsafe fn expose(&mut self, id: PeerId, from: MemoryRange, _: Choice) -> Option<RemoteKey> {
        (from.bytes >= SHORTEST_BYTES).then_some(())?;
        let is_zero_copy = from.is_on_device || self.peers[id.0].route.is_zero_copy;
        let pulled = Descriptor::new(self.next_tag, &from);
        self.next_tag = pulled.tag(pulled.offered as usize);
        // SAFETY: the caller's contract.
        let descriptor = self.with_peer(id, |peer, local| unsafe {
            let is_open = is_zero_copy && peer.open_rendezvous(&local.worker);
            let sent = is_open.then(|| peer.rendezvous.send(&local.worker, pulled, from)).flatten();
            sent.or_else(|| {
                (!from.is_on_device).then(|| peer.pulls.expose(&pulled, from)).map(|()| pulled)
            })
        })??;
        self.offers[usize::from(!descriptor.is_pulled())] += 1;
        Some(descriptor.key())
    }

    fn unexpose(&mut self, id: PeerId, key: &RemoteKey, revoke: bool) {
        let descriptor = &Descriptor::of(key);
        if descriptor.is_pulled() {
            self.with_peer(id, |peer, _| peer.pulls.unexpose(descriptor));
        } else if revoke {
            self.stop(id, Side::Send, descriptor);
        } else {
            self.with_peer(id, |peer, local| {
                peer.rendezvous.forget(&local.worker, Side::Send, descriptor);
            });
        }
    }

    fn access(&mut self, id: PeerId, key: &RemoteKey, bytes: usize) -> Access {
        let descriptor = Descriptor::of(key);
        let is_open = descriptor.is_pulled()
            || self.with_peer(id, |peer, local| peer.open_rendezvous(&local.worker)) == Some(true);
        descriptor.pieces(bytes).filter(|_| is_open).map_or(Access::Push, Access::Get)
    }

    fn reaches_devices(&self) -> bool {
        self.reaches_devices
    }

    unsafe fn start_get(&mut self, id: PeerId, key: &RemoteKey, piece: usize, to: MemoryRange) {
        let descriptor = &Descriptor::of(key);
        // SAFETY: the caller's contract. A pull to a device is not started, and so fails.
        self.with_peer(id, |peer, local| unsafe {
            if !descriptor.is_pulled() {
                peer.rendezvous.receive(&local.worker, (descriptor, piece), to);
            } else if !to.is_on_device {
                peer.pulls.await_piece(descriptor.tag(piece), to);
                peer.post(local, Kind::Pull, &Headers::about(descriptor, piece), &[]);
            }
        });
    }

    fn poll_get(&mut self, id: PeerId, key: &RemoteKey, piece: usize, _: Caller) -> Poll<bool> {
        let (descriptor, tag) = (Descriptor::of(key), Descriptor::of(key).tag(piece));
        let outcome = self.with_peer(id, |peer, local| {
            if descriptor.is_pulled() {
                return peer.pulls.test(tag);
            }
            let has_come = peer.rendezvous.test_receive(&local.worker, tag);
            has_come.map(|has_come| has_come && peer.holds(descriptor.lease))
        });
        outcome.unwrap_or(Poll::Ready(false))
    }

    fn cancel_get(&mut self, id: PeerId, key: &RemoteKey) {
        let descriptor = &Descriptor::of(key);
        match descriptor.is_pulled() {
            true => _ = self.with_peer(id, |peer, _| peer.pulls.cancel(descriptor)),
            false => self.stop(id, Side::Receive, descriptor),
        }
    }

    fn way_counts(&self) -> Vec<(&'static str, u64)> {
        ["pull", "zero_copy"].into_iter().zip(self.offers).collect()
    }
}
