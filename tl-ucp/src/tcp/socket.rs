//! This process's sockets, by their numbers. UCX does not say which are its own, but their ports
//! stand in its workers' addresses.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};

use bytemuck::{Pod, Zeroable};

pub(crate) type Port = u16;

/// Every pair of neighbouring bytes in a worker's address, since its layout is UCX's secret.
pub(super) fn possible_ports(address: &[u8]) -> impl Iterator<Item = Port> {
    address.windows(2).map(|pair| Port::from_be_bytes([pair[0], pair[1]]))
}

/// A descriptor that may be anything, or closed by now. Its methods then find nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Socket(pub(super) c_int);

/// The kernel's `struct tcp_info`, as far as it is used. An old kernel leaves the end at zero.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct TcpInfo {
    pub state: u8,
    _before_probes: [u8; 2],
    /// Keepalives and window probes that have gone unanswered.
    pub probes: u8,
    _before_unacked: [u32; 5],
    /// Segments in flight.
    pub unacked: u32,
    _before_bytes_acked: [u32; 23],
    pub bytes_acked: u64,
    _before_segs_in: [u32; 3],
    pub segs_in: u32,
    pub notsent_bytes: u32,
    _end: u32,
}

impl TcpInfo {
    pub const ESTABLISHED: u8 = 1;
    pub const SYN_SENT: u8 = 2;
}

impl Socket {
    /// All that this process has open.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Self))
    }

    pub(super) fn close_on_exec(self) {
        // SAFETY: takes no pointer.
        unsafe { libc::fcntl(self.0, libc::F_SETFD, libc::FD_CLOEXEC) };
    }

    /// Ends the connection, so that its owner sees it fail. `is_meant` is asked about a copy of the
    /// descriptor, since the number may have been reused.
    pub(super) fn shut_down_if(self, is_meant: impl FnOnce(Self) -> bool) {
        // SAFETY: none of the calls takes a pointer, and the copy is ours.
        unsafe {
            let copy = libc::fcntl(self.0, libc::F_DUPFD_CLOEXEC, 0);
            if is_meant(Self(copy)) {
                libc::shutdown(copy, libc::SHUT_RDWR);
            }
            libc::close(copy);
        }
    }

    pub(super) fn own_address(self) -> Option<SocketAddr> {
        let mut name = [0u8; size_of::<libc::sockaddr_in6>()];
        let mut bytes = name.len() as libc::socklen_t;
        // SAFETY: the call writes at most `bytes`.
        let failed = unsafe { libc::getsockname(self.0, name.as_mut_ptr().cast(), &mut bytes) };
        (failed == 0).then(|| parse(&name))?
    }

    /// Unlike `getpeername`, this also answers while the socket is connecting.
    pub(super) fn peer_address(self) -> Option<SocketAddr> {
        let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERNAME);
        // The kernel refuses more room than the address needs.
        match self.option::<[u8; size_of::<libc::sockaddr_in6>()]>(level, name) {
            Some(name) => parse(&name),
            None => parse(&self.option::<[u8; size_of::<libc::sockaddr_in>()]>(level, name)?),
        }
    }

    pub(super) fn info(self) -> Option<TcpInfo> {
        self.option(libc::IPPROTO_TCP, libc::TCP_INFO)
    }

    pub(super) fn option<T: Pod>(self, level: c_int, name: c_int) -> Option<T> {
        let (mut value, mut bytes) = (T::zeroed(), size_of::<T>() as libc::socklen_t);
        let place = (&raw mut value).cast();
        // SAFETY: the call writes at most `bytes`.
        let failed = unsafe { libc::getsockopt(self.0, level, name, place, &mut bytes) };
        (failed == 0).then_some(value)
    }

    pub(super) fn set_option(self, level: c_int, name: c_int, value: c_int) {
        let bytes = size_of::<c_int>() as libc::socklen_t;
        // SAFETY: the call reads one integer.
        unsafe { libc::setsockopt(self.0, level, name, (&raw const value).cast(), bytes) };
    }
}

/// Reads a `sockaddr_in` or a `sockaddr_in6`.
fn parse(name: &[u8]) -> Option<SocketAddr> {
    let host = match u16::from_ne_bytes([name[0], name[1]]).into() {
        libc::AF_INET => IpAddr::from(*name[4..].first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*name[8..].first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(host, Port::from_be_bytes([name[2], name[3]])))
}

/// The TCP sockets that this process listens on.
pub(crate) fn listeners() -> Vec<(Socket, Port)> {
    let listens = |socket: &Socket| socket.option(libc::SOL_SOCKET, libc::SO_ACCEPTCONN) == Some(1);
    Socket::all().filter(listens).filter_map(|it| Some((it, it.own_address()?.port()))).collect()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_connection_tells_its_ends_and_counts() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut server, socket) = (listener.accept().unwrap().0, Socket(client.as_raw_fd()));
        assert_eq!(socket.own_address(), client.local_addr().ok());
        assert_eq!(socket.peer_address(), client.peer_addr().ok());

        let before = socket.info().unwrap();
        client.write_all(&[0; 100]).unwrap();
        server.read_exact(&mut [0; 100]).and_then(|()| server.write_all(&[0])).unwrap();
        client.read_exact(&mut [0]).unwrap();
        let after = socket.info().unwrap();
        assert_eq!((after.state, after.unacked, after.notsent_bytes), (TcpInfo::ESTABLISHED, 0, 0));
        assert!(after.bytes_acked == before.bytes_acked + 100 && after.segs_in > before.segs_in);
    }
}
