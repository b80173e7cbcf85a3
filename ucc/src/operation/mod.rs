//! The descriptors of operations, and their translation to the raw tier.
//!
//! This is where safe buffers become pointers, so it checks what the raw tier must take on trust:
//! that every block lies inside its buffer, and that no two written blocks overlap.

mod blocks;
mod transfers;
mod uniform;
mod vector;

use std::time::Duration;

pub use transfers::{RecvFrom, SendTo, Timed, Transfers};
pub use uniform::*;
pub use vector::*;

use crate::{Buffer, BufferMut, Collective, Datatype, Element, InPlace, Op, Result, raw};

/// Something that a [`Team`](crate::Team) can run, post or keep: a collective's descriptor, a
/// send, a receive, or a group of those. Only the library implements it.
pub trait Operation: Describe {}

impl<T: Describe> Operation for T {}

// The items from here on are `pub` only to appear in bounds. Users cannot name them.
pub trait Describe: Matched {
    /// Shows `submit` the raw form of the operation on `rank`. Its pointers hold until `self` is
    /// next used, moved or dropped.
    #[doc(hidden)] // Not API.
    fn describe<R>(&mut self, rank: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R>;
}

pub trait Matched {
    /// How the operation finds its peers.
    #[doc(hidden)] // Not API.
    fn matching(&self) -> Matching {
        Matching::Transfers
    }
}

#[derive(Clone, Copy)]
pub enum Matching {
    /// By its tag, or else by its place in the team's order.
    Collective(Option<u16>),
    Transfers,
}

/// Describes a new call of `team` to `submit`.
///
/// A collective that gets no further, by a refusal or a panic in the user's code, must still take
/// its place in the team's order. Otherwise this rank's next call would match what the others make
/// of this one.
#[inline(always)]
pub(crate) fn submit<R>(
    team: &raw::Team,
    operation: &mut impl Operation,
    submit: impl FnOnce(Work) -> Result<R>,
) -> Result<R> {
    let skip = SkipOnDrop(team, operation.matching());
    operation.describe(team.rank(), move |work| {
        std::mem::forget(skip);
        submit(work)
    })
}

struct SkipOnDrop<'a>(&'a raw::Team, Matching);

impl Drop for SkipOnDrop<'_> {
    #[cold]
    fn drop(&mut self) {
        if let Self(team, Matching::Collective(tag)) = *self {
            team.skip_call(tag);
        }
    }
}

pub enum Work<'a> {
    Collective(raw::Call<'a>),
    Transfers(&'a [raw::Transfer], Option<Duration>),
}

/// The input of a collective: a buffer, or [`InPlace`].
pub trait Source {
    fn side(&self) -> Option<raw::Buffer<'static>>;
}

impl<B: Buffer> Source for B {
    #[inline]
    fn side(&self) -> Option<raw::Buffer<'static>> {
        Some(input(self))
    }
}

impl Source for InPlace {
    #[inline]
    fn side(&self) -> Option<raw::Buffer<'static>> {
        None
    }
}

#[inline]
fn input<B: Buffer>(buffer: &B) -> raw::Buffer<'static> {
    let (memory, elements) = (buffer.memory(), buffer.elements());
    raw::Buffer::new(elements.cast_mut().cast(), elements.len(), datatype::<B>(), memory)
}

#[inline]
fn output<B: BufferMut>(buffer: &mut B) -> raw::Buffer<'static> {
    let (memory, elements) = (buffer.memory(), buffer.elements_mut());
    raw::Buffer::new(elements.cast(), elements.len(), datatype::<B>(), memory)
}

#[inline]
fn datatype<B: Buffer>() -> Datatype {
    const {
        let bytes = size_of::<B::Element>();
        assert!(bytes > 0 && bytes == B::Element::DATATYPE.bytes(), "the element's size is wrong");
    }
    B::Element::DATATYPE
}

/// What a collective has besides its buffers.
#[derive(Clone, Debug)]
struct Details {
    op: Op,
    root: usize,
    timeout: Option<Duration>,
    tag: Option<u16>,
}

impl Details {
    const PLAIN: Self = Self { op: Op::Sum, root: 0, timeout: None, tag: None };

    #[inline]
    fn new(op: Op, root: usize) -> Self {
        Self { op, root, timeout: None, tag: None }
    }

    #[inline]
    fn rooted(root: usize) -> Self {
        Self::new(Op::Sum, root)
    }

    /// A call from `src` to `dst`, in place if there is no `src`.
    #[inline]
    fn call<'a>(
        &self,
        collective: Collective,
        src: Option<raw::Buffer<'a>>,
        dst: raw::Buffer<'a>,
    ) -> raw::Call<'a> {
        // With a root, the one buffer of an in-place call is the source on some ranks.
        let mut call = raw::Call::new(collective, src.unwrap_or(dst), dst);
        call.in_place = src.is_none();
        (call.op, call.root) = (self.op.clone(), self.root);
        (call.timeout, call.tag) = (self.timeout, self.tag);
        call
    }
}

/// Gives each descriptor the options that all collectives have.
macro_rules! options {
    ($($descriptor:ident $(<$($parameter:ident),*>)?),* $(,)?) => {$(
        impl$(<$($parameter),*>)? $descriptor$(<$($parameter),*>)? {
            /// Fails the team if the call has not ended this long after it was started.
            #[must_use]
            pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
                self.details.timeout = Some(timeout);
                self
            }

            /// Matches the call with its peers by `tag`, not by the order of the team's calls.
            #[must_use]
            pub fn tag(mut self, tag: u16) -> Self {
                self.details.tag = Some(tag);
                self
            }
        }

        impl$(<$($parameter),*>)? super::Matched for $descriptor$(<$($parameter),*>)? {
            #[inline]
            fn matching(&self) -> super::Matching {
                super::Matching::Collective(self.details.tag)
            }
        }
    )*};
}

use options;
