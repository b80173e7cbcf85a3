//! What UCX leaves undone about its TCP sockets: noticing a silent machine, and keeping them from
//! child processes.

mod keepalive;
mod owned;
mod socket;
mod watch;

pub(crate) use keepalive::Keepalive;
pub(crate) use owned::{close_on_exec, cover};
pub(crate) use socket::listeners;
pub(crate) use watch::{Outflow, Watch};
