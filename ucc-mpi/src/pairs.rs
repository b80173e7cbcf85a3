//! `MPI_MINLOC` and `MPI_MAXLOC` on the usual pairs.

use std::marker::PhantomData;
use std::sync::{Arc, LazyLock};

use ucc::Op;
use ucc::raw::CustomOp;

use crate::datatype::{Class, Layout};

/// A pair as it is in a message.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Pair<V, I>(V, I);

struct Locate<V, I, const IS_MAX: bool>(PhantomData<fn(V, I)>);

impl<V: Copy + PartialOrd, I: Copy + PartialOrd, const IS_MAX: bool> CustomOp
    for Locate<V, I, IS_MAX>
{
    unsafe fn combine(
        &self,
        output: *mut u8,
        left: *const u8,
        right: *const u8,
        count: usize,
    ) -> ucc::Result<()> {
        for index in 0..count {
            // SAFETY: the caller's contract, and a pair needs no alignment.
            unsafe {
                let read = |side: *const u8| side.cast::<Pair<V, I>>().add(index).read();
                let (Pair(a, i), Pair(b, j)) = (read(left), read(right));
                let is_right = (if IS_MAX { b > a } else { b < a }) | (b == a) & (j < i);
                let chosen = std::hint::select_unpredictable(is_right, Pair(b, j), Pair(a, i));
                output.cast::<Pair<V, I>>().add(index).write(chosen);
            }
        }
        Ok(())
    }
}

/// The operation on packed pairs of this layout, if there is a loop for them.
#[inline]
pub fn locate(layout: &Layout, is_max: bool) -> Option<Op> {
    macro_rules! of {
        ($value:ty, $index:ty) => {{
            static OPS: LazyLock<[Op; 2]> = LazyLock::new(|| {
                let min = Arc::new(Locate::<$value, $index, false>(PhantomData));
                [Op::Custom(min), Op::Custom(Arc::new(Locate::<$value, $index, true>(PhantomData)))]
            });
            Some(OPS[usize::from(is_max)].clone())
        }};
    }
    match (layout.class, layout.size) {
        (Class::SignedAndInt, 8) => of!(i32, i32),
        (Class::SignedAndInt, 12) => of!(i64, i32),
        (Class::RealAndInt, 8) => of!(f32, i32),
        (Class::RealAndInt, 12) => of!(f64, i32),
        (Class::TwoReals, 8) => of!(f32, f32),
        (Class::TwoReals, 16) => of!(f64, f64),
        _ => None,
    }
}
