//! The calls of one stream, or of one capture. They cannot overlap, so they share their scratch and
//! staging memory, however far the host is ahead.
//!
//! A stream orders its calls by itself. This adds the order in the two other cases. A request may
//! move on to another stream, and a capture may fork. CUDA cannot see what flags order, so it could
//! run forked calls in one order here and another at a peer, where both would wait for ever.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, MutexGuard, PoisonError, Weak};

use ucc_base::lock::{LEAF, Mutex};

use super::counters::Awaited;
use crate::device::DeviceContext;
use crate::flags::Hold;
use crate::hal::{Marker, StreamInfo};
use crate::pool::SequenceId;

/// The end of a sequence's latest call.
pub enum End {
    /// `ended` is met for `run` once the stream with this identity is through it.
    OnStream {
        stream: u64,
        ended: Awaited,
        run: u32,
        flags: Hold,
    },
    InCapture(Box<dyn Marker>),
}

pub struct Sequence {
    pub id: SequenceId,
    /// Held while a call is enqueued, so that two threads do not interleave theirs. That includes
    /// making progress, so it comes before all ranked locks.
    end: std::sync::Mutex<Option<End>>,
}

#[derive(PartialEq)]
struct Key {
    is_capture: bool,
    identity: u64,
    owner: usize,
}

impl Sequence {
    pub fn of(device: &Arc<DeviceContext>, stream: &StreamInfo) -> Arc<Self> {
        static ALL: Mutex<Vec<(Key, Weak<Sequence>)>, LEAF> = Mutex::new(Vec::new());
        static MADE: AtomicU64 = AtomicU64::new(0);
        // Ranks that are threads do interleave their calls if they share a stream, so each has its
        // own. A capture orders the calls of all contexts.
        let owner = if stream.capturing { device.id.0 } else { Arc::as_ptr(device).addr() };
        let key = Key { is_capture: stream.capturing, identity: stream.identity, owner };
        let mut all = ALL.lock();
        if let Some(known) = all.iter().filter(|it| it.0 == key).find_map(|it| it.1.upgrade()) {
            return known;
        }
        let new = Arc::new(Self { id: SequenceId(MADE.fetch_add(1, SeqCst)), end: None.into() });
        all.retain(|it| it.1.strong_count() > 0);
        all.push((key, Arc::downgrade(&new)));
        new
    }

    pub fn lock(&self) -> MutexGuard<'_, Option<End>> {
        self.end.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
