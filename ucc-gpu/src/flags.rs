//! Flags: 32-bit words of host memory that the ranks of a node share, and that streams write and
//! wait on. They are cut from memory files, which peers open through `/proc`.

use std::collections::VecDeque;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use rustc_hash::FxHashMap;
use ucc_base::lock::{DRIVER, LEAF, Mutex};
use ucc_base::memfd::{self, Mapping};
use ucc_base::{Error, ErrorKind, Result, logging};

use crate::hal::{Device, DeviceId, Region};

pub const FLAG_BYTES: usize = size_of::<u32>();
const SEGMENT_FLAGS: usize = 64 << 10;
/// A cache line, so that no two blocks share one.
const SMALLEST_BLOCK: usize = 16;
/// Freed blocks of a size are reused only once they have this many flags together. So the stream of
/// a peer that wrongly starts a call again waits on flags that nothing else uses.
const QUARANTINE_FLAGS: usize = 16 << 10;

/// A block's header: its lease number once that is revoked, and the counts of its [`Reader`]s and
/// its [`Hold`]s.
const REVOKED: usize = 0;
const READERS: usize = 1;
const HOLDS: usize = 2;
const HEADER: usize = 3;

/// Tells a peer where a block of [`Flags`] is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct FlagsHandle {
    token: u64,
    pid: u32,
    fd: u32,
    first: u32,
    count: u32,
    lease: u64,
}

struct Segment {
    /// Dropped before the mapping.
    registrations: Mutex<Vec<(DeviceId, Region)>, DRIVER>,
    mapping: Mapping,
    /// Where peers find it. It names no block.
    handle: FlagsHandle,
    /// Kept open by the owner, for peers to find.
    _file: Option<File>,
    /// Whether its owner has closed it, or died.
    is_orphaned: AtomicBool,
}

impl Segment {
    fn create(flags: usize) -> io::Result<Self> {
        let token = ucc_base::host::unique_token();
        let file = memfd::create(&label(token), flags * FLAG_BYTES)?;
        memfd::allocate(&file)?;
        let (pid, fd) = (std::process::id(), file.as_raw_fd() as u32);
        let handle = FlagsHandle { token, pid, fd, ..FlagsHandle::default() };
        Ok(Self::new(Mapping::new(&file)?, handle, Some(file)))
    }

    fn open(handle: &FlagsHandle) -> io::Result<Self> {
        Ok(Self::new(Mapping::new(&open_file(handle)?)?, *handle, None))
    }

    fn new(mapping: Mapping, handle: FlagsHandle, _file: Option<File>) -> Self {
        let (registrations, is_orphaned) = Default::default();
        Self { registrations, mapping, handle, _file, is_orphaned }
    }

    fn word(&self, index: usize) -> &AtomicU32 {
        assert!(index < self.len());
        // SAFETY: the word is within the mapping, which is only ever accessed atomically.
        unsafe { AtomicU32::from_ptr(self.mapping.base().cast::<u32>().add(index)) }
    }

    /// Counts the leases that have been revoked in it. The first block's place is kept for this.
    fn revocations(&self) -> &AtomicU32 {
        self.word(0)
    }

    fn len(&self) -> usize {
        self.mapping.bytes() / FLAG_BYTES
    }
}

fn open_file(&FlagsHandle { token, pid, fd, .. }: &FlagsHandle) -> io::Result<File> {
    memfd::open_or_ask(pid, fd, &label(token))
}

fn label(token: u64) -> CString {
    CString::new(format!("ucc-flags-{token:016x}")).expect("it has no zero byte")
}

/// A block of flags, as its owner or a peer sees it.
///
/// It is also a lease on some of its owner's memory. The owner revokes the lease when peers may no
/// longer read that memory, and keeps the memory valid until the lease has no [`Reader`].
#[derive(Clone)]
pub struct Flags {
    segment: Arc<Segment>,
    handle: FlagsHandle,
}

impl Flags {
    pub fn handle(&self) -> FlagsHandle {
        self.handle
    }

    pub fn len(&self) -> usize {
        self.handle.count as usize - HEADER
    }

    pub fn get(&self, index: usize) -> &AtomicU32 {
        self.at(HEADER + index)
    }

    fn at(&self, index: usize) -> &AtomicU32 {
        assert!(index < self.handle.count as usize);
        self.segment.word(self.handle.first as usize + index)
    }

    /// A device's address of flag 0. The first call for a segment and a device registers it.
    pub fn address_on(&self, id: DeviceId, device: &dyn Device) -> Result<usize> {
        let Segment { mapping, registrations, .. } = &*self.segment;
        let mut registrations = registrations.lock();
        let index = registrations.iter().position(|entry| entry.0 == id);
        if index.is_none() {
            // SAFETY: the segment drops its registrations before its mapping.
            let region = unsafe { device.register(mapping.base() as usize, mapping.bytes()) }?;
            registrations.push((id, region));
        }
        let region = &registrations[index.unwrap_or(registrations.len() - 1)].1;
        Ok(region.address + (self.handle.first as usize + HEADER) * FLAG_BYTES)
    }

    pub fn revoke(&self) {
        let lease = self.handle.lease as u32;
        if self.at(REVOKED).swap(lease, SeqCst) != lease {
            self.segment.revocations().fetch_add(1, SeqCst);
        }
    }

    pub fn is_revoked(&self) -> bool {
        self.at(REVOKED).load(SeqCst) == self.handle.lease as u32
    }

    /// Whether its owner has closed it, or died, and so will never revoke it.
    pub fn is_orphaned(&self) -> bool {
        self.segment.is_orphaned.load(SeqCst)
    }

    /// Counts a reader of the lease, unless it is revoked.
    pub fn add_reader(&self) -> Option<Reader> {
        // The reader and the owner both write before they look, so one of them sees the other.
        self.at(READERS).fetch_add(1, SeqCst);
        Some(Reader(self.clone())).filter(|_| !self.is_revoked())
    }

    pub fn has_readers(&self) -> bool {
        self.at(READERS).load(SeqCst) > 0
    }

    /// Counts out a reader whose process has ended.
    pub fn remove_reader(&self) {
        self.at(READERS).fetch_sub(1, SeqCst);
    }

    /// Its owner must not be able to free it meanwhile.
    pub fn hold(&self) -> Hold {
        self.at(HOLDS).fetch_add(1, SeqCst);
        Hold(self.clone())
    }

    fn is_held(&self) -> bool {
        self.at(HOLDS).load(SeqCst) > 0
    }
}

/// Keeps a block from being used again, while a stream may still look at it.
pub struct Hold(Flags);

impl Deref for Hold {
    type Target = Flags;

    fn deref(&self) -> &Flags {
        &self.0
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.at(HOLDS).fetch_sub(1, SeqCst);
    }
}

/// Keeps the owner of a lease from freeing its memory.
pub struct Reader(Flags);

impl Deref for Reader {
    type Target = Flags;

    fn deref(&self) -> &Flags {
        &self.0
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.remove_reader();
    }
}

/// A context's own segments, and those of its peers.
#[derive(Default)]
pub struct FlagPool(Mutex<Segments, LEAF>);

#[derive(Default)]
struct Segments {
    own: Vec<Arc<Segment>>,
    /// How many flags of the last one are taken.
    used: usize,
    /// By size, oldest first.
    freed: FxHashMap<usize, VecDeque<Flags>>,
    leases: u32,
    /// A segment that could not be opened is not tried again.
    opened: FxHashMap<u64, Option<Arc<Segment>>>,
}

impl FlagPool {
    /// Takes at least `count` flags. The first `count` are 0.
    pub fn take(&self, count: usize) -> Result<Flags> {
        let size = (HEADER + count).next_power_of_two().max(SMALLEST_BLOCK);
        let mut segments = self.0.lock();
        let freed = segments.freed.get_mut(&size).filter(|it| it.len() * size > QUARANTINE_FLAGS);
        let reused = freed.and_then(|freed| {
            // One that is still held goes to the back.
            freed.rotate_left(1);
            freed.back().is_some_and(|oldest| !oldest.is_held()).then(|| freed.pop_back())?
        });
        let flags = reused.map_or_else(|| segments.cut(size), Ok);
        let mut flags = flags.map_err(|error| {
            Error::new(ErrorKind::NoResource, format!("no shared memory for GPU flags: {error}"))
        })?;
        segments.leases = segments.leases.checked_add(1).unwrap_or(1);
        flags.handle.lease = segments.leases.into();
        (0..count).for_each(|index| flags.get(index).store(0, SeqCst));
        Ok(flags)
    }

    /// Revoked flags are never used again, since a late peer may still read or write them.
    pub fn free(&self, flags: Flags) {
        if !flags.is_revoked() {
            self.recycle(flags);
        }
    }

    /// Frees flags that no peer will use again, even if they are revoked.
    pub fn recycle(&self, flags: Flags) {
        self.0.lock().freed.entry(flags.handle.count as usize).or_default().push_back(flags);
    }

    /// Changes whenever a peer revokes a lease.
    pub fn revocations(&self) -> u32 {
        let segments = self.0.lock();
        let counts = segments.opened.values().flatten().map(|it| it.revocations().load(SeqCst));
        counts.fold(0, u32::wrapping_add)
    }

    /// Finds out which peers are gone, and so will never revoke their leases.
    pub fn find_orphans(&self) {
        let opened = Vec::from_iter(self.0.lock().opened.values().flatten().cloned());
        for segment in opened.iter().filter(|segment| !segment.is_orphaned.load(SeqCst)) {
            let error = open_file(&segment.handle).err().map(|error| error.kind());
            let is_gone = matches!(error, Some(io::ErrorKind::NotFound | io::ErrorKind::Other));
            segment.is_orphaned.store(is_gone, SeqCst);
        }
    }

    /// Finds a peer's flags, if this process can.
    pub fn open(&self, handle: &FlagsHandle) -> Option<Flags> {
        let (first, count, pid) = (handle.first as usize, handle.count as usize, handle.pid);
        let warn = |error: &io::Error| {
            logging::defer!(
                Warn,
                "cannot share memory with process {pid}, so its GPU data is staged: {error}"
            );
        };
        if count < HEADER {
            return None;
        }
        let mut segments = self.0.lock();
        let open = || Segment::open(handle).inspect_err(warn).ok().map(Arc::new);
        let segment = segments.opened.entry(handle.token).or_insert_with(open).clone()?;
        (first + count <= segment.len()).then_some(Flags { segment, handle: *handle })
    }
}

impl Segments {
    fn cut(&mut self, size: usize) -> io::Result<Flags> {
        if self.own.last().is_none_or(|last| self.used + size > last.len()) {
            let flags = (SMALLEST_BLOCK + size).next_multiple_of(SEGMENT_FLAGS);
            self.own.push(Arc::new(Segment::create(flags)?));
            self.used = SMALLEST_BLOCK;
        }
        let segment = self.own[self.own.len() - 1].clone();
        let handle = FlagsHandle { first: self.used as u32, count: size as u32, ..segment.handle };
        self.used += size;
        Ok(Flags { segment, handle })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_sees_the_flags_and_only_this_lease_revoked() {
        let (owner, peer) = (FlagPool::default(), FlagPool::default());
        let first = owner.take(QUARANTINE_FLAGS).unwrap();
        let first_view = peer.open(&first.handle()).unwrap();
        first.get(2).store(7, SeqCst);
        assert_eq!(first_view.get(2).load(SeqCst), 7);

        owner.free(first);
        let second = owner.take(QUARANTINE_FLAGS).unwrap();
        assert_eq!((second.handle.first, second.get(2).load(SeqCst)), (first_view.handle.first, 0));
        second.revoke();
        assert!(peer.open(&second.handle()).unwrap().is_revoked());
        assert!(!first_view.is_revoked());

        owner.free(second);
        assert_ne!(place(&owner.take(QUARANTINE_FLAGS).unwrap()), place(&first_view));
        assert_eq!(peer.revocations(), 1);
    }

    fn place(flags: &Flags) -> (u64, u32) {
        (flags.handle.token, flags.handle.first)
    }

    #[test]
    fn flags_that_a_peer_holds_are_not_used_again_until_it_lets_go() {
        let (owner, peer) = (FlagPool::default(), FlagPool::default());
        let flags = owner.take(QUARANTINE_FLAGS).unwrap();
        let (first, hold) = (place(&flags), peer.open(&flags.handle()).unwrap().hold());
        owner.free(flags);
        assert_ne!(place(&owner.take(QUARANTINE_FLAGS).unwrap()), first);
        drop(hold);
        assert_eq!(place(&owner.take(QUARANTINE_FLAGS).unwrap()), first);
    }

    #[test]
    fn a_revoked_lease_keeps_its_readers_and_takes_no_new_one() {
        let lease = FlagPool::default().take(0).unwrap();
        let reader = lease.add_reader().unwrap();
        lease.revoke();
        assert!(lease.add_reader().is_none() && lease.has_readers() && reader.is_revoked());
        drop(reader);
        assert!(!lease.has_readers());
    }

    #[test]
    fn a_wrong_handle_opens_nothing() {
        let (owner, peer) = (FlagPool::default(), FlagPool::default());
        let handle = owner.take(1).unwrap().handle();
        assert!(peer.open(&FlagsHandle { token: !handle.token, ..handle }).is_none());
        assert!(peer.open(&FlagsHandle { first: SEGMENT_FLAGS as u32, ..handle }).is_none());
        assert!(peer.open(&FlagsHandle { count: 0, ..handle }).is_none());
    }
}
