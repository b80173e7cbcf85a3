//! Host memory between the processes of a node.
//!
//! Each context owns one anonymous memory file that its peers map. It has no name in any file
//! system, so nothing stays behind however a process ends. A message travels in one of four ways:
//!
//! | Protocol | When | Copies |
//! |---|---|---|
//! | inline | it fits a slot of the ring to its receiver | 2 |
//! | pipelined | cells from the sender's pool have measured faster | 2, side by side |
//! | single copy | reading the sender's memory has measured faster | 1, by the kernel |
//! | mapped | it lies in a [`SharedMemory`] | 1, or none for a reduction |

mod advice;
mod arrivals;
mod cells;
mod peer;
mod ring;
mod segment;
pub mod settings;
mod shared_memory;
mod signals;
mod sync;
mod transport;
mod tuner;
mod way;

pub use segment::MAX_PEERS;
pub use shared_memory::SharedMemory;
use ucc_proto::transport::{Reach, TransportEntry};
pub use way::Way;

/// The transport, as a context registers it.
pub fn entry() -> TransportEntry {
    let open = |config: &_| Ok(Box::new(transport::Shm::open(config)?) as _);
    TransportEntry::built_in("shm", Reach::Node, open)
}
