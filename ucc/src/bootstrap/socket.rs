//! The rendezvous sockets, Unix or TCP, and the system calls that `std` lacks for them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};
use rustix::process::{Resource, geteuid, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};

use super::{Job, Place};

/// The longest wait for one of a host's addresses before the next is tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A connection whose reads and writes never block or raise `SIGPIPE`.
pub(super) struct Socket(OwnedFd);

impl Socket {
    /// Makes one attempt to reach rank 0.
    pub(super) fn connect(job: &Job) -> io::Result<Self> {
        let Place::Network { host, port } = &job.place else {
            return Self::of_own_user(UnixStream::connect_addr(&local_address(job)?)?);
        };
        let mut failure = io::Error::other("the name has no address");
        for address in (host.as_str(), *port).to_socket_addrs()? {
            match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT.min(job.timeout)) {
                // TCP lets a socket that retries an idle local port end up connected to itself.
                Ok(stream) if stream.local_addr()? == address => {}
                Ok(stream) => return Self::of_tcp(stream),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn of_own_user(stream: UnixStream) -> io::Result<Self> {
        match peer(stream.as_raw_fd()) {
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

/// Rank 0's listening socket.
pub(super) struct Listener {
    socket: OwnedFd,
    is_unix: bool,
}

impl Listener {
    pub(super) fn bind(job: &Job) -> io::Result<Self> {
        let socket: OwnedFd = match &job.place {
            Place::ThisNode => UnixListener::bind_addr(&local_address(job)?)?.into(),
            Place::Network { host, port } => bind_tcp(host, *port)?.into(),
        };
        rustix::io::ioctl_fionbio(&socket, true)?;
        // This lengthens the queue, since all ranks may come at once.
        let _ = net::listen(&socket, i32::MAX);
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

fn bind_tcp(host: &str, port: u16) -> io::Result<TcpListener> {
    if host == "localhost" || host.parse::<IpAddr>().is_ok() {
        return TcpListener::bind((host, port));
    }
    // A node often resolves its own name to loopback, so a name means every interface.
    TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
        .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))
}

/// Every user can list abstract names, so this one shows only a hash of the key.
fn local_address(job: &Job) -> io::Result<SocketAddr> {
    let hash = hmac_sha256::HMAC::mac("socket name", &job.key);
    let user = geteuid().as_raw();
    SocketAddr::from_abstract_name(format!("ucc-rs/{user}/{}", hex(&hash[..16])))
}

/// Whether `host` has an address of this machine's. It sends nothing.
pub(super) fn is_this_node(host: &str) -> bool {
    UdpSocket::bind((host, 0)).is_ok()
}

/// Who holds the other end of a Unix socket.
pub(super) fn peer(socket: RawFd) -> Option<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (value, mut length) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `value` has room for `length` bytes, and a wrong descriptor only fails the call.
    let status = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut length)
    };
    (status == 0 && peer.pid >= 0).then_some(peer)
}

/// Raises the soft limit on descriptors, where it must and may, to leave room for `count` more.
/// Returns the limit.
pub(crate) fn make_room_for(count: usize) -> usize {
    const USUAL_NEED: u64 = 512;
    let (mut limit, wanted) = (getrlimit(Resource::Nofile), count as u64 + USUAL_NEED);
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted.min(limit.maximum.unwrap_or(u64::MAX)));
        let _ = setrlimit(Resource::Nofile, limit);
    }
    limit.current.unwrap_or(u64::MAX) as usize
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

pub(crate) fn random() -> io::Result<[u8; 16]> {
    let mut bytes = [0; 16];
    // So few come whole or not at all.
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes)
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
