//! TCP keepalives on the connections that UCX accepts. UCX turns them on only for those it makes.

use std::ffi::c_int;
use std::time::Duration;

use crate::sockets::{Port, Socket, listeners, possible_ports};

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
    pub fn of(socket: Socket) -> Option<Self> {
        let option = |name| socket.option(libc::IPPROTO_TCP, name);
        Some(Self { interval: option(libc::TCP_KEEPINTVL)?, count: option(libc::TCP_KEEPCNT)? })
    }

    pub fn seconds(self) -> c_int {
        self.interval * (self.count + 1)
    }

    /// Sets it on a worker's listening sockets, from which accepted ones inherit it. They are those
    /// that were not among `others` before the worker was made, and whose port is in its address.
    pub fn apply(self, address: &[u8], others: &[(Socket, Port)]) {
        let is_workers = |listener: &(Socket, Port)| {
            !others.contains(listener) && possible_ports(address).any(|port| port == listener.1)
        };
        for (socket, _) in listeners().into_iter().filter(is_workers) {
            socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, self.interval);
            socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPINTVL, self.interval);
            socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPCNT, self.count);
            socket.set_option(libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1);
        }
    }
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
