//! A peer's process: whether it lives, and reads of its memory.

use std::io;

use ucc_base::copy::{Method, PAGE, copy, string_move_stalls};

/// What a bounce buffer holds: little enough to stay in a core's cache until it is copied on.
const BOUNCE_BYTES: usize = 128 << 10;

/// A process, told from a later one with its number by the time that it started.
pub struct Process {
    pid: u32,
    start_time: Option<u64>,
    /// Its status is then never read, which takes time for each of its threads.
    is_this_one: bool,
}

impl Process {
    pub fn new(pid: u32) -> Self {
        let is_this_one = pid == std::process::id();
        let start_time = if is_this_one { None } else { status(pid).ok().flatten() };
        Self { pid, start_time, is_this_one }
    }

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
            Ok(Some(start_time)) => self.start_time.is_some_and(|known| known != start_time),
            // Reading a link takes no descriptor, and a process that has ended has no program.
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                std::fs::read_link(format!("/proc/{}/exe", self.pid)).is_err_and(is_missing)
            }
            Err(error) => is_missing(error),
        }
    }

    /// Copies from the process's memory, by way of `bounce_buffer` where that is faster.
    ///
    /// # Safety
    /// `to` is writable for `bytes`.
    pub unsafe fn read(
        &self,
        address: usize,
        to: *mut u8,
        bytes: usize,
        bounce_buffer: &mut Vec<u8>,
    ) -> io::Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            if bytes >= PAGE && string_move_stalls(address, to.addr()) {
                self.read_by_bounce(address, to, bytes, bounce_buffer)
            } else {
                self.read_directly(address, to, bytes)
            }
        }
    }

    unsafe fn read_by_bounce(
        &self,
        address: usize,
        to: *mut u8,
        bytes: usize,
        bounce_buffer: &mut Vec<u8>,
    ) -> io::Result<()> {
        bounce_buffer.resize(BOUNCE_BYTES + PAGE, 0);
        let start = address.wrapping_sub(bounce_buffer.as_ptr().addr()) % PAGE;
        let stop = bounce_buffer[start..].as_mut_ptr();
        for done in (0..bytes).step_by(BOUNCE_BYTES) {
            let length = BOUNCE_BYTES.min(bytes - done);
            // SAFETY: the buffer has room for a piece from `start` on, which ends within `bytes`.
            unsafe {
                self.read_directly(address.wrapping_add(done), stop, length)?;
                copy(stop, to.add(done), length, Method::for_block(bytes));
            }
        }
        Ok(())
    }

    /// # Safety
    /// `to` is writable for `bytes`.
    pub unsafe fn read_directly(
        &self,
        address: usize,
        to: *mut u8,
        bytes: usize,
    ) -> io::Result<()> {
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

/// The start time of a process, or `None` if it has ended and only awaits its parent.
fn status(pid: u32) -> io::Result<Option<u64>> {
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
    start_time.parse().map(Some).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_is_whole_at_every_gap() {
        let (process, bytes) = (Process::new(std::process::id()), (1 << 20) + 77);
        let source = Vec::from_iter((0..bytes).map(|index| (index % 251 + 1) as u8));
        let address = source.as_ptr().expose_provenance();
        let ways = [Process::read, Process::read_by_bounce];
        for (gap, read) in [0, 1, 16, 31, 32].into_iter().flat_map(|gap| ways.map(|way| (gap, way)))
        {
            let mut target = vec![0; bytes + PAGE];
            let start = (address + gap).wrapping_sub(target.as_ptr().addr()) % PAGE;
            // SAFETY: the target has `bytes` from `start` on.
            unsafe {
                read(&process, address, target[start..].as_mut_ptr(), bytes, &mut Vec::new())
            }
            .unwrap();
            assert!(target[start..][..bytes] == source && target[start + bytes] == 0, "{gap}");
        }
    }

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
