//! The order of the packets to and from one peer, and the credit that bounds them.

use crate::packet::{Headers, Kind, PacketBuf, cost};

/// How much of a receiver's memory one sender's packets may hold.
const WINDOW_BYTES: u32 = 1 << 20;

/// The counts wrap around.
#[derive(Default)]
pub(crate) struct Flow {
    next_to_send: u16,
    next_to_receive: u16,
    /// These count the cost of the protocol's packets.
    sent: u32,
    credited: u32,
    released: u32,
    reported: u32,
    out_of_order: Vec<PacketBuf>,
}

impl Flow {
    #[inline]
    pub fn has_credit(&self) -> bool {
        self.sent.wrapping_sub(self.credited) < WINDOW_BYTES
    }

    /// Whether the peer has said that it has read every packet.
    pub fn is_all_read(&self) -> bool {
        self.sent == self.credited
    }

    /// Counts a message as sent, and returns its `sequence` and `released`.
    #[inline]
    pub fn send(&mut self, kind: Kind, payload_bytes: usize) -> (u16, u32) {
        let sequence = self.next_to_send;
        if kind.is_ordered() {
            (self.next_to_send, self.reported) = (sequence.wrapping_add(1), self.released);
        }
        if kind == Kind::Protocol {
            self.sent = self.sent.wrapping_add(cost(payload_bytes));
        }
        (sequence, self.released)
    }

    /// Takes a message that has arrived, and gives `deliver` those whose turn it then is.
    #[inline]
    pub fn receive(&mut self, mut packet: PacketBuf, mut deliver: impl FnMut(PacketBuf)) {
        if packet.headers().sequence != self.next_to_receive {
            return self.out_of_order.push(packet);
        }
        loop {
            self.advance(packet.headers());
            deliver(packet);
            let is_next = |packet: &PacketBuf| packet.headers().sequence == self.next_to_receive;
            let Some(index) = self.out_of_order.iter().position(is_next) else { return };
            packet = self.out_of_order.swap_remove(index);
        }
    }

    /// Counts a message as received if it is its turn and no other's then, and says whether it is.
    #[inline]
    pub fn receive_alone(&mut self, headers: &Headers) -> bool {
        let is_next = headers.sequence == self.next_to_receive && self.out_of_order.is_empty();
        if is_next {
            self.advance(headers);
        }
        is_next
    }

    #[inline]
    fn advance(&mut self, headers: &Headers) {
        self.credited = headers.released;
        self.next_to_receive = self.next_to_receive.wrapping_add(1);
    }

    /// Counts a packet as read, and says whether the sender should hear of its credit. Where
    /// packets flow both ways, they have told it already.
    #[inline]
    pub fn release(&mut self, payload_bytes: usize) -> bool {
        self.released = self.released.wrapping_add(cost(payload_bytes));
        self.released.wrapping_sub(self.reported) >= WINDOW_BYTES / 2
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::buffer::Pool;

    #[test]
    fn a_window_that_arrives_backwards_is_delivered_in_order_and_gives_its_credit_back() {
        let start = u16::MAX - 3;
        let mut sender = Flow { next_to_send: start, ..Flow::default() };
        let mut receiver = Flow { next_to_receive: start, ..Flow::default() };
        let message = |flow: &mut Flow, kind, payload: &[u8]| {
            let (sequence, released) = flow.send(kind, payload.len());
            let headers = Headers { sequence, released, ..Headers::zeroed() };
            PacketBuf::pack(&mut Pool::default(), &headers, payload)
        };
        let packets = Vec::from_iter((0..).map_while(|number| {
            sender.has_credit().then(|| message(&mut sender, Kind::Protocol, &[number; 64 << 10]))
        }));
        let mut numbers = Vec::new();
        for packet in packets.into_iter().rev() {
            receiver.receive(packet, |packet| numbers.push(packet.payload()[0]));
        }
        assert_eq!(numbers, Vec::from_iter(0..16));
        assert_eq!(numbers.iter().filter(|_| receiver.release(64 << 10)).count(), 9);
        sender.receive(message(&mut receiver, Kind::CreditUpdate, &[]), drop);
        assert!(sender.has_credit() && sender.is_all_read());
    }
}
