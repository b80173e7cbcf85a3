//! One peer: its endpoint and health, and the messages to and from it.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::{Duration, Instant};

use ucc_base::{Error, ErrorKind, descriptors};
use ucc_proto::transport::Header;

use crate::address::AddressHeader;
use crate::buffer::Pool;
use crate::descriptor::Descriptor;
use crate::fabric::{Policy, Route, TCP_SEGMENT_BYTES};
use crate::flow::Flow;
use crate::lease::{LeaseReader, Lessor};
use crate::packet::{Headers, Kind, MAX_PAYLOAD_BYTES, PacketBuf};
use crate::pull::{Fragment, Pulls};
use crate::rendezvous::{DevicePieces, Rendezvous, Side};
use crate::ucx::{Endpoint, Request, Status, Worker};

/// An endpoint may fail while the peer's last packets are still arriving.
const GRACE: Duration = Duration::from_millis(100);
/// How often a peer that is long waited for is sent something, where only sending finds a loss.
const PING_INTERVAL: Duration = Duration::from_secs(1);

/// What all peers share.
pub(crate) struct Local {
    pub worker: Worker,
    pub pool: Pool,
    pub policy: Policy,
    pub lessor: Lessor,
    pub on_device: DevicePieces,
    /// How many peers have been heard from or sent to.
    pub connections: usize,
}

enum Health {
    Fine,
    /// It seems gone, and no packet has come since this time.
    Failing(Error, Instant),
    Lost(Error),
}

/// What has arrived and needs a call of UCX, which is not made from within its callback.
enum Todo {
    /// Whoever is heard from is watched, even if nothing is ever sent to it.
    Reach,
    Discard(Descriptor),
    CloseRendezvous,
    Pong(Header),
}

/// A TCP connection that is being made. A message that is left with UCX meanwhile makes release
/// 1.13 ask the peer for a reply, which aborts a peer that cannot connect back.
struct Connecting {
    flush: Request,
    held: Vec<PacketBuf>,
}

pub(crate) struct Peer {
    header: AddressHeader,
    address: Box<[u8]>,
    route: Route,
    /// If it is on this machine.
    leases: Option<LeaseReader>,
    endpoint: Option<Endpoint>,
    connecting: Option<Connecting>,
    is_connected: bool,
    health: Health,
    last_ping: Option<Instant>,
    /// The number of the last ping that it has answered.
    pub last_pong: u64,
    flow: Flow,
    /// The protocol's packets that UCX has not finished with, or has failed to send.
    unsent: usize,
    needs_alert: bool,
    /// Messages that UCX has not finished with.
    leaving: VecDeque<(Request, PacketBuf)>,
    todo: Vec<Todo>,
    pub inbox: VecDeque<PacketBuf>,
    pub pulls: Pulls,
    pub rendezvous: Rendezvous,
    /// Whether the network's list of peers to attend has it.
    pub is_attended: bool,
}

impl Peer {
    pub fn new(header: AddressHeader, address: &[u8], local: &Local) -> Self {
        let mut leases = header.lease_reader();
        let is_readable = leases.as_mut().and_then(|it| it.holds(header.lease)).is_some();
        Self {
            header,
            address: address.into(),
            route: local.policy.route(leases.is_some(), is_readable),
            leases,
            endpoint: None,
            connecting: None,
            is_connected: false,
            health: Health::Fine,
            last_ping: None,
            last_pong: 0,
            flow: Flow::default(),
            unsent: 0,
            needs_alert: false,
            leaving: VecDeque::new(),
            todo: Vec::new(),
            inbox: VecDeque::new(),
            pulls: Pulls::default(),
            rendezvous: Rendezvous::new(local.lessor.lease(), &local.on_device),
            is_attended: false,
        }
    }

    pub fn route(&self) -> Route {
        self.route
    }

    #[inline]
    pub fn is_fine(&self) -> bool {
        matches!(self.health, Health::Fine)
    }

    /// Starts to connect if that is still to do, and says whether the peer can be sent to. One that
    /// is failing is neither that nor lost yet.
    #[inline]
    pub fn reach(&mut self, worker: &Worker) -> Result<bool, Error> {
        if self.endpoint.is_none() && self.is_fine() {
            self.connect(worker).unwrap_or_else(|status| self.on_error(worker, status));
        }
        match &self.health {
            Health::Lost(error) => Err(error.clone()),
            _ => Ok(self.is_fine()),
        }
    }

    #[cold]
    fn connect(&mut self, worker: &Worker) -> Result<(), Status> {
        // SAFETY: the address came whole from a rank of the job, by its bootstrap.
        let endpoint = self.endpoint.insert(unsafe { worker.connect(&self.address) }?);
        if self.route.is_tcp {
            self.connecting =
                worker.flush(endpoint)?.map(|flush| Connecting { flush, held: Vec::new() });
        }
        Ok(())
    }

    /// Sends what was held back, once the connection is made. Says whether the attempt has ended.
    fn finish_connecting(&mut self, local: &mut Local) -> bool {
        let test = self.connecting.as_ref().map(|it| local.worker.test(&it.flush));
        let Some(Poll::Ready(outcome)) = test else { return false };
        let Some(Connecting { flush, held }) = self.connecting.take() else { return false };
        local.worker.release(flush);
        match outcome {
            Ok(()) => {
                held.into_iter().for_each(|packet| self.send_packet(local, packet));
                self.note_connection(local);
            }
            Err(status) => self.on_error(&local.worker, status),
        }
        true
    }

    /// Starts to connect the endpoint for rendezvous if need be, and says whether it is open.
    pub fn open_rendezvous(&mut self, worker: &Worker) -> bool {
        // UCX pairs the two sides' endpoints in the order in which they are made.
        matches!(self.reach(worker), Ok(true))
            // SAFETY: as in `connect`.
            && self.rendezvous.open(|| unsafe { worker.connect(&self.address) }.ok())
    }

    /// Makes all transfers by rendezvous fail, at both ends.
    #[cold]
    pub fn close_rendezvous(&mut self, local: &mut Local) {
        if !self.rendezvous.is_closed() {
            self.rendezvous.close(&local.worker);
            self.post(local, Kind::RendezvousClosed, &Header::default(), &[]);
        }
    }

    /// Whether transfers that UCX has not ended can no longer move.
    pub fn is_cut_off(&mut self, worker: &Worker, side: Side) -> bool {
        let is_shared = self.route.is_shared_memory;
        match worker.can_close() {
            // UCX ends a closed endpoint's sends only once the peer's queue has room.
            true => is_shared && self.rendezvous.is_closed() && matches!(side, Side::Send),
            // Without peer-failure mode it never ends them.
            false => {
                self.rendezvous.has_failed(worker) || is_shared && !self.holds(self.header.lease)
            }
        }
    }

    /// Whether the peer still held this lease, as far as that can be seen.
    pub fn holds(&mut self, lease: u64) -> bool {
        self.leases.as_mut().and_then(|it| it.holds(lease)) != Some(false)
    }

    pub fn has_ended(&self) -> bool {
        self.leases.as_ref().is_some_and(|it| it.process.has_ended())
    }

    /// Looks for a loss that UCX would not report by itself.
    #[cold]
    pub fn check(&mut self, local: &mut Local) {
        if self.route.is_shared_memory {
            if self.is_fine() && !self.holds(self.header.lease) {
                let cause = "its process has ended or closed the context";
                self.suspect(Error::new(ErrorKind::PeerLost, cause));
            }
        } else if local.policy.fabric.has_rdma
            && self.is_idle()
            && self.last_ping.is_none_or(|last| last.elapsed() >= PING_INTERVAL)
        {
            // This finds most losses sooner than UCX's keepalives do.
            self.last_ping = Some(Instant::now());
            self.send_credit_update(local);
        }
    }

    #[cold]
    fn on_error(&mut self, worker: &Worker, status: Status) {
        if self.is_fine() {
            // The engine asks only after the grace period, when failed connections have freed some.
            descriptors::exhausted();
            self.suspect(worker.explain(status));
        }
    }

    pub fn suspect(&mut self, cause: Error) {
        self.health = Health::Failing(cause, Instant::now());
    }

    /// Closes the endpoints that have failed.
    pub fn note_failures(&mut self, local: &mut Local) {
        if let Some(status) = self.endpoint.as_ref().and_then(|it| local.worker.failure_of(it)) {
            self.on_error(&local.worker, status);
            self.endpoint.take().into_iter().for_each(|endpoint| local.worker.close(endpoint));
        }
        if self.rendezvous.has_failed(&local.worker) {
            self.close_rendezvous(local);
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
        self.endpoint.take().into_iter().for_each(|endpoint| worker.close(endpoint));
        self.rendezvous.close(worker);
    }

    #[inline]
    pub fn has_credit(&self) -> bool {
        self.flow.has_credit()
    }

    /// Whether UCX has taken every packet.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.unsent == 0
    }

    /// Whether no message waits to leave.
    #[inline]
    fn is_idle(&self) -> bool {
        self.leaving.is_empty() && self.connecting.is_none()
    }

    /// Whether a packet would leave at once, as far as that shows.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.is_connected && self.is_fine() && self.is_idle() && self.has_credit()
    }

    /// Whether [`attend`](Self::attend) or [`give_up`](Self::give_up) has work ahead.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        !(self.is_idle() && self.todo.is_empty())
            || self.pulls.has_requests()
            || matches!(self.health, Health::Failing(..))
    }

    #[inline]
    pub fn send(&mut self, local: &mut Local, header: &Header, payload: &[u8]) {
        self.needs_alert = true;
        self.post(local, Kind::Protocol, header, payload);
    }

    /// Alerts take no credit, so there is at most one for each packet.
    pub fn alert(&mut self, local: &mut Local) {
        if std::mem::take(&mut self.needs_alert) {
            self.post(local, Kind::Alert, &Header::default(), &[]);
        }
    }

    pub fn send_credit_update(&mut self, local: &mut Local) {
        self.post(local, Kind::CreditUpdate, &Header::default(), &[]);
    }

    /// Sends a message. UCX reads the payload in place if it can take it all at once, and gets a
    /// copy otherwise, since it could not be made to let go of it.
    #[inline]
    pub fn post(&mut self, local: &mut Local, kind: Kind, header: &Header, payload: &[u8]) {
        let is_reachable = matches!(self.reach(&local.worker), Ok(true));
        if !is_reachable && kind != Kind::Revoke {
            return;
        }
        let (sequence, released) = self.flow.send(kind, payload.len());
        let (pair, header) = (local.lessor.key ^ self.header.key, *header);
        let headers = Headers { pair, released, sequence, kind: kind as u16, header };
        if self.is_idle()
            && let Some(endpoint) = self.endpoint_for(Some(kind))
            && local.worker.try_send(endpoint, bytemuck::bytes_of(&headers), payload)
        {
            return;
        }
        self.unsent += usize::from(kind == Kind::Protocol);
        let packet = PacketBuf::pack(&mut local.pool, &headers, payload);
        match &mut self.connecting {
            Some(connecting) => connecting.held.push(packet),
            None => self.send_packet(local, packet),
        }
    }

    #[inline]
    fn endpoint_for(&self, kind: Option<Kind>) -> Option<&Endpoint> {
        if kind == Some(Kind::Revoke) { self.rendezvous.endpoint() } else { self.endpoint.as_ref() }
    }

    #[inline]
    fn send_packet(&mut self, local: &mut Local, packet: PacketBuf) {
        let Some(endpoint) = self.endpoint_for(packet.headers().kind()) else { return };
        let headers = bytemuck::bytes_of(packet.headers());
        // SAFETY: the packet is kept with its request.
        match unsafe { local.worker.send(endpoint, headers, packet.payload()) } {
            Ok(Some(request)) => self.leaving.push_back((request, packet)),
            outcome => self.finish_send(local, packet, outcome.map(drop)),
        }
    }

    #[inline]
    fn finish_send(&mut self, local: &mut Local, packet: PacketBuf, outcome: Result<(), Status>) {
        match (outcome, packet.headers().kind()) {
            (_, Some(Kind::Revoke)) => {}
            (Err(status), _) => self.on_error(&local.worker, status),
            (Ok(()), kind) => {
                self.unsent -= usize::from(kind == Some(Kind::Protocol));
                self.note_connection(local);
            }
        }
        packet.free(&mut local.pool);
    }

    #[inline]
    fn note_connection(&mut self, local: &mut Local) {
        if !std::mem::replace(&mut self.is_connected, true) {
            local.connections += 1;
            local.pool.add_peer();
        }
    }

    /// Does what arrivals have left to do, takes back the messages that have left, and sends pulled
    /// fragments. Says whether anything moved.
    pub fn attend(&mut self, local: &mut Local) -> bool {
        for todo in std::mem::take(&mut self.todo) {
            match todo {
                Todo::Reach => {
                    let _ = self.reach(&local.worker);
                    self.note_connection(local);
                }
                Todo::Discard(descriptor) => self.rendezvous.discard(&local.worker, &descriptor),
                Todo::CloseRendezvous => self.rendezvous.close(&local.worker),
                Todo::Pong(header) => self.post(local, Kind::Pong, &header, &[]),
            }
        }
        let mut moved = self.finish_connecting(local);
        while let Some((request, packet)) = self.leaving.pop_front() {
            let Poll::Ready(outcome) = local.worker.test(&request) else {
                self.leaving.push_front((request, packet));
                return moved;
            };
            local.worker.release(request);
            self.finish_send(local, packet, outcome);
            moved = true;
        }
        // No more than this, so that receiving gets its turn while the bytes are in the cache.
        for _ in 0..TCP_SEGMENT_BYTES / self.route.fragment_bytes {
            let most_bytes = self.is_idle().then_some(self.route.fragment_bytes);
            let fragment = most_bytes.and_then(|bytes| self.pulls.next_fragment(bytes));
            let Some(Fragment { tag, offset, bytes }) = fragment else { break };
            // SAFETY: its message is still exposed.
            self.post(local, Kind::Fragment, &[tag, offset as u64, 0, 0, 0], unsafe { &*bytes });
            moved = true;
        }
        moved
    }

    /// How many messages are still leaving, if the peer may yet take them.
    pub fn backlog(&self) -> usize {
        let held = self.connecting.as_ref().map_or(0, |connecting| connecting.held.len());
        if self.is_fine() { self.leaving.len() + held } else { 0 }
    }

    /// Starts to make sure that the peer has all packets, unless it is known to.
    pub fn flush(&self, worker: &Worker) -> Option<Request> {
        let is_in_doubt = !self.flow.is_all_read() && self.is_fine();
        worker.flush(self.endpoint.as_ref().filter(|_| is_in_doubt)?).ok()?
    }

    /// Gives back the requests that are left, and returns their packets, which UCX may still read.
    pub fn abandon(&mut self, worker: &Worker) -> Vec<PacketBuf> {
        self.rendezvous.abandon(worker);
        self.connecting.take().into_iter().for_each(|it| worker.release(it.flush));
        let keep = |(request, packet)| {
            worker.release(request);
            packet
        };
        self.leaving.drain(..).map(keep).collect()
    }

    /// Takes a message that has arrived, and says whether the protocol should be alerted.
    #[inline]
    pub fn accept(&mut self, pool: &mut Pool, headers: &Headers, payload: &[u8]) -> bool {
        if let Health::Failing(_, since) = &mut self.health {
            *since = Instant::now();
        } else if !self.is_connected && self.todo.is_empty() {
            self.todo.push(Todo::Reach);
        }
        let [tag, offset, ..] = headers.header;
        match headers.kind() {
            Some(Kind::Fragment) => self.pulls.on_fragment(tag, offset as usize, payload),
            Some(Kind::Revoke) => self.todo.push(Todo::Discard(headers.subject().0)),
            Some(Kind::Ping) => self.todo.push(Todo::Pong(headers.header)),
            Some(Kind::Pong) => self.last_pong = tag,
            _ if payload.len() > MAX_PAYLOAD_BYTES => {}
            _ => return self.accept_in_order(PacketBuf::pack(pool, headers, payload), pool),
        }
        false
    }

    #[inline]
    fn accept_in_order(&mut self, packet: PacketBuf, pool: &mut Pool) -> bool {
        let mut is_alerted = false;
        self.flow.receive(packet, |packet| {
            let headers = packet.headers();
            match headers.kind() {
                Some(Kind::Protocol) => return self.inbox.push_back(packet),
                Some(Kind::Alert) => is_alerted = true,
                Some(Kind::Pull) => {
                    let (descriptor, piece) = headers.subject();
                    self.pulls.on_request(&descriptor, piece);
                }
                Some(Kind::RendezvousClosed) => self.todo.push(Todo::CloseRendezvous),
                _ => {}
            }
            packet.free(pool);
        });
        is_alerted
    }

    /// Counts an arriving packet as read where UCX has it, if it is the next to read. `Some` is as
    /// for [`release`](Self::release).
    #[inline]
    pub fn accept_in_place(&mut self, headers: &Headers, bytes: usize) -> Option<bool> {
        let is_plain = self.is_connected && self.is_fine() && self.inbox.is_empty();
        (is_plain && headers.kind() == Some(Kind::Protocol) && self.flow.receive_alone(headers))
            .then(|| self.flow.release(bytes))
    }

    /// Frees a packet that has been read, and says whether the sender should hear of its credit.
    #[inline]
    pub fn release(&mut self, pool: &mut Pool, packet: PacketBuf) -> bool {
        let bytes = packet.payload().len();
        packet.free(pool);
        self.flow.release(bytes)
    }
}
