//! Finds UCX's sockets, and keeps them from child processes, which would hold them open and so hide
//! their parent's death from other nodes.
//!
//! They are those with this library's keepalives and, at one end, a worker's port.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Once;

use parking_lot::RwLock;

use super::keepalive::Keepalive;
use super::socket::{Port, Socket, possible_ports};

struct Marks {
    keepalives: Vec<Keepalive>,
    ports: BTreeSet<Port>,
}

impl Marks {
    fn are_on(&self, socket: Socket, keepalives: &[Keepalive]) -> bool {
        let ends = || [socket.own_address(), socket.peer_address()].into_iter().flatten();
        Keepalive::of(socket).is_some_and(|keepalive| keepalives.contains(&keepalive))
            && ends().any(|address| self.ports.contains(&address.port()))
    }
}

static MARKS: RwLock<Marks> = RwLock::new(Marks { keepalives: Vec::new(), ports: BTreeSet::new() });

thread_local! {
    /// Found before the fork, since the child of a threaded process may do very little.
    static SOCKETS: RefCell<Vec<Socket>> = const { RefCell::new(Vec::new()) };
}

/// Covers the connections to and from the worker with this address.
pub(crate) fn cover(address: &[u8], keepalive: Keepalive) {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(|| {
        // SAFETY: neither function unwinds, and the second only makes system calls.
        unsafe { libc::pthread_atfork(Some(find_sockets), None, Some(drop_sockets)) };
    });
    let mut marks = MARKS.write();
    marks.ports.extend(possible_ports(address));
    if !marks.keepalives.contains(&keepalive) {
        marks.keepalives.push(keepalive);
    }
}

pub(super) fn is_owned(socket: Socket, keepalive: Keepalive) -> bool {
    MARKS.read().are_on(socket, &[keepalive])
}

/// Those of all contexts that have this keepalive.
pub(super) fn sockets(keepalive: Keepalive) -> impl Iterator<Item = Socket> {
    Socket::all().filter(move |&socket| is_owned(socket, keepalive))
}

/// `system` and `posix_spawn` run no fork handler, and UCX makes its sockets without this flag.
pub(crate) fn close_on_exec(keepalive: Keepalive) {
    sockets(keepalive).for_each(Socket::close_on_exec);
}

extern "C" fn find_sockets() {
    // In a child that forks again, the lock may be held by a thread that does not exist there.
    let Some(marks) = MARKS.try_read_for(std::time::Duration::from_millis(10)) else {
        let _ = SOCKETS.try_with(RefCell::take);
        return;
    };
    let owned = Socket::all().filter(|&socket| marks.are_on(socket, &marks.keepalives));
    let _ = SOCKETS.try_with(|sockets| sockets.replace(owned.collect()));
}

extern "C" fn drop_sockets() {
    let _ = SOCKETS.try_with(|sockets| {
        for &Socket(socket) in sockets.borrow().iter() {
            // SAFETY: the child never uses UCX. The number stays taken, so nothing mistakes it.
            unsafe {
                let nothing = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
                libc::dup3(nothing, socket, libc::O_CLOEXEC);
                libc::close(nothing);
            }
        }
    });
}
