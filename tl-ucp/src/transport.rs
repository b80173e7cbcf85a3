//! The [`Transport`] that the core sees.

use std::task::Poll;

use ucc_base::config::Config;
use ucc_base::{Error, ErrorKind, Result, logging};
use ucc_proto::transport::{
    Access, Choice, Event, Header, Offer, Packet, PeerId, Protocol, SendPattern, Sent, Transport,
};

use crate::address::Card;
use crate::bulk::{Terms, piece_bytes};
use crate::fork;
use crate::keepalive::Keepalive;
use crate::keeper::Keeper;
use crate::network::Network;
use crate::packet::{BULK_TAG, MAX_PAYLOAD_BYTES, Parcel};
use crate::peer::{Health, Local, Peer};
use crate::ucx::Place;
use crate::{settings, tuning};

pub(crate) struct Ucp {
    keeper: Keeper,
    card: Card,
    worker_address: Vec<u8>,
    eager_max: usize,
    place: Place,
    keepalive: Keepalive,
    /// It starts at random, so that no two senders use the same.
    next_tag: u64,
    /// Each peer's oldest packet, outside the lock while the core reads it.
    fronts: Vec<Option<Parcel>>,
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
        let place =
            if tuning::takes_device_memory(config, &context)? { Place::Any } else { Place::Host };
        let key = ucc_base::host::unique_token() & !BULK_TAG;
        let card = Card { key, version: context.version() };
        let keepalive = tuning::keepalive(config)?;
        let (worker, worker_address) = tuning::open_worker(context, keepalive)?;
        fork::cover(&worker_address, keepalive);
        Ok(Self {
            card,
            worker_address,
            eager_max: config.get(&settings::EAGER_MAX)?.0,
            place,
            keepalive,
            next_tag: ucc_base::host::unique_token(),
            fronts: Vec::new(),
            last_events: Vec::new(),
            keeper: Keeper::start(Network::new(worker, key), place)?,
        })
    }

    /// `None` means that the network is closed.
    #[inline(always)]
    fn with_network<T>(&mut self, action: impl FnOnce(&mut Network) -> T) -> Option<T> {
        let mut state = self.keeper.lock();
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
        self.card.with_address(&self.worker_address)
    }

    fn connect(&mut self, id: PeerId, address: &[u8]) -> Result<()> {
        let (key, address) = self.card.admit(address)?;
        self.fronts.resize_with(self.fronts.len().max(id.0 + 1), || None);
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
        if self.fronts[id.0].is_none() {
            self.fronts[id.0] = self.with_peer(id, |peer, _| peer.inbox.pop_front())?;
        }
        self.fronts[id.0].as_ref().map(Parcel::packet)
    }

    fn release(&mut self, id: PeerId) {
        let Some(Parcel { buffer, length }) = self.fronts[id.0].take() else { return };
        self.with_network(|network| {
            network.local.pool.give(buffer);
            if network.with_peer(id, |peer, _| peer.release(length)) {
                // Writing to a peer that has exited closes the socket, with all that is unread.
                network.catch_up();
                network.with_peer(id, Peer::send_news);
            }
        });
    }

    fn progress(&mut self, events: &mut Vec<Event>) -> bool {
        self.keeper.lock().was_polled = true;
        let moved = self.with_network(|network| {
            let moved = network.poll();
            events.append(&mut network.events);
            moved
        });
        events.append(&mut self.last_events);
        moved == Some(true)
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

    fn protocol(&mut self, _: PeerId, _: *const u8, bytes: usize, _: SendPattern) -> Protocol {
        Protocol::rendezvous_if(bytes > self.eager_max)
    }

    fn offer(&mut self, id: PeerId, data: *const u8, bytes: usize, _: Choice) -> Option<Offer> {
        let (mut next_tag, message) = (self.next_tag, (data, bytes, self.place));
        // SAFETY: the core leaves offered bytes alone until it withdraws the offer.
        let offer = self.with_peer(id, |peer, local| unsafe {
            peer.offer(&local.worker, (id.0, &mut next_tag), message)
        });
        self.next_tag = next_tag;
        offer?
    }

    fn reaches_devices(&self) -> bool {
        self.place == Place::Any
    }

    fn withdraw(&mut self, _: PeerId, offer: &Offer, revoke: bool) {
        let terms = Terms::of(offer);
        let id = PeerId(terms.peer as usize);
        self.with_network(|network| {
            if revoke
                && network.with_peer(id, |peer, local| peer.bulk.is_sending(&local.worker, &terms))
            {
                network.renew_bulk(id);
            }
            network.with_peer(id, |peer, local| peer.bulk.forget_send(&local.worker, &terms));
        });
    }

    fn access(&mut self, id: PeerId, offer: &Offer, bytes: usize) -> Access {
        match self
            .with_peer(id, |peer, local| peer.can_fetch(&local.worker, &Terms::of(offer), bytes))
        {
            Some(true) => Access::Fetch { piece_bytes: piece_bytes(bytes) },
            _ => Access::Push,
        }
    }

    unsafe fn fetch(&mut self, id: PeerId, offer: &Offer, piece: usize, to: *mut u8, bytes: usize) {
        let (terms, to) = (Terms::of(offer), (to, bytes, self.place));
        // SAFETY: the caller's contract.
        self.with_peer(id, |peer, local| unsafe { peer.fetch(&local.worker, &terms, piece, to) });
    }

    fn poll_fetch(&mut self, id: PeerId, offer: &Offer, piece: usize) -> Poll<bool> {
        let terms = Terms::of(offer);
        let outcome = self.with_network(|network| {
            let tag = terms.tag(piece);
            let has_come =
                network.with_peer(id, |peer, local| peer.bulk.test_receive(&local.worker, tag));
            has_come.map(|has_come| {
                // On one machine UCX reads the sender's memory even after it has given up.
                network.poll();
                has_come && network.with_peer(id, |peer, _| peer.bulk.is_current(&terms))
            })
        });
        outcome.unwrap_or(Poll::Ready(false))
    }

    fn cancel_fetch(&mut self, id: PeerId, offer: &Offer) {
        self.with_network(|network| {
            if network.with_peer(id, |peer, _| peer.bulk.is_current(&Terms::of(offer))) {
                network.renew_bulk(id);
            }
        });
    }
}
