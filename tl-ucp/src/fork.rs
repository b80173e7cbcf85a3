//! Takes UCX's sockets away from a forked child, which would keep them open and so hide its
//! parent's death from other nodes.
//!
//! UCX does not say which sockets are its own. They are those with this library's keepalives and,
//! at one end, a port that stands in a worker's address.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::Once;

use parking_lot::Mutex;

use crate::keepalive::{Keepalive, descriptors};

struct Marks {
    keepalives: Vec<Keepalive>,
    /// Every pair of neighbouring bytes in the addresses, since their layout is UCX's secret.
    ports: BTreeSet<[u8; 2]>,
}

static MARKS: Mutex<Marks> = Mutex::new(Marks { keepalives: Vec::new(), ports: BTreeSet::new() });

thread_local! {
    /// Found before the fork, since the child of a threaded process may do very little.
    static SOCKETS: RefCell<Vec<c_int>> = const { RefCell::new(Vec::new()) };
}

/// Covers the connections to and from the worker with this address.
pub(crate) fn cover(address: &[u8], keepalive: Keepalive) {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(|| {
        // SAFETY: neither function unwinds, and the second only makes system calls.
        unsafe { libc::pthread_atfork(Some(find_sockets), None, Some(drop_sockets)) };
    });
    let mut marks = MARKS.lock();
    marks.ports.extend(address.windows(2).map(|pair| [pair[0], pair[1]]));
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
    let is_ours = |&socket: &c_int| {
        let ports = [libc::getsockname, libc::getpeername].map(|name_of| port(socket, name_of));
        ports.iter().flatten().any(|port| marks.ports.contains(port))
            && Keepalive::of(socket).is_some_and(|keepalive| marks.keepalives.contains(&keepalive))
    };
    let _ = SOCKETS.try_with(|sockets| sockets.replace(descriptors().filter(is_ours).collect()));
}

extern "C" fn drop_sockets() {
    let _ = SOCKETS.try_with(|sockets| {
        for &socket in sockets.borrow().iter() {
            // SAFETY: the child never uses UCX. The number stays taken, so nothing mistakes it.
            unsafe {
                let nothing = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
                libc::dup3(nothing, socket, libc::O_CLOEXEC);
                libc::close(nothing);
            }
        }
    });
}

type NameOf = unsafe extern "C" fn(c_int, *mut libc::sockaddr, *mut libc::socklen_t) -> c_int;

/// The port at one end of a socket, in network order.
fn port(socket: c_int, name_of: NameOf) -> Option<[u8; 2]> {
    // Both families of IP address start with the family and the port.
    let (mut name, mut bytes) = ([0u16; 2], 4);
    // SAFETY: the call writes at most `bytes`.
    let is_named = unsafe { name_of(socket, name.as_mut_ptr().cast(), &mut bytes) } == 0;
    (is_named && matches!(name[0].into(), libc::AF_INET | libc::AF_INET6))
        .then(|| name[1].to_ne_bytes())
}
