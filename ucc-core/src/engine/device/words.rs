//! Words of host memory that the ranks of a node share, and that their streams signal through.
//!
//! A segment is a sealed memfd that peers open through `/proc`. So it has no name in any file
//! system, goes away with its last user, and is closed to other users.

use std::collections::VecDeque;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::device::{Device, DeviceId, Region};
use crate::{Error, ErrorKind, Result, logging};

const SEGMENT_WORDS: usize = 64 << 10;
/// A cache line, so that no two blocks share one.
const SMALLEST_BLOCK: usize = 16;

/// A block rests until this many words of its size are spare. So the stream of a peer that wrongly
/// starts a call once more waits on words that nothing else uses.
const RESTING_WORDS: usize = 16 << 10;

/// Tells a peer where a [`Words`] is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct WordsName {
    token: u64,
    pid: u32,
    fd: u32,
    first: u32,
    count: u32,
    lease: u64,
}

struct Segment {
    base: usize,
    words: usize,
    token: u64,
    /// Kept open by the owner, for peers to find.
    file: Option<File>,
    registrations: Mutex<Vec<(DeviceId, Region)>>,
}

impl Segment {
    fn create(words: usize) -> io::Result<Self> {
        let token = crate::host::unique_token();
        let name = CString::new(label(token))?;
        // SAFETY: the name is a C string.
        let fd = unsafe {
            libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING)
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(fd) };
        // Taking the pages now turns a shortage into an error, where it would be a SIGBUS.
        // SAFETY: neither call takes a pointer.
        if unsafe {
            libc::fallocate(fd, 0, 0, (words * 4) as libc::off_t) != 0
                || libc::fcntl(fd, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) != 0
        } {
            return Err(io::Error::last_os_error());
        }
        let mut segment = Self::map(&file, token)?;
        segment.file = Some(file);
        Ok(segment)
    }

    fn open(name: &WordsName) -> io::Result<Self> {
        let path = format!("/proc/{}/fd/{}", name.pid, name.fd);
        // In another pid namespace the path leads to some other file, which must not be opened.
        if !std::fs::read_link(&path)?.to_string_lossy().contains(&label(name.token)) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Self::map(&File::options().read(true).write(true).open(path)?, name.token)
    }

    fn map(file: &File, token: u64) -> io::Result<Self> {
        let words = file.metadata()?.len() as usize / 4;
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let base =
            unsafe { libc::mmap(std::ptr::null_mut(), words * 4, access, libc::MAP_SHARED, fd, 0) };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { base: base as usize, words, token, file: None, registrations: Mutex::default() })
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.registrations.get_mut().clear();
        // SAFETY: the mapping is ours, and no device has it any more.
        unsafe { libc::munmap(self.base as *mut _, self.words * 4) };
    }
}

fn label(token: u64) -> String {
    format!("ucc-flags-{token:016x}")
}

/// The words of one call, as its owner or a peer sees them.
///
/// A further word before them holds the call's lease number once its owner has given it up. A
/// reader looks there after reading the owner's buffers.
#[derive(Clone)]
pub(super) struct Words {
    segment: Arc<Segment>,
    name: WordsName,
}

impl Words {
    pub fn name(&self) -> WordsName {
        self.name
    }

    pub fn has(&self, index: usize) -> bool {
        index < self.name.count as usize - 1
    }

    fn header(&self) -> &AtomicU32 {
        self.at(0)
    }

    pub fn get(&self, index: usize) -> &AtomicU32 {
        self.at(index + 1)
    }

    fn at(&self, index: usize) -> &AtomicU32 {
        assert!(index < self.name.count as usize);
        let word = self.segment.base + (self.name.first as usize + index) * 4;
        // SAFETY: the block is within the segment, which is only ever accessed atomically.
        unsafe { AtomicU32::from_ptr(word as *mut u32) }
    }

    /// Where a device finds word 0. The first call for a segment and a device registers it.
    pub fn address_on(&self, id: DeviceId, device: &dyn Device) -> Result<usize> {
        let Segment { base, words, registrations, .. } = &*self.segment;
        let mut registrations = registrations.lock();
        let index = registrations.iter().position(|entry| entry.0 == id);
        if index.is_none() {
            // SAFETY: the segment drops its registrations before its mapping.
            registrations.push((id, unsafe { device.register(*base, words * 4) }?));
        }
        let region = &registrations[index.unwrap_or(registrations.len() - 1)].1;
        Ok(region.address + (self.name.first as usize + 1) * 4)
    }

    pub fn revoke(&self) {
        self.header().store(self.name.lease as u32, SeqCst);
    }

    pub fn is_revoked(&self) -> bool {
        self.header().load(SeqCst) == self.name.lease as u32
    }
}

/// A context's own segments, and those of its peers.
#[derive(Default)]
pub(super) struct WordStore {
    own: Vec<Arc<Segment>>,
    used: usize,
    /// By size, oldest first.
    spare: FxHashMap<usize, VecDeque<Words>>,
    leases: u32,
    /// A segment that could not be opened is not tried again.
    opened: FxHashMap<u64, Option<Arc<Segment>>>,
}

impl WordStore {
    /// Takes at least `count` words, with any values.
    pub fn take(&mut self, count: usize) -> Result<Words> {
        let size = (count + 1).next_power_of_two().max(SMALLEST_BLOCK);
        let rested = self.spare.get_mut(&size).filter(|spare| spare.len() * size > RESTING_WORDS);
        let mut words = match rested.and_then(VecDeque::pop_front) {
            Some(words) => words,
            None => self.carve(size).map_err(|error| {
                Error::new(
                    ErrorKind::NoResource,
                    format!("no shared memory for GPU flags: {error}"),
                )
            })?,
        };
        self.leases = self.leases.checked_add(1).unwrap_or(1);
        words.name.lease = self.leases.into();
        Ok(words)
    }

    fn carve(&mut self, size: usize) -> io::Result<Words> {
        if self.own.last().is_none_or(|last| self.used + size > last.words) {
            self.own.push(Arc::new(Segment::create(size.max(SEGMENT_WORDS))?));
            self.used = 0;
        }
        let segment = self.own[self.own.len() - 1].clone();
        let name = WordsName {
            token: segment.token,
            pid: std::process::id(),
            fd: segment.file.as_ref().map_or(0, |file| file.as_raw_fd() as u32),
            first: self.used as u32,
            count: size as u32,
            lease: 0,
        };
        self.used += size;
        Ok(Words { segment, name })
    }

    /// Revoked words are never used again, since a late peer may still read or write them.
    pub fn give_back(&mut self, words: Words) {
        if !words.is_revoked() {
            self.spare.entry(words.name.count as usize).or_default().push_back(words);
        }
    }

    /// Finds a peer's words, if this process can.
    pub fn open(&mut self, name: &WordsName) -> Option<Words> {
        let segment = self.opened.entry(name.token).or_insert_with(|| {
            let segment = Segment::open(name).inspect_err(|error| {
                logging::defer!(
                    Warn,
                    "cannot share memory with process {}, so its GPU data is staged: {error}",
                    name.pid
                );
            });
            segment.ok().map(Arc::new)
        });
        let end = name.first as usize + name.count as usize;
        let segment = segment.as_ref().filter(|segment| name.count > 0 && end <= segment.words)?;
        Some(Words { segment: segment.clone(), name: *name })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_sees_the_words_and_only_this_lease_revoked() {
        let (mut owner, mut peer) = (WordStore::default(), WordStore::default());
        let first = owner.take(RESTING_WORDS).unwrap();
        let first_view = peer.open(&first.name()).unwrap();
        first.get(2).store(7, SeqCst);
        assert_eq!(first_view.get(2).load(SeqCst), 7);

        owner.give_back(first);
        let second = owner.take(RESTING_WORDS).unwrap();
        assert_eq!(second.name.first, first_view.name.first);
        second.revoke();
        assert!(peer.open(&second.name()).unwrap().is_revoked());
        assert!(!first_view.is_revoked());

        owner.give_back(second);
        assert_ne!(owner.take(RESTING_WORDS).unwrap().name.first, first_view.name.first);
    }

    #[test]
    fn a_wrong_name_opens_nothing() {
        let mut owner = WordStore::default();
        let name = owner.take(1).unwrap().name();
        let mut peer = WordStore::default();
        assert!(peer.open(&WordsName { token: !name.token, ..name }).is_none());
        assert!(peer.open(&WordsName { first: SEGMENT_WORDS as u32, ..name }).is_none());
        assert!(peer.open(&WordsName { count: 0, ..name }).is_none());
    }
}
