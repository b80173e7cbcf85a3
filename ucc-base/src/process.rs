//! A peer's process: whether it lives, and reads of its memory.

use std::io;

/// A process, told from a later one with its number by the time that it started.
pub struct Process {
    pid: u32,
    start_time: Option<u64>,
    /// Its status is then never read, which takes time for each of its threads.
    is_this_one: bool,
}

impl Process {
    /// The process that has this number now.
    pub fn new(pid: u32) -> Self {
        let is_this_one = pid == std::process::id();
        let start_time = if is_this_one { None } else { status(pid).ok().flatten().map(|it| it.0) };
        Self { pid, start_time, is_this_one }
    }

    /// Its number.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Whether it has certainly ended. This holds no descriptor, since a node has many peers.
    pub fn has_ended(&self) -> bool {
        if self.is_this_one {
            return false;
        }
        match status(self.pid) {
            Ok(None) => true,
            Ok(Some((start_time, _))) => self.start_time.is_some_and(|known| known != start_time),
            // Reading a link takes no descriptor, and a process that has ended has no program.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                std::fs::read_link(format!("/proc/{}/exe", self.pid)).is_err_and(is_missing)
            }
            Err(error) => is_missing(error),
        }
    }

    /// Whether a signal or a debugger has stopped it.
    pub fn is_stopped(&self) -> bool {
        !self.is_this_one && matches!(status(self.pid), Ok(Some((_, true))))
    }

    /// Copies from the process's memory.
    ///
    /// # Safety
    /// `to` is writable for `bytes`.
    pub unsafe fn read(&self, address: usize, to: *mut u8, bytes: usize) -> io::Result<()> {
        let mut done = 0;
        // One call moves at most 2 GiB.
        while done < bytes {
            let piece = |start: usize| libc::iovec {
                iov_base: std::ptr::with_exposed_provenance_mut(start.wrapping_add(done)),
                iov_len: bytes - done,
            };
            let (local, remote) = (piece(to.expose_provenance()), piece(address));
            // SAFETY: the kernel checks the remote range, and the caller vouches for the local one.
            match unsafe {
                libc::process_vm_readv(self.pid as libc::pid_t, &local, 1, &remote, 1, 0)
            } {
                moved @ 1.. => done += moved as usize,
                _ => return Err(io::Error::last_os_error()),
            }
        }
        Ok(())
    }
}

fn is_missing(error: io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))
}

/// The start time of a process and whether it is stopped, or `None` if it has ended and only awaits
/// its parent.
fn status(pid: u32) -> io::Result<Option<(u64, bool)>> {
    let text = std::fs::read(format!("/proc/{pid}/stat"))?;
    // The command's name, in parentheses, may hold anything. The state is the field after it.
    let after_name = text.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    let text = String::from_utf8_lossy(after_name);
    let fields: Vec<&str> = text.split_whitespace().collect();
    let (Some(&state), Some(&threads), Some(start_time)) =
        (fields.first(), fields.get(17), fields.get(19))
    else {
        return Err(io::Error::other("unknown layout of /proc/PID/stat"));
    };
    // A process whose first thread has left shows as a zombie while the others run.
    if matches!(state, "Z" | "X") && matches!(threads, "0" | "1") {
        return Ok(None);
    }
    Ok(Some((start_time.parse().map_err(io::Error::other)?, matches!(state, "T" | "t"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_killed_process_has_ended_before_and_after_it_is_reaped() {
        let mut child = std::process::Command::new("sleep").arg("30").spawn().unwrap();
        let process = Process::new(child.id());
        assert!(!process.has_ended());
        child.kill().unwrap();
        let is_seen = (0..5000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            process.has_ended()
        });
        child.wait().unwrap();
        assert!(is_seen && process.has_ended());
    }
}
