//! This process's sockets, by their numbers. UCX does not say which are its own, but their ports
//! stand in its workers' addresses.

use std::ffi::c_int;

/// In network order.
pub(crate) type Port = [u8; 2];

/// Every pair of neighbouring bytes in a worker's address, since its layout is UCX's secret.
pub(crate) fn possible_ports(address: &[u8]) -> impl Iterator<Item = Port> {
    address.windows(2).map(|pair| [pair[0], pair[1]])
}

/// A descriptor that may be anything, or closed by now. Its methods then find nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Socket(pub c_int);

type NameOf = unsafe extern "C" fn(c_int, *mut libc::sockaddr, *mut libc::socklen_t) -> c_int;

const OPTION_BYTES: libc::socklen_t = size_of::<c_int>() as _;

impl Socket {
    /// All that this process has open.
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Self))
    }

    pub fn own_port(self) -> Option<Port> {
        self.port(libc::getsockname)
    }

    pub fn peer_port(self) -> Option<Port> {
        self.port(libc::getpeername)
    }

    fn port(self, name_of: NameOf) -> Option<Port> {
        // Both families of IP address start with the family and the port.
        let (mut name, mut bytes) = ([0u16; 2], 4);
        // SAFETY: the call writes at most `bytes`.
        let is_named = unsafe { name_of(self.0, name.as_mut_ptr().cast(), &mut bytes) } == 0;
        (is_named && matches!(name[0].into(), libc::AF_INET | libc::AF_INET6))
            .then(|| name[1].to_ne_bytes())
    }

    pub fn option(self, level: c_int, name: c_int) -> Option<c_int> {
        let (mut value, mut bytes) = (0, OPTION_BYTES);
        let place = (&raw mut value).cast();
        // SAFETY: the call writes one integer.
        let failed = unsafe { libc::getsockopt(self.0, level, name, place, &mut bytes) };
        (failed == 0).then_some(value)
    }

    pub fn set_option(self, level: c_int, name: c_int, value: c_int) {
        // SAFETY: the call reads one integer.
        unsafe { libc::setsockopt(self.0, level, name, (&raw const value).cast(), OPTION_BYTES) };
    }
}

/// The TCP sockets that this process listens on.
pub(crate) fn listeners() -> Vec<(Socket, Port)> {
    let listens = |socket: &Socket| socket.option(libc::SOL_SOCKET, libc::SO_ACCEPTCONN) == Some(1);
    Socket::all().filter(listens).filter_map(|socket| Some((socket, socket.own_port()?))).collect()
}
