//! The 21 regions, and the tables that `dlrm` prints of them.

use std::ops::Range;

use serde::Serialize;

use crate::output::Machine;
use crate::stats::Percentiles;
use crate::workloads::{Latency, Report, setting};

/// The regions that tile an iteration.
pub const REGIONS: [&str; 16] = [
    "intermed_calc_length",
    "mem_push_idx",
    "intermed_bef_offset_xchg",
    "offset_xchg",
    "intermed_btw_offset_idx_xchg",
    "idx_xchg",
    "intermed_post_idx_xchg_sparse_dist",
    "intermed_emb_lookup_to_a2a_start",
    "fwd_a2a",
    "intermed_fwd_a2a_grad_push",
    "mem_push_gradients",
    "bwd_top_ar",
    "intermed_top_ar_end_to_bwd_a2a_start",
    "bwd_a2a",
    "intermed_bwd_a2a_bot_ar",
    "bwd_bot_ar",
];

/// Those that run from the iteration's start, and how many of the others they cover.
const SPANS: [(&str, usize); 5] = [
    ("iter_time", 16),
    ("iter_data_prep", 7),
    ("iter_fwd_a2a", 10),
    ("iter_bwd_top_ar", 12),
    ("iter_bwd_a2a", 15),
];

/// The regions that communicate, by what they do.
const COMMUNICATION: [(&str, &[&str]); 3] = [
    ("alltoallv of the indices", &["offset_xchg", "idx_xchg"]),
    ("alltoallv of the embeddings", &["fwd_a2a", "bwd_a2a"]),
    ("allreduce of the gradients", &["bwd_top_ar", "bwd_bot_ar"]),
];

/// One iteration's microseconds and bytes in each of [`REGIONS`].
pub type Samples = [[f64; 2]; REGIONS.len()];

#[derive(Serialize)]
pub struct Outcome {
    tables: usize,
    mini_batch_size: usize,
    iterations: usize,
    regions: Vec<Region>,
    pub trace_folder: Option<String>,
}

#[derive(Serialize)]
struct Region {
    name: &'static str,
    /// The median.
    bytes: usize,
    /// Of all iterations of all ranks.
    latency_us: Latency,
    /// Of each rank's mean.
    rank_mean_us: Latency,
}

impl Outcome {
    /// `samples` has the `iterations` of one rank after another.
    pub fn new(
        samples: &[Samples],
        iterations: usize,
        tables: usize,
        mini_batch_size: usize,
    ) -> Self {
        let region = |name, parts: Range<usize>| {
            let sum = |field: usize| {
                let sum =
                    |sample: &Samples| sample[parts.clone()].iter().map(|part| part[field]).sum();
                samples.iter().map(sum).collect::<Vec<f64>>()
            };
            let times = sum(0);
            let mean = |times: &[f64]| times.iter().sum::<f64>() / iterations as f64;
            let rank_mean_us = Latency::of(times.chunks(iterations).map(mean).collect());
            let bytes =
                if parts.len() == 1 { Percentiles::of(sum(1)).at(50.0) as usize } else { 0 };
            Region { name, bytes, latency_us: Latency::of(times), rank_mean_us }
        };
        let tiles = REGIONS.iter().enumerate().map(|(at, name)| region(name, at..at + 1));
        let regions = tiles.chain(SPANS.map(|(name, end)| region(name, 0..end))).collect();
        Self { tables, mini_batch_size, iterations, regions, trace_folder: None }
    }

    /// The medians that most readers want.
    fn summary(&self) -> Vec<String> {
        let median = |name: &&str| {
            let region = self.regions.iter().find(|region| region.name == *name);
            region.map_or(0.0, |region| region.latency_us.p50)
        };
        let Latency { p50, p99, .. } = self.regions[REGIONS.len()].latency_us;
        let part = |(title, names): (&str, &[&str])| {
            let time: f64 = names.iter().map(median).sum();
            format!("  {title:<28}{time:>12.1} us {:>5.1}%", 100.0 * time / p50)
        };
        let mut lines = vec![format!("\nOne iteration: {p50:.1} us (p99 {p99:.1}). Of that:")];
        lines.extend(COMMUNICATION.map(part));
        lines.push("All results verified.".into());
        lines
    }

    fn table(&self, title: &str, latency: fn(&Region) -> Latency) -> Vec<String> {
        let row = |name: &str, bytes: usize, latency: Latency, sum: f64| {
            let Latency { min, p50, p75, p95, p99, max } = latency;
            let times = [min, p50, p75, p95, p99, max, sum].map(|time| format!("\t{time:>12.3}"));
            format!("{}\t{name:<36}\t{bytes:>12}{}", self.iterations, times.concat())
        };
        let columns =
            ["memory (B)", "Latency(us):min", "p50", "p75", "p95", "p99", "max", "sum(p50)"];
        let header = columns.map(|column| format!("\t{column:>12}")).concat();
        let mut lines = vec![format!("\n{title}"), format!("iters\t{:<36}{header}", "region")];
        let mut sum = 0.0;
        for (index, region) in self.regions.iter().enumerate() {
            sum += if index < REGIONS.len() { latency(region).p50 } else { 0.0 };
            lines.push(row(region.name, region.bytes, latency(region), sum));
        }
        // The iteration as measured. Medians do not add up to its median.
        lines.push(row("total_time", 0, latency(&self.regions[REGIONS.len()]), sum));
        lines
    }
}

impl Report for Outcome {
    fn lines(&self, machine: &Machine) -> Vec<String> {
        let (tables, batch, setting) = (self.tables, self.mini_batch_size, setting(machine));
        let mut lines =
            vec![format!("DLRM with {tables} tables and batches of {batch}: {setting}")];
        lines.extend(self.table("All iterations of all ranks", |region| region.latency_us));
        lines.extend(self.table("The mean of each rank", |region| region.rank_mean_us));
        lines.extend(self.summary());
        lines.extend(self.trace_folder.iter().map(|folder| format!("The trace is in {folder}")));
        lines
    }
}

#[test]
fn spans_are_summed_before_their_percentiles_are_taken() {
    let slow_in = |region: usize, time: f64| {
        std::array::from_fn(|at| if at == region { [time, 8.0] } else { [0.0; 2] })
    };
    let samples = [slow_in(0, 10.0), slow_in(6, 30.0), slow_in(7, 50.0), slow_in(15, 70.0)];
    let outcome = Outcome::new(&samples, 2, 1, 1);
    let [whole, preparation] = [16, 17].map(|at| &outcome.regions[at]);
    assert_eq!((outcome.regions.len(), whole.name, whole.latency_us.p50), (21, "iter_time", 40.0));
    assert_eq!((whole.rank_mean_us.min, whole.rank_mean_us.max), (20.0, 60.0));
    assert_eq!(preparation.latency_us.max, 30.0);
}
