//! Host memory between the processes of a node.
//!
//! Each context owns one anonymous memory file that its peers map. It has no name in any file
//! system, so nothing stays behind however a process ends. A message travels in one of four ways:
//!
//! | Protocol | When | Copies |
//! |---|---|---|
//! | inline | it fits a slot of the ring to its receiver | 2 |
//! | pipelined | it is cut into cells from the sender's pool | 2, side by side |
//! | single copy | it is large, and the receiver may read the sender's memory | 1, by the kernel |
//! | mapped | it lies in a [`SharedMemory`] | 1, or none for a reduction |

mod cells;
mod distance;
mod mapping;
mod peer;
mod process;
mod read_cost;
mod ring;
mod segment;
pub mod settings;
mod shared_memory;
mod signals;
mod sync;
mod transport;

pub use segment::MAX_PEERS;
pub use shared_memory::SharedMemory;
use ucc_core::transport::{Reach, TransportEntry};

/// The transport, as a context registers it.
pub fn entry() -> TransportEntry {
    let open = |config: &_| Ok(Box::new(transport::Shm::open(config)?) as _);
    // SAFETY: `Shm` keeps the contracts of its methods.
    unsafe { TransportEntry::built_in("shm", Reach::Node, open) }
}
