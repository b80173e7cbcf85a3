//! An iteration's inputs, and the results that they must give, worked out without communication.

use std::ops::Range;

use super::batch::{Bags, Inputs};
use super::embedding::weights;
use super::model::Model;
use crate::random::Random;
use crate::workloads::data::{Data, small_number};

pub struct Expected<'a> {
    pub inputs: &'a Inputs,
    pub model: &'a Model,
    pub ranks: usize,
    pub seed: u64,
    pub iteration: u64,
}

impl Expected<'_> {
    /// What `rank` looks up in `table`.
    pub fn bags(&self, rank: usize, table: usize) -> Bags {
        self.inputs.bags(self.seed, self.iteration as usize * self.ranks + rank, table)
    }

    /// The gradients of an MLP layer, counting the top ones first.
    pub fn layer(&self, number: usize) -> Data {
        Data::new(self.ranks, &[self.seed, self.iteration, number as u64])
    }

    /// The gradient of a rank's features, by its position in them.
    fn gradient(&self, rank: usize) -> impl Fn(usize) -> f32 {
        let salt = Random::new(&[self.seed, self.iteration, rank as u64]).bits();
        move |index| small_number(salt, index, 1 << 20)
    }

    fn pitch(&self) -> usize {
        self.model.width(0..self.model.tables.len())
    }

    pub fn feature_gradients(&self, rank: usize) -> Vec<f32> {
        (0..self.inputs.mini_batch_size * self.pitch()).map(self.gradient(rank)).collect()
    }

    /// All ranks' bags for each of these tables.
    pub fn lookups(&self, tables: Range<usize>) -> Bags {
        let mut all = Bags::new();
        for (table, rank) in tables.flat_map(|table| (0..self.ranks).map(move |rank| (table, rank)))
        {
            self.bags(rank, table).iter().for_each(|bag| all.push(bag));
        }
        all
    }

    /// The pooled vectors of a rank that has these bags for each table.
    pub fn features(&self, bags: &[Bags]) -> Vec<f32> {
        let (pitch, mut start) = (self.pitch(), 0);
        let mut features = vec![0.0; self.inputs.mini_batch_size * pitch];
        for (number, (table, bags)) in self.model.tables.iter().zip(bags).enumerate() {
            let weight = weights(self.seed, number);
            for (line, bag) in features.chunks_exact_mut(pitch).zip(bags.iter()) {
                for (column, sum) in line[start..][..table.width].iter_mut().enumerate() {
                    let terms = bag.iter().map(|&row| weight(row as usize * table.width + column));
                    *sum = terms.fold(0.0, |sum, term| sum + term);
                }
            }
            start += table.width;
        }
        features
    }

    /// For each index that any rank looked up in `table`, the gradient of its bag.
    pub fn table_gradient(&self, table: usize) -> Vec<f32> {
        let (start, width) = (self.model.width(0..table), self.model.tables[table].width);
        let (pitch, mut rows) = (self.pitch(), Vec::new());
        for rank in 0..self.ranks {
            let gradient = self.gradient(rank);
            for (sample, bag) in self.bags(rank, table).iter().enumerate() {
                let first = sample * pitch + start;
                bag.iter().for_each(|_| rows.extend((first..first + width).map(&gradient)));
            }
        }
        rows
    }
}
