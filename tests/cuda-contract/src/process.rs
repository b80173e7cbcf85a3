//! Child processes that cannot outlive their time or their parent, and memory shared with them.

use crate::cu;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, thread};

/// A command that runs this program again.
pub fn again() -> Command {
    let mut command = Command::new(env::current_exe().expect("this program's path"));
    // SAFETY: both calls are plain system calls, which may run between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            Ok(())
        })
    };
    command
}

/// Waits until all have succeeded or one has failed, then kills the rest. `None` is a timeout.
pub fn supervise(mut children: Vec<Child>, limit: Duration) -> Option<ExitStatus> {
    let started = Instant::now();
    let outcome = loop {
        let ended: Vec<_> =
            children.iter_mut().filter_map(|c| c.try_wait().expect("a child")).collect();
        let failed = ended.iter().find(|status| !status.success());
        if failed.is_some() || ended.len() == children.len() {
            break failed.or(ended.first()).copied();
        } else if started.elapsed() > limit {
            break None;
        }
        thread::sleep(Duration::from_millis(2));
    };
    for mut child in children {
        let _ = child.kill().and_then(|()| child.wait());
    }
    outcome
}

/// Words of host memory that children inherit.
pub struct Segment {
    /// The descriptor, by which a child finds it.
    pub fd: i32,
    /// The words, zero at first.
    pub words: &'static [AtomicU32],
}

impl Segment {
    /// The size in bytes.
    pub const BYTES: usize = 64 << 10;

    /// A new segment.
    pub fn create() -> Self {
        // SAFETY: the name is a C string, and `open` notices a failure.
        Self::open(unsafe {
            let fd = libc::memfd_create(c"cuda-contract".as_ptr(), 0);
            libc::ftruncate(fd, Self::BYTES as _);
            fd
        })
    }

    /// The parent's segment.
    pub fn open(fd: i32) -> Self {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the mapping is new and is never unmapped, and only atomics refer to it.
        let words = unsafe {
            let base =
                libc::mmap(std::ptr::null_mut(), Self::BYTES, protection, libc::MAP_SHARED, fd, 0);
            assert_ne!(base, libc::MAP_FAILED, "cannot map the shared segment");
            std::slice::from_raw_parts(base.cast(), Self::BYTES / 4)
        };
        Self { fd, words }
    }

    /// The host's address of it.
    pub fn host(&self) -> usize {
        self.words.as_ptr() as usize
    }

    /// Registers it as portable and mapped, and returns the GPU's address of it.
    pub fn register(&self) -> usize {
        cu!(cuMemHostRegister_v2(self.host(), Self::BYTES, 3));
        cu!(cuMemHostGetDevicePointer_v2(_, self.host(), 0))
    }

    /// Meets `ranks - 1` others, counting arrivals in the last word.
    pub fn barrier(&self, ranks: usize) {
        let (arrivals, ranks) = (&self.words[self.words.len() - 1], ranks as u32);
        let all = (arrivals.fetch_add(1, SeqCst) / ranks + 1) * ranks;
        while arrivals.load(SeqCst) < all {
            thread::sleep(Duration::from_micros(50));
        }
    }
}
