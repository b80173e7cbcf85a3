//! A network that does all that a link may do, and checks that the endpoint keeps its side.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;

use ucc_base::copy::Method;
use ucc_base::{Error, ErrorKind, Result};
use ucc_proto::endpoint::Kind;
use ucc_proto::transport::*;

use super::Dice;

/// The packets from one rank to another. The first `arrived` have come, and the last `queued` wait
/// for the sender's progress.
#[derive(Default)]
struct Wire {
    packets: VecDeque<(Header, Vec<u8>)>,
    arrived: usize,
    queued: usize,
    /// How many more packets must arrive before the receiver is alerted.
    alert_after: Option<usize>,
    bytes_read: usize,
    /// For how many more steps nothing arrives.
    stall: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Lease {
    Recallable,
    Firm,
    Recalled,
    Revoked,
    Ended,
}

struct Exposure {
    address: usize,
    bytes: usize,
    is_on_device: bool,
    lease: Lease,
}

impl Exposure {
    /// A reader learns only of a revocation, not of an ordinary end.
    fn is_revoked(&self) -> bool {
        matches!(self.lease, Lease::Revoked | Lease::Recalled)
    }

    fn is_open(&self) -> bool {
        matches!(self.lease, Lease::Recallable | Lease::Firm)
    }
}

/// A piece that an adapter writes at a time of its own.
struct Piece {
    key: usize,
    index: usize,
    from: usize,
    to: usize,
    bytes: usize,
    needs_driver: bool,
    outcome: Poll<bool>,
}

pub struct Network {
    pub dice: Dice,
    /// The cases that have happened, in the order in which each first did.
    pub seen: Vec<&'static str>,
    pub dead: Option<usize>,
    /// Whether the running call of an endpoint is one that may call the GPU driver.
    pub may_call_driver: bool,
    ranks: usize,
    wires: Vec<Wire>,
    capacity: usize,
    packet_bytes: usize,
    piece_bytes: usize,
    eager_max: usize,
    queues_packets: bool,
    exposures: Vec<Exposure>,
    pieces: Vec<Piece>,
    /// The lengths, by address, of the buffers that their owners have taken back.
    released: BTreeMap<usize, usize>,
}

/// The id by which `me` knows `rank`.
pub fn peer_id(me: usize, rank: usize) -> PeerId {
    PeerId(if rank == me { 0 } else { rank + 1 })
}

fn gone() -> Error {
    Error::new(ErrorKind::PeerLost, "it has ended")
}

impl Network {
    pub fn new(mut dice: Dice, ranks: usize, eager_max: usize) -> Self {
        Self {
            seen: Vec::new(),
            dead: None,
            may_call_driver: false,
            ranks,
            wires: (0..ranks * ranks)
                .map(|_| Wire { stall: dice.pick(&[0, 0, 0, 50, 600]), ..Wire::default() })
                .collect(),
            capacity: dice.pick(&[1, 2, 8, 1000]),
            packet_bytes: dice.pick(&[MIN_PACKET_BYTES, 4096, 64 << 10]).max(eager_max / 8),
            piece_bytes: dice.pick(&[CHUNK_MULTIPLE * 7, 4096]),
            eager_max,
            queues_packets: dice.one_in(2),
            exposures: Vec::new(),
            pieces: Vec::new(),
            released: BTreeMap::new(),
            dice,
        }
    }

    pub fn note(&mut self, case: &'static str) {
        if !self.seen.contains(&case) {
            self.seen.push(case);
        }
    }

    fn wire(&mut self, from: usize, to: usize) -> &mut Wire {
        &mut self.wires[from * self.ranks + to]
    }

    /// How many bytes of payload `to` has taken out of the transport.
    pub fn bytes_read(&mut self, from: usize, to: usize) -> usize {
        self.wire(from, to).bytes_read
    }

    /// Lets some packets arrive, and the adapters write a piece.
    pub fn step(&mut self) {
        for wire in &mut self.wires {
            let travelling = wire.packets.len() - wire.arrived - wire.queued;
            wire.stall = wire.stall.saturating_sub(1);
            if travelling > 0 && wire.stall == 0 {
                let count = self.dice.below(travelling + 1);
                wire.arrived += count;
                wire.alert_after = wire.alert_after.map(|after| after.saturating_sub(count));
            }
        }
        let index = self.dice.below(self.pieces.len() + 1);
        if let Some(piece) = self.pieces.get_mut(index).filter(|it| it.outcome.is_pending()) {
            // SAFETY: no buffer is freed during a run, and `release` has checked the destination.
            unsafe { std::ptr::copy(piece.from as *const u8, piece.to as *mut u8, piece.bytes) };
            piece.outcome =
                Poll::Ready(!self.exposures[piece.key].is_revoked() && !self.dice.one_in(12));
        }
    }

    /// Notes that a buffer's owner has it back.
    pub fn release(&mut self, buffer: &[u8]) {
        let range = buffer.as_ptr() as usize..buffer.as_ptr_range().end as usize;
        let is_exposed = |it: &Exposure| it.is_open() && range.contains(&it.address);
        assert!(!self.exposures.iter().any(is_exposed), "a released buffer is still exposed");
        let is_written = self.pieces.iter().any(|piece| range.contains(&piece.to));
        assert!(!is_written, "a get still writes to a released buffer");
        if !buffer.is_empty() {
            self.released.insert(range.start, buffer.len());
        }
    }

    fn assert_lent(&self, address: usize, bytes: usize) {
        let before = self.released.range(..=address).next_back();
        let is_released = before.is_some_and(|(start, length)| address < start + length);
        assert!(bytes == 0 || !is_released, "the link was given a released buffer");
    }
}

pub struct SimLink {
    me: usize,
    network: Arc<Mutex<Network>>,
    front: Option<(Header, Vec<u8>)>,
    has_reported_loss: bool,
}

impl SimLink {
    pub fn new(me: usize, network: Arc<Mutex<Network>>) -> Self {
        Self { me, network, front: None, has_reported_loss: false }
    }

    fn net(&self) -> MutexGuard<'_, Network> {
        self.network.try_lock().unwrap()
    }
}

impl Transport for SimLink {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, _: PeerId, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, peer: PeerId, header: &Header, payload: &[u8], _: u64) -> Result<Sent> {
        let (net, to) = (&mut *self.net(), peer.0 - 1);
        net.assert_lent(payload.as_ptr() as usize, payload.len());
        if net.dead == Some(to) && net.dice.one_in(2) {
            return Err(gone());
        } else if net.wire(self.me, to).packets.len() >= net.capacity {
            net.note("full queue");
            return Ok(Sent::NoRoom);
        }
        let room =
            MIN_PACKET_BYTES + net.dice.below(net.packet_bytes / CHUNK_MULTIPLE) * CHUNK_MULTIPLE;
        let taken = payload.len().min(room);
        if taken < payload.len() {
            net.note("partial packet");
        } else if (header[4] >> 32) as u8 == Kind::CreditRefused as u8 {
            net.note("credit refused");
        }
        let is_queued =
            net.wire(self.me, to).queued > 0 || net.queues_packets && net.dice.one_in(3);
        let wire = net.wire(self.me, to);
        wire.packets.push_back((*header, payload[..taken].into()));
        if !is_queued {
            return Ok(Sent::Taken(taken));
        }
        wire.queued += 1;
        net.note("queued packet");
        Ok(Sent::Queued(taken))
    }

    fn receive(&mut self, peer: PeerId) -> Option<Packet<'_>> {
        let mut net = self.network.try_lock().unwrap();
        let wire = net.wire(peer.0 - 1, self.me);
        self.front = wire.packets.front().filter(|_| wire.arrived > 0).cloned();
        self.front.as_ref().map(|(header, payload)| Packet::new(header, payload))
    }

    fn release(&mut self, peer: PeerId) {
        let (_, payload) = self.front.take().expect("only a received packet is released");
        let mut net = self.net();
        let wire = net.wire(peer.0 - 1, self.me);
        wire.packets.pop_front();
        wire.arrived -= 1;
        wire.bytes_read += payload.len();
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        self.net().wire(self.me, peer.0 - 1).queued == 0
    }

    fn alert(&mut self, peer: PeerId) {
        let mut net = self.net();
        let wire = net.wire(self.me, peer.0 - 1);
        wire.alert_after = Some(wire.packets.len() - wire.arrived);
    }

    fn check(&mut self, peer: PeerId) -> Result<()> {
        if self.net().dead == Some(peer.0 - 1) { Err(gone()) } else { Ok(()) }
    }
}

// SAFETY: no buffer is freed during a run, and a piece is reported only once it is written.
unsafe impl Link for SimLink {
    fn progress_as(&mut self, caller: Caller, events: &mut Vec<Event>) -> bool {
        let net = &mut *self.network.try_lock().unwrap();
        assert!(caller == Caller::Proxy || net.may_call_driver, "a proxy may call the driver");
        for rank in (0..net.ranks).filter(|&rank| rank != self.me) {
            let queued = net.wire(self.me, rank).queued;
            if queued > 0 {
                net.wire(self.me, rank).queued = net.dice.below(queued + 1);
            }
            if net.wire(rank, self.me).alert_after.take_if(|after| *after == 0).is_some() {
                events.push(Event::Alerted(peer_id(self.me, rank)));
            }
        }
        if let Some(dead) = net.dead.filter(|_| !self.has_reported_loss && net.dice.one_in(30)) {
            self.has_reported_loss = true;
            events.push(Event::Lost(peer_id(self.me, dead), gone()));
        }
        false
    }

    fn send_short(&mut self, peer: PeerId, header: &Header, payload: &[u8]) -> bool {
        payload.len() <= MIN_PACKET_BYTES
            && !self.net().queues_packets
            && matches!(self.send(peer, header, payload, 0), Ok(Sent::Taken(_)))
    }

    fn receive_short(
        &mut self,
        peer: PeerId,
        header: &Header,
        bytes: usize,
        _: u32,
        take: &mut dyn FnMut(&[u8], Method),
    ) -> bool {
        let packet =
            self.receive(peer).filter(|it| it.header == header && it.payload.len() == bytes);
        let Some(packet) = packet else { return false };
        take(packet.payload, Method::Vector);
        self.release(peer);
        true
    }

    fn protocol(&mut self, _: PeerId, _: *const u8, bytes: usize, _: SendPattern) -> Protocol {
        let mut net = self.net();
        let is_for_speed = bytes <= net.eager_max && net.dice.one_in(5);
        Protocol {
            is_rendezvous: is_for_speed || bytes > net.eager_max,
            choice: is_for_speed.into(),
        }
    }

    unsafe fn expose(&mut self, _: PeerId, from: MemoryRange, choice: Choice) -> Option<RemoteKey> {
        let (mut net, MemoryRange { address, bytes, is_on_device }) = (self.net(), from);
        let lease = if choice == 1 { Lease::Recallable } else { Lease::Firm };
        (!net.dice.one_in(6)).then(|| {
            net.exposures.push(Exposure { address: address as usize, bytes, is_on_device, lease });
            [net.exposures.len() as u64 - 1, 0, 0, 0]
        })
    }

    fn recall(&mut self, key: &RemoteKey) -> bool {
        let lease = &mut self.net().exposures[key[0] as usize].lease;
        if *lease == Lease::Recallable {
            *lease = Lease::Recalled;
        }
        *lease == Lease::Recalled
    }

    fn unexpose(&mut self, _: PeerId, key: &RemoteKey, revoke: bool) {
        let lease = &mut self.net().exposures[key[0] as usize].lease;
        *lease = match *lease {
            Lease::Revoked | Lease::Ended => panic!("a key was unexposed twice"),
            Lease::Recalled => Lease::Recalled,
            _ if revoke => Lease::Revoked,
            _ => Lease::Ended,
        };
    }

    fn access(&mut self, _: PeerId, key: &RemoteKey, bytes: usize) -> Access {
        let net = &mut *self.net();
        let exposure = &mut net.exposures[key[0] as usize];
        assert_eq!(bytes, exposure.bytes);
        if exposure.lease == Lease::Recallable {
            exposure.lease = Lease::Firm;
        }
        let are_on_device = exposure.is_on_device;
        let (case, access) = match net.dice.below(5) {
            _ if exposure.lease == Lease::Recalled => ("recalled", Access::Recalled),
            0 => ("push", Access::Push),
            1 if !are_on_device => ("mapped", Access::Mapped(exposure.address as *const u8)),
            2 if !are_on_device => ("read", Access::Read { page_offset: net.dice.below(4096) }),
            _ => ("get", Access::Get(Pieces { bytes: net.piece_bytes, are_on_device })),
        };
        net.note(case);
        access
    }

    unsafe fn read(&mut self, _: PeerId, key: &RemoteKey, offset: usize, to: MemoryRange) -> bool {
        let net = &mut *self.net();
        let MemoryRange { address: to, bytes, .. } = to;
        net.assert_lent(to as usize, bytes);
        if net.dice.one_in(4) {
            net.note("failed read");
            return false;
        }
        let exposure = &net.exposures[key[0] as usize];
        assert!(offset + bytes <= exposure.bytes);
        // SAFETY: the caller's contract, and the check above.
        unsafe { std::ptr::copy((exposure.address + offset) as *const u8, to, bytes) };
        true
    }

    fn end_read(&mut self, _: PeerId, key: &RemoteKey, _: usize) -> bool {
        let mut net = self.net();
        let is_revoked = net.exposures[key[0] as usize].is_revoked();
        if is_revoked {
            net.note("revoked");
        }
        is_revoked
    }

    fn reaches_devices(&self) -> bool {
        true
    }

    unsafe fn start_get(&mut self, _: PeerId, key: &RemoteKey, index: usize, to: MemoryRange) {
        let MemoryRange { address, bytes, is_on_device: to_device } = to;
        let (net, key, to) = (&mut *self.net(), key[0] as usize, address as usize);
        let (exposure, offset) = (&net.exposures[key], index * net.piece_bytes);
        let (from, needs_driver) = (exposure.address + offset, to_device || exposure.is_on_device);
        assert!(!needs_driver || net.may_call_driver, "a proxy may call the driver");
        assert!(offset + bytes <= exposure.bytes);
        net.assert_lent(to, bytes);
        net.pieces.push(Piece {
            key,
            index,
            from,
            to,
            bytes,
            needs_driver,
            outcome: Poll::Pending,
        });
    }

    fn poll_get(&mut self, _: PeerId, key: &RemoteKey, index: usize, _: Caller) -> Poll<bool> {
        let net = &mut *self.net();
        let position =
            net.pieces.iter().position(|it| (it.key, it.index) == (key[0] as usize, index));
        let position = position.expect("only a started piece is polled");
        let Piece { outcome, needs_driver, .. } = net.pieces[position];
        assert!(!needs_driver || net.may_call_driver, "a proxy may call the driver");
        if outcome.is_ready() {
            net.pieces.swap_remove(position);
        }
        if outcome == Poll::Ready(false) {
            net.note("failed get");
        }
        outcome
    }

    fn cancel_get(&mut self, _: PeerId, key: &RemoteKey) {
        let mut net = self.net();
        net.note("cancelled get");
        net.pieces.retain(|piece| piece.key != key[0] as usize);
    }
}
