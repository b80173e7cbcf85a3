//! One peer: its endpoints, the packets to and from it, and the credit that bounds them.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::{Duration, Instant};

use ucc_base::Error;
use ucc_proto::transport::Header;

use crate::buffer::{HEADROOM, Pool};
use crate::bulk::{Bulk, Transfers};
use crate::packet::{Kind, PacketBuf, Prefix, cost};
use crate::ucx::{Endpoint, Place, Request, Status, Worker};

/// How much of a receiver's memory one sender's packets may hold.
const WINDOW_BYTES: u32 = 1 << 20;
/// One endpoint may fail while another still delivers a peer's last packets.
const GRACE: Duration = Duration::from_millis(100);

/// What all peers share.
pub(crate) struct Local {
    pub worker: Worker,
    pub pool: Pool,
    pub key: u64,
    pub transfers: Transfers,
}

#[derive(Default)]
pub(crate) enum Health {
    #[default]
    Fine,
    /// An endpoint has failed, and no packet has come since this time.
    Failing(Error, Instant),
    Lost(Error),
}

#[derive(Default)]
pub(crate) struct Peer {
    key: u64,
    address: Box<[u8]>,
    packets: Option<Endpoint>,
    lifeline: Option<Endpoint>,
    pub health: Health,
    pub bulk: Bulk,
    /// Whether the network's list of peers to attend has it.
    pub is_attended: bool,

    /// Packets that UCX has not finished with.
    leaving: VecDeque<(Request, PacketBuf)>,
    has_dropped_packets: bool,
    next_to_send: u32,
    /// These count the cost of the protocol's packets, and wrap around.
    sent: u32,
    credited: u32,
    released: u32,
    reported: u32,
    needs_alert: bool,

    next_to_receive: u32,
    out_of_order: Vec<PacketBuf>,
    pub inbox: VecDeque<PacketBuf>,
}

impl Peer {
    pub fn new(key: u64, address: &[u8]) -> Self {
        Self { key, address: address.into(), ..Self::default() }
    }

    fn new_endpoint(&self, worker: &Worker) -> Result<Endpoint, Status> {
        // SAFETY: the address came whole from a rank of the job, by its bootstrap.
        unsafe { worker.connect(&self.address) }
    }

    /// Starts to connect if that is still to do, and says whether the peer seems reachable.
    #[inline]
    pub fn reach(&mut self, worker: &Worker) -> bool {
        if self.packets.is_none() && matches!(self.health, Health::Fine) {
            let made = self.new_endpoint(worker).and_then(|packets| {
                self.packets = Some(packets);
                self.new_endpoint(worker)
            });
            match made {
                Ok(lifeline) => self.lifeline = Some(lifeline),
                Err(status) => self.suspect(worker, status),
            }
        }
        matches!(self.health, Health::Fine)
    }

    /// Starts to connect the bulk endpoint if that is still to do, and says whether it is open.
    pub fn open_bulk(&mut self, worker: &Worker) -> bool {
        // SAFETY: as in `new_endpoint`.
        self.reach(worker) && self.bulk.open(|| unsafe { worker.connect(&self.address) }.ok())
    }

    #[cold]
    fn suspect(&mut self, worker: &Worker, status: Status) {
        if matches!(self.health, Health::Fine) {
            self.health = Health::Failing(worker.explain(status), Instant::now());
        }
    }

    /// Closes those of the two lasting endpoints that have failed.
    pub fn note_failures(&mut self, worker: &Worker) {
        let close_if_failed = |slot: &mut Option<Endpoint>| {
            let status = worker.failure_of(slot.as_ref()?)?;
            worker.close(slot.take()?);
            Some(status)
        };
        let [of_packets, of_lifeline] =
            [&mut self.packets, &mut self.lifeline].map(close_if_failed);
        if let Some(status) = of_packets.or(of_lifeline) {
            self.suspect(worker, status);
        }
    }

    /// Declares a failing peer lost once its packets have stopped coming.
    pub fn give_up(&mut self, worker: &Worker) -> Option<Error> {
        let Health::Failing(error, since) = &self.health else { return None };
        let error = (since.elapsed() >= GRACE).then(|| error.clone())?;
        self.disconnect(worker, &error);
        Some(error)
    }

    pub fn disconnect(&mut self, worker: &Worker, cause: &Error) {
        self.health = Health::Lost(cause.clone());
        let endpoints = [self.packets.take(), self.lifeline.take()];
        endpoints.into_iter().flatten().for_each(|endpoint| worker.close(endpoint));
        self.bulk.close(worker);
    }

    #[inline]
    pub fn has_credit(&self) -> bool {
        self.sent.wrapping_sub(self.credited) < WINDOW_BYTES
    }

    /// Whether UCX has taken every packet.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.leaving.is_empty() && !self.has_dropped_packets
    }

    /// Whether [`reap`](Self::reap) or [`give_up`](Self::give_up) has work ahead.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        !self.leaving.is_empty() || matches!(self.health, Health::Failing(..))
    }

    #[inline]
    pub fn send(&mut self, local: &mut Local, header: &Header, payload: &[u8]) {
        self.sent = self.sent.wrapping_add(cost(HEADROOM + payload.len()));
        self.needs_alert = true;
        self.post(local, Kind::Protocol, header, payload);
    }

    /// Alerts take no credit, so there is at most one for each packet.
    pub fn alert(&mut self, local: &mut Local) {
        if std::mem::take(&mut self.needs_alert) {
            self.post(local, Kind::Alert, &Header::default(), &[]);
        }
    }

    /// Tells the peer its credit and the bulk endpoint's generation.
    pub fn send_credit_update(&mut self, local: &mut Local) {
        self.post(local, Kind::CreditUpdate, &Header::default(), &[]);
    }

    #[inline]
    fn post(&mut self, local: &mut Local, kind: Kind, header: &Header, payload: &[u8]) {
        let is_reachable = self.reach(&local.worker);
        let Some(endpoint) = self.packets.as_ref().filter(|_| is_reachable) else { return };
        let prefix = Prefix {
            sender: local.key,
            sequence: self.next_to_send,
            released: self.released,
            generation: self.bulk.generation,
            kind: kind as u32,
        };
        self.next_to_send = self.next_to_send.wrapping_add(1);
        self.reported = self.released;
        let buffer = local.pool.take(HEADROOM + payload.len());
        let packet = PacketBuf::pack(buffer, &prefix, header, payload);
        let bytes = (packet.buffer.as_ptr().cast_const(), packet.length, Place::Host);
        // SAFETY: the packet is kept with its request.
        match unsafe { local.worker.send(endpoint, self.key, bytes) } {
            Ok(Some(request)) => self.leaving.push_back((request, packet)),
            outcome => self.finish_send(local, packet, outcome.map(drop)),
        }
    }

    #[inline]
    fn finish_send(&mut self, local: &mut Local, packet: PacketBuf, outcome: Result<(), Status>) {
        if let Err(status) = outcome {
            self.has_dropped_packets |= packet.prefix().kind == Kind::Protocol as u32;
            self.suspect(&local.worker, status);
        }
        local.pool.give(packet.buffer);
    }

    /// Takes back the packets that have left.
    pub fn reap(&mut self, local: &mut Local) {
        while let Some((request, packet)) = self.leaving.pop_front() {
            let Poll::Ready(outcome) = local.worker.test(&request) else {
                return self.leaving.push_front((request, packet));
            };
            local.worker.release(request);
            self.finish_send(local, packet, outcome);
        }
    }

    /// Whether packets are still leaving for a peer that may yet take them.
    pub fn is_sending(&self) -> bool {
        !self.leaving.is_empty() && matches!(self.health, Health::Fine)
    }

    /// Starts to make sure that the peer has all packets, unless it is known to.
    pub fn flush(&self, worker: &Worker) -> Option<Request> {
        let is_in_doubt = self.sent != self.credited && matches!(self.health, Health::Fine);
        worker.flush(self.packets.as_ref().filter(|_| is_in_doubt)?).ok()?
    }

    /// Gives back the requests that are left, and returns their packets, which UCX may still read.
    pub fn abandon(&mut self, worker: &Worker) -> Vec<PacketBuf> {
        let keep = |(request, packet)| {
            worker.release(request);
            packet
        };
        self.leaving.drain(..).map(keep).collect()
    }

    /// Takes a packet that has arrived. Returns whether the protocol should be alerted, and the
    /// peer's generation of the bulk endpoint.
    #[inline]
    pub fn accept(&mut self, pool: &mut Pool, mut packet: PacketBuf) -> (bool, u32) {
        if let Health::Failing(_, since) = &mut self.health {
            *since = Instant::now();
        }
        let (mut is_alerted, generation) = (false, packet.prefix().generation);
        if packet.prefix().sequence != self.next_to_receive {
            self.out_of_order.push(packet);
            return (is_alerted, generation);
        }
        loop {
            let prefix = packet.prefix();
            self.credited = prefix.released;
            is_alerted |= prefix.kind == Kind::Alert as u32;
            if prefix.kind == Kind::Protocol as u32 {
                self.inbox.push_back(packet);
            } else {
                pool.give(packet.buffer);
            }
            self.next_to_receive = self.next_to_receive.wrapping_add(1);
            let is_next = |packet: &PacketBuf| packet.prefix().sequence == self.next_to_receive;
            match self.out_of_order.iter().position(is_next) {
                Some(index) => packet = self.out_of_order.swap_remove(index),
                None => return (is_alerted, generation),
            }
        }
    }

    /// Counts a packet as read, and says whether the sender should hear of its credit. Where
    /// packets flow both ways, they have told it already.
    #[inline]
    pub fn release(&mut self, length: usize) -> bool {
        self.released = self.released.wrapping_add(cost(length));
        self.released.wrapping_sub(self.reported) >= WINDOW_BYTES / 2
    }
}
