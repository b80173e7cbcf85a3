//! Anonymous memory files and their mappings.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::ptr::NonNull;

/// A shared mapping of a whole file.
pub struct Mapping {
    base: NonNull<u8>,
    bytes: usize,
}

// SAFETY: it only owns the address range, and hands out raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// Makes a file of zeros that has no name, and takes memory only where it is touched.
pub fn create_file(label: &CStr, bytes: usize) -> io::Result<File> {
    if bytes as u64 > ucc_base::host::max_file_bytes() {
        return Err(io::Error::other(format!(
            "{bytes} bytes exceed the limit on file size (ulimit -f)"
        )));
    }
    // SAFETY: `label` is a C string.
    let fd =
        unsafe { libc::memfd_create(label.as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(bytes as u64)?;
    // SAFETY: plain calls on an open descriptor. A file that cannot shrink cannot raise SIGBUS.
    let failed = unsafe {
        libc::fchmod(fd, 0o600) < 0 || libc::fcntl(fd, libc::F_ADD_SEALS, libc::F_SEAL_SHRINK) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(file) }
}

/// Opens a memory file that another process has open. The kernel allows that to its user alone.
pub fn open_file_of(pid: u32, fd: u32) -> io::Result<File> {
    let path = format!("/proc/{pid}/fd/{fd}");
    // If the process or descriptor is by now another, opening it could have effects of its own.
    if !std::fs::read_link(&path)?.as_os_str().as_encoded_bytes().starts_with(b"/memfd:ucc-") {
        return Err(io::Error::other("it is not a memory file of this library"));
    }
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

impl Mapping {
    pub fn new(file: &File) -> io::Result<Self> {
        let bytes = file.metadata()?.len() as usize;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice.
        let base = unsafe {
            libc::mmap(std::ptr::null_mut(), bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        match NonNull::new(base.cast()) {
            Some(start) if base != libc::MAP_FAILED => Ok(Self { base: start, bytes }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    #[inline(always)]
    pub fn base(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Maps a range now. A first read would also map all its neighbours, which are other ranks'.
    #[cold]
    pub fn prefault(&self, offset: usize, bytes: usize) {
        const PAGE: usize = 4096;
        let start = offset / PAGE * PAGE;
        // SAFETY: the advice changes no contents, and an old kernel just refuses it.
        unsafe {
            libc::madvise(
                self.base().wrapping_add(start).cast(),
                offset + bytes - start,
                libc::MADV_POPULATE_WRITE,
            )
        };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and its users are gone.
        unsafe { libc::munmap(self.base().cast(), self.bytes) };
    }
}
