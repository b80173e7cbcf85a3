//! Copies strips between a padded tile and buffers of their own.

use super::Rect;
use crate::cuda::{DeviceBuffer, Gpu, Stream};
use crate::internals::{Kernel, Module};
use crate::{BufferMut, Element, Error, ErrorKind, Result};

/// A strip's own buffer, on the host or on a GPU.
pub type Packed<T> = Box<dyn BufferMut<Element = T> + Send>;

pub fn allocate<T: Element>(gpu: Option<&Gpu>, len: usize) -> Result<Packed<T>> {
    if let Some(gpu) = gpu {
        return Ok(Box::new(DeviceBuffer::zeroed(gpu, len)?));
    }
    let mut cells = Vec::new();
    cells.try_reserve_exact(len).map_err(|_| {
        Error::new(ErrorKind::NoResource, format!("cannot allocate a halo of {len} elements"))
    })?;
    cells.resize(len, T::zeroed());
    Ok(Box::new(cells))
}

/// A part of each plane of the tile, and the buffer that holds those parts one after another.
pub struct Strip<'a, T> {
    pub part: &'a Rect,
    pub packed: *mut T,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Pack,
    Unpack,
}

pub enum Copier {
    Host,
    Device(Kernel, Stream),
}

impl Copier {
    pub fn new(gpu: Option<&Gpu>) -> Result<Self> {
        let Some(gpu) = gpu else { return Ok(Self::Host) };
        let module = Module::from_ptx(gpu, include_str!("../../kernels/halo.ptx"))?;
        // Urgent, so that the strips do not queue behind the work that they overlap.
        Ok(Self::Device(module.kernel("halo_copy_strips")?, Stream::urgent(gpu)?))
    }

    /// Returns when the copies are done.
    ///
    /// # Safety
    /// `tile` has `shape`, the strips lie within it, and all is in the copier's kind of memory.
    /// Nothing else uses what is written, or writes what is read.
    pub unsafe fn copy<'a, T: Element>(
        &self,
        way: Way,
        tile: *mut T,
        shape: [usize; 3],
        strips: impl Iterator<Item = Strip<'a, T>>,
    ) -> Result<()> {
        // SAFETY: the caller's contract. The stream is drained whether or not all launches worked.
        unsafe {
            match self {
                Self::Host => strips.for_each(|strip| copy_on_host(way, tile, shape, &strip)),
                Self::Device(kernel, stream) => {
                    let launched = launch(kernel, stream, way, tile, shape, strips);
                    launched.and(stream.synchronize())?;
                }
            }
        }
        Ok(())
    }
}

unsafe fn copy_on_host<T>(way: Way, tile: *mut T, shape: [usize; 3], strip: &Strip<T>) {
    let ([planes, rows, columns], Strip { part, packed }) = (shape, strip);
    let (width, mut packed) = (part.columns.len(), *packed);
    for plane in 0..planes {
        for row in part.rows.clone() {
            // SAFETY: the row lies in the tile, and the packed buffer has room for every row.
            unsafe {
                let cells = tile.add((plane * rows + row) * columns + part.columns.start);
                let (from, to) = if way == Way::Pack { (cells, packed) } else { (packed, cells) };
                // A column of the usual halo would otherwise cost a call for each cell.
                if width == 1 {
                    to.copy_from_nonoverlapping(from, 1);
                } else {
                    to.copy_from_nonoverlapping(from, width);
                }
                packed = packed.add(width);
            }
        }
    }
}

/// All the neighbours of a tile that is no narrower than the halo.
const STRIPS_PER_LAUNCH: usize = 8;

/// As in halo.cu. Lengths are in words.
#[derive(Default)]
#[repr(C)]
struct Parameters {
    strips: [DeviceStrip; STRIPS_PER_LAUNCH],
    planes: usize,
    plane_pitch: usize,
    row_pitch: usize,
    word_bytes: usize,
    unpacks: usize,
}

#[derive(Default)]
#[repr(C)]
struct DeviceStrip {
    corner: usize,
    packed: usize,
    rows: usize,
    width: usize,
}

unsafe fn launch<'a, T>(
    kernel: &Kernel,
    stream: &Stream,
    way: Way,
    tile: *mut T,
    [planes, rows, columns]: [usize; 3],
    strips: impl Iterator<Item = Strip<'a, T>>,
) -> Result<()> {
    const THREADS: usize = 256;
    const MOST_BLOCKS: usize = 128;
    let word_bytes = if (size_of::<T>() | tile.addr()).is_multiple_of(4) { 4 } else { 1 };
    let words = size_of::<T>() / word_bytes;
    let mut strips = strips.peekable();
    while strips.peek().is_some() {
        let mut parameters = Parameters {
            planes,
            plane_pitch: rows * columns * words,
            row_pitch: columns * words,
            word_bytes,
            unpacks: (way == Way::Unpack).into(),
            ..Parameters::default()
        };
        for (slot, Strip { part, packed }) in parameters.strips.iter_mut().zip(&mut strips) {
            let corner = tile.wrapping_add(part.rows.start * columns + part.columns.start).addr();
            let (rows, width) = (part.rows.len(), part.columns.len() * words);
            *slot = DeviceStrip { corner, packed: packed.addr(), rows, width };
        }
        let longest = parameters.strips.iter().map(|strip| strip.rows * strip.width).max();
        let blocks = (planes * longest.unwrap_or(0)).div_ceil(THREADS).clamp(1, MOST_BLOCKS);
        // SAFETY: the layouts agree, and the kernel touches the strips alone.
        unsafe { kernel.launch(stream.raw(), blocks as u32, THREADS as u32, &parameters)? };
    }
    Ok(())
}
