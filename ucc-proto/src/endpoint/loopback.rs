//! The route from a context to itself.

use std::collections::VecDeque;

use super::BufferPool;
use crate::transport::{Header, Link, Packet, PeerId, Sent, Transport};
use ucc_base::Result;

const PACKET_BYTES: usize = 64 << 10;
const PACKETS: usize = 8;

#[derive(Default)]
pub(super) struct Loopback {
    packets: VecDeque<(Header, Vec<u8>)>,
    spare: BufferPool<PACKETS>,
}

impl Transport for Loopback {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn connect(&mut self, _: PeerId, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, _: PeerId, header: &Header, payload: &[u8], _: u64) -> Result<Sent> {
        if self.packets.len() == PACKETS {
            return Ok(Sent::NoRoom);
        }
        let taken = payload.len().min(PACKET_BYTES);
        self.packets.push_back((*header, self.spare.take(&payload[..taken])));
        Ok(Sent::Taken(taken))
    }

    fn receive(&mut self, _: PeerId) -> Option<Packet<'_>> {
        self.packets.front().map(|(header, payload)| Packet::new(header, payload))
    }

    fn release(&mut self, _: PeerId) {
        self.packets.pop_front().into_iter().for_each(|(_, payload)| self.spare.give(payload));
    }
}

// SAFETY: it keeps copies, and has no key.
unsafe impl Link for Loopback {}
