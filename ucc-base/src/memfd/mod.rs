//! Anonymous memory files, which the processes of a node share.

mod passing;

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use memmap2::{Advice, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags};

pub use passing::{FileServer, FileSource, ServerKey};

/// Makes a file of zeros that takes memory only where it is touched. `label` starts with `ucc-`.
pub fn create(label: &CStr, bytes: usize) -> io::Result<File> {
    if bytes as u64 > crate::host::max_file_bytes() {
        let message = format!("{bytes} bytes exceed the limit on file size (ulimit -f)");
        return Err(io::Error::other(message));
    }
    let file =
        File::from(fs::memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(bytes as u64)?;
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    // A file that cannot shrink cannot raise SIGBUS in a peer.
    fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

/// Takes all of a file's pages now, so that a shortage is an error and not a later SIGBUS.
pub fn allocate(file: &File) -> io::Result<()> {
    Ok(fs::fallocate(file, FallocateFlags::empty(), 0, file.metadata()?.len())?)
}

/// Opens a memory file that another process of this user has open, if its label starts with `label`.
pub fn open(pid: u32, fd: u32, label: &CStr) -> io::Result<File> {
    open_path(&format!("/proc/{pid}/fd/{fd}"), label)
}

/// Where the kernel refuses [`open`], asks that process's [`FileServer`]. If the process has been
/// stopped, that takes seconds and fails.
pub fn open_or_ask(pid: u32, fd: u32, label: &CStr) -> io::Result<File> {
    open(pid, fd, label).or_else(|error| {
        let is_refusal = error.kind() == io::ErrorKind::PermissionDenied;
        let file = is_refusal.then(|| passing::ask(pid, fd)).flatten().unwrap_or(Err(error))?;
        open_path(&format!("/proc/self/fd/{}", file.as_raw_fd()), label)
    })
}

fn open_path(path: &str, label: &CStr) -> io::Result<File> {
    // The pid or descriptor may have been reused, and opening some other file can have side effects.
    let target = std::fs::read_link(path)?;
    let name = target.as_os_str().as_encoded_bytes().strip_prefix(b"/memfd:");
    if !name.is_some_and(|name| name.starts_with(label.to_bytes())) {
        return Err(io::Error::other("it is not a memory file of this library"));
    }
    Ok(fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// A shared, writable mapping of a whole file.
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Maps `file`, which may be closed afterwards.
    pub fn new(file: &File) -> io::Result<Self> {
        MmapRaw::map_raw(file).map(Self)
    }

    /// The address of the first byte.
    #[inline(always)]
    pub fn base(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// The file's length.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// Maps the pages of a range now. A first read would also map the pages around it.
    #[cold]
    pub fn prefault(&self, offset: usize, bytes: usize) {
        // An old kernel refuses the advice, which costs only speed.
        let _ = self.0.advise_range(Advice::PopulateWrite, offset, bytes);
    }
}
