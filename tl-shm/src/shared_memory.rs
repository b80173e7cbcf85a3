//! Buffers that peers map, so that a collective reads them with no system call and no staging.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::RwLock;
use rustix::fs::{FallocateFlags, fallocate};
use ucc_base::memfd::{self, Mapping};
use ucc_base::{Error, ErrorKind, Result};

/// The most buffers of one peer that stay mapped.
const IMPORTS_PER_PEER: usize = 64;

/// This process's buffers by address, with their lengths. Offsets here are 0.
static BUFFERS: RwLock<BTreeMap<usize, (usize, Location)>> = RwLock::new(BTreeMap::new());
/// Their number, so that a program without any takes no lock.
static BUFFER_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Where a peer finds a range of one of this process's buffers.
#[derive(Clone, Copy)]
pub(crate) struct Location {
    /// Tells the file from a later one with the same descriptor. It is never 0.
    pub inode: u64,
    pub fd: u32,
    pub offset: usize,
}

/// Zeroed, page-aligned memory that the other ranks of the node read directly in a collective.
///
/// Each holds a file descriptor. A forked child shares it with its parent.
pub struct SharedMemory {
    mapping: Mapping,
    file: File,
    process: u32,
}

impl SharedMemory {
    /// Allocates at least `bytes`.
    pub fn new(bytes: usize) -> Result<Self> {
        Self::create(bytes.max(1)).map_err(|error| {
            Error::new(
                ErrorKind::NoResource,
                format!("cannot allocate {bytes} bytes of shared memory: {error}"),
            )
        })
    }

    fn create(bytes: usize) -> io::Result<Self> {
        // SAFETY: plain queries.
        let installed =
            unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) };
        // The kernel would grant it, and kill the process as it is filled.
        if bytes > installed as usize {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let file = memfd::create(c"ucc-buffer", bytes)?;
        let mapping = Mapping::new(&file)?;
        let location =
            Location { inode: file.metadata()?.ino(), fd: file.as_raw_fd() as u32, offset: 0 };
        BUFFERS.write().insert(mapping.base().addr(), (bytes, location));
        BUFFER_COUNT.fetch_add(1, Relaxed);
        Ok(Self { mapping, file, process: std::process::id() })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.base()
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        BUFFERS.write().remove(&self.mapping.base().addr());
        BUFFER_COUNT.fetch_sub(1, Relaxed);
        if self.process == std::process::id() {
            let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // This frees the pages although peers still map the file.
            let _ = fallocate(&self.file, mode, 0, self.mapping.bytes() as u64);
        }
    }
}

/// Where a range is, if it lies wholly in one [`SharedMemory`].
#[inline]
pub(crate) fn locate(data: *const u8, bytes: usize) -> Option<Location> {
    if BUFFER_COUNT.load(Relaxed) == 0 {
        return None;
    }
    let buffers = BUFFERS.read();
    let (&base, &(length, location)) = buffers.range(..=data.addr()).next_back()?;
    let offset = data.addr() - base;
    (offset.checked_add(bytes)? <= length).then_some(Location { offset, ..location })
}

/// One peer's buffers that are mapped here, the most recently used last.
#[derive(Default)]
pub(crate) struct Imports(Vec<(u64, Mapping)>);

impl Imports {
    /// The local address of a peer's range, or `None` if it cannot be mapped or is out of bounds.
    pub fn map(&mut self, pid: u32, location: Location, bytes: usize) -> Option<*const u8> {
        match self.0.iter().rposition(|(inode, _)| *inode == location.inode) {
            Some(index) => self.0[index..].rotate_left(1),
            None => {
                let file = memfd::open_or_ask(pid, location.fd, c"ucc-buffer").ok()?;
                file.metadata().ok().filter(|metadata| metadata.ino() == location.inode)?;
                if self.0.len() == IMPORTS_PER_PEER {
                    self.0.remove(0);
                }
                self.0.push((location.inode, Mapping::new(&file).ok()?));
            }
        }
        let (_, mapping) = self.0.last()?;
        let is_inside = location.offset.checked_add(bytes)? <= mapping.bytes();
        is_inside.then(|| mapping.base().wrapping_add(location.offset).cast_const())
    }
}
