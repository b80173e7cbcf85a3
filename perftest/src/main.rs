//! `ucc_perftest`: times collectives and checks their results.
//!
//! A subcommand is a struct of flags with a `run` method, listed in [`cli::Command`]. It hands
//! [`launch::LaunchFlags::run`] the work of one rank, keeps data in [`memory::Array`]s, and reports
//! through [`stats`] and [`output`].

#![allow(
    rustdoc::broken_intra_doc_links,
    rustdoc::invalid_html_tags,
    reason = "the comments on flags are --help's plain text"
)]

mod check;
mod cli;
mod contender;
mod error;
mod generate;
mod launch;
mod layout;
mod memory;
mod output;
mod overlap;
mod random;
mod rank;
mod stats;
mod sweep;
mod timing;
mod tune;
mod verdict;
mod workloads;

use std::process::ExitCode;

use cli::{Cli, Command};

fn main() -> ExitCode {
    let outcome = Cli::read().and_then(|cli| match cli.command {
        None => cli.sweep.run(),
        Some(Command::Overlap(overlap)) => overlap.run(),
        Some(Command::Tune(tune)) => tune.run(),
        Some(Command::Workload(workload)) => workload.run(),
    });
    outcome.unwrap_or_else(verdict::refuse_to_start).into()
}
