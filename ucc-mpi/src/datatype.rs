//! Where the bytes of a datatype lie, and how to pack them in host memory.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use mpi_sys::{MPI_Comm, MPI_Datatype};
use rustc_hash::FxHashMap;

use crate::mpi::{Mpi, Number, Word, call};
use crate::outcome::{Served, Unserved};
use crate::scratch::{ALIGNMENT, Scratch};

/// The most bytes in one call of `MPI_Pack`, whose sizes are `int`.
pub const MOST_PACKED: usize = 1 << 30;

/// The bytes of an `MPI_DOUBLE_INT` or `MPI_LONG_INT`, which MPIs are slow to pack.
type PaddedPair = [u8; 12];

/// The groups of predefined datatypes, by the reductions that they have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Signed,
    Unsigned,
    Real,
    Complex,
    Byte,
    Bool,
    /// Fortran's, whose true depends on the compiler.
    Logical,
    SignedAndInt,
    RealAndInt,
    TwoReals,
    Other,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub handle: MPI_Datatype,
    pub class: Class,
    /// The bytes of data in an element.
    pub size: usize,
    /// From one element to the next.
    pub extent: isize,
    /// From an element's address to its lowest byte, and from there to past its highest.
    start: isize,
    span: usize,
    /// Whether an element's bytes follow each other in memory as they do in a message.
    is_run: bool,
    is_predefined: bool,
}

impl Layout {
    /// Whether any number of elements are one run of bytes.
    #[inline]
    pub fn is_dense(&self) -> bool {
        self.is_run && self.extent == self.size as isize
    }
}

/// Elements in the program's memory.
#[derive(Clone, Copy)]
pub struct Region {
    pub address: *mut u8,
    pub count: usize,
    pub layout: Layout,
}

impl Region {
    /// Its length when packed.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.layout.size
    }

    /// Its first byte, if it needs no packing.
    #[inline]
    pub fn run(&self) -> Option<*mut u8> {
        let is_run = self.layout.is_dense() || self.layout.is_run && self.count == 1;
        (is_run || self.bytes() == 0).then(|| self.address.wrapping_offset(self.layout.start))
    }

    /// From its address to its lowest byte, and to past its highest. It is not empty.
    pub fn bounds(&self) -> Range<isize> {
        let Layout { start, span, extent, .. } = self.layout;
        let last = extent.wrapping_mul(self.count as isize - 1);
        start.wrapping_add(last.min(0))..start.wrapping_add(span as isize).wrapping_add(last.max(0))
    }

    /// A region of the same shape in scratch memory. It is not empty.
    pub fn twin(&self) -> Served<(Self, Scratch)> {
        let bounds = self.bounds();
        let mut scratch = Scratch::new(bounds.len().saturating_add(ALIGNMENT))?;
        let lowest = bounds.start & -(ALIGNMENT as isize);
        Ok((Self { address: scratch.start().wrapping_offset(-lowest), ..*self }, scratch))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Pack,
    Unpack,
}

pub struct Datatypes {
    mpi: &'static Mpi,
    /// A layout is measured on first use, since an MPI may refuse a type that its header names.
    predefined: FxHashMap<Word, (Class, OnceLock<Layout>)>,
    predefined_combiners: [c_int; 4],
    /// Those that repeat one older type at regular steps.
    regular_combiners: [c_int; 6],
    /// The library's own communicator, which returns its errors.
    comm: MPI_Comm,
}

impl Datatypes {
    pub fn new(mpi: &'static Mpi, comm: MPI_Comm) -> Self {
        let entry = |(class, handle)| {
            let class = match class {
                "signed" => Class::Signed,
                "unsigned" => Class::Unsigned,
                "real" => Class::Real,
                "complex" => Class::Complex,
                "byte" => Class::Byte,
                "bool" => Class::Bool,
                "logical" => Class::Logical,
                "signed and int" => Class::SignedAndInt,
                "real and int" => Class::RealAndInt,
                "two reals" => Class::TwoReals,
                _ => Class::Other,
            };
            (Word::of(handle), (class, OnceLock::new()))
        };
        let combiner = |name| mpi.constant(&format!("COMBINER_{name}"));
        Self {
            mpi,
            predefined: mpi.datatypes().map(entry).collect(),
            predefined_combiners: ["NAMED", "F90_INTEGER", "F90_REAL", "F90_COMPLEX"].map(combiner),
            regular_combiners: ["DUP", "RESIZED", "CONTIGUOUS", "VECTOR", "HVECTOR", "SUBARRAY"]
                .map(combiner),
            comm,
        }
    }

    /// # Safety
    /// The handle is live or null.
    #[inline]
    pub unsafe fn layout(&self, handle: MPI_Datatype) -> Served<Layout> {
        let entry = self.predefined.get(&Word::of(handle));
        if let Some(&layout) = entry.and_then(|(_, layout)| layout.get()) {
            return Ok(layout);
        }
        // SAFETY: the caller's contract.
        let layout = unsafe { self.measure(handle) }?;
        Ok(entry
            .map_or(layout, |(class, it)| *it.get_or_init(|| Layout { class: *class, ..layout })))
    }

    #[inline(never)]
    unsafe fn measure(&self, handle: MPI_Datatype) -> Served<Layout> {
        let mpi = self.mpi;
        if mpi.is_null(handle) {
            return Err(Unserved::refusal(mpi_sys::MPI_ERR_TYPE, "the datatype is null"));
        }
        // SAFETY: the contract of `layout`, and the older type is a handle of ours to free.
        unsafe {
            let size = call!(mpi.PMPI_Type_size_x(handle; size))? as usize;
            let (_, extent) = call!(mpi.PMPI_Type_get_extent_x(handle; lower, extent))?;
            let (start, span) = call!(mpi.PMPI_Type_get_true_extent_x(handle; start, span))?;
            let (extent, start, span) = (extent as isize, start as isize, span as usize);
            let (lengths, combiner) = self.envelope(handle)?;
            let is_predefined = self.predefined_combiners.contains(&combiner);
            let mut is_run = span == size && is_predefined;
            // A type without gaps may still list its bytes in another order.
            if span == size && self.regular_combiners.contains(&combiner) {
                let mut older = self.layout(self.older_type(handle, lengths)?)?;
                let repeats_in_order = older.is_dense() && start >= older.start;
                is_run = older.is_run && (older.size == size || repeats_in_order);
                if !older.is_predefined {
                    call!(mpi.PMPI_Type_free(&mut older.handle))?;
                }
            }
            let class = Class::Other;
            Ok(Layout { handle, class, size, extent, start, span, is_run, is_predefined })
        }
    }

    /// How many integers, addresses and large counts have made a type, and by which combiner.
    unsafe fn envelope(&self, handle: MPI_Datatype) -> Served<([Number; 3], c_int)> {
        let mpi = self.mpi;
        // SAFETY: the contract of `layout`.
        unsafe {
            #[cfg(large_counts)]
            let (ints, addresses, counts, _, combiner) = call!(mpi.PMPI_Type_get_envelope_c(handle; ints, addresses, counts, types, combiner))?;
            #[cfg(not(large_counts))]
            let ((ints, addresses, _, combiner), counts) =
                (call!(mpi.PMPI_Type_get_envelope(handle; ints, addresses, types, combiner))?, 0);
            Ok(([ints, addresses, counts], combiner))
        }
    }

    /// The one type that a type with this envelope is made of.
    unsafe fn older_type(
        &self,
        handle: MPI_Datatype,
        lengths: [Number; 3],
    ) -> Served<MPI_Datatype> {
        let mut rooms = lengths.map(|length| vec![0_i64; length as usize]);
        let (mpi, [a, b, _c], [i, j, _k]) =
            (self.mpi, rooms.each_mut().map(Vec::as_mut_ptr), lengths);
        // SAFETY: the contract of `layout`, and each list has room for its numbers.
        unsafe {
            #[cfg(large_counts)]
            return call!(mpi.PMPI_Type_get_contents_c(handle, i, j, _k, 1, a.cast(), b.cast(), _c; older));
            #[cfg(not(large_counts))]
            return call!(mpi.PMPI_Type_get_contents(handle, i, j, 1, a.cast(), b.cast(); older));
        }
    }

    /// Copies between a region and its packed form.
    ///
    /// # Safety
    /// Both are valid host memory, and apart.
    pub unsafe fn convert(&self, way: Way, region: &Region, packed: *mut u8) -> Served {
        if let Some(run) = region.run() {
            let (from, to) = if way == Way::Pack { (run, packed) } else { (packed, run) };
            // SAFETY: the caller's contract.
            unsafe { to.copy_from_nonoverlapping(from, region.bytes()) };
            return Ok(());
        }
        let (mpi, Layout { handle, size, extent, start, is_run, .. }) = (self.mpi, region.layout);
        if is_run && size == size_of::<PaddedPair>() {
            for index in 0..region.count {
                let element = region.address.wrapping_offset(start + extent * index as isize);
                let packed = packed.wrapping_add(index * size_of::<PaddedPair>());
                let (from, to) =
                    if way == Way::Pack { (element, packed) } else { (packed, element) };
                // SAFETY: the caller's contract.
                unsafe { to.cast::<PaddedPair>().copy_from_nonoverlapping(from.cast(), 1) };
            }
            return Ok(());
        }
        let step = (MOST_PACKED / size).max(1);
        for first in (0..region.count).step_by(step) {
            let count = step.min(region.count - first) as c_int;
            let elements = region.address.wrapping_offset(extent * first as isize);
            let (packed, bytes) =
                (packed.wrapping_add(first * size), (count as usize * size) as c_int);
            // SAFETY: the caller's contract.
            unsafe {
                match way {
                    _ if size > MOST_PACKED => {
                        self.convert_by_message(way, elements, region, packed)
                    }
                    Way::Pack => call!(mpi.PMPI_Pack(
                        elements.cast(),
                        count,
                        handle,
                        packed.cast(),
                        bytes,
                        &mut 0,
                        self.comm
                    )),
                    Way::Unpack => call!(mpi.PMPI_Unpack(
                        packed.cast(),
                        bytes,
                        &mut 0,
                        elements.cast(),
                        count,
                        handle,
                        self.comm
                    )),
                }?
            }
        }
        Ok(())
    }

    /// Has this process send itself one element of a region that is too long for `MPI_Pack`.
    #[cold]
    unsafe fn convert_by_message(
        &self,
        way: Way,
        element: *mut u8,
        of: &Region,
        packed: *mut u8,
    ) -> Served {
        // Threads must not take each other's. Every MPI has tags of 15 bits.
        static TAGS: AtomicU16 = AtomicU16::new(0);
        let (mpi, comm, tag) =
            (self.mpi, self.comm, c_int::from(TAGS.fetch_add(1, Relaxed) & 0x7fff));
        let (size, byte) = (of.layout.size, mpi.constant("PACKED"));
        let counts = [size / MOST_PACKED, size % MOST_PACKED].map(|count| count as c_int);
        let starts = [0, (size - size % MOST_PACKED) as _];
        // SAFETY: the contract of `convert`, and `whole` has as many bytes as the element.
        unsafe {
            let (me, _) = mpi.position(comm)?;
            let mut part = call!(mpi.PMPI_Type_contiguous(MOST_PACKED as c_int, byte; part))?;
            let types = [part, byte];
            let mut whole = call!(mpi.PMPI_Type_create_struct(2, counts.as_ptr(), starts.as_ptr(), types.as_ptr(); whole))?;
            call!(mpi.PMPI_Type_commit(&mut whole))?;
            let mut sides = [(element.cast(), of.layout.handle), (packed.cast(), whole)];
            sides.rotate_left(usize::from(way == Way::Unpack));
            let [(from, sent), (to, received)] = sides;
            call!(mpi.PMPI_Sendrecv(from, 1, sent, me, tag, to, 1, received, me, tag, comm; status))?;
            call!(mpi.PMPI_Type_free(&mut part))?;
            call!(mpi.PMPI_Type_free(&mut whole))
        }
    }
}
