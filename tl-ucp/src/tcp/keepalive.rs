//! TCP keepalives, which make an idle peer's machine show that it lives. The [watch](super::Watch)
//! judges them: the kernel would give up one connection that has lost a few probes, while others
//! show that the machine is there.

use std::ffi::c_int;
use std::time::Duration;

use super::socket::{Port, Socket, listeners, possible_ports};

/// The kernel is allowed this many probes more than fit in the timeout.
const SPARE_PROBES: c_int = 111;

/// The settings of a socket, which also mark it as this library's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Keepalive {
    /// The seconds before the first probe, and between probes.
    pub interval: c_int,
    /// How many probes the kernel lets go unanswered.
    pub count: c_int,
}

impl Keepalive {
    pub fn within(timeout: Duration) -> Self {
        // The kernel takes no longer interval than 9 hours.
        let seconds = timeout.as_secs().clamp(2, 100_000) as c_int;
        let interval = (seconds / 4).max(1);
        Self { interval, count: seconds / interval + SPARE_PROBES }
    }

    /// What a TCP socket is set to.
    pub(super) fn of(socket: Socket) -> Option<Self> {
        let option = |name| socket.option(libc::IPPROTO_TCP, name);
        Some(Self { interval: option(libc::TCP_KEEPINTVL)?, count: option(libc::TCP_KEEPCNT)? })
    }

    pub fn timeout(self) -> Duration {
        Duration::from_secs((self.interval * (self.count - SPARE_PROBES)) as u64)
    }

    /// UCX sets it only on the connections that it makes. Those that it accepts inherit it from a
    /// worker's listening sockets, which were not among `others` before the worker was made, and
    /// whose ports are in its address.
    pub fn apply(self, address: &[u8], others: &[(Socket, Port)]) {
        let is_workers = |listener: &(Socket, Port)| {
            !others.contains(listener) && possible_ports(address).any(|port| port == listener.1)
        };
        for (socket, _) in listeners().into_iter().filter(is_workers) {
            socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, self.interval);
            socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPINTVL, self.interval);
            socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPCNT, self.count);
            socket.set_option(libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1);
            socket.close_on_exec();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn several_probes_fit_in_the_timeout() {
        let cases = [(0, 1, 2), (4, 1, 4), (7, 1, 7), (60, 15, 60), (u64::MAX, 25_000, 100_000)];
        for (wish, interval, seconds) in cases {
            let keepalive = Keepalive::within(Duration::from_secs(wish));
            assert_eq!((keepalive.interval, keepalive.timeout().as_secs()), (interval, seconds));
            assert!(keepalive.count <= 127, "the kernel takes no more");
        }
    }
}
