//! The collectives whose blocks all have one length.

use super::{Describe, Details, Source, Work, options, output};
use crate::{Buffer, BufferMut, Collective, InPlace, Reduction, Result, raw};

/// Defines collectives from a source, or in place, to a destination.
macro_rules! with_two_buffers {
    ($($(#[$doc:meta])* $name:ident($($parameter:ident: $type:ty),*) => $details:expr;
       $(#[$in_place_doc:meta])* in_place)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name<S, D> {
            /// What is read.
            pub src: S,
            /// What is written.
            pub dst: D,
            details: Details,
        }

        impl<S: Buffer, D: BufferMut<Element = S::Element>> $name<S, D> {
            /// A call from `src` to `dst`.
            #[inline]
            pub fn new(src: S, dst: D, $($parameter: $type),*) -> Self {
                Self { src, dst, details: $details }
            }
        }

        impl<D: BufferMut> $name<InPlace, D> {
            $(#[$in_place_doc])*
            #[inline]
            pub fn in_place(buffer: D, $($parameter: $type),*) -> Self {
                Self { src: InPlace, dst: buffer, details: $details }
            }
        }

        impl<S: Source, D: BufferMut> Describe for $name<S, D> {
            #[inline]
            fn describe<R>(&mut self, _: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
                let (src, dst) = (self.src.side(), output(&mut self.dst));
                submit(Work::Collective(self.details.call(Collective::$name, src, dst)))
            }
        }

        options!($name<S, D>);
    )*};
}

with_two_buffers! {
    /// Every rank gets every rank's `src`, in rank order.
    Allgather() => Details::PLAIN;
    /// A call whose input is this rank's block of `buffer`.
    in_place

    /// Every rank gets the reduction of all ranks' `src`, with the same bits.
    Allreduce(op: impl Into<Reduction<D::Element>>) => Details::new(op.into().op, 0);
    /// A call whose result replaces its input. All ranks must be in place, or none.
    in_place

    /// Block `j` of rank `i`'s `src` becomes block `i` of rank `j`'s `dst`.
    Alltoall() => Details::PLAIN;
    /// A call whose result replaces its input. All ranks must be in place, or none.
    in_place

    /// The root gets every rank's `src`, in rank order. Elsewhere `dst` is unused and may be empty.
    Gather(root: usize) => Details::rooted(root);
    /// A call whose input is the root's own block of `buffer`, and elsewhere all of `buffer`.
    in_place

    /// The root gets the reduction of all ranks' `src`. Elsewhere `dst` is unused and may be empty.
    Reduce(op: impl Into<Reduction<D::Element>>, root: usize) => Details::new(op.into().op, root);
    /// A call whose result replaces the root's input.
    in_place

    /// Rank `i` gets block `i` of the reduction of all ranks' `src`.
    ReduceScatter(op: impl Into<Reduction<D::Element>>) => Details::new(op.into().op, 0);
    /// A call whose input is all of `buffer`, and whose result replaces this rank's block of it.
    in_place

    /// Rank `i` gets block `i` of the root's `src`. Elsewhere `src` is unused and may be empty.
    Scatter(root: usize) => Details::rooted(root);
    /// A call in which `buffer` is the source at the root, and the destination elsewhere.
    in_place
}

/// Every rank gets the root's `buffer`.
#[derive(Clone, Debug)]
pub struct Bcast<B> {
    /// What the root reads and the others write.
    pub buffer: B,
    details: Details,
}

impl<B: BufferMut> Bcast<B> {
    /// A call from `root` to all.
    #[inline]
    pub fn new(buffer: B, root: usize) -> Self {
        Self { buffer, details: Details::rooted(root) }
    }
}

impl<B: BufferMut> Describe for Bcast<B> {
    #[inline]
    fn describe<R>(&mut self, _: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
        let (src, dst) = (Some(raw::Buffer::NONE), output(&mut self.buffer));
        submit(Work::Collective(self.details.call(Collective::Bcast, src, dst)))
    }
}

options!(Bcast<B>);

/// Defines collectives that only synchronise.
macro_rules! without_buffers {
    ($($(#[$doc:meta])* $name:ident($($parameter:ident)?) => $details:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            details: Details,
        }

        impl $name {
            /// Describes the call.
            #[inline]
            pub fn new($($parameter: usize)?) -> Self {
                Self { details: $details }
            }
        }

        impl Describe for $name {
            #[inline]
            fn describe<R>(&mut self, _: usize, submit: impl FnOnce(Work) -> Result<R>) -> Result<R> {
                let none = raw::Buffer::NONE;
                submit(Work::Collective(self.details.call(Collective::$name, Some(none), none)))
            }
        }

        options!($name);
    )*};
}

without_buffers! {
    /// No rank leaves before all have entered.
    Barrier() => Details::PLAIN;
    /// The root does not leave before all ranks have entered.
    Fanin(root) => Details::rooted(root);
    /// No rank leaves before the root has entered.
    Fanout(root) => Details::rooted(root);
}

impl Default for Barrier {
    fn default() -> Self {
        Self::new()
    }
}
