//! Makes a [`Link`] of a user's transport, which the endpoint does not trust.
//!
//! It has only the default methods of `Link`, so it never gives the endpoint a pointer. A
//! panic, or an answer that breaks the contract, fails the transport for good: it may have lost or
//! repeated a packet, so no later one can be trusted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::{
    CHUNK_MULTIPLE, Doorbell, Event, Header, Link, MIN_PACKET_BYTES, Packet, PeerId, Sent,
    Transport,
};
use ucc_base::{Error, ErrorKind, Result, unwind};

/// The header of a failed transport's last packet, whose payload is the cause. The protocol has no
/// packet of this kind.
const FAILED: Header = [u64::MAX; size_of::<Header>() / size_of::<u64>()];

pub(super) struct UserLink {
    name: &'static str,
    /// `None` after a second panic.
    inner: Option<Box<dyn Transport>>,
    address: Vec<u8>,
    doorbell: Option<Arc<dyn Doorbell>>,
    failure: Option<Error>,
    /// The connected peers.
    peers: FxHashSet<PeerId>,
    /// The peers that have yet to be sent [`FAILED`].
    untold: Vec<PeerId>,
    /// The peers whose loss has been reported, or will be by the next `progress`.
    lost: FxHashSet<PeerId>,
    events: Vec<Event>,
}

impl UserLink {
    pub fn open(
        name: &'static str,
        open: impl FnOnce() -> Result<Box<dyn Transport>>,
    ) -> Result<Self> {
        let inner = Some(catch(name, open)??);
        let (address, doorbell, failure, peers, untold, lost, events) = Default::default();
        let mut transport =
            Self { name, inner, address, doorbell, failure, peers, untold, lost, events };
        transport.address = transport.call(|inner| inner.address())?;
        let doorbell = transport.call(|inner| inner.doorbell())?;
        transport.doorbell = doorbell.map(|inner| {
            Arc::new(UserDoorbell { name, inner: Some(inner), has_panicked: false.into() }) as _
        });
        Ok(transport)
    }

    /// Calls the transport, unless it has failed.
    fn call<T>(&mut self, method: impl FnOnce(&mut dyn Transport) -> T) -> Result<T> {
        let answer = match (&self.failure, self.inner.as_deref_mut()) {
            (None, Some(inner)) => catch(self.name, || method(inner)),
            (failure, _) => Err(failure.clone().expect("only a failed transport is dropped")),
        };
        answer.map_err(|error| self.fail(error))
    }

    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        if self.failure.is_none() {
            self.failure = Some(error.clone());
            self.untold = self.peers.iter().copied().collect();
        }
        self.tell_peers();
        error
    }

    /// Tries to tell the peers of the failure, since they may have no other way to notice it.
    fn tell_peers(&mut self) {
        let (Some(failure), Some(inner)) = (&self.failure, self.inner.as_deref_mut()) else {
            return;
        };
        let cause = failure.to_string();
        let cause = &cause.as_bytes()[..cause.len().min(MIN_PACKET_BYTES)];
        let told = catch(self.name, || {
            self.untold.retain(|&peer| {
                let sent = inner.send(peer, &FAILED, cause, 0);
                inner.alert(peer);
                matches!(sent, Ok(Sent::NoRoom))
            });
            inner.progress(&mut Vec::new());
        });
        if told.is_err() {
            drop_caught(self.name, self.inner.take());
        }
    }
}

impl Transport for UserLink {
    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn connect(&mut self, peer: PeerId, address: &[u8]) -> Result<()> {
        self.call(|inner| inner.connect(peer, address))??;
        self.peers.insert(peer);
        Ok(())
    }

    fn send(
        &mut self,
        peer: PeerId,
        header: &Header,
        payload: &[u8],
        version: u64,
    ) -> Result<Sent> {
        let sent = self.call(|inner| inner.send(peer, header, payload, version))??;
        let (Sent::Taken(taken) | Sent::Queued(taken)) = sent else { return Ok(sent) };
        let (name, given) = (self.name, payload.len());
        let is_chunk = taken >= MIN_PACKET_BYTES && taken.is_multiple_of(CHUNK_MULTIPLE);
        if taken == given || taken < given && is_chunk {
            return Ok(sent);
        }
        let problem = format!(
            "the transport {name} took {taken} of {given} bytes: it must take all, or a multiple \
             of {CHUNK_MULTIPLE} from {MIN_PACKET_BYTES} on"
        );
        Err(self.fail(Error::new(ErrorKind::Transport, problem)))
    }

    fn receive(&mut self, peer: PeerId) -> Option<Packet<'_>> {
        // Field by field, since the packet keeps `inner` borrowed. `progress` tells the peers.
        let error = match (&self.failure, self.inner.as_deref_mut()) {
            (None, Some(inner)) => match catch(self.name, || inner.receive(peer)) {
                // It is never released, so every later receive fails too.
                Ok(Some(packet)) if *packet.header == FAILED => {
                    Error::new(ErrorKind::Transport, String::from_utf8_lossy(packet.payload))
                }
                // The hidden field names instructions that this processor may lack.
                Ok(packet) => return packet.map(|it| Packet::new(it.header, it.payload)),
                Err(error) => {
                    self.untold = self.peers.iter().copied().collect();
                    self.failure.insert(error).clone()
                }
            },
            (failure, _) => failure.clone()?,
        };
        if self.lost.insert(peer) {
            self.events.push(Event::Lost(peer, error));
        }
        None
    }

    fn release(&mut self, peer: PeerId) {
        // The packet was sound. A failure shows in the next call.
        let _ = self.call(|inner| inner.release(peer));
    }

    fn progress(&mut self, events: &mut Vec<Event>) -> bool {
        let mut noticed = Vec::new();
        let moved = self.call(|inner| inner.progress(&mut noticed)).unwrap_or(false);
        events.extend(noticed.into_iter().filter(|event| {
            let (Event::Alerted(peer) | Event::Lost(peer, _)) = event;
            self.peers.contains(peer)
        }));
        events.append(&mut self.events);
        moved
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        self.call(|inner| inner.is_flushed(peer)).unwrap_or(false)
    }

    fn alert(&mut self, peer: PeerId) {
        let _ = self.call(|inner| inner.alert(peer));
    }

    fn check(&mut self, peer: PeerId) -> Result<()> {
        self.call(|inner| inner.check(peer))?
    }

    fn doorbell(&self) -> Option<Arc<dyn Doorbell>> {
        self.doorbell.clone()
    }
}

// SAFETY: `send` checks the counts. The endpoint follows no key that comes over this link, and
// `Endpoint::is_trusted` tells its caller to follow no descriptor.
unsafe impl Link for UserLink {}

impl Drop for UserLink {
    fn drop(&mut self) {
        self.tell_peers();
        drop_caught(self.name, self.inner.take());
    }
}

/// A doorbell carries no data, so the transport goes on if it panics.
struct UserDoorbell {
    name: &'static str,
    inner: Option<Arc<dyn Doorbell>>,
    has_panicked: AtomicBool,
}

impl Doorbell for UserDoorbell {
    fn sleep(&self, timeout: Duration) {
        if let Some(Err(error)) =
            self.inner.as_ref().map(|it| catch(self.name, || it.sleep(timeout)))
        {
            self.has_panicked.store(true, Relaxed);
            ucc_base::logging::emit!(Error, "{error}");
        }
    }

    fn is_broken(&self) -> bool {
        self.has_panicked.load(Relaxed)
    }
}

impl Drop for UserDoorbell {
    fn drop(&mut self) {
        drop_caught(self.name, self.inner.take());
    }
}

fn drop_caught<T>(name: &str, value: T) {
    if let Err(error) = catch(name, || drop(value)) {
        ucc_base::logging::defer!(Error, "{error}");
    }
}

fn catch<T>(name: &str, code: impl FnOnce() -> T) -> Result<T> {
    unwind::catch(ErrorKind::Transport, format_args!("the transport {name}"), code)
}
