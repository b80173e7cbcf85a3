//! Device memory itself: one memory file per allocation, which other processes open through
//! `/proc`. An importer holds a shared lock on it, so the owner can tell when freed memory is still
//! kept alive, and the importer's death lets go of it.

use super::abi::unique_id;
use super::error::{Code, Result, ensure, invalid, valid};
use super::settings::SETTINGS;
use std::ffi::CString;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

/// What new memory holds, in its first `GARBAGE_BYTES`: CUDA does not promise zeros.
pub const GARBAGE: u8 = 0xcd;
pub const GARBAGE_BYTES: usize = 1 << 20;

/// Tells this process from all others.
pub static TOKEN: LazyLock<usize> = LazyLock::new(|| RandomState::new().hash_one(0) as usize);

/// What the memory file's name says.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Identity {
    pub process: usize,
    pub id: usize,
    pub device: usize,
    pub len: usize,
}

impl Identity {
    fn of(path: &str) -> Option<Self> {
        let link = fs::read_link(path).ok()?;
        let fields = link.to_str()?.strip_prefix("/memfd:fake-cuda ")?.split(' ');
        let fields: Vec<usize> = fields.map_while(|field| field.parse().ok()).collect();
        let [process, id, device, len] = fields.try_into().ok()?;
        Some(Self { process, id, device, len })
    }
}

pub struct Physical {
    pub identity: Identity,
    pub file: File,
    imported: bool,
}

/// This process's allocations. A freed one stays, with its file, while importers hold it.
static LEDGER: Mutex<Vec<(Identity, Option<File>)>> = Mutex::new(Vec::new());
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// The bytes in use on one device, or on all.
pub fn in_use(device: Option<usize>) -> usize {
    let mut ledger = LEDGER.lock().unwrap();
    ledger.retain(|(_, freed)| freed.as_ref().is_none_or(|file| file.try_lock().is_err()));
    let entries = ledger.iter().filter(|(entry, _)| device.is_none_or(|d| d == entry.device));
    entries.map(|(entry, _)| entry.len).sum()
}

pub fn peak() -> usize {
    PEAK.load(Relaxed)
}

impl Physical {
    pub fn create(device: usize, len: usize) -> Result<Arc<Self>> {
        let free = SETTINGS.memory.saturating_sub(in_use(Some(device)));
        ensure(len <= free, Code::OutOfMemory, "FAKE_CUDA_MEMORY_MIB is used up")?;
        let identity = Identity { process: *TOKEN, id: unique_id(), device, len };
        let name = format!("fake-cuda {} {} {device} {len}", identity.process, identity.id);
        let name = CString::new(name).unwrap();
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
        ensure(fd >= 0, Code::OutOfMemory, "memfd_create failed: too many open files?")?;
        // SAFETY: the descriptor is new and has no other owner.
        let file = unsafe { File::from_raw_fd(fd) };
        let garbage = vec![GARBAGE; len.min(GARBAGE_BYTES)];
        let filled = file.set_len(len as u64).and_then(|()| file.write_all_at(&garbage, 0));
        ensure(filled.is_ok(), Code::OutOfMemory, "the host is out of memory")?;
        LEDGER.lock().unwrap().push((identity, None));
        PEAK.fetch_max(in_use(None), Relaxed);
        Ok(Arc::new(Self { identity, file, imported: false }))
    }

    /// Opens descriptor `fd` of process `pid`.
    pub fn import(pid: u32, fd: i32) -> Result<Arc<Self>> {
        let gone = || invalid("the memory is freed, or its process has ended");
        let path = format!("/proc/{pid}/fd/{fd}");
        let identity = Identity::of(&path).ok_or_else(gone)?;
        let file = File::options().read(true).write(true).open(path).map_err(|_| gone())?;
        let same = Identity::of(&format!("/proc/self/fd/{}", file.as_raw_fd())) == Some(identity);
        valid(same && file.try_lock_shared().is_ok(), "the memory was freed just now")?;
        Ok(Arc::new(Self { identity, file, imported: true }))
    }

    /// Asked only of memory that is being freed, since it keeps further importers out.
    pub fn is_open_elsewhere(&self) -> bool {
        self.file.try_lock().is_err()
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        if self.imported {
            return;
        }
        let mut ledger = LEDGER.lock().unwrap();
        ledger.retain(|(entry, _)| *entry != self.identity);
        if self.is_open_elsewhere() {
            // Under a new descriptor number, so that old handles no longer open it.
            ledger.extend(self.file.try_clone().map(|file| (self.identity, Some(file))));
        }
    }
}
