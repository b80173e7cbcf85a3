//! A two-dimensional convolution, on the host or on a GPU, and the images that it is given.

use std::ops::Range;

use ucc::Buffer;
use ucc::halo::Rect;

use crate::error::Result;
use crate::memory::Array;
use crate::random::Random;
use crate::rank::Rank;
use crate::workloads::compute::{Kernel, Progress};
use crate::workloads::data::small_number;

/// The sizes of the undivided problem.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub batch: usize,
    pub in_channels: usize,
    pub out_channels: usize,
    pub side: usize,
    /// In rows and in columns.
    pub halo: [usize; 2],
}

impl Shape {
    pub fn window(&self) -> [usize; 2] {
        self.halo.map(|halo| 2 * halo + 1)
    }

    pub fn whole(&self) -> Rect {
        Rect { rows: 0..self.side, columns: 0..self.side }
    }

    pub fn input(&self, tile: &Rect) -> [usize; 4] {
        let (rows, columns) = (tile.rows.len(), tile.columns.len());
        [self.batch, self.in_channels, rows + 2 * self.halo[0], columns + 2 * self.halo[1]]
    }

    pub fn output(&self, tile: &Rect) -> [usize; 4] {
        [self.batch, self.out_channels, tile.rows.len(), tile.columns.len()]
    }

    /// The weights of one output channel.
    fn taps(&self) -> usize {
        self.in_channels * self.window()[0] * self.window()[1]
    }
}

/// One iteration's image, whose pixels are worked out where they are needed.
pub struct Image {
    shape: Shape,
    salt: u64,
}

impl Image {
    pub fn new(shape: Shape, seed: u64, iteration: usize) -> Self {
        Self { shape, salt: Random::new(&[seed, iteration as u64]).bits() }
    }

    /// Zero outside the image.
    fn pixel(&self, plane: usize, row: usize, column: usize) -> f32 {
        let side = self.shape.side;
        let index = || (plane * side + row) * side + column;
        if row < side && column < side { small_number(self.salt, index(), 500) } else { 0.0 }
    }

    /// A padded tile. Unless `with_halo`, the cells that neighbours must send are NaN.
    pub fn cut(&self, tile: &Rect, with_halo: bool) -> Vec<f32> {
        let ([batch, channels, rows, columns], side) = (self.shape.input(tile), self.shape.side);
        let mut cells = Vec::with_capacity(batch * channels * rows * columns);
        for line in 0..batch * channels * rows {
            let row = (tile.rows.start + line % rows).wrapping_sub(self.shape.halo[0]);
            cells.extend((0..columns).map(|column| {
                let column = (tile.columns.start + column).wrapping_sub(self.shape.halo[1]);
                let is_own = tile.rows.contains(&row) && tile.columns.contains(&column);
                let is_known = with_halo || is_own || row >= side || column >= side;
                if is_known { self.pixel(line / rows, row, column) } else { f32::NAN }
            }));
        }
        cells
    }
}

pub struct Convolution {
    pub shape: Shape,
    weights: Vec<f32>,
    device: Option<(Kernel, Array<f32>)>,
}

/// As in workloads.cu.
#[repr(C)]
struct Parameters {
    input: *const f32,
    weights: *const f32,
    output: *mut f32,
    /// Batch, input and output channels.
    planes: [usize; 3],
    window: [usize; 2],
    tile: [usize; 2],
    corner: [usize; 2],
    part: [usize; 2],
}

impl Convolution {
    pub fn new(rank: &Rank, shape: Shape, seed: u64) -> Result<Self> {
        // No weight is zero, so every pixel of a window counts.
        let weight = |index| small_number(seed, index, 2) + 0.5;
        let weights = Vec::from_iter((0..shape.out_channels * shape.taps()).map(weight));
        let device = match Kernel::load(rank, ["workload_convolve"])? {
            [Some(kernel)] => Some((kernel, Array::from_slice(rank, &weights)?)),
            [None] => None,
        };
        Ok(Self { shape, weights, device })
    }

    /// Computes `parts` of a tile's output, counted from the tile's corner, from its padded input.
    pub fn apply(
        &self,
        tile: &Rect,
        parts: &[Rect],
        (input, output): (&Array<f32>, &mut Array<f32>),
        progress: Progress,
    ) -> Result {
        let (shape, [.., rows, columns]) = (&self.shape, self.shape.output(tile));
        let lengths: [usize; 2] =
            [shape.input(tile), shape.output(tile)].map(|sizes| sizes.iter().product());
        assert_eq!([input.len(), output.len()], lengths);
        assert!(parts.iter().all(|part| part.rows.end <= rows && part.columns.end <= columns));
        let Some((kernel, weights)) = &self.device else {
            return self.on_host(tile, parts, input.on_host(), output.on_host_mut(), progress);
        };
        let output = output.as_mut_ptr();
        let launches = parts.iter().map(|part| {
            let parameters = Parameters {
                input: input.elements().cast(),
                weights: weights.elements().cast(),
                output,
                planes: [shape.batch, shape.in_channels, shape.out_channels],
                window: shape.window(),
                tile: [rows, columns],
                corner: [part.rows.start, part.columns.start],
                part: [part.rows.len(), part.columns.len()],
            };
            (shape.batch * shape.out_channels * part.area(), parameters)
        });
        // SAFETY: the arrays are borrowed, and the assertions hold the kernel inside them.
        unsafe { kernel.run(launches, progress) }
    }

    fn on_host(
        &self,
        tile: &Rect,
        parts: &[Rect],
        input: &[f32],
        output: &mut [f32],
        progress: Progress,
    ) -> Result {
        let (shape, [_, channels, padded_rows, pitch]) = (&self.shape, self.shape.input(tile));
        let [window_rows, window_columns] = shape.window();
        // For each weight, how far its pixel is from the window's corner.
        let offsets = Vec::from_iter((0..shape.taps()).map(|tap| {
            let (line, column) = (tap / window_columns, tap % window_columns);
            (line / window_rows * padded_rows + line % window_rows) * pitch + column
        }));
        let mut is_busy = true;
        for (plane, output) in output.chunks_exact_mut(tile.area()).enumerate() {
            let sample = &input[plane / shape.out_channels * channels * padded_rows * pitch..];
            let weights = &self.weights[plane % shape.out_channels * shape.taps()..];
            for Rect { rows, columns } in parts {
                for row in rows.clone() {
                    let sums = &mut output[row * tile.columns.len()..][columns.clone()];
                    convolve_row(sums, &sample[row * pitch + columns.start..], weights, &offsets);
                }
            }
            is_busy = is_busy && progress()?;
        }
        Ok(())
    }

    /// Whether `output` is the tile's part of the undivided convolution. This follows the
    /// definition, and shares nothing with [`apply`](Self::apply).
    pub fn agrees_with_undivided(&self, image: &Image, tile: &Rect, output: &[f32]) -> bool {
        let Shape { in_channels, out_channels, halo, .. } = self.shape;
        let [window_rows, window_columns] = self.shape.window();
        let cells = |rows: Range<usize>, columns: Range<usize>| {
            rows.flat_map(move |row| columns.clone().map(move |column| (row, column)))
        };
        let mut pixels = Vec::new();
        output.chunks_exact(out_channels * tile.area()).enumerate().all(|(sample, output)| {
            cells(tile.rows.clone(), tile.columns.clone()).enumerate().all(|(cell, (y, x))| {
                pixels.clear();
                for plane in sample * in_channels..(sample + 1) * in_channels {
                    let window = cells(y..y + window_rows, x..x + window_columns);
                    pixels.extend(window.map(|(row, column)| {
                        image.pixel(plane, row.wrapping_sub(halo[0]), column.wrapping_sub(halo[1]))
                    }));
                }
                self.weights.chunks_exact(pixels.len()).enumerate().all(|(channel, weights)| {
                    let products =
                        weights.iter().zip(&pixels).map(|(weight, pixel)| weight * pixel);
                    products.sum::<f32>() == output[channel * tile.area() + cell]
                })
            })
        })
    }
}

fn convolve_row(sums: &mut [f32], pixels: &[f32], weights: &[f32], offsets: &[usize]) {
    let convolve = match sums.len() {
        0 => return,
        1 => convolve_in_runs::<1>,
        2..4 => convolve_in_runs::<2>,
        4..8 => convolve_in_runs::<4>,
        8..32 => convolve_in_runs::<8>,
        _ => convolve_in_runs::<32>,
    };
    convolve(sums, pixels, weights, offsets);
}

/// Keeps a run of neighbouring sums in registers while it goes through the weights. A lone sum takes
/// nearly as long as a run, so the last run overlaps the one before rather than leave any over.
fn convolve_in_runs<const RUN: usize>(
    sums: &mut [f32],
    pixels: &[f32],
    weights: &[f32],
    offsets: &[usize],
) {
    let last = sums.len() - RUN;
    for start in (0..last).step_by(RUN).chain([last]) {
        let (mut run, pixels) = ([0.0; RUN], &pixels[start..]);
        for (weight, &offset) in weights.iter().zip(offsets) {
            let pixels = &pixels[offset..][..RUN];
            run.iter_mut().zip(pixels).for_each(|(sum, pixel)| *sum += weight * pixel);
        }
        sums[start..][..RUN].copy_from_slice(&run);
    }
}

/// Splits a tile's output into the part that needs no neighbour's cell, and the rest.
pub fn interior_and_rim(shape: &Shape, tile: &Rect) -> (Rect, [Rect; 4]) {
    let inner = |own: &Range<usize>, halo: usize| {
        let start = if own.start == 0 { 0 } else { halo.min(own.len()) };
        let end = if own.end == shape.side { own.len() } else { own.len().saturating_sub(halo) };
        start..end.max(start)
    };
    let (rows, columns) = (inner(&tile.rows, shape.halo[0]), inner(&tile.columns, shape.halo[1]));
    let (height, width) = (tile.rows.len(), tile.columns.len());
    let rim = [
        Rect { rows: 0..rows.start, columns: 0..width },
        Rect { rows: rows.end..height, columns: 0..width },
        Rect { rows: rows.clone(), columns: 0..columns.start },
        Rect { rows: rows.clone(), columns: columns.end..width },
    ];
    (Rect { rows, columns }, rim)
}

#[test]
fn a_row_is_the_weighted_sum_of_its_shifted_pixels() {
    for width in 0..70 {
        let pixels = Vec::from_iter((0..width + 2).map(|pixel| pixel as f32));
        let mut sums = vec![f32::NAN; width];
        convolve_row(&mut sums, &pixels, &[1.0, 10.0], &[0, 2]);
        assert_eq!(sums, Vec::from_iter((0..width).map(|column| (11 * column + 20) as f32)));
    }
}

#[test]
fn the_interior_reaches_the_edges_of_the_image() {
    let shape = Shape { batch: 1, in_channels: 1, out_channels: 1, side: 10, halo: [2, 2] };
    let (interior, rim) = interior_and_rim(&shape, &Rect { rows: 0..5, columns: 5..10 });
    assert_eq!(interior, Rect { rows: 0..3, columns: 2..5 });
    assert_eq!(rim.map(|part| part.area()), [0, 10, 6, 0]);
}
