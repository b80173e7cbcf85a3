//! The rendezvous sockets, Unix or TCP, and the system calls that `std` lacks for them.

use std::io;
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6, TcpListener, TcpStream, ToSocketAddrs, UdpSocket,
};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};
use ucc_core::host::socket_peer;

use super::{Job, Place};
use crate::{Error, ErrorKind, Result};

/// The longest wait for one of a host's addresses before the next is tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A connection whose reads and writes never block or raise `SIGPIPE`.
pub(super) struct Socket(OwnedFd);

impl Socket {
    /// Makes one attempt to reach the server: at `host`, or else on this node.
    pub(super) fn connect(job: &Job, host: Option<&str>) -> io::Result<Self> {
        match (&job.place, host) {
            (Place::Network { port, .. }, Some(host)) => {
                Self::of_tcp(connect_tcp(host, *port, CONNECT_TIMEOUT.min(job.timeout))?)
            }
            _ => Self::of_own_user(UnixStream::connect_addr(&local_address(job)?)?),
        }
    }

    fn of_own_user(stream: UnixStream) -> io::Result<Self> {
        match socket_peer(stream.as_raw_fd()) {
            Some(peer) if peer.uid == geteuid().as_raw() => Ok(Self(stream.into())),
            _ => Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is another user's")),
        }
    }

    fn of_tcp(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(stream.into()))
    }

    pub(super) fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(&self.0, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
    }

    pub(super) fn receive(&self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(&self.0, bytes, RecvFlags::DONTWAIT)?.0)
    }

    pub(super) fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// The server's listening socket.
pub(super) struct Listener {
    socket: OwnedFd,
    is_unix: bool,
}

impl Listener {
    pub(super) fn bind(job: &Job) -> io::Result<Self> {
        let socket: OwnedFd = match &job.place {
            Place::ThisNode => UnixListener::bind_addr(&local_address(job)?)?.into(),
            Place::Network { hosts, port } => bind_tcp(hosts, *port)?,
        };
        rustix::io::ioctl_fionbio(&socket, true)?;
        // All ranks may come at once.
        net::listen(&socket, i32::MAX)?;
        Ok(Self { socket, is_unix: job.place == Place::ThisNode })
    }

    pub(super) fn accept(&self) -> io::Result<Socket> {
        let peer = net::accept_with(&self.socket, SocketFlags::CLOEXEC)?;
        if self.is_unix { Socket::of_own_user(peer.into()) } else { Socket::of_tcp(peer.into()) }
    }

    pub(super) fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

/// The addresses of a host. If it has none, the error is of the kind `NotFound`.
pub(super) fn resolve(host: &str, port: u16) -> io::Result<Vec<std::net::SocketAddr>> {
    (host, port).to_socket_addrs().map(Vec::from_iter).map_err(|error| match error.raw_os_error() {
        Some(libc::EMFILE) => error,
        _ => io::Error::new(io::ErrorKind::NotFound, format!("{host} does not resolve ({error})")),
    })
}

pub(super) fn connect_tcp(host: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let mut failure = io::ErrorKind::ConnectionRefused.into();
    for address in resolve(host, port)? {
        match TcpStream::connect_timeout(&address, timeout) {
            // TCP lets a socket that retries an idle local port end up connected to itself.
            Ok(stream) if stream.local_addr()? == address => {}
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

/// A node often resolves its own name to loopback, and the address of a service or of a NAT is not
/// its own. So only one address that is this node's keeps it from listening on every interface.
fn bind_tcp(hosts: &[String], port: u16) -> io::Result<OwnedFd> {
    if let [host] = hosts
        && (host == "localhost" || host.parse::<IpAddr>().is_ok())
        && is_this_node(host)
    {
        return TcpListener::bind((host.as_str(), port)).map(Into::into);
    }
    let Ok(socket) =
        net::socket_with(AddressFamily::INET6, SocketType::STREAM, SocketFlags::CLOEXEC, None)
    else {
        return TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).map(Into::into);
    };
    // The system's default may be to take no IPv4 connections.
    sockopt::set_ipv6_v6only(&socket, false)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, port, 0, 0))?;
    Ok(socket)
}

/// A port below torchrun's usual ones, and below those that connections take between two meetings.
pub(super) fn port_from(bits: [u8; 2]) -> u16 {
    20_000 + u16::from_le_bytes(bits) % 9_000
}

/// Such a port, and one that nothing listens on if a few tries find it.
pub(super) fn free_port() -> Result<u16> {
    let bits = random().map_err(no_randomness)?;
    let ports = Vec::from_iter(bits.as_chunks().0.iter().copied().map(port_from));
    Ok(ports.iter().copied().find(|&port| bind_tcp(&[], port).is_ok()).unwrap_or(ports[0]))
}

/// Every user can list abstract names, so this one shows only a hash of the key.
fn local_address(job: &Job) -> io::Result<SocketAddr> {
    let hash = hmac_sha256::HMAC::mac("socket name", &job.key);
    SocketAddr::from_abstract_name(format!("ucc-rs/{}", hex(&hash[..16])))
}

/// Whether `host` means the local node wherever it is read.
pub(super) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Whether `host` has an address of this machine's. It sends nothing.
pub(super) fn is_this_node(host: &str) -> bool {
    UdpSocket::bind((host, 0)).is_ok()
}

/// Sleeps until a socket is ready or a signal comes. It is false if `deadline` has passed.
pub(super) fn wait(sockets: impl Iterator<Item = (RawFd, i16)>, deadline: Instant) -> bool {
    let Some(left) = deadline.checked_duration_since(Instant::now()) else { return false };
    let mut sockets: Vec<_> =
        sockets.map(|(fd, events)| libc::pollfd { fd, events, revents: 0 }).collect();
    let milliseconds = (left.as_millis() + 1).min(60_000) as libc::c_int;
    // SAFETY: the pointer and length are those of `sockets`.
    unsafe { libc::poll(sockets.as_mut_ptr(), sockets.len() as libc::nfds_t, milliseconds) };
    true
}

pub(super) fn random() -> io::Result<[u8; 16]> {
    let mut bytes = [0; 16];
    // So few come whole or not at all.
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes)
}

pub(crate) fn random_key() -> Result<String> {
    Ok(hex(&random().map_err(no_randomness)?))
}

fn no_randomness(error: io::Error) -> Error {
    Error::new(ErrorKind::NoResource, format!("cannot make a job key: {error}"))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
