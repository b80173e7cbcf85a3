//! Flags: 32-bit words of host memory that the ranks of a node share, and that streams write and
//! wait on. They are cut from memory files, which peers open through `/proc`.

use std::collections::VecDeque;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use rustc_hash::FxHashMap;
use ucc_base::lock::{DRIVER, LEAF, Mutex};
use ucc_base::memfd::{self, Mapping};
use ucc_base::{Error, ErrorKind, Result, logging};

use crate::hal::{Device, DeviceId, MappingRef, Region};

pub const FLAG_BYTES: usize = size_of::<u32>();
const SEGMENT_FLAGS: usize = 64 << 10;
/// A cache line, so that no two blocks share one.
const SMALLEST_BLOCK: usize = 16;
/// Freed blocks of a size are reused only once they have this many flags together. So the stream of
/// a peer that wrongly starts a call again waits on flags that nothing else uses.
const QUARANTINE_FLAGS: usize = 16 << 10;

/// A block's header: its lease number once that is revoked, and the count of its [`Reader`]s.
const REVOKED: usize = 0;
const READERS: usize = 1;
const HEADER: usize = 2;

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
    token: u64,
    /// Kept open by the owner, for peers to find.
    file: Option<File>,
}

impl Segment {
    fn create(flags: usize) -> io::Result<Self> {
        let token = ucc_base::host::unique_token();
        let file = memfd::create(&label(token), flags * FLAG_BYTES)?;
        memfd::allocate(&file)?;
        let mapping = Mapping::new(&file)?;
        Ok(Self { registrations: Mutex::default(), mapping, token, file: Some(file) })
    }

    fn open(&FlagsHandle { token, pid, fd, .. }: &FlagsHandle) -> io::Result<Self> {
        let mapping = Mapping::new(&memfd::open(pid, fd, &label(token))?)?;
        Ok(Self { registrations: Mutex::default(), mapping, token, file: None })
    }

    fn len(&self) -> usize {
        self.mapping.bytes() / FLAG_BYTES
    }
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
        let first = self.segment.mapping.base().cast::<u32>();
        // SAFETY: the block is within the segment, which is only ever accessed atomically.
        unsafe { AtomicU32::from_ptr(first.add(self.handle.first as usize + index)) }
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
        self.at(REVOKED).store(self.handle.lease as u32, SeqCst);
    }

    pub fn is_revoked(&self) -> bool {
        self.at(REVOKED).load(SeqCst) == self.handle.lease as u32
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
}

/// Keeps the owner of a lease from freeing its memory.
pub struct Reader(Flags);

impl MappingRef for Reader {
    fn is_evicted(&self) -> bool {
        self.0.is_revoked()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.at(READERS).fetch_sub(1, SeqCst);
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
        let flags = freed.and_then(VecDeque::pop_front).map_or_else(|| segments.cut(size), Ok);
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
            self.0.lock().freed.entry(flags.handle.count as usize).or_default().push_back(flags);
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
            self.own.push(Arc::new(Segment::create(size.max(SEGMENT_FLAGS))?));
            self.used = 0;
        }
        let segment = self.own[self.own.len() - 1].clone();
        let handle = FlagsHandle {
            token: segment.token,
            pid: std::process::id(),
            fd: segment.file.as_ref().map_or(0, |file| file.as_raw_fd() as u32),
            first: self.used as u32,
            count: size as u32,
            lease: 0,
        };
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
        assert_ne!(owner.take(QUARANTINE_FLAGS).unwrap().handle.first, first_view.handle.first);
    }

    #[test]
    fn a_revoked_lease_keeps_its_readers_and_takes_no_new_one() {
        let lease = FlagPool::default().take(0).unwrap();
        let reader = lease.add_reader().unwrap();
        lease.revoke();
        assert!(lease.add_reader().is_none() && lease.has_readers() && reader.is_evicted());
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
