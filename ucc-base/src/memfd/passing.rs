//! Passes memory files over a Unix socket, to peers that the kernel keeps out of this process's
//! `/proc`. It does so between user namespaces, even for one user.
//!
//! A peer must be the same user's, and know a secret that only the job's ranks learn.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::cmsg_space;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::rand::{GetRandomFlags, getrandom};

/// How long either side waits for the other, which may have been stopped.
const PATIENCE: Duration = Duration::from_secs(5);

/// What a peer needs to ask a [`FileServer`]. All zeros is none.
#[derive(Clone, Copy, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ServerKey {
    /// Every user can list it.
    name: u64,
    secret: [u64; 2],
}

impl ServerKey {
    fn address(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("ucc-memory/{:016x}", self.name))
    }
}

/// A thread that gives this library's memory files to peers, for as long as this value lives.
pub struct FileServer {
    key: ServerKey,
    listener: Arc<UnixListener>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl FileServer {
    /// Starts it.
    pub fn start() -> io::Result<Self> {
        let mut key = ServerKey::default();
        getrandom(bytemuck::bytes_of_mut(&mut key), GetRandomFlags::empty())?;
        let listener = Arc::new(UnixListener::bind_addr(&key.address()?)?);
        let shared = listener.clone();
        let thread = std::thread::Builder::new().name("ucc-memory".into()).spawn(move || {
            for peer in shared.incoming() {
                match peer {
                    Ok(peer) => _ = serve(peer, &key),
                    // The socket has been shut down.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Err(_) => std::thread::sleep(Duration::from_millis(10)),
                }
            }
        })?;
        Ok(Self { key, listener, thread: Some(thread), process: std::process::id() })
    }

    /// What to tell the peers.
    pub fn key(&self) -> ServerKey {
        self.key
    }
}

impl Drop for FileServer {
    fn drop(&mut self) {
        let thread = self.thread.take();
        // A forked child shares the socket, and lacks the thread.
        if self.process != std::process::id() {
            return std::mem::forget(thread);
        }
        if net::shutdown(&self.listener, net::Shutdown::Both).is_ok() {
            thread.map(JoinHandle::join);
        }
    }
}

fn serve(mut peer: UnixStream, key: &ServerKey) -> io::Result<()> {
    let is_own_user = |it: libc::ucred| it.uid == rustix::process::geteuid().as_raw();
    if !crate::host::socket_peer(peer.as_raw_fd()).is_some_and(is_own_user) {
        return Ok(());
    }
    peer.set_read_timeout(Some(PATIENCE))?;
    let mut request = [0u64; 3];
    peer.read_exact(bytemuck::bytes_of_mut(&mut request))?;
    let [secret @ .., fd] = request;
    if (secret[0] ^ key.secret[0]) | (secret[1] ^ key.secret[1]) != 0 {
        return Ok(());
    }
    let file = super::open_path(&format!("/proc/self/fd/{fd}"), c"ucc-")?;
    let (files, mut space) = ([file.as_fd()], [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(&peer, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Lets [`open_or_ask`](super::open_or_ask) ask another process's server, for as long as this value lives.
pub struct FileSource(#[allow(dead_code)] Arc<ServerKey>);

/// By process.
static SOURCES: Mutex<Vec<(u32, Weak<ServerKey>)>> = Mutex::new(Vec::new());

impl FileSource {
    /// `None` if the key is none.
    pub fn new(pid: u32, key: ServerKey) -> Option<Self> {
        let key = Arc::new(Some(key).filter(|&key| key != ServerKey::default())?);
        let mut sources = SOURCES.lock();
        sources.retain(|(_, key)| key.strong_count() > 0);
        sources.push((pid, Arc::downgrade(&key)));
        Some(Self(key))
    }
}

/// Asks a process for one of its files. `None` means that no server of its can be reached.
pub(super) fn ask(pid: u32, fd: u32) -> Option<io::Result<File>> {
    let of_process =
        |(owner, key): &(u32, Weak<ServerKey>)| key.upgrade().filter(|_| *owner == pid);
    let keys = Vec::from_iter(SOURCES.lock().iter().rev().filter_map(of_process));
    // Each of its contexts has one, and may have been closed.
    let reach = |key: &Arc<ServerKey>| {
        Some((UnixStream::connect_addr(&key.address().ok()?).ok()?, key.secret))
    };
    let (server, [first, second]) = keys.iter().find_map(reach)?;
    Some(request(server, pid, [first, second, fd.into()]))
}

fn request(mut server: UnixStream, pid: u32, request: [u64; 3]) -> io::Result<File> {
    if crate::host::socket_peer(server.as_raw_fd()).is_none_or(|it| it.pid as u32 != pid) {
        return Err(io::Error::other("another process has taken its socket"));
    }
    server.set_read_timeout(Some(PATIENCE))?;
    server.write_all(bytemuck::bytes_of(&request))?;
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        net::recvmsg(
            &server,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.map(File::from).ok_or_else(|| io::Error::other("it did not hand over the file"))
}

#[test]
fn only_the_secret_gets_a_file_and_only_one_of_this_library() {
    let (server, pid) = (FileServer::start().unwrap(), std::process::id());
    let (memory, other) =
        (super::create(c"ucc-test", 77).unwrap(), File::open("/dev/null").unwrap());
    let ask_with = |key, file: &File| {
        let _source = FileSource::new(pid, key);
        ask(pid, file.as_raw_fd() as u32).and_then(Result::ok)
    };
    let key = server.key();
    assert_eq!(ask_with(key, &memory).unwrap().metadata().unwrap().len(), 77);
    assert!(ask_with(key, &other).is_none());
    assert!(ask_with(ServerKey { secret: [1, 2], ..key }, &memory).is_none());
    drop(server);
    assert!(ask_with(key, &memory).is_none());
}
