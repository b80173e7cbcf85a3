//! Large messages where UCX would copy them anyway, as over TCP.
//!
//! The receiver asks for a piece when it has room. The sender answers with fragments, which need no
//! credit, and are copied to their place as they arrive. UCX never keeps a pointer to a user's
//! buffer, so either side stops a message by forgetting it.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::task::Poll;

use rustc_hash::FxHashMap;
use ucc_proto::transport::MemoryRange;

use crate::descriptor::{Descriptor, piece_of};

/// A piece, and how many of its bytes have moved.
struct Progress {
    piece: MemoryRange,
    done: usize,
}

/// A part of a piece, in the sender's buffer.
pub(crate) struct Fragment {
    pub tag: u64,
    pub offset: usize,
    pub bytes: *const [u8],
}

/// The pulls with one peer.
#[derive(Default)]
pub(crate) struct Pulls {
    /// The messages that it may ask for, by their first tags.
    exposed: FxHashMap<u64, MemoryRange>,
    /// The pieces that it has asked for, with their messages' first tags and their own.
    requested: VecDeque<(u64, u64, Progress)>,
    /// By tag.
    awaited: FxHashMap<u64, Progress>,
}

impl Pulls {
    /// # Safety
    /// The bytes are host memory, and stay as they are until [`unexpose`](Self::unexpose).
    pub unsafe fn expose(&mut self, descriptor: &Descriptor, from: MemoryRange) {
        self.exposed.insert(descriptor.first_tag, from);
    }

    pub fn unexpose(&mut self, descriptor: &Descriptor) {
        self.exposed.remove(&descriptor.first_tag);
        self.requested.retain(|(first_tag, ..)| *first_tag != descriptor.first_tag);
    }

    /// A message that is not exposed belongs to a failed team, whose abort ends the peer's wait.
    pub fn on_request(&mut self, descriptor: &Descriptor, number: usize) {
        let first_tag = descriptor.first_tag;
        if let Some(piece) = self.exposed.get(&first_tag).and_then(|it| piece_of(it, number)) {
            let progress = Progress { piece, done: 0 };
            self.requested.push_back((first_tag, descriptor.tag(number), progress));
        }
    }

    #[inline]
    pub fn has_requests(&self) -> bool {
        !self.requested.is_empty()
    }

    /// What to send next. Its bytes are readable until their message is unexposed.
    pub fn next_fragment(&mut self, most_bytes: usize) -> Option<Fragment> {
        let (_, tag, Progress { piece, done }) = self.requested.front_mut()?;
        let (tag, offset, length) = (*tag, *done, most_bytes.min(piece.bytes - *done));
        let bytes = std::ptr::slice_from_raw_parts(piece.address.wrapping_add(offset), length);
        *done += length;
        if *done == piece.bytes {
            self.requested.pop_front();
        }
        Some(Fragment { tag, offset, bytes })
    }

    /// # Safety
    /// `to` is host memory, writable until the piece is tested done or cancelled.
    pub unsafe fn await_piece(&mut self, tag: u64, to: MemoryRange) {
        self.awaited.insert(tag, Progress { piece: to, done: 0 });
    }

    pub fn on_fragment(&mut self, tag: u64, offset: usize, bytes: &[u8]) {
        if let Some(Progress { piece, done }) = self.awaited.get_mut(&tag)
            && offset.checked_add(bytes.len()).is_some_and(|end| end <= piece.bytes)
        {
            // SAFETY: the contract of `await_piece`, and the fragment ends within the piece.
            unsafe { piece.address.add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
            *done += bytes.len();
        }
    }

    /// Whether the piece has come. Once it has, it is forgotten.
    pub fn test(&mut self, tag: u64) -> Poll<bool> {
        let Entry::Occupied(entry) = self.awaited.entry(tag) else { return Poll::Ready(false) };
        if entry.get().done < entry.get().piece.bytes {
            return Poll::Pending;
        }
        entry.remove();
        Poll::Ready(true)
    }

    pub fn cancel(&mut self, descriptor: &Descriptor) {
        descriptor.tags().for_each(|tag| _ = self.awaited.remove(&tag));
    }
}
