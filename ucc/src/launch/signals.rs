//! The signals that a launcher receives and sends.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

static TURN: Mutex<()> = Mutex::new(());
static INTERRUPTION: AtomicI32 = AtomicI32::new(0);
/// An eventfd. It is never closed, since a handler on another thread may be about to write to it.
static DOORBELL: AtomicI32 = AtomicI32::new(-1);

/// Handlers that last as long as this value.
pub(super) struct Signals {
    previous: Vec<(i32, libc::sigaction)>,
    _turn: MutexGuard<'static, ()>,
}

extern "C" fn on_signal(signal: i32) {
    if signal != libc::SIGCHLD {
        INTERRUPTION.store(signal, SeqCst);
    }
    // SAFETY: the write is allowed in a handler, and `errno` is this thread's own.
    unsafe {
        let errno = *libc::__errno_location();
        libc::eventfd_write(DOORBELL.load(SeqCst), 1);
        *libc::__errno_location() = errno;
    }
}

impl Signals {
    pub(super) fn catch() -> io::Result<Self> {
        let mut signals = Self { previous: Vec::new(), _turn: TURN.lock() };
        INTERRUPTION.store(0, SeqCst);
        if DOORBELL.load(SeqCst) < 0 {
            // SAFETY: takes no pointer.
            match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
                ..0 => return Err(io::Error::last_os_error()),
                doorbell => DOORBELL.store(doorbell, SeqCst),
            }
        }
        for signal in [libc::SIGCHLD, libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            // SAFETY: zeroes are a valid `sigaction`, and `on_signal` is safe at any point.
            unsafe {
                let [mut previous, mut ours]: [libc::sigaction; 2] = std::mem::zeroed();
                ours.sa_sigaction = on_signal as extern "C" fn(i32) as usize;
                ours.sa_flags = libc::SA_RESTART;
                libc::sigaction(signal, std::ptr::null(), &mut previous);
                // A job under nohup goes on ignoring hang-ups.
                if signal != libc::SIGHUP || previous.sa_sigaction != libc::SIG_IGN {
                    libc::sigaction(signal, &ours, std::ptr::null_mut());
                    signals.previous.push((signal, previous));
                }
            }
        }
        Ok(signals)
    }

    /// The request to stop that came since the last call, if any.
    pub(super) fn take(&self) -> Option<i32> {
        Some(INTERRUPTION.swap(0, SeqCst)).filter(|&signal| signal != 0)
    }

    /// Sleeps until a signal has come since the last call, or until `deadline`.
    pub(super) fn wait(&self, deadline: Option<Instant>) {
        // The cap covers a caller that has blocked SIGCHLD.
        let left = deadline.map_or(1000, |deadline| {
            deadline.saturating_duration_since(Instant::now()).as_millis() as i32 + 1
        });
        let fd = DOORBELL.load(SeqCst);
        // SAFETY: both pointers are to live values of the right types.
        unsafe {
            libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, left);
            libc::eventfd_read(fd, &mut 0);
        }
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        for (signal, previous) in &self.previous {
            // SAFETY: it is the action that the kernel reported for this signal.
            unsafe { libc::sigaction(*signal, previous, std::ptr::null_mut()) };
        }
    }
}

/// Signals a child, and with `group` the process group that it leads.
pub(super) fn send(child: &Child, group: bool, signal: i32) {
    let id = child.id() as libc::pid_t;
    // SAFETY: takes no pointer.
    unsafe { libc::kill(if group { -id } else { id }, signal) };
}

/// Has the kernel kill the child when the thread that starts it ends.
pub(super) fn die_with_this_thread(command: &mut Command) {
    let launcher = std::process::id();
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            // The launcher may have died before that took effect.
            let orphaned = std::os::unix::process::parent_id() != launcher;
            if orphaned { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
        });
    }
}
