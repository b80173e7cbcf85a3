//! The [`Link`] that the endpoint sees.

use std::task::Poll;

use ucc_base::config::Config;
use ucc_base::{Error, ErrorKind, Result, logging};
use ucc_proto::transport::{
    Access, Caller, Choice, Event, Header, Link, MemoryRange, Packet, PeerId, Protocol, RemoteKey,
    SendPattern, Sent, Transport,
};

use crate::address::AddressHeader;
use crate::async_progress::AsyncProgress;
use crate::bulk::RndvDescriptor;
use crate::fork;
use crate::keepalive::Keepalive;
use crate::network::Network;
use crate::packet::{BULK_TAG, MAX_PAYLOAD_BYTES, PacketBuf};
use crate::peer::{Health, Local, Peer};
use crate::{settings, tuning};

pub(crate) struct Ucp {
    progress: AsyncProgress,
    header: AddressHeader,
    worker_address: Vec<u8>,
    eager_max: usize,
    reaches_devices: bool,
    keepalive: Keepalive,
    /// Each peer's oldest packet, outside the lock while the endpoint reads it.
    current_packets: Vec<Option<PacketBuf>>,
    /// What is left to report of a network that had to be dropped.
    last_events: Vec<Event>,
}

fn wedged() -> Error {
    let message =
        "UCX would not stop a transfer of a failed team, so all its connections are closed";
    Error::new(ErrorKind::Transport, message)
}

impl Ucp {
    pub fn open(config: &Config) -> Result<Self> {
        let context = tuning::open_context(config)?;
        logging::emit!(Debug, "using {context}");
        let reaches_devices = tuning::takes_device_memory(config, &context)?;
        let key = ucc_base::host::unique_token() & !BULK_TAG;
        let header = AddressHeader { key, version: context.version() };
        let keepalive = tuning::keepalive(config)?;
        let (worker, worker_address) = tuning::open_worker(context, keepalive)?;
        fork::cover(&worker_address, keepalive);
        Ok(Self {
            header,
            worker_address,
            eager_max: config.get(&settings::EAGER_MAX)?.0,
            reaches_devices,
            keepalive,
            current_packets: Vec::new(),
            last_events: Vec::new(),
            progress: AsyncProgress::start(Network::new(worker, key))?,
        })
    }

    /// `None` means that the network is closed.
    #[inline(always)]
    fn with_network<T>(&mut self, action: impl FnOnce(&mut Network) -> T) -> Option<T> {
        let mut state = self.progress.lock();
        let network = state.network.as_mut()?;
        let result = action(network);
        if network.is_wedged {
            self.last_events.extend(network.peer_ids().map(|peer| Event::Lost(peer, wedged())));
            state.network = None;
        }
        Some(result)
    }

    #[inline(always)]
    fn with_peer<T>(
        &mut self,
        id: PeerId,
        action: impl FnOnce(&mut Peer, &mut Local) -> T,
    ) -> Option<T> {
        self.with_network(|network| network.with_peer(id, action))
    }
}

/// Whether the peer can be sent to. One that is failing is neither that nor lost yet.
#[inline]
fn is_ready(peer: &mut Peer, local: &mut Local) -> Result<bool> {
    match (peer.reach(&local.worker), &peer.health) {
        (_, Health::Lost(error)) => Err(error.clone()),
        (is_reachable, _) => Ok(is_reachable),
    }
}

impl Transport for Ucp {
    fn address(&self) -> Vec<u8> {
        self.header.with_address(&self.worker_address)
    }

    fn connect(&mut self, id: PeerId, address: &[u8]) -> Result<()> {
        let (key, address) = self.header.admit(address)?;
        self.current_packets.resize_with(self.current_packets.len().max(id.0 + 1), || None);
        fork::cover(address, self.keepalive);
        self.with_network(|network| network.add_peer(id, key, address)).ok_or_else(wedged)
    }

    fn send(&mut self, id: PeerId, header: &Header, payload: &[u8], _: u64) -> Result<Sent> {
        let bytes = payload.len().min(MAX_PAYLOAD_BYTES);
        let sent = self.with_peer(id, |peer, local| {
            if !is_ready(peer, local)? || !peer.has_credit() {
                return Ok(Sent::NoRoom);
            }
            peer.send(local, header, &payload[..bytes]);
            Ok(if peer.is_flushed() { Sent::Taken(bytes) } else { Sent::Queued(bytes) })
        });
        sent.unwrap_or_else(|| Err(wedged()))
    }

    fn receive(&mut self, id: PeerId) -> Option<Packet<'_>> {
        if self.current_packets[id.0].is_none() {
            self.current_packets[id.0] = self.with_peer(id, |peer, _| peer.inbox.pop_front())?;
        }
        self.current_packets[id.0].as_ref().map(PacketBuf::packet)
    }

    fn release(&mut self, id: PeerId) {
        let Some(PacketBuf { buffer, length }) = self.current_packets[id.0].take() else { return };
        self.with_network(|network| {
            network.local.pool.give(buffer);
            if network.with_peer(id, |peer, _| peer.release(length)) {
                // Writing to a peer that has exited closes the socket, with all that is unread.
                if network.may_poll(Caller::Proxy) {
                    network.catch_up();
                }
                network.with_peer(id, Peer::send_credit_update);
            }
        });
    }

    fn is_flushed(&mut self, id: PeerId) -> bool {
        self.with_peer(id, |peer, _| peer.is_flushed()) == Some(true)
    }

    fn alert(&mut self, id: PeerId) {
        self.with_peer(id, Peer::alert);
    }

    fn check(&mut self, id: PeerId) -> Result<()> {
        self.with_peer(id, is_ready).unwrap_or_else(|| Err(wedged())).map(drop)
    }
}

// SAFETY: a piece is reported only once UCX has filled it. `unexpose` and `cancel_get` stop their
// transfers, or else drop the whole network.
unsafe impl Link for Ucp {
    fn progress_as(&mut self, caller: Caller, events: &mut Vec<Event>) -> bool {
        self.progress.lock().was_polled = true;
        let moved = self.with_network(|network| {
            let moved = network.may_poll(caller) && network.poll();
            events.append(&mut network.events);
            moved
        });
        events.append(&mut self.last_events);
        moved == Some(true)
    }

    fn protocol(&mut self, _: PeerId, _: *const u8, bytes: usize, _: SendPattern) -> Protocol {
        Protocol { is_rendezvous: bytes > self.eager_max, choice: 0 }
    }

    unsafe fn expose(&mut self, id: PeerId, from: MemoryRange, _: Choice) -> Option<RemoteKey> {
        self.with_peer(id, |peer, local| {
            (from.bytes >= tuning::RENDEZVOUS_BYTES && peer.open_bulk(&local.worker))
                .then_some(())?;
            // SAFETY: the caller's contract.
            unsafe { peer.bulk.send(&local.worker, &mut local.transfers, from) }
        })?
    }

    fn unexpose(&mut self, id: PeerId, key: &RemoteKey, revoke: bool) {
        let rndv = RndvDescriptor::of(key);
        self.with_network(|network| {
            if revoke
                && network.with_peer(id, |peer, local| peer.bulk.is_sending(&local.worker, &rndv))
            {
                network.renew_bulk(id);
            }
            network.with_peer(id, |peer, local| peer.bulk.forget_send(&local.worker, &rndv));
        });
    }

    fn access(&mut self, id: PeerId, key: &RemoteKey, bytes: usize) -> Access {
        let pieces = self.with_peer(id, |peer, local| {
            peer.bulk
                .pieces(&RndvDescriptor::of(key), bytes)
                .filter(|_| peer.open_bulk(&local.worker))
        });
        pieces.flatten().map_or(Access::Push, Access::Get)
    }

    fn reaches_devices(&self) -> bool {
        self.reaches_devices
    }

    unsafe fn start_get(&mut self, id: PeerId, key: &RemoteKey, piece: usize, to: MemoryRange) {
        // SAFETY: the caller's contract.
        self.with_peer(id, |peer, local| unsafe {
            peer.bulk.receive(&local.worker, &local.transfers, (RndvDescriptor::of(key), piece), to)
        });
    }

    fn poll_get(&mut self, id: PeerId, key: &RemoteKey, piece: usize, by: Caller) -> Poll<bool> {
        let rndv = RndvDescriptor::of(key);
        let outcome = self.with_network(|network| {
            if !network.may_poll(by) {
                return Poll::Pending;
            }
            let tag = rndv.tag(piece);
            let has_come =
                network.with_peer(id, |peer, local| peer.bulk.test_receive(&local.worker, tag));
            has_come.map(|has_come| {
                // On one machine UCX reads the sender's memory even after it has given up.
                network.poll();
                has_come && network.with_peer(id, |peer, _| peer.bulk.is_current(&rndv))
            })
        });
        outcome.unwrap_or(Poll::Ready(false))
    }

    fn cancel_get(&mut self, id: PeerId, key: &RemoteKey) {
        self.with_network(|network| {
            if network.with_peer(id, |peer, _| peer.bulk.is_current(&RndvDescriptor::of(key))) {
                network.renew_bulk(id);
            }
        });
    }
}
