//! Takes UCX's sockets away from a forked child, which would keep them open and so hide its
//! parent's death from other nodes.
//!
//! They are those with this library's keepalives and, at one end, a worker's port.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Once;

use parking_lot::Mutex;

use crate::keepalive::Keepalive;
use crate::sockets::{Port, Socket, possible_ports};

struct Marks {
    keepalives: Vec<Keepalive>,
    ports: BTreeSet<Port>,
}

static MARKS: Mutex<Marks> = Mutex::new(Marks { keepalives: Vec::new(), ports: BTreeSet::new() });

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
    let mut marks = MARKS.lock();
    marks.ports.extend(possible_ports(address));
    if !marks.keepalives.contains(&keepalive) {
        marks.keepalives.push(keepalive);
    }
}

extern "C" fn find_sockets() {
    // In a child that forks again, the lock may be held by a thread that does not exist there.
    let Some(marks) = MARKS.try_lock_for(std::time::Duration::from_millis(10)) else {
        let _ = SOCKETS.try_with(RefCell::take);
        return;
    };
    let is_ours = |&socket: &Socket| {
        [socket.own_port(), socket.peer_port()]
            .iter()
            .flatten()
            .any(|port| marks.ports.contains(port))
            && Keepalive::of(socket).is_some_and(|keepalive| marks.keepalives.contains(&keepalive))
    };
    let _ = SOCKETS.try_with(|sockets| sockets.replace(Socket::all().filter(is_ours).collect()));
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
