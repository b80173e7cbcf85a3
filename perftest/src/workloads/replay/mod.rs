//! Runs a recorded trace, and reports the time of each kind of collective.

mod flight;
mod player;

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;
use ucc::bootstrap::Job;
use ucc::launch::MAX_RANKS;
use ucc::{Blocks, Gatherv, Scatterv};

use self::player::Player;
use super::trace::{Kind, Program, Trace, printable};
use super::{Common, Latency, Report, collect, iterations, setting};
use crate::cli::at_least;
use crate::error::{Error, Result, refuse};
use crate::output::{self, Format, Machine};
use crate::rank::Rank;

#[derive(Args)]
#[command(mut_arg("np", crate::launch::np_default("as many as the trace has")))]
pub struct Replay {
    /// A folder, tar or zip archive with a file for each rank, or one file that all ranks follow
    path: PathBuf,

    /// Timed passes over the trace
    #[arg(short = 'n', long, alias = "num-replays", default_value_t = 5, value_parser = iterations::<1>)]
    iterations: usize,

    /// Passes before those
    #[arg(short, long, default_value_t = 1, value_parser = iterations::<0>)]
    warmup: usize,

    /// Wait for each collective at once, and not where the trace does
    #[arg(long)]
    blocking: bool,

    /// Check the trace and print what it holds, but run nothing
    #[arg(long)]
    dry_run: bool,

    /// The largest file, decompressed. All files together may have 16 times as much
    #[arg(long, value_name = "BYTES", default_value = "1G", value_parser = at_least::<1>)]
    size_limit: usize,

    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Outcome {
    trace_format: &'static str,
    trace_ranks: usize,
    skipped_compute_entries: usize,
    /// What else is left out or assumed.
    notes: Vec<String>,
    passes: usize,
    /// The slowest rank's time in each pass.
    pass_us: Option<Latency>,
    collectives: Vec<Row>,
}

#[derive(Default, Serialize)]
struct Row {
    collective: &'static str,
    /// In one pass, on the rank that has the most.
    calls: usize,
    /// In one pass, the larger buffer of each call, on all ranks together.
    bytes: u128,
    /// In one pass, on the slowest rank.
    total_us: Option<f64>,
    /// Of one call, among all ranks and passes.
    latency_us: Option<Latency>,
}

/// The message may quote anything that is in the files or their names.
fn refusal(error: anyhow::Error) -> Error {
    Error::Refused(printable(&format!("{error:#}")))
}

impl Replay {
    pub fn run(&self) -> Result<u8> {
        if self.dry_run {
            let trace = self.read()?;
            let programs = self.programs(&trace, self.ranks(&trace)?)?;
            let outcome = Outcome::new(&trace, &programs, 0, &[]);
            match self.common.format {
                Format::Table => output::print(outcome.table().join("\n"))?,
                Format::Json => output::print_json("replay", None, &outcome)?,
            }
            return Ok(0);
        }
        let (launch, memory) = (&self.common.launch, self.common.memory(None)?);
        let is_counted = launch.np.is_some() || Job::from_env()?.launcher().is_some();
        let ranks = if is_counted { None } else { Some(self.ranks(&self.read()?)?) };
        launch.run(ranks, memory, &|rank| self.run_rank(rank))
    }

    fn read(&self) -> Result<Trace> {
        Trace::read(&self.path, self.size_limit as u64).map_err(refusal)
    }

    fn programs(&self, trace: &Trace, ranks: usize) -> Result<Vec<Program>> {
        trace.programs(ranks, self.blocking).map_err(refusal)
    }

    /// The ranks to start.
    fn ranks(&self, trace: &Trace) -> Result<usize> {
        match self.common.launch.np.unwrap_or_else(|| trace.ranks()) {
            ranks if ranks <= MAX_RANKS || (self.dry_run && !trace.is_shared) => Ok(ranks),
            ranks => {
                refuse!("{} needs {ranks} ranks: start them by a launcher", self.path.display())
            }
        }
    }

    fn run_rank(&self, rank: &Rank) -> Result {
        // Only the first rank reads the files, so only its node needs them.
        let trace = rank.is_first().then(|| self.read()).transpose()?;
        let programs = trace.as_ref().map(|trace| self.programs(trace, rank.size())).transpose()?;
        let programs = programs.unwrap_or_default();
        let program = deal(rank, &programs)?;

        let mut player = Player::new(rank, &program, self.common.seed)?;
        let passes = self.warmup + self.iterations;
        let bar = output::progress_bar(rank, passes * program.calls.len()).with_message("replay");
        let mut times = Vec::new();
        for pass in 0..passes {
            let pass_times = player.play(pass, &|| bar.inc(1))?;
            times.extend(pass_times.into_iter().filter(|_| pass >= self.warmup));
        }
        bar.finish_and_clear();

        let counts = collect(rank, &[times.len()])?;
        let mut all = vec![0.0; counts.iter().sum()];
        rank.world().run(Gatherv::new(&times, Blocks::packed(&mut all, counts), 0))?;
        let outcome = trace.map(|trace| Outcome::new(&trace, &programs, self.iterations, &all));
        self.common.print(rank, "replay", outcome.as_ref())
    }
}

/// Sends each rank its program from the first, which has them all.
fn deal(rank: &Rank, programs: &[Program]) -> Result<Program> {
    let broken = |error| Error::Failed(format!("cannot pass on the trace: {error}"));
    let texts = programs.iter().map(serde_json::to_vec).collect::<Result<Vec<_>, _>>();
    let texts = texts.map_err(broken)?;
    let (lengths, mut length) = (Vec::from_iter(texts.iter().map(Vec::len)), [0]);
    rank.world().run(ucc::Scatter::new(&lengths, &mut length, 0))?;
    let mut text = vec![0; length[0]];
    rank.world().run(Scatterv::new(Blocks::packed(texts.concat(), lengths), &mut text, 0))?;
    serde_json::from_slice(&text).map_err(broken)
}

impl Outcome {
    /// `times` has every call's microseconds, by rank and then by pass.
    fn new(trace: &Trace, programs: &[Program], passes: usize, mut times: &[f64]) -> Self {
        let mut rows: BTreeMap<Kind, (Row, Vec<f64>)> = BTreeMap::new();
        let mut pass_us = vec![0.0_f64; passes];
        for Program { calls, .. } in programs {
            let mut own: BTreeMap<Kind, (usize, Vec<f64>)> = BTreeMap::new();
            for call in calls {
                own.entry(call.kind).or_default().0 += 1;
                rows.entry(call.kind).or_default().0.bytes += call.bytes() as u128;
            }
            for slowest in &mut pass_us {
                let pass = times.split_off(..calls.len()).unwrap_or_default();
                *slowest = slowest.max(pass.iter().sum());
                for (call, &time) in calls.iter().zip(pass) {
                    own.entry(call.kind).or_default().1.push(time);
                }
            }
            for (kind, (calls, times)) in own {
                let (row, samples) = rows.entry(kind).or_default();
                let total = (passes > 0).then(|| times.iter().sum::<f64>() / passes as f64);
                row.total_us = total.map(|total| total.max(row.total_us.unwrap_or(0.0)));
                (row.collective, row.calls) = (kind.name(), row.calls.max(calls));
                samples.extend(times);
            }
        }
        let summary = |samples| (passes > 0).then(|| Latency::of(samples));
        let row = |(row, samples)| Row { latency_us: summary(samples), ..row };
        Self {
            trace_format: trace.format(),
            trace_ranks: programs.len(),
            skipped_compute_entries: trace.skipped(),
            notes: trace.notes(),
            passes,
            pass_us: summary(pass_us),
            collectives: rows.into_values().map(row).collect(),
        }
    }

    fn table(&self) -> Vec<String> {
        let mut header = format!("{:<16} {:>8} {:>14}", "collective", "calls", "bytes");
        if self.passes > 0 {
            let columns = ["total us", "min us", "p50 us", "p95 us", "p99 us", "max us"];
            header += &output::cells(columns);
        }
        let (format, ranks) = (self.trace_format, self.trace_ranks);
        let mut lines = vec![format!("Trace of {ranks} rank(s), format: {format}"), header];
        for Row { collective, calls, bytes, total_us, latency_us } in &self.collectives {
            let mut line = format!("{collective:<16} {calls:>8} {bytes:>14}");
            if let Some((total, Latency { min, p50, p95, p99, max, .. })) =
                total_us.zip(*latency_us)
            {
                line.extend([total, min, p50, p95, p99, max].map(|time| format!(" {time:>11.2}")));
            }
            lines.push(line);
        }
        if let skipped @ 1.. = self.skipped_compute_entries {
            lines.push(format!("{skipped} compute entries are not replayed."));
        }
        lines.extend(self.notes.iter().cloned());
        lines
    }
}

impl Report for Outcome {
    fn lines(&self, machine: &Machine) -> Vec<String> {
        let mut lines = vec![format!("Replay of {} pass(es): {}", self.passes, setting(machine))];
        lines.extend(self.table());
        lines.extend(self.pass_us.map(|Latency { min, p50, max, .. }| {
            format!("One pass: {p50:.2} us (min {min:.2}, max {max:.2}). All results verified.")
        }));
        lines
    }
}
