//! Anything that UCX reaches: InfiniBand, RoCE, EFA, TCP and its own shared memory.
//!
//! | Message | Module | Way |
//! |---|---|---|
//! | Small | `peer` | In packets, which are active messages, as far as credit allows |
//! | Large | `rendezvous` | From buffer to buffer, where the fabric can do that |
//! | Large | `pull` | Otherwise as active messages that the receiver has asked for |
//!
//! A peer that this rank talks to has one endpoint. Rendezvous adds a second, since closing its
//! endpoint is the only way to stop a transfer without the peer's help.
//!
//! UCX moves only while it is called. So that no peer depends on this rank's next call, a
//! thread makes progress whenever the program does not, and packets are flushed at exit.

mod address;
mod async_progress;
mod buffer;
mod descriptor;
mod fabric;
mod flow;
mod lease;
mod network;
mod packet;
mod peer;
mod pull;
mod queue_check;
mod rendezvous;
pub mod settings;
mod tcp;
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
    Ok(tuning::open_context(config)?.0.to_string())
}
