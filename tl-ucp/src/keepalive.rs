//! TCP keepalives on the connections that UCX accepts. UCX turns them on only for those it makes.

use std::ffi::c_int;
use std::time::Duration;

/// When a silent connection is probed, and when it is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Keepalive {
    /// The seconds before the first probe, and between probes.
    pub interval: c_int,
    /// How many probes may go unanswered.
    pub count: c_int,
}

impl Keepalive {
    pub fn within(timeout: Duration) -> Self {
        // The kernel takes no longer interval than 9 hours.
        let seconds = timeout.as_secs().clamp(2, 100_000) as c_int;
        let interval = (seconds / 4).max(1);
        Self { interval, count: seconds / interval - 1 }
    }

    /// What a TCP socket is set to.
    pub fn of(socket: c_int) -> Option<Self> {
        let option = |name| {
            let (mut value, mut bytes) = (0, size_of::<c_int>() as u32);
            // SAFETY: the call writes one integer.
            let failed = unsafe {
                libc::getsockopt(
                    socket,
                    libc::IPPROTO_TCP,
                    name,
                    (&raw mut value).cast(),
                    &mut bytes,
                )
            };
            (failed == 0).then_some(value)
        };
        Some(Self { interval: option(libc::TCP_KEEPINTVL)?, count: option(libc::TCP_KEEPCNT)? })
    }

    pub fn seconds(self) -> c_int {
        self.interval * (self.count + 1)
    }

    /// Sets it on a worker's listening sockets, from which accepted ones inherit it. They are those
    /// that were not among `others` before the worker was made, and whose port is in its address.
    pub fn apply(self, address: &[u8], others: &[Listener]) {
        let is_workers = |listener: &Listener| {
            !others.contains(listener) && address.windows(2).any(|bytes| bytes == listener.port)
        };
        for Listener { descriptor, .. } in listeners().into_iter().filter(is_workers) {
            for (level, name, value) in [
                (libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, self.interval),
                (libc::IPPROTO_TCP, libc::TCP_KEEPINTVL, self.interval),
                (libc::IPPROTO_TCP, libc::TCP_KEEPCNT, self.count),
                (libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1),
            ] {
                let (value, bytes) = ((&raw const value).cast(), size_of::<c_int>() as u32);
                // SAFETY: the call reads one integer.
                unsafe { libc::setsockopt(descriptor, level, name, value, bytes) };
            }
        }
    }
}

#[derive(PartialEq, Eq)]
pub(crate) struct Listener {
    descriptor: c_int,
    /// In network order.
    port: [u8; 2],
}

/// The TCP sockets that this process listens on.
pub(crate) fn listeners() -> Vec<Listener> {
    descriptors().filter_map(listener_at).collect()
}

/// The descriptors that this process has open.
pub(crate) fn descriptors() -> impl Iterator<Item = c_int> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn listener_at(descriptor: c_int) -> Option<Listener> {
    let (mut listens, mut flag_bytes): (c_int, _) = (0, size_of::<c_int>() as u32);
    // Both families of IP address start with the family and the port.
    let (mut name, mut name_bytes) = ([0u16; 2], 4);
    // SAFETY: each call writes at most the bytes that it is given, whatever the descriptor is.
    unsafe {
        let flag = (&raw mut listens).cast();
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, flag, &mut flag_bytes);
        libc::getsockname(descriptor, name.as_mut_ptr().cast(), &mut name_bytes);
    }
    let is_ip = [libc::AF_INET, libc::AF_INET6].contains(&name[0].into());
    (listens != 0 && is_ip).then_some(Listener { descriptor, port: name[1].to_ne_bytes() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keepalives_end_within_the_timeout() {
        for (seconds, interval, count) in [(0, 1, 1), (4, 1, 3), (7, 1, 6), (60, 15, 3)] {
            assert_eq!(
                Keepalive::within(Duration::from_secs(seconds)),
                Keepalive { interval, count }
            );
        }
        assert_eq!(Keepalive::within(Duration::MAX).seconds(), 100_000);
    }
}
