//! Host memory between the processes of a node.
//!
//! Each context owns one anonymous memory file that its peers map. It has no name in any file
//! system, so nothing stays behind however a process ends. A message travels in one of four ways:
//!
//! | Way | Serves | Why |
//! |---|---|---|
//! | inline | up to 464 bytes | Flag, header and the first 16 bytes share a cache line |
//! | cells | anything longer | Two copies run side by side, and a reduction reads the cell |
//! | single copy | above 4 KiB | `process_vm_readv` needs nothing from the sender |
//! | mapped | from 8 KiB in a [`SharedMemory`] | No system call and no staging |
//!
//! Whether cells or the single copy are faster, and with which instructions, differs by processor,
//! size, input and the distance between the cores. So it is measured, for each peer, size class and
//! role of a message. A sender times its fills and says in each packet what they took. The receiver
//! adds its drains or reads, feeds a `Chooser`, and publishes the way that it wants next. Waiting
//! for a late rank is not timed. In an exchange one rank of the pair decides for both directions,
//! since a rank that both fills and reads does two copies in turn.
//!
//! A message that fits the sender's pool never depends on its receiver. If it was exposed for the
//! single copy and is still unread after about 200 µs, the sender recalls its key and fills cells.
//!
//! A rank that has received a short message starts to take the lines of its next slot and cell to
//! that peer into its own cache. Between chiplets that takes as long as the message itself, and it
//! passes while the next call is made.
//!
//! Each peer has its own share of the cells, and only a pipeline to one of a few peers gets more. So
//! a rank maps little of each other rank's pool.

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
