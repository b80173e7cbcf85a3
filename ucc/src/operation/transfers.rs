//! Sends and receives, singly and in groups.

use std::cell::Cell;
use std::time::Duration;

use super::blocks::length;
use super::{Describe, Matched, Work, input, output};
use crate::{Buffer, BufferMut, Result, raw};

/// Sends `buffer` to a rank, which may be this one.
///
/// Between two ranks, sends and receives with equal tags match in the order of posting, and must
/// have equal lengths. A long send ends only once it is received, so two ranks that swap data post
/// their sends, or run each with its receive as a group: see [`Transfers`].
#[derive(Clone, Debug)]
pub struct SendTo<B> {
    /// What is read.
    pub buffer: B,
    peer: usize,
    tag: u32,
}

impl<B: Buffer> SendTo<B> {
    /// A send to `peer`.
    pub fn new(buffer: B, peer: usize, tag: u32) -> Self {
        Self { buffer, peer, tag }
    }
}

/// Fills `buffer` from a rank's [`SendTo`] with the same tag.
#[derive(Clone, Debug)]
pub struct RecvFrom<B> {
    /// What is written.
    pub buffer: B,
    peer: usize,
    tag: u32,
}

impl<B: BufferMut> RecvFrom<B> {
    /// A receive from `peer`.
    pub fn new(buffer: B, peer: usize, tag: u32) -> Self {
        Self { buffer, peer, tag }
    }
}

/// A send, a receive, or a group of them that proceed together: a tuple, array, `Vec`, `Option` or
/// `&mut` slice of those, nested at will.
///
/// ```
/// use ucc::{RecvFrom, SendTo};
///
/// ucc::run_threads(3, |context| {
///     let world = context.world();
///     let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
///     let mut received = [0];
///     world.run((SendTo::new([world.rank()], next, 0), RecvFrom::new(&mut received, previous, 0)))?;
///     assert_eq!(received, [previous]);
///     Ok(())
/// })?;
/// # Ok::<(), ucc::Error>(())
/// ```
pub trait Transfers: List + Sized {
    /// Fails the team if the transfers have not ended this long after they were started.
    fn timeout(self, timeout: Duration) -> Timed<Self> {
        Timed { transfers: self, timeout }
    }
}

/// Sends and receives with a [timeout](Transfers::timeout).
#[derive(Clone, Debug)]
pub struct Timed<T> {
    /// The sends and receives.
    pub transfers: T,
    timeout: Duration,
}

impl<T: List> Transfers for T {}

// `pub` only to appear in bounds.
pub trait List {
    #[doc(hidden)] // Not API.
    fn list(&mut self, transfers: &mut Vec<raw::Transfer>);
}

fn transfer(direction: raw::Direction, peer: usize, tag: u32, side: raw::Buffer) -> raw::Transfer {
    let bytes = length(&side) * side.datatype.bytes();
    raw::Transfer::new(direction, peer, tag, side.base, bytes, side.memory)
}

impl<B: Buffer> List for SendTo<B> {
    fn list(&mut self, transfers: &mut Vec<raw::Transfer>) {
        transfers.push(transfer(raw::Direction::Send, self.peer, self.tag, input(&self.buffer)));
    }
}

impl<B: BufferMut> List for RecvFrom<B> {
    fn list(&mut self, transfers: &mut Vec<raw::Transfer>) {
        let side = output(&mut self.buffer);
        transfers.push(transfer(raw::Direction::Recv, self.peer, self.tag, side));
    }
}

macro_rules! collections {
    ($([$($generics:tt)*] $collection:ty),*) => {$(
        impl<T: List, $($generics)*> List for $collection {
            fn list(&mut self, transfers: &mut Vec<raw::Transfer>) {
                self.iter_mut().for_each(|member| member.list(transfers));
            }
        }
    )*};
}

collections!([] &mut [T], [const N: usize] [T; N], [] Vec<T>, [] Option<T>);

macro_rules! tuples {
    ($(($($index:tt $member:ident),*))*) => {$(
        impl<$($member: List),*> List for ($($member,)*) {
            fn list(&mut self, transfers: &mut Vec<raw::Transfer>) {
                $(self.$index.list(transfers);)*
            }
        }
    )*};
}

tuples!((0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D));

impl<T: List> Matched for T {}
impl<T: List> Matched for Timed<T> {}

impl<T: List> Describe for T {
    fn describe<R>(&mut self, _: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
        listed(self, |transfers| submit(Work::Transfers(transfers, None)))
    }
}

impl<T: List> Describe for Timed<T> {
    fn describe<R>(&mut self, _: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
        listed(&mut self.transfers, |list| submit(Work::Transfers(list, Some(self.timeout))))
    }
}

/// Lends `then` the group's transfers, in a list that the thread reuses.
fn listed<R>(group: &mut impl List, then: impl FnOnce(&[raw::Transfer]) -> R) -> R {
    thread_local!(static SPARE: Cell<Vec<raw::Transfer>> = const { Cell::new(Vec::new()) });
    let mut transfers = SPARE.try_with(Cell::take).unwrap_or_default();
    transfers.clear();
    group.list(&mut transfers);
    let result = then(&transfers);
    let _ = SPARE.try_with(|spare| spare.set(transfers));
    result
}
