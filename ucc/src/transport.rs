//! Transports of your own.
//!
//! A [`Transport`] carries ordered packets to each peer. Matching, reductions and errors are the
//! library's business, so five methods are enough to run every collective.
//! [`ContextBuilder::transport`](crate::ContextBuilder::transport) adds one to a context.

pub use ucc_core::transport::{
    CHUNK_MULTIPLE, Counters, Doorbell, Event, Header, MIN_PACKET_BYTES, Packet, PeerId, Reach,
    Sent, Transport, TransportEntry,
};
