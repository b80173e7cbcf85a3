//! The rendezvous sockets, Unix or TCP, and the system calls that `std` lacks for them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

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
            Some(peer) if peer.uid == user() => Ok(Self(stream.into())),
            _ => Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is another user's")),
        }
    }

    fn of_tcp(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(stream.into()))
    }

    pub(super) fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: the pointer and length are those of `bytes`.
        counted(unsafe { libc::send(self.fd(), bytes.as_ptr().cast(), bytes.len(), flags) })
    }

    pub(super) fn receive(&self, bytes: &mut [u8]) -> io::Result<usize> {
        let (start, length) = (bytes.as_mut_ptr().cast(), bytes.len());
        // SAFETY: the pointer and length are those of `bytes`.
        counted(unsafe { libc::recv(self.fd(), start, length, libc::MSG_DONTWAIT) })
    }

    pub(super) fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Rank 0's listening socket.
pub(super) enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Listener {
    pub(super) fn bind(job: &Job) -> io::Result<Self> {
        let listener = match &job.place {
            Place::ThisNode => Self::Unix(UnixListener::bind_addr(&local_address(job)?)?),
            Place::Network { host, port } => Self::Tcp(bind_tcp(host, *port)?),
        };
        match &listener {
            Self::Unix(listener) => listener.set_nonblocking(true)?,
            Self::Tcp(listener) => listener.set_nonblocking(true)?,
        }
        // SAFETY: takes no pointer. It lengthens the queue, since all ranks may come at once.
        unsafe { libc::listen(listener.fd(), libc::c_int::MAX) };
        Ok(listener)
    }

    pub(super) fn accept(&self) -> io::Result<Socket> {
        match self {
            Self::Unix(listener) => Socket::of_own_user(listener.accept()?.0),
            Self::Tcp(listener) => Socket::of_tcp(listener.accept()?.0),
        }
    }

    pub(super) fn fd(&self) -> RawFd {
        match self {
            Self::Unix(listener) => listener.as_raw_fd(),
            Self::Tcp(listener) => listener.as_raw_fd(),
        }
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
    SocketAddr::from_abstract_name(format!("ucc-rs/{}/{}", user(), hex(&hash[..16])))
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

fn user() -> libc::uid_t {
    // SAFETY: takes no argument and cannot fail.
    unsafe { libc::geteuid() }
}

/// Raises the soft limit on descriptors, where it must and may, to leave room for `count` more.
/// Returns the limit.
pub(crate) fn make_room_for(count: usize) -> usize {
    const USUAL_NEED: libc::rlim_t = 512;
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    let wanted = count as libc::rlim_t + USUAL_NEED;
    // SAFETY: both calls get a pointer to a live `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 && limit.rlim_cur < wanted {
            limit.rlim_cur = wanted.min(limit.rlim_max);
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
    limit.rlim_cur as usize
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
    // SAFETY: the pointer and length are those of `bytes`. So few come whole or not at all.
    counted(unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) })?;
    Ok(bytes)
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn counted(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
