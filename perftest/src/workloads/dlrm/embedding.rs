//! A rank's embedding tables, with their lookup and its gradient, on the host or on a GPU.

use std::ops::Range;

use ucc::Buffer;

use super::batch::Bags;
use super::model::Table;
use crate::error::{Error, Result};
use crate::layout::packed_ranges;
use crate::memory::Array;
use crate::random::Random;
use crate::rank::Rank;
use crate::workloads::compute::{Kernel, nothing_else};
use crate::workloads::data::small_number;

/// The weights of a table, by their position in it.
pub fn weights(seed: u64, table: usize) -> impl Fn(usize) -> f32 {
    let salt = Random::new(&[seed, table as u64]).bits();
    move |index| small_number(salt, index, 1000)
}

struct Shard {
    table: Table,
    /// Where its vector starts among those of all the rank's tables.
    column: usize,
    weights: Array<f32>,
    /// A row for each index that was looked up.
    gradient: Array<f32>,
}

pub struct Embeddings {
    shards: Vec<Shard>,
    /// The bags of each table, from all ranks.
    bags: usize,
    /// The widths of the tables together.
    pitch: usize,
    /// The bags of one table after another.
    lookups: Bags,
    device: Option<Device>,
}

struct Device {
    sum: Kernel,
    spread: Kernel,
    offsets: Array<i64>,
    indices: Array<i64>,
}

/// As `Bags` in workloads.cu.
#[repr(C)]
struct BagParameters {
    rows: *mut f32,
    pooled: *mut f32,
    indices: *const i64,
    offsets: *const i64,
    bags: usize,
    width: usize,
    pitch: usize,
}

impl Embeddings {
    /// Takes each table's number, its shape, and the most indices that a bag of it has.
    pub fn new(
        rank: &Rank,
        seed: u64,
        tables: &[(usize, Table, usize)],
        bags: usize,
    ) -> Result<Self> {
        const STRETCH: usize = 1 << 20;
        let (mut shards, mut pitch, mut most_indices) = (Vec::new(), 0, 0);
        for &(number, table, longest) in tables {
            let (cells, weight) = (table.rows * table.width, weights(seed, number));
            let mut weights = Array::zeroed(rank, cells)?;
            for at in (0..cells).step_by(STRETCH) {
                weights.upload(at, &Vec::from_iter((at..cells.min(at + STRETCH)).map(&weight)))?;
            }
            let gradient = Array::zeroed(rank, bags * longest * table.width)?;
            shards.push(Shard { table, column: pitch, weights, gradient });
            (pitch, most_indices) = (pitch + table.width, most_indices + bags * longest);
        }
        let offsets = vec![0; tables.len() * bags + 1];
        let device = match Kernel::load(rank, ["workload_sum_bags", "workload_spread_bags"])? {
            [Some(sum), Some(spread)] => {
                let indices = Array::zeroed(rank, most_indices)?;
                Some(Device { sum, spread, offsets: Array::from_slice(rank, &offsets)?, indices })
            }
            _ => None,
        };
        Ok(Self { shards, bags, pitch, lookups: Bags { offsets, indices: Vec::new() }, device })
    }

    pub fn lookups(&self) -> &Bags {
        &self.lookups
    }

    /// Takes the bags as they arrive, by rank and then by table, and orders them by table. The
    /// lengths are not negative, and add up to the indices.
    pub fn regroup(&mut self, lengths: &[i64], indices: &[i64], batch: usize) -> Result {
        let mut ends = 0;
        let pieces = Vec::from_iter(lengths.chunks(batch).map(|lengths| {
            let start = ends;
            ends += lengths.iter().sum::<i64>() as usize;
            (lengths, &indices[start..ends])
        }));
        let mut lookups = Bags { offsets: vec![0], indices: Vec::with_capacity(indices.len()) };
        for (place, Shard { table, gradient, .. }) in self.shards.iter().enumerate() {
            let start = lookups.indices.len();
            for (lengths, indices) in pieces.iter().skip(place).step_by(self.shards.len()) {
                let first = lookups.indices.len() as i64;
                lookups.offsets.extend(lengths.iter().scan(first, |end, length| {
                    *end += length;
                    Some(*end)
                }));
                lookups.indices.extend(*indices);
            }
            // The kernels take these on trust.
            let (own, rows) = (&lookups.indices[start..], 0..table.rows as i64);
            if own.len() * table.width > gradient.len() || !own.iter().all(|i| rows.contains(i)) {
                return Err(Error::Failed("wrong result: received indices fit no table".into()));
            }
        }
        assert!(lookups.offsets.len() == self.lookups.offsets.len() && lookups.offsets.is_sorted());
        if let Some(device) = &mut self.device {
            device.offsets.upload(0, &lookups.offsets)?;
            device.indices.upload(0, &lookups.indices)?;
        }
        self.lookups = lookups;
        Ok(())
    }

    /// Sums each bag's rows. `pooled` gets a line for each bag, with all the tables side by side.
    pub fn forward(&mut self, pooled: &mut Array<f32>) -> Result {
        if self.device.is_some() {
            return self.launch(pooled, |device| &device.sum, |shard| &mut shard.weights);
        }
        let (pooled, mut bags) = (pooled.on_host_mut(), self.lookups.iter());
        for Shard { table: Table { width, .. }, column, weights, .. } in &self.shards {
            for (line, bag) in pooled.chunks_exact_mut(self.pitch).zip(&mut bags) {
                let sums = &mut line[*column..][..*width];
                sums.fill(0.0);
                for &index in bag {
                    let row = &weights.on_host()[index as usize * width..];
                    sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += weight);
                }
            }
        }
        Ok(())
    }

    /// Makes the tables' sparse gradients from that of the pooled vectors.
    pub fn backward(&mut self, pooled: &mut Array<f32>) -> Result {
        if self.device.is_some() {
            return self.launch(pooled, |device| &device.spread, |shard| &mut shard.gradient);
        }
        let mut bags = self.lookups.iter();
        for Shard { table, column, gradient, .. } in &mut self.shards {
            let mut rows = gradient.on_host_mut().chunks_exact_mut(table.width);
            for (line, bag) in pooled.on_host().chunks_exact(self.pitch).zip(&mut bags) {
                let vector = &line[*column..][..table.width];
                rows.by_ref().take(bag.len()).for_each(|row| row.copy_from_slice(vector));
            }
        }
        Ok(())
    }

    /// The sparse gradient of the rank's table at `place`.
    pub fn gradient(&self, place: usize) -> Result<Vec<f32>> {
        let (shard, offsets) = (&self.shards[place], &self.lookups.offsets[place * self.bags..]);
        let mut rows = vec![0.0; (offsets[self.bags] - offsets[0]) as usize * shard.table.width];
        shard.gradient.download(0, &mut rows)?;
        Ok(rows)
    }

    fn launch(
        &mut self,
        pooled: &mut Array<f32>,
        kernel: fn(&Device) -> &Kernel,
        rows: fn(&mut Shard) -> &mut Array<f32>,
    ) -> Result {
        let (Some(device), bags, pitch) = (&self.device, self.bags, self.pitch) else {
            return Ok(());
        };
        assert_eq!(pooled.len(), bags * pitch);
        let launches = self.shards.iter_mut().enumerate().map(|(place, shard)| {
            let parameters = BagParameters {
                rows: rows(shard).as_mut_ptr(),
                pooled: pooled.as_mut_ptr().wrapping_add(shard.column),
                indices: device.indices.elements().cast(),
                offsets: device.offsets.elements().cast::<i64>().wrapping_add(place * bags),
                bags,
                width: shard.table.width,
                pitch,
            };
            (bags * shard.table.width, parameters)
        });
        // SAFETY: all arrays are borrowed, and `regroup` has checked the offsets and indices.
        unsafe { kernel(device).run(launches, &mut nothing_else) }
    }
}

/// Turns the ranks' blocks of vectors into lines that have all tables side by side, and back.
pub struct Concatenation {
    /// The columns of each rank's tables.
    columns: Vec<Range<usize>>,
    lines: usize,
    kernel: Option<Kernel>,
}

/// As `Rows` in workloads.cu.
#[repr(C)]
struct RowParameters {
    from: *const f32,
    to: *mut f32,
    rows: usize,
    width: usize,
    pitches: [usize; 2],
}

impl Concatenation {
    pub fn new(rank: &Rank, widths: &[usize], lines: usize) -> Result<Self> {
        let [kernel] = Kernel::load(rank, ["workload_copy_rows"])?;
        Ok(Self { columns: packed_ranges(widths).collect(), lines, kernel })
    }

    pub fn join(&self, blocks: &Array<f32>, lines: &mut Array<f32>) -> Result {
        self.copy(blocks, lines, |[block, line]| [block, line])
    }

    pub fn split(&self, lines: &Array<f32>, blocks: &mut Array<f32>) -> Result {
        self.copy(lines, blocks, |[block, line]| [line, block])
    }

    /// `way` turns a number for the blocks and one for the lines into those for `from` and `to`.
    fn copy(
        &self,
        from: &Array<f32>,
        to: &mut Array<f32>,
        way: fn([usize; 2]) -> [usize; 2],
    ) -> Result {
        let (rows, pitch) = (self.lines, self.columns.last().map_or(0, |last| last.end));
        assert_eq!([from.len(), to.len()], [rows * pitch; 2]);
        let parts = self.columns.iter().map(|columns| {
            (way([rows * columns.start, columns.start]), way([columns.len(), pitch]), columns.len())
        });
        let Some(kernel) = &self.kernel else {
            let (from, to) = (from.on_host(), to.on_host_mut());
            for (starts, pitches, width) in parts {
                for row in 0..rows {
                    let [source, target] = [0, 1].map(|side| starts[side] + row * pitches[side]);
                    to[target..][..width].copy_from_slice(&from[source..][..width]);
                }
            }
            return Ok(());
        };
        let (from, to) = (from.elements().cast::<f32>(), to.as_mut_ptr());
        let launches = parts.map(|(starts, pitches, width)| {
            let (from, to) = (from.wrapping_add(starts[0]), to.wrapping_add(starts[1]));
            (rows * width, RowParameters { from, to, rows, width, pitches })
        });
        // SAFETY: both arrays are borrowed, and the parts tile them.
        unsafe { kernel.run(launches, &mut nothing_else) }
    }
}
