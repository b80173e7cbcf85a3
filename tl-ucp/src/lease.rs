//! A word that processes on this machine read, to know that something of this one's still holds.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};
use std::time::Duration;

use ucc_base::host;
use ucc_base::memfd::{self, Mapping};
use ucc_base::process::Process;

const LABEL: &std::ffi::CStr = c"ucc-revocations";

/// A context's key, and the number of its leases that have ended, in shared memory.
struct Counter(Mapping);

impl Counter {
    fn words(&self) -> &[AtomicU64; 2] {
        // SAFETY: a file with this label is that long, and cannot shrink.
        unsafe { &*self.0.base().cast() }
    }
}

/// Makes a context's leases.
#[derive(Clone)]
pub(crate) struct Lessor {
    pub key: u64,
    revocations: Option<Arc<(File, Counter)>>,
}

impl Lessor {
    /// If it `counts` revocations, readers can spare most of their system calls.
    pub fn new(key: u64, counts: bool) -> Self {
        let create = || {
            let file = memfd::create(LABEL, size_of::<[u64; 2]>()).ok()?;
            let counter = Counter(memfd::allocate(&file).and_then(|()| Mapping::new(&file)).ok()?);
            counter.words()[0].store(key, SeqCst);
            Some(Arc::new((file, counter)))
        };
        Self { key, revocations: counts.then(create).flatten() }
    }

    /// The descriptor of the count, or -1.
    pub fn fd(&self) -> i32 {
        self.revocations.as_ref().map_or(-1, |it| it.0.as_raw_fd())
    }

    pub fn lease(&self) -> Lease {
        Lease { word: Box::new(self.key.into()), lessor: self.clone() }
    }
}

/// It holds its context's key until it is revoked or dropped.
pub(crate) struct Lease {
    word: Box<AtomicU64>,
    pub lessor: Lessor,
}

impl Lease {
    pub fn address(&self) -> u64 {
        self.word.as_ptr().expose_provenance() as u64
    }

    pub fn revoke(&self) {
        // SAFETY: the word is live. A plain store could be left out if it is about to be freed.
        unsafe { self.word.as_ptr().write_volatile(0) };
        self.lessor.revocations.iter().for_each(|it| _ = it.1.words()[1].fetch_add(1, SeqCst));
        fence(SeqCst);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.revoke();
    }
}

/// Reads the leases of a context on this machine.
pub(crate) struct LeaseReader {
    pub process: Process,
    key: u64,
    revocations: Option<Counter>,
    /// The last lease that held, with the count and the time before it was read.
    last: Option<(u64, u64, Duration)>,
}

impl LeaseReader {
    /// `fd` is that of its [`Lessor`].
    pub fn new(process: Process, key: u64, fd: i32) -> Self {
        let open = |fd| Mapping::new(&memfd::open(process.pid(), fd, LABEL).ok()?).ok();
        let counter = u32::try_from(fd).ok().and_then(open).map(Counter);
        let revocations = counter.filter(|it| it.words()[0].load(SeqCst) == key);
        Self { process, key, revocations, last: None }
    }

    /// Whether a lease holds, or `None` if the process's memory may not be read.
    pub fn holds(&mut self, address: u64) -> Option<bool> {
        fence(SeqCst);
        // A process that dies counts nothing, so an answer lasts only for a tick of the clock.
        let state = (self.revocations.as_ref())
            .map(|it| (address, it.words()[1].load(SeqCst), host::coarse_clock()));
        if state.is_some() && state == self.last {
            return Some(true);
        }
        let (mut word, process) = (0u64, &self.process);
        // SAFETY: the word is writable.
        let read = unsafe { process.read(address as usize, (&raw mut word).cast(), 8) };
        let holds = match read {
            Ok(()) => Some(word == self.key),
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => Some(false),
            Err(_) => process.has_ended().then_some(false),
        };
        self.last = state.filter(|_| holds == Some(true));
        holds
    }
}

#[test]
fn a_lease_that_has_just_held_is_seen_to_end_at_once() {
    for counts in [true, false] {
        let lessor = Lessor::new(7, counts);
        let mut reader = LeaseReader::new(Process::new(std::process::id()), 7, lessor.fd());
        assert_eq!(reader.revocations.is_some(), counts);
        let (revoked, kept) = (lessor.lease(), lessor.lease());
        assert_eq!(reader.holds(revoked.address()), Some(true));
        revoked.revoke();
        assert_eq!(reader.holds(revoked.address()), Some(false));
        assert_eq!(reader.holds(kept.address()), Some(true));
    }
}
