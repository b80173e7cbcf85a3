//! Anything that UCX reaches: InfiniBand, RoCE and TCP, through UCP's tag API.
//!
//! A small message is copied into packets. A large one goes from the sender's buffer into the
//! receiver's by UCX's rendezvous. A peer that this rank talks to has up to three endpoints:
//!
//! | Endpoint | Carries | Why it is separate |
//! |---|---|---|
//! | packets | all packets, in order | it is never closed while the peer lives |
//! | lifeline | nothing | TCP sends keepalives only on an idle connection |
//! | bulk | large messages | UCX stops a transfer only by closing its endpoint |
//!
//! UCX moves only while it is called. So that no peer depends on this rank's next call, a
//! thread makes progress whenever the program does not, and packets are flushed at exit.

mod address;
mod async_progress;
mod buffer;
mod bulk;
mod fork;
mod keepalive;
mod network;
mod packet;
mod peer;
pub mod settings;
mod sockets;
mod transport;
mod tuning;
mod ucx;

use ucc_base::Result;
use ucc_base::config::Config;
use ucc_proto::transport::{Reach, TransportEntry};

/// The transport, as a context registers it. UCX is loaded only once some pair of ranks needs it.
pub fn entry() -> TransportEntry {
    let open = |config: &_| Ok(Box::new(transport::Ucp::open(config)?) as _);
    TransportEntry::built_in("ucp", Reach::Network, open)
}

/// Loads UCX, and says which it is and what it can use, or else why it is of no use.
pub fn describe(config: &Config) -> Result<String> {
    Ok(tuning::open_context(config)?.to_string())
}
