//! `ucc_perftest`: times collectives and checks their results.
//!
//! A subcommand is a struct of flags with a `run` method, listed in [`Command`]. It hands
//! [`launch::LaunchFlags::run`] the work of one rank, keeps data in [`memory::Array`]s, and reports
//! through [`stats`] and [`output`].

#![allow(
    rustdoc::broken_intra_doc_links,
    rustdoc::invalid_html_tags,
    reason = "the comments on flags are --help's plain text"
)]

mod allocators;
mod check;
mod cli;
mod compare;
mod contender;
mod error;
mod generate;
mod launch;
mod layout;
mod loader;
mod memory;
mod output;
mod overlap;
mod plot;
mod race;
mod random;
mod rank;
mod rivals;
mod stats;
mod sweep;
mod timing;
mod tune;
mod verdict;
mod workloads;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::error::{Error, Result};

/// Times collectives over a range of sizes, and checks every result.
///
/// It starts its own ranks, or joins the job of ucc_run, mpirun, srun or torchrun.
#[derive(Parser)]
#[command(name = "ucc_perftest", version)]
#[command(args_conflicts_with_subcommands = true, args_override_self = true)]
struct Cli {
    #[command(flatten)]
    sweep: sweep::Sweep,
    #[command(subcommand)]
    command: Option<Command>,
}

/// What runs in place of the sweep.
#[derive(Subcommand)]
enum Command {
    /// Compare two JSON results, and fail on a regression
    Compare(compare::Compare),
    /// Time a GPU collective beside a kernel that fills the GPU
    Overlap(overlap::Overlap),
    /// Race other libraries by turns, on several collectives in one job
    Race(race::Race),
    /// Measure the algorithms on this machine, and write the fastest to a ucc.conf
    Tune(tune::Tune),
    #[command(flatten)]
    Workload(workloads::Workload),
}

impl Cli {
    /// Reads the process's arguments. After help or the version, it exits.
    fn read() -> Result<Self> {
        // `-np` is how mpirun spells it, and could only mean the bad count `-n p`.
        let respell = |word: OsString| if word == "-np" { "--np".into() } else { word };
        Self::try_parse_from(std::env::args_os().map(respell)).map_err(|error| {
            if !error.use_stderr() {
                error.exit();
            }
            Error::Refused(one_line(&error.to_string()))
        })
    }
}

/// Keeps the cause and the tips of one of clap's messages.
fn one_line(message: &str) -> String {
    let is_advice = |part: &str| part.starts_with("Usage:") || part.starts_with("For more");
    let parts = message.trim_start_matches("error: ").split("\n\n").filter(|part| !is_advice(part));
    let parts = parts.map(|part| Vec::from_iter(part.split_whitespace()).join(" "));
    format!("{} (see --help)", Vec::from_iter(parts).join("; "))
}

fn main() -> ExitCode {
    let outcome = Cli::read().and_then(|cli| match cli.command {
        None => cli.sweep.run(),
        Some(Command::Compare(compare)) => compare.run(),
        Some(Command::Overlap(overlap)) => overlap.run(),
        Some(Command::Race(race)) => race.run(),
        Some(Command::Tune(tune)) => tune.run(),
        Some(Command::Workload(workload)) => workload.run(),
    });
    outcome.unwrap_or_else(verdict::refuse_to_start).into()
}

#[test]
fn the_flags_do_not_clash() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
