//! Receives whose bytes the link brings in by itself, a piece at a time: [`Access::Get`].
//!
//! A piece goes straight to its place, unless it is to be reduced. If one fails, the rest of the
//! message comes as packets, so an error here is never the call's.

use std::collections::VecDeque;
use std::task::{Poll, ready};

use crate::endpoint::wire::Head;
use crate::endpoint::{BufferPool, Channel, Completion, Endpoint, Sink, Token};
use crate::transport::{Access, Caller, MemoryRange, PeerId, Pieces, RemoteKey};

/// Pieces in flight at once, so that one travels while another is reduced.
const DEPTH: usize = 2;
/// The most gets that one poll looks at. They take turns.
const GETS_PER_POLL: usize = 64;

struct Get {
    peer: PeerId,
    rts: Head,
    key: RemoteKey,
    pieces: Pieces,
    started: usize,
    finished: usize,
    to: Destination,
}

enum Destination {
    Host(*mut u8),
    Device(*mut u8),
    /// The buffer's capacity holds the pieces until they are reduced.
    Bounce(Vec<u8>, Sink),
}

impl Get {
    fn involves_device(&self) -> bool {
        matches!(self.to, Destination::Device(_)) || self.pieces.are_on_device
    }

    fn place_of(&mut self, piece: usize) -> *mut u8 {
        let (base, slot) = match &mut self.to {
            Destination::Host(to) | Destination::Device(to) => (*to, piece),
            Destination::Bounce(buffer, _) => (buffer.as_mut_ptr(), piece % DEPTH),
        };
        base.wrapping_add(slot * self.pieces.bytes)
    }
}

/// The gets in flight. Their receives stay among the posted ones.
#[derive(Default)]
pub struct Gets {
    running: VecDeque<Get>,
    bounce_buffers: BufferPool<2>,
}

impl Endpoint {
    /// Moves the gets on, and says whether any did move.
    #[inline]
    pub(crate) fn poll_gets(&mut self, caller: Caller) -> bool {
        let mut moved = false;
        for _ in 0..self.shared.gets.running.len().min(GETS_PER_POLL) {
            let Some(get) = self.shared.gets.running.pop_front() else { break };
            moved |= self.channel(get.peer).advance_get(get, caller);
        }
        moved
    }

    /// Makes the gets that involve device memory see that it is paused.
    pub(crate) fn stop_device_gets(&mut self) {
        for get in std::mem::take(&mut self.shared.gets.running) {
            match get.involves_device() {
                true => _ = self.channel(get.peer).advance_get(get, Caller::Program),
                false => self.shared.gets.running.push_back(get),
            }
        }
    }

    /// Whether [`get_to_device`](Self::get_to_device) may take the message that a probe has matched.
    pub fn can_get_to_device(&mut self, from: PeerId, token: Token) -> bool {
        self.descriptor(from, token).len() == size_of::<RemoteKey>()
            && self.channel(from).link.transport.reaches_devices()
    }

    /// Receives a probed message into device memory. If that fails, the token completes as
    /// `Matched` once more, with an empty descriptor. The link may call the driver.
    ///
    /// # Safety
    /// `to` is valid for the message's bytes until then, or until the team is cancelled.
    pub unsafe fn get_to_device(&mut self, from: PeerId, to: *mut u8, token: Token) {
        let mut channel = self.channel(from);
        let Some(index) = channel.peer.posted.find_probed(token) else { return };
        let recv = &mut channel.peer.posted[index];
        // It is gone if the sender has recalled the message since `can_get_to_device`.
        let key = bytemuck::try_pod_read_unaligned(&recv.kept).ok().filter(|_| recv.keeps_rts);
        recv.kept.truncate(if recv.keeps_rts { 0 } else { usize::MAX });
        match key.map(|key| (key, channel.link.transport.access(from, &key, recv.bytes))) {
            Some((key, Access::Get(pieces))) => {
                let rts = recv.rts();
                channel.start_get(rts, key, pieces, Destination::Device(to), Caller::Program);
            }
            _ => channel.shared.completions.push((token, Completion::Matched)),
        }
    }
}

impl Channel<'_> {
    /// Starts to get the message whose RTS matched this posted receive.
    pub(super) fn get_to_host(&mut self, index: usize, rts: &Head, key: RemoteKey, pieces: Pieces) {
        let recv = &self.peer.posted[index];
        let to = match recv.sink.expect("only a receive with a sink is answered") {
            Sink::Copy { to, .. } => Destination::Host(to),
            sink => {
                let mut buffer = self.shared.gets.bounce_buffers.take(&[]);
                if buffer.try_reserve_exact(recv.bytes.min(DEPTH * pieces.bytes)).is_err() {
                    return self.send_cts(rts, 0);
                }
                Destination::Bounce(buffer, sink)
            }
        };
        // Any thread may read an RTS.
        self.start_get(*rts, key, pieces, to, Caller::Proxy);
    }

    fn start_get(
        &mut self,
        rts: Head,
        key: RemoteKey,
        pieces: Pieces,
        to: Destination,
        by: Caller,
    ) {
        self.advance_get(Get { peer: self.id, rts, key, pieces, started: 0, finished: 0, to }, by);
    }

    pub fn cancel_gets(&mut self, team: u64) {
        self.shared.gets.running.retain(|get| {
            let is_hit = (get.peer, get.rts.team()) == (self.id, team);
            if is_hit {
                self.link.transport.cancel_get(self.id, &get.key);
            }
            !is_hit
        });
    }

    /// Keeps the get unless it has ended, and says whether it moved.
    #[inline(never)]
    fn advance_get(&mut self, mut get: Get, caller: Caller) -> bool {
        let finished_before = get.finished;
        if self.run_get(&mut get, caller).is_pending() {
            let moved = get.finished > finished_before;
            self.shared.gets.running.push_back(get);
            return moved;
        }
        if let Destination::Bounce(buffer, _) = get.to {
            self.shared.gets.bounce_buffers.give(buffer);
        }
        true
    }

    /// Every way out has seen the started pieces end, or cancels them.
    fn run_get(&mut self, get: &mut Get, caller: Caller) -> Poll<()> {
        let (transport, key) = (&mut self.link.transport, get.key);
        let to_device = matches!(get.to, Destination::Device(_));
        let is_paused = get.involves_device() && self.shared.device_pause.is_held();
        if caller == Caller::Proxy && get.involves_device() && !is_paused {
            return Poll::Pending;
        }
        let Some(index) = self.peer.posted.find_matched(&get.rts) else {
            transport.cancel_get(self.id, &key);
            return Poll::Ready(());
        };
        let recv = &mut self.peer.posted[index];
        let (bytes, step) = (recv.bytes, get.pieces.bytes);
        let (count, length_of) = (bytes.div_ceil(step), |piece| step.min(bytes - piece * step));
        while get.finished < count {
            for piece in (get.started..count.min(get.finished + DEPTH)).filter(|_| !is_paused) {
                let (address, bytes) = (get.place_of(piece), length_of(piece));
                let to = MemoryRange { address, bytes, is_on_device: to_device };
                // SAFETY: a bounce buffer is reserved, and the poster vouches for other places.
                unsafe { transport.start_get(self.id, &key, piece, to) };
                get.started += 1;
            }
            let (piece, place) = (get.finished, get.place_of(get.finished));
            if is_paused || !ready!(transport.poll_get(self.id, &key, piece, caller)) {
                transport.cancel_get(self.id, &key);
                match to_device {
                    true => self.shared.completions.push((recv.token, Completion::Matched)),
                    false => self.send_cts(&get.rts, piece * step),
                }
                return Poll::Ready(());
            }
            get.finished += 1;
            if let Destination::Host(_) = get.to {
                recv.received += length_of(piece);
            } else if let Destination::Bounce(_, sink) = get.to {
                // SAFETY: the link has filled this part of the buffer.
                let data = unsafe { std::slice::from_raw_parts(place, length_of(piece)) };
                if let Err(error) = recv.take(sink, data, None) {
                    transport.cancel_get(self.id, &key);
                    self.peer.fail_recv(self.id, index, error, self.shared);
                    return Poll::Ready(());
                }
            }
        }
        self.send_fin(index, &get.rts);
        Poll::Ready(())
    }
}
