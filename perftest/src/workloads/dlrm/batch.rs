//! The sparse inputs. Any rank can work out any other's, which is how received ones are checked.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::{ArgAction, Args, ValueEnum};

use super::model::Table;
use super::tensors;
use crate::cli::at_least;
use crate::error::Result;
use crate::random::Random;
use crate::workloads::{product, refusal};

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// The samples of each rank in an iteration
    #[arg(long, default_value_t = 1, value_parser = at_least::<1>)]
    mini_batch_size: usize,

    /// The most indices in a random lookup
    #[arg(long, default_value_t = 10, value_parser = at_least::<1>)]
    num_indices_per_lookup: usize,

    /// Draw that many for every lookup. Duplicates are still removed
    #[arg(long, value_name = "BOOL", num_args = 0..=1, action = ArgAction::Set)]
    #[arg(default_value = "false", default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    num_indices_per_lookup_fixed: bool,

    /// Where the lookups come from
    #[arg(long, default_value = "random")]
    data_generation: Generation,

    /// The folder with synthetic lookups: lS_o_0.pt and lS_i_0.pt, from torch.save
    #[arg(long, value_name = "DIR", default_value = "./synthetic_data/syn_data_bs65536/")]
    synthetic_data_folder: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Generation {
    Random,
    Synthetic,
}

/// The lookups into one table. Bag `b` has the indices from `offsets[b]` to `offsets[b + 1]`.
#[derive(Debug, PartialEq, Eq)]
pub struct Bags {
    pub offsets: Vec<i64>,
    pub indices: Vec<i64>,
}

impl Bags {
    pub fn new() -> Self {
        Self { offsets: vec![0], indices: Vec::new() }
    }

    pub fn push(&mut self, bag: &[i64]) {
        self.indices.extend(bag);
        self.offsets.push(self.indices.len() as i64);
    }

    fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    fn get(&self, bag: usize) -> &[i64] {
        &self.indices[self.offsets[bag] as usize..self.offsets[bag + 1] as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[i64]> {
        (0..self.len()).map(|bag| self.get(bag))
    }
}

/// The lookups of all ranks and iterations.
pub struct Inputs {
    pub mini_batch_size: usize,
    /// For each table.
    sources: Vec<Source>,
}

enum Source {
    Random { rows: usize, most: usize, is_fixed: bool },
    Stored(Bags),
}

impl DataFlags {
    pub fn inputs(&self, tables: &[Table]) -> Result<Inputs> {
        let (most, is_fixed) = (self.num_indices_per_lookup, self.num_indices_per_lookup_fixed);
        product("a batch", &[self.mini_batch_size, most])?;
        let random = |table: &Table| Source::Random { rows: table.rows, most, is_fixed };
        let sources = match self.data_generation {
            Generation::Random => tables.iter().map(random).collect(),
            Generation::Synthetic => read(&self.synthetic_data_folder, tables).map_err(refusal)?,
        };
        Ok(Inputs { mini_batch_size: self.mini_batch_size, sources })
    }
}

fn read(folder: &Path, tables: &[Table]) -> anyhow::Result<Vec<Source>> {
    let rows = |name: &str| {
        let path = folder.join(name);
        let file = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let rows = tensors::rows(file).with_context(|| path.display().to_string())?;
        let (found, wanted) = (rows.len(), tables.len());
        ensure!(found == wanted, "{} has {found} tables, and the model {wanted}", path.display());
        Ok(rows)
    };
    let lookups = rows("lS_o_0.pt")?.into_iter().zip(rows("lS_i_0.pt")?).zip(tables);
    let source = |(number, ((offsets, indices), table))| {
        stored(offsets, indices, table)
            .with_context(|| format!("{}: table {number}", folder.display()))
    };
    lookups.enumerate().map(source).collect()
}

/// `offsets` has the start of each bag.
fn stored(mut offsets: Vec<i64>, indices: Vec<i64>, table: &Table) -> anyhow::Result<Source> {
    offsets.push(indices.len() as i64);
    ensure!(
        offsets.len() > 1 && offsets[0] == 0 && offsets.is_sorted(),
        "its offsets in lS_o_0.pt do not rise from 0 to at most its {} indices",
        indices.len()
    );
    if let Some(index) = indices.iter().find(|index| !(0..table.rows as i64).contains(index)) {
        anyhow::bail!("lS_i_0.pt has index {index}, but the table has {} rows", table.rows);
    }
    Ok(Source::Stored(Bags { offsets, indices }))
}

impl Inputs {
    /// The most indices that one lookup into `table` can have.
    pub fn longest_bag(&self, table: usize) -> usize {
        match &self.sources[table] {
            Source::Random { rows, most, .. } => *rows.min(most),
            Source::Stored(bags) => bags.iter().map(<[_]>::len).max().unwrap_or(0),
        }
    }

    /// The lookups into `table` of the batch `number`. Stored samples repeat when they run out.
    pub fn bags(&self, seed: u64, number: usize, table: usize) -> Bags {
        let mut random = Random::new(&[seed, number as u64, table as u64]);
        let (mut bags, mut bag) = (Bags::new(), Vec::new());
        for sample in (0..self.mini_batch_size).map(|at| number * self.mini_batch_size + at) {
            match self.sources[table] {
                Source::Stored(ref stored) => bags.push(stored.get(sample % stored.len())),
                Source::Random { rows, most, is_fixed } => {
                    let drawn = (random.fraction() * most.min(rows) as f64).max(1.0).round();
                    let draws = if is_fixed { most } else { drawn as usize };
                    bag.clear();
                    bag.extend((0..draws).map(|_| random.below(rows) as i64));
                    bag.sort_unstable();
                    bag.dedup();
                    bags.push(&bag);
                }
            }
        }
        bags
    }
}

#[test]
fn random_bags_are_distinct_rows_and_depend_on_their_number_alone() {
    // Beyond 2^24, where an index that passed through a float would be even.
    let sources = vec![Source::Random { rows: 1 << 30, most: 6, is_fixed: false }];
    let inputs = Inputs { mini_batch_size: 200, sources };
    let bags = inputs.bags(1, 2, 0);
    let lengths = std::collections::BTreeSet::from_iter(bags.iter().map(<[_]>::len));
    assert_eq!(Vec::from_iter(lengths), [1, 2, 3, 4, 5, 6]);
    assert!(bags.iter().all(|bag| bag.is_sorted_by(|a, b| a < b) && bag[bag.len() - 1] < 1 << 30));
    assert!(bags.indices.iter().any(|index| index % 2 == 1 && *index > 1 << 24));
    assert_eq!(bags, inputs.bags(1, 2, 0));
    assert_ne!(bags, inputs.bags(1, 3, 0));
}

#[test]
fn stored_bags_are_checked_and_dealt_in_turn() {
    let stored =
        |offsets: &[i64], rows| stored(offsets.to_vec(), vec![7, 7, 1], &Table { rows, width: 1 });
    let inputs = Inputs { mini_batch_size: 2, sources: vec![stored(&[0, 2, 2], 8).unwrap()] };
    assert_eq!(Vec::from_iter(inputs.bags(1, 1, 0).iter()), [&[1][..], &[7, 7]]);
    assert_eq!(inputs.longest_bag(0), 2);
    assert!(stored(&[0, 4], 8).is_err() && stored(&[], 8).is_err() && stored(&[0], 7).is_err());
}
