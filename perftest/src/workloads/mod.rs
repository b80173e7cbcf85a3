//! The application workloads and trace replay. All their communication uses the safe API.

mod compute;
mod data;
mod dlrm;
mod halo;
mod replay;
mod staging;
mod trace;
mod tree;

use std::time::Instant;

use clap::{Args, Subcommand};
use serde::Serialize;
use ucc::Gather;
use ucc::cuda::Gpu;

use crate::error::{Error, Result, refuse};
use crate::launch::LaunchFlags;
use crate::output::{self, Format, Machine};
use crate::rank::{MemoryKind, Rank};
use crate::stats::Percentiles;

/// The workloads, as subcommands.
#[derive(Subcommand)]
pub enum Workload {
    /// Convolve an image in tiles, with a halo exchange
    Halo(halo::Halo),
    /// Allreduce over a tree of any base, with a user-defined reduction
    Tree(tree::Tree),
    /// Compare allreduce on GPU buffers with staging through the host
    Staging(staging::Staging),
    /// Run the iteration of the DLRM recommendation model
    Dlrm(Box<dlrm::Dlrm>),
    /// Run a recorded trace
    Replay(replay::Replay),
}

impl Workload {
    /// Runs it on all ranks, and gives the status to exit with.
    pub fn run(&self) -> Result<u8> {
        match self {
            Self::Halo(halo) => halo.run(),
            Self::Tree(tree) => tree.run(),
            Self::Staging(staging) => staging.run(),
            Self::Dlrm(dlrm) => dlrm.run(),
            Self::Replay(replay) => replay.run(),
        }
    }
}

/// The flags that all workloads have.
#[derive(Args)]
#[command(next_help_heading = "Common options")]
struct Common {
    /// Where the data lives [default: cuda if there is a GPU]
    #[arg(short, long, ignore_case = true)]
    memory: Option<MemoryKind>,

    /// How to print the results
    #[arg(long, default_value = "table")]
    format: Format,

    /// Where the data's random numbers start. All ranks need the same
    #[arg(long, default_value_t = 1)]
    seed: u64,

    #[command(flatten)]
    launch: LaunchFlags,
}

impl Common {
    /// The memory that `-m` or the workload's own switch, with its name, asks for.
    fn chosen_memory(&self, switch: Option<(&str, MemoryKind)>) -> Result<Option<MemoryKind>> {
        match (self.memory, switch) {
            (Some(memory), Some((name, kind))) if memory.is_device() != kind.is_device() => {
                refuse!("{name} contradicts -m {}", memory.name())
            }
            _ => Ok(self.memory.or(switch.map(|(_, kind)| kind))),
        }
    }

    /// As chosen, or else a GPU's if there is one.
    fn memory(&self, switch: Option<(&str, MemoryKind)>) -> Result<MemoryKind> {
        Ok(self.chosen_memory(switch)?.unwrap_or_else(|| match Gpu::count() {
            Ok(1..) => MemoryKind::Cuda,
            _ => MemoryKind::Host,
        }))
    }

    /// Prints the report in the chosen format, on the ranks that have one. All ranks call it.
    fn print(&self, rank: &Rank, name: &str, report: Option<&impl Report>) -> Result {
        let machine = Machine::survey(rank)?;
        match (report, self.format) {
            (None, _) => Ok(()),
            (Some(report), Format::Json) => output::print_json(name, Some(&machine), report),
            (Some(report), Format::Table) => output::print(report.lines(&machine).join("\n")),
        }
    }
}

/// What a workload has found.
trait Report: Serialize {
    fn lines(&self, machine: &Machine) -> Vec<String>;
}

/// The ranks and the memory of a run, for its first line.
fn setting(machine: &Machine) -> String {
    let (ranks, memory) = (machine.ranks, machine.memory);
    let plural = if ranks == 1 { "" } else { "s" };
    match machine.devices.join(", ") {
        devices if devices.is_empty() => format!("{ranks} rank{plural}, {memory} memory"),
        devices => format!("{ranks} rank{plural}, {memory} memory on {devices}"),
    }
}

/// Microseconds, summarised.
#[derive(Clone, Copy, Serialize)]
struct Latency {
    min: f64,
    p50: f64,
    p75: f64,
    p95: f64,
    p99: f64,
    max: f64,
}

impl Latency {
    fn of(samples: Vec<f64>) -> Self {
        let samples = Percentiles::of(samples);
        let percents = [0.0, 50.0, 75.0, 95.0, 99.0, 100.0];
        let [min, p50, p75, p95, p99, max] = percents.map(|percent| samples.at(percent));
        Self { min, p50, p75, p95, p99, max }
    }
}

/// Measures one stretch of time after another.
struct Stopwatch(Instant);

impl Stopwatch {
    fn start() -> Self {
        Self(Instant::now())
    }

    /// The microseconds since the last lap.
    fn lap(&mut self) -> f64 {
        let previous = std::mem::replace(&mut self.0, Instant::now());
        (self.0 - previous).as_secs_f64() * 1e6
    }
}

/// Gives the first rank every rank's samples, which are equally many, and the others nothing.
fn collect<T: ucc::Element>(rank: &Rank, samples: &[T]) -> Result<Vec<T>> {
    let mut all = vec![T::zeroed(); if rank.is_first() { samples.len() * rank.size() } else { 0 }];
    rank.world().run(Gather::new(samples, &mut all, 0))?;
    Ok(all)
}

/// Refuses a run for a fault in a file, with all that is known of its place.
fn refusal(error: anyhow::Error) -> Error {
    Error::Refused(format!("{error:#}"))
}

/// The product of sizes from the command line, which must leave room to add and scale it.
fn product(what: &str, factors: &[usize]) -> Result<usize> {
    const MOST: usize = 1 << 44;
    match factors.iter().try_fold(1usize, |product, &factor| product.checked_mul(factor)) {
        Some(product) if product <= MOST => Ok(product),
        _ => refuse!("{what} would have over {MOST} elements, which is beyond any memory"),
    }
}

/// Reads a number of iterations, of which each may leave a sample.
fn iterations<const LEAST: usize>(text: &str) -> Result<usize, String> {
    const MOST: usize = 10_000_000;
    let count = crate::cli::at_least::<LEAST>(text)?;
    if count > MOST { Err(format!("it must be at most {MOST}")) } else { Ok(count) }
}
