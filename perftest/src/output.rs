//! Standard output, and what every JSON report starts with.

use std::fmt::Display;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::rank::{Rank, RankKind};

/// Grows when a field of a JSON report goes away or changes its meaning.
pub const FORMAT_VERSION: u32 = 1;

/// How a subcommand prints its results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

/// Prints a line or several, at once. A closed pipe ends the run quietly.
pub fn print(text: impl Display) -> Result {
    let mut output = std::io::stdout().lock();
    let written = output.write_all(format!("{text}\n").as_bytes()).and_then(|()| output.flush());
    written.map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Error::ClosedPipe,
        _ => Error::Failed(format!("cannot write the output: {error}")),
    })
}

/// Prints a line on standard error, which has nowhere to report a failure.
pub fn note(text: impl Display) {
    // One write, so that the lines of ranks do not mix.
    let _ = std::io::stderr().write_all(format!("ucc_perftest: {text}\n").as_bytes());
}

/// A number with six significant digits and no trailing zeros.
pub fn six_digits(number: f64) -> String {
    format!("{number:.5e}").parse().unwrap_or(number).to_string()
}

/// Lines with each column as wide as its widest cell. Those in `texts` are set to the left.
pub fn aligned(rows: &[Vec<String>], texts: &[usize]) -> Vec<String> {
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    let cell = |(at, cell): (usize, &String)| match texts.contains(&at) {
        true => format!("{cell:0$}", widths[at]),
        false => format!("{cell:>0$}", widths[at]),
    };
    let line = |row: &Vec<_>| Vec::from_iter(row.iter().enumerate().map(cell)).join("  ");
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}

/// Where a run took place.
#[derive(Clone, Debug, Serialize)]
pub struct Machine {
    pub hosts: Vec<String>,
    pub processors: Vec<String>,
    /// The GPUs' names, if the run uses any.
    pub devices: Vec<String>,
    pub ranks: usize,
    pub rank_kind: RankKind,
    pub memory: &'static str,
}

impl Machine {
    /// Asks every rank. All of them call it.
    pub fn survey(rank: &Rank) -> Result<Self> {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let cpus = read("/proc/cpuinfo");
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let device = rank.gpu.map(|gpu| gpu.name()).transpose()?;
        Ok(Self {
            hosts: rank.distinct_names(read("/proc/sys/kernel/hostname").trim())?,
            processors: rank.distinct_names(model.map_or("", |(_, name)| name.trim()))?,
            devices: rank.distinct_names(&device.unwrap_or_default())?,
            ranks: rank.size(),
            rank_kind: rank.kind,
            memory: rank.memory.name(),
        })
    }
}

/// Prints one JSON object: the versions, the benchmark's name, the machine if ranks have run, and
/// `body`'s fields.
pub fn print_json(benchmark: &str, machine: Option<&Machine>, body: &impl Serialize) -> Result {
    #[derive(Serialize)]
    struct Report<'a, T> {
        format_version: u32,
        version: &'a str,
        benchmark: &'a str,
        #[serde(flatten)]
        machine: Option<&'a Machine>,
        #[serde(flatten)]
        body: &'a T,
    }

    let (format_version, version) = (FORMAT_VERSION, env!("CARGO_PKG_VERSION"));
    let report = Report { format_version, version, benchmark, machine, body };
    let text = serde_json::to_string_pretty(&report);
    print(text.map_err(|error| Error::Failed(format!("cannot write JSON: {error}")))?)
}

/// A bar of `steps` that the first rank shows, if its standard error is a terminal.
pub fn progress_bar(rank: &Rank, steps: usize) -> ProgressBar {
    if !rank.is_first() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{msg:28} {wide_bar} {pos}/{len}, {eta} left");
    let bar = ProgressBar::new(steps as u64).with_finish(indicatif::ProgressFinish::AndClear);
    bar.with_style(style.expect("the template is valid"))
}

/// Refuses, before anything is measured, a file that could not be written afterwards. It leaves a
/// file that exists as it is, and makes none.
pub fn ensure_writable(path: &Path) -> Result {
    let probe = match File::create_new(path) {
        Ok(_) => std::fs::remove_file(path),
        Err(_) if path.exists() => File::options().append(true).open(path).map(drop),
        Err(error) => Err(error),
    };
    probe.map_err(|error| Error::Refused(format!("cannot write {}: {error}", path.display())))
}

/// Columns of UCC's width. A value that fills one still gets a space before it.
pub fn cells(values: impl IntoIterator<Item: Display>) -> String {
    values.into_iter().map(|value| format!(" {value:>11}")).collect()
}

#[test]
fn totals_have_six_significant_digits() {
    assert_eq!([0.0246281234, 1234.5678, 2.5].map(six_digits), ["0.0246281", "1234.57", "2.5"]);
}
