//! A transport as a user would write one: packets as Unix datagrams.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use bytemuck::pod_read_unaligned;
use ucc::transport::{Event, Header, Packet, PeerId, Reach, Sent, Transport, TransportEntry};
use ucc::{Error, ErrorKind, Result};

const PAYLOAD_BYTES: usize = 16 << 10;
/// A datagram starts with its sender's name and the header.
const PREFIX_BYTES: usize = size_of::<u64>() + size_of::<Header>();

/// A transport called `datagram`. It claims to reach any rank, so it can join pretended nodes.
pub fn datagram_transport() -> TransportEntry {
    tampering_transport(|_| {})
}

/// As [`datagram_transport`], but `tamper` may change the bytes of each packet that arrives.
pub fn tampering_transport(tamper: fn(&mut Vec<u8>)) -> TransportEntry {
    TransportEntry::new("datagram", Reach::Network, move |_| open(tamper))
}

/// As [`datagram_transport`], but packets arrive only while `is_up` says so. None is lost.
pub fn delaying_transport(is_up: fn() -> bool) -> TransportEntry {
    let open = move |_: &_| Ok(Box::new(Datagrams { is_up, ..bind(|_| {})? }) as _);
    TransportEntry::new("datagram", Reach::Network, open)
}

pub(crate) fn open(tamper: fn(&mut Vec<u8>)) -> Result<Box<dyn Transport>> {
    Ok(Box::new(bind(tamper)?))
}

fn bind(tamper: fn(&mut Vec<u8>)) -> Result<Datagrams> {
    let name = RandomState::new().hash_one(std::process::id());
    let inbox = address(name).and_then(|at| UnixDatagram::bind_addr(&at)).map_err(failed)?;
    inbox.set_nonblocking(true).map_err(failed)?;
    let buffer = vec![0; PREFIX_BYTES + PAYLOAD_BYTES];
    let (peers, arrived) = Default::default();
    Ok(Datagrams { name, inbox, buffer, tamper, is_up: || true, peers, arrived })
}

struct Datagrams {
    name: u64,
    inbox: UnixDatagram,
    buffer: Vec<u8>,
    tamper: fn(&mut Vec<u8>),
    is_up: fn() -> bool,
    /// A socket for each peer, so that a full one holds up no other.
    peers: HashMap<PeerId, (u64, UnixDatagram)>,
    /// By the sender's name.
    arrived: HashMap<u64, VecDeque<(Header, Vec<u8>)>>,
}

impl Transport for Datagrams {
    fn address(&self) -> Vec<u8> {
        self.name.to_ne_bytes().into()
    }

    fn connect(&mut self, peer: PeerId, name: &[u8]) -> Result<()> {
        let (name, socket) = (pod_read_unaligned(name), UnixDatagram::unbound().map_err(failed)?);
        address(name).and_then(|at| socket.connect_addr(&at)).map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        self.peers.insert(peer, (name, socket));
        Ok(())
    }

    fn send(&mut self, peer: PeerId, header: &Header, payload: &[u8], _: u64) -> Result<Sent> {
        let payload = &payload[..payload.len().min(PAYLOAD_BYTES)];
        let datagram = [&self.name.to_ne_bytes(), bytemuck::bytes_of(header), payload].concat();
        match self.peers[&peer].1.send(&datagram) {
            Ok(_) => Ok(Sent::Taken(payload.len())),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(Sent::NoRoom),
            Err(error) => Err(failed(error)),
        }
    }

    fn receive(&mut self, peer: PeerId) -> Option<Packet<'_>> {
        let (header, payload) = self.arrived.get(&self.peers[&peer].0)?.front()?;
        Some(Packet::new(header, payload))
    }

    fn release(&mut self, peer: PeerId) {
        self.arrived.entry(self.peers[&peer].0).or_default().pop_front();
    }

    fn progress(&mut self, _: &mut Vec<Event>) -> bool {
        let mut moved = false;
        while (self.is_up)()
            && let Ok(length) = self.inbox.recv(&mut self.buffer)
        {
            let (prefix, payload) = self.buffer[..length].split_at(PREFIX_BYTES);
            let (sender, header) = prefix.split_at(size_of::<u64>());
            let (sender, header) = (pod_read_unaligned(sender), pod_read_unaligned(header));
            let mut payload = payload.to_vec();
            (self.tamper)(&mut payload);
            self.arrived.entry(sender).or_default().push_back((header, payload));
            moved = true;
        }
        moved
    }
}

fn address(name: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("ucc-tests/{name:x}"))
}

fn failed(error: io::Error) -> Error {
    Error::new(ErrorKind::Transport, error.to_string())
}
