//! The transport: rings and cells for packets, and direct reads for rendezvous.

mod fill;
mod link;

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use ucc_base::config::{self, Config};
use ucc_base::copy::Method;
use ucc_base::memfd::{FileServer, FileSource, ServerKey};
use ucc_base::process::Process;
use ucc_base::{Error, ErrorKind, Result, host, ptracer};
use ucc_proto::transport::{
    Doorbell, Event, Header, Link, Packet, PeerId, SHORT_BYTES, SendPattern, Sent, Transport,
};

use crate::arrivals::Arrivals;
use crate::cells::{self, Cells};
use crate::peer::{OpenCell, Peer};
use crate::ring::{INLINE_BYTES, Payload};
use crate::segment::{LEASES, MAX_PEERS, Segment};
use crate::settings;
use crate::tuner::{Label, Tuner};
use crate::way::{Way, WaySet};

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Address {
    token: u64,
    /// Where the owner has its token, for a trial read.
    token_address: u64,
    pid: u32,
    fd: u32,
    /// The bits of its [`WaySet`].
    ways: u64,
    server: ServerKey,
}

pub struct Shm {
    own: Arc<Segment>,
    file: File,
    token: u64,
    peers: Vec<Option<Box<Peer>>>,
    /// The reader of each ring.
    readers: Vec<PeerId>,
    cells: Cells,
    free_leases: VecDeque<u16>,
    eager_max: Option<usize>,
    ways: WaySet,
    arrivals: Arrivals,
    refused_read: Option<String>,
    /// Only where some rank of the job could not open a peer's file by itself.
    server: Option<FileServer>,
    sources: Vec<FileSource>,
}

#[inline(always)]
fn peer_in(peers: &mut [Option<Box<Peer>>], id: PeerId) -> &mut Peer {
    peers[id.0].as_mut().expect("the endpoint routes only to connected peers")
}

/// The ways that the settings and the processor allow.
fn allowed_ways(config: &Config) -> Result<WaySet> {
    let (single_copy, streams) =
        (config.get(&settings::SINGLE_COPY)?, config.get(&settings::STREAMING_STORES)?);
    let streams = streams.filter(|_| Method::Streaming.is_available());
    match config.get(&settings::WAY)? {
        Some(forced) => Ok(WaySet::of(|way| way == forced)),
        None => Ok(WaySet::of(|way| match way {
            Way::SINGLE_COPY => single_copy,
            _ => {
                way.is_available()
                    && streams.is_none_or(|it| it == (way.fill() == Method::Streaming))
            }
        })),
    }
}

impl Shm {
    pub fn open(config: &Config) -> Result<Self> {
        let token = host::unique_token() | 1;
        let (own, file) = Segment::create(token).map_err(|error| {
            Error::new(ErrorKind::NoResource, format!("cannot create shared memory: {error}"))
        })?;
        let ways = allowed_ways(config)?;
        if ways.contains(Way::SINGLE_COPY) && config.get(&settings::ALLOW_PTRACE)? {
            ptracer::admit_launcher();
        }
        Ok(Self {
            own: Arc::new(own),
            file,
            token,
            peers: Vec::new(),
            readers: Vec::new(),
            cells: Cells::new(),
            free_leases: (0..LEASES as u16).rev().collect(),
            eager_max: config.get(&settings::EAGER_MAX)?.map(|bytes| bytes.0),
            ways,
            arrivals: Arrivals::new(config.get(&config::core::COLL_TRACE)?.0),
            refused_read: None,
            server: None,
            sources: Vec::new(),
        })
    }

    /// Sends a short message as one packet, or not at all.
    #[inline(never)]
    fn send_whole(&mut self, id: PeerId, header: &Header, payload: &[u8]) -> bool {
        const { assert!(SHORT_BYTES <= cells::SMALL_BYTES) };
        let bytes = payload.len();
        let is_sure = bytes <= INLINE_BYTES
            || self.cells.has_small() && self.eager_max.is_none_or(|most| bytes <= most);
        is_sure && matches!(self.send(id, header, payload, 0), Ok(Sent::Taken(_)))
    }

    /// Tries a direct read, which Yama and container profiles often refuse.
    fn is_readable(&mut self, process: &Process, address: &Address) -> bool {
        let mut token = 0u64;
        // SAFETY: `token` is writable for its size.
        let read = unsafe {
            process.read(address.token_address as usize, (&raw mut token).cast(), size_of::<u64>())
        };
        if let Err(error) = &read {
            self.refused_read = Some(format!(
                "large messages take two copies, since ranks may not read each other's memory: \
                 {error}. UCC_TL_SHM_SINGLE_COPY=n accepts that"
            ));
        }
        read.is_ok() && token == address.token
    }
}

impl Transport for Shm {
    fn address(&self) -> Vec<u8> {
        let address = Address {
            token: self.token,
            token_address: self.own.header().token.as_ptr().addr() as u64,
            pid: std::process::id(),
            fd: self.file.as_raw_fd() as u32,
            ways: self.ways.0.into(),
            server: self.server.as_ref().map(FileServer::key).unwrap_or_default(),
        };
        bytemuck::bytes_of(&address).to_vec()
    }

    fn connect(&mut self, id: PeerId, address: &[u8]) -> Result<()> {
        if self.peers.get(id.0).is_some_and(Option::is_some) {
            return Ok(());
        }
        let address: Address = bytemuck::try_pod_read_unaligned(address)
            .map_err(|_| Error::new(ErrorKind::Transport, "its address is malformed"))?;
        let outbound = self.readers.len();
        if outbound == MAX_PEERS {
            let message = format!("a context can talk to at most {MAX_PEERS} others on its node");
            return Err(Error::new(ErrorKind::NoResource, message));
        }
        self.sources.extend(FileSource::new(address.pid, address.server));
        let segment = Segment::attach(address.pid, address.fd, address.token).map_err(|error| {
            let message =
                format!("cannot map the shared memory of process {}: {error}", address.pid);
            Error::new(ErrorKind::Transport, message)
        })?;
        let process = Process::new(address.pid);
        let is_readable =
            self.ways.contains(Way::SINGLE_COPY) && self.is_readable(&process, &address);
        // Sides that have forced different ways each send by their own.
        let ways = Some(self.ways.0 & address.ways as u8).filter(|&ways| ways != 0);
        let tuner =
            Tuner::new(ways.map_or(self.ways, WaySet), is_readable, self.token < address.token);
        self.own.assign_ring(outbound, address.token);
        self.readers.push(id);
        self.peers.resize_with(self.peers.len().max(id.0 + 1), || None);
        self.peers[id.0] =
            Some(Box::new(Peer::new(segment, outbound, process, is_readable, tuner)));
        Ok(())
    }

    fn send(&mut self, id: PeerId, header: &Header, payload: &[u8], version: u64) -> Result<Sent> {
        let peer = peer_in(&mut self.peers, id);
        let label = match payload.len() {
            ..=INLINE_BYTES => Label::fixed(Way::VECTOR),
            bytes => {
                // The inline path says nothing of its round, which is likely to serve every peer.
                let messages = self.readers.len().try_into().unwrap_or(u8::MAX);
                peer.choose(
                    &self.own,
                    self.token,
                    bytes,
                    SendPattern { messages, ..SendPattern::default() },
                )
            }
        };
        self.send_as(id, header, payload, version, label.into())
    }

    fn receive(&mut self, id: PeerId) -> Option<Packet<'_>> {
        let peer = peer_in(&mut self.peers, id);
        let inbound = peer.used_inbound(self.token)?;
        let ring = peer.segment.ring(inbound);
        ring.prefetch(peer.received, peer.last_inline_bytes);
        // SAFETY: this context alone reads the ring, in order, and `release` needs `&mut self`.
        let (header, payload) = unsafe { ring.read(peer.received)? };
        if let Payload::Inline(bytes) = payload {
            peer.last_inline_bytes = bytes.len();
        }
        peer.open_cell = OpenCell::of(&payload, &peer.mapped_cells);
        let payload = peer.segment.bytes_of(payload, &mut peer.mapped_cells);
        if payload.len() == cells::LARGE_BYTES {
            ring.expect(peer.received.wrapping_add(1));
        }
        let mut packet = Packet::new(header, payload);
        packet.method = peer.open_cell.map(|cell| cell.begin(&mut peer.tuner));
        Some(packet)
    }

    fn release(&mut self, id: PeerId) {
        let peer = peer_in(&mut self.peers, id);
        if let Some(inbound) = peer.inbound {
            peer.received = peer.received.wrapping_add(1);
            peer.segment.ring(inbound).release(peer.received);
        }
        if let Some(cell) = peer.open_cell.take() {
            peer.note_cell(&self.own, cell, &mut self.arrivals);
        }
    }

    fn progress(&mut self, events: &mut Vec<Event>) -> bool {
        let alerts = &self.own.header().alerts;
        alerts.take(|ring| events.extend(self.readers.get(ring).copied().map(Event::Alerted)));
        false
    }

    fn alert(&mut self, id: PeerId) {
        let peer = peer_in(&mut self.peers, id);
        if let Some(ring) = peer.inbound(self.token) {
            peer.segment.alert(ring);
        }
    }

    fn check(&mut self, id: PeerId) -> Result<()> {
        let peer = peer_in(&mut self.peers, id);
        let pid = peer.process.pid();
        let cause = if peer.segment.header().is_closed.load(Acquire) != 0 {
            format!("its process ({pid}) has closed the context")
        } else if peer.process.has_ended() {
            format!("its process ({pid}) has ended")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::PeerLost, cause))
    }

    fn doorbell(&self) -> Option<Arc<dyn Doorbell>> {
        Some(self.own.clone())
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        self.own.header().is_closed.store(1, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_past_the_limit_is_refused() {
        let mut shm = Shm::open(&Config::default()).unwrap();
        let address = shm.address();
        (0..MAX_PEERS).for_each(|peer| shm.connect(PeerId(peer), &address).unwrap());
        let error = shm.connect(PeerId(MAX_PEERS), &address).unwrap_err();
        assert!(error.to_string().contains("at most 1024 others"), "{error}");
    }
}
