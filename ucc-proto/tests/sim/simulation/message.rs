//! One message of the workload: its buffers, and what each side has done about it.

use std::sync::Arc;

use ucc_base::{CustomOp, Datatype, Op, Reducer, Result};
use ucc_proto::endpoint::{Envelope, Key, SendHandle, Sink};
use ucc_proto::signature::Signature;

use super::Dice;

/// No power of two, so that packets cut elements in two.
pub const ELEMENT_BYTES: usize = 24;
/// What a buffer is filled with once its owner has it back.
pub const POISON: u8 = 0xdd;
const SPARE: u8 = 0xcc;
/// That of the messages which are received from any peer.
pub const WILDCARD_TAG: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Send,
    Recv,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Unposted,
    Posted,
    /// A descriptor that waits for `mark_ready`.
    Withheld,
    /// The receiver wants fragments, and these bytes have been given to the endpoint.
    Requested(usize),
    /// A probe that waits for its next call.
    Matched,
    Replying,
    Ended,
}

pub struct Message {
    pub from: usize,
    pub to: usize,
    pub key: Key,
    /// By [`Side`].
    pub states: [State; 2],
    pub source: Vec<u8>,
    pub target: Vec<u8>,
    /// What the target must hold in the end.
    pub expected: Vec<u8>,
    pub descriptor: [u8; 40],
    pub handle: Option<SendHandle>,
    /// How many more times the send completes as `Sent`.
    pub sends_in_flight: usize,
    /// Whether the bytes pass through a link, which then counts them.
    pub is_carried: bool,
    /// Whether a receive from any peer has taken it.
    pub is_taken: bool,
}

impl Message {
    pub fn new(dice: &mut Dice, (from, to): (usize, usize), key: Key, bytes: usize) -> Self {
        let salt = dice.below(256);
        let source = Vec::from_iter((0..bytes).map(|at| (at ^ at >> 8).wrapping_add(salt) as u8));
        Self {
            from,
            to,
            key,
            states: [State::Unposted; 2],
            target: vec![salt as u8; bytes],
            expected: source.clone(),
            source,
            descriptor: [1; 40],
            handle: None,
            sends_in_flight: 0,
            is_carried: true,
            is_taken: false,
        }
    }

    pub fn rank(&self, side: Side) -> usize {
        [self.from, self.to][side as usize]
    }

    pub fn buffer(&mut self, side: Side) -> &mut Vec<u8> {
        if side == Side::Send { &mut self.source } else { &mut self.target }
    }

    pub fn envelope(&mut self, side: Side) -> Envelope {
        Envelope {
            key: self.key,
            signature: Signature::TRANSFER.for_message(self.buffer(side).len()),
        }
    }

    /// Lengthens the target by bytes that must stay as they are.
    pub fn make_room(&mut self, bytes: usize) -> (*mut u8, usize) {
        self.target = vec![SPARE; bytes];
        (self.target.as_mut_ptr(), bytes)
    }

    /// Whether the target has `bytes`, and nothing was written after them.
    pub fn holds(&self, bytes: &[u8]) -> bool {
        self.target.strip_prefix(bytes).is_some_and(|rest| rest.iter().all(|&byte| byte == SPARE))
    }

    /// A sink that reduces into the target, which then is expected to hold the result.
    pub fn reducing_sink(&mut self, reducer: &Reducer, peer_is_left: bool) -> Sink {
        let output = self.target.as_mut_ptr();
        let (theirs, local) = (self.expected.as_mut_ptr(), output.cast_const());
        let [left, right] = if peer_is_left { [theirs, local] } else { [local, theirs] };
        // SAFETY: the buffers have one length, which is a multiple of the element's.
        unsafe { reducer.combine(theirs, left, right, self.target.len()).unwrap() };
        Sink::Reduce { output, local, peer_is_left, reducer }
    }
}

/// Subtracts the reversed right element, so that a swap of inputs or a cut element shows.
struct Skewed;

impl CustomOp for Skewed {
    unsafe fn combine(
        &self,
        to: *mut u8,
        left: *const u8,
        right: *const u8,
        count: usize,
    ) -> Result<()> {
        type Element = [u8; ELEMENT_BYTES];
        for at in (0..count).map(|index| index * ELEMENT_BYTES) {
            // SAFETY: the caller's contract.
            let [left, right] =
                [left, right].map(|it| unsafe { it.add(at).cast::<Element>().read() });
            let result =
                std::array::from_fn(|i| left[i].wrapping_sub(right[ELEMENT_BYTES - 1 - i]));
            // SAFETY: the caller's contract.
            unsafe { to.add(at).cast::<Element>().write(result) };
        }
        Ok(())
    }
}

pub fn reducers() -> [Reducer; 2] {
    let skewed =
        Reducer::new(Datatype::Opaque(ELEMENT_BYTES as u32), &Op::Custom(Arc::new(Skewed)));
    [Reducer::new(Datatype::Uint64, &Op::Sum).unwrap(), skewed.unwrap()]
}
