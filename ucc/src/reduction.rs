//! Reductions tied to an element type.

use std::marker::PhantomData;
use std::sync::Arc;

use ucc_core::CustomOp;

use crate::{Element, Op, Result};

/// How elements of type `T` are combined. Any [`Op`] converts into one.
#[derive(Clone, Debug)]
pub struct Reduction<T> {
    pub(crate) op: Op,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Element> Reduction<T> {
    /// A reduction of your own, for host memory. Make it once, and pass it to calls by reference.
    ///
    /// `combine` must be associative and commutative, and must not call the library. If it
    /// panics, the call fails on every rank that still needs this one.
    ///
    /// ```
    /// use ucc::{Allreduce, Reduction};
    ///
    /// let widest = Reduction::from_fn(|a: [i32; 2], b| [a[0].min(b[0]), a[1].max(b[1])]);
    /// ucc::run_threads(3, |context| {
    ///     let world = context.world();
    ///     let mut range = [[world.rank() as i32; 2]];
    ///     world.run(Allreduce::in_place(&mut range, &widest))?;
    ///     assert_eq!(range, [[0, 2]]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), ucc::Error>(())
    /// ```
    pub fn from_fn(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Op::Custom(Arc::new(Closure(combine, PhantomData))).into()
    }
}

impl<T> From<Op> for Reduction<T> {
    #[inline]
    fn from(op: Op) -> Self {
        Self { op, element: PhantomData }
    }
}

impl<T> From<&Self> for Reduction<T> {
    #[inline]
    fn from(reduction: &Self) -> Self {
        reduction.op.clone().into()
    }
}

struct Closure<T, F>(F, PhantomData<fn(T) -> T>);

impl<T: Element, F: Fn(T, T) -> T + Send + Sync> CustomOp for Closure<T, F> {
    unsafe fn combine(
        &self,
        output: *mut u8,
        left: *const u8,
        right: *const u8,
        count: usize,
    ) -> Result<()> {
        let (output, left, right) = (output.cast::<T>(), left.cast::<T>(), right.cast::<T>());
        // The core catches a panic.
        for index in 0..count {
            // SAFETY: the caller gives `count` elements, and `Reduction<T>` reaches only calls
            // on buffers of `T`, for which any bytes are valid.
            unsafe {
                let (left, right) = (left.add(index), right.add(index));
                let combined = self.0(left.read_unaligned(), right.read_unaligned());
                output.add(index).write_unaligned(combined);
            }
        }
        Ok(())
    }
}
