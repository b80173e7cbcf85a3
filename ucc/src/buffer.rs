//! Element types, and the buffers that hold them.

use std::sync::Arc;

use ucc_core::{Datatype, Memory};

/// A type that buffers may hold.
///
/// Any plain-data type of yours can be one, by an empty `impl`. It is then moved as bytes, and
/// reduced only by [`Reduction::from_fn`](crate::Reduction::from_fn).
pub trait Element: bytemuck::Pod + Send + Sync {
    /// The library's name for the type. A call does not compile unless the sizes agree.
    const DATATYPE: Datatype = Datatype::Opaque(size_of::<Self>() as u32);
}

macro_rules! elements {
    ($($element:ty => $datatype:ident),* $(,)?) => {
        $(impl Element for $element {
            const DATATYPE: Datatype = Datatype::$datatype;
        })*
    };
}

elements! {
    i8 => Int8, i16 => Int16, i32 => Int32, i64 => Int64, i128 => Int128, isize => Int64,
    u8 => Uint8, u16 => Uint16, u32 => Uint32, u64 => Uint64, u128 => Uint128, usize => Uint64,
    half::f16 => Float16, half::bf16 => Bfloat16, f32 => Float32, f64 => Float64,
    num_complex::Complex32 => Float32Complex, num_complex::Complex64 => Float64Complex,
}

impl<T: Element, const N: usize> Element for [T; N] {}

/// Elements that a call can read: a slice, array, `Vec` or device buffer, or a reference to one.
///
/// # Safety
/// [`elements`](Self::elements) gives memory of the kind [`memory`](Self::memory). As long as the
/// value is not moved, dropped or borrowed mutably, that memory stays valid and nothing writes it.
pub unsafe trait Buffer {
    /// The type of the elements.
    type Element: Element;

    /// Where the elements live. The library never dereferences a device address on the host.
    #[inline]
    fn memory(&self) -> Memory {
        Memory::Host
    }

    /// The address and number of the elements.
    fn elements(&self) -> *const [Self::Element];
}

/// Elements that a call can also write.
///
/// # Safety
/// As for [`Buffer`], and nothing else reads the memory meanwhile either.
pub unsafe trait BufferMut: Buffer {
    /// The address and number of the elements, for writing.
    fn elements_mut(&mut self) -> *mut [Self::Element];
}

macro_rules! slices {
    ($([$($generics:tt)*] $buffer:ty),*) => {$(
        // SAFETY: plain data has no interior mutability, so only a `&mut` can change or free it.
        unsafe impl<T: Element, $($generics)*> Buffer for $buffer {
            type Element = T;

            #[inline]
            fn elements(&self) -> *const [T] {
                &self[..]
            }
        }

        // SAFETY: the value is the only way to its elements.
        unsafe impl<T: Element, $($generics)*> BufferMut for $buffer {
            #[inline]
            fn elements_mut(&mut self) -> *mut [T] {
                &mut self[..]
            }
        }
    )*};
}

slices!([] [T], [const N: usize] [T; N], [] Vec<T>);
pub(crate) use slices;

macro_rules! pointers {
    (shared: $($shared:ty),*; unique: $($unique:ty),*) => {
        $(
            // SAFETY: the pointer keeps its buffer in place, and lends it mutably only when it is
            // itself borrowed so.
            unsafe impl<B: Buffer + ?Sized> Buffer for $shared {
                type Element = B::Element;

                #[inline]
                fn memory(&self) -> Memory {
                    B::memory(self)
                }

                #[inline]
                fn elements(&self) -> *const [B::Element] {
                    B::elements(self)
                }
            }
        )*
        $(
            // SAFETY: the pointer is the only way to its buffer.
            unsafe impl<B: BufferMut + ?Sized> BufferMut for $unique {
                #[inline]
                fn elements_mut(&mut self) -> *mut [B::Element] {
                    B::elements_mut(self)
                }
            }
        )*
    };
}

pointers!(shared: &B, Arc<B>, &mut B, Box<B>; unique: &mut B, Box<B>);

/// Takes the place of the source in a call whose one buffer is both input and output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InPlace;

/// A buffer with one block for each rank, as the vector collectives take it.
///
/// `C` is any list of `usize`, owned or borrowed. Counts and displacements are in elements.
#[derive(Clone, Debug)]
pub struct Blocks<B, C> {
    /// The elements.
    pub buffer: B,
    pub(crate) counts: C,
    pub(crate) displacements: Option<C>,
}

impl<B: Buffer, C: AsRef<[usize]>> Blocks<B, C> {
    /// Blocks that follow each other from the start of the buffer.
    pub fn packed(buffer: B, counts: C) -> Self {
        Self { buffer, counts, displacements: None }
    }

    /// Blocks that start at `displacements`, in any order. Those that are written may not overlap.
    pub fn at(buffer: B, counts: C, displacements: C) -> Self {
        Self { buffer, counts, displacements: Some(displacements) }
    }
}
