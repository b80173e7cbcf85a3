//! Recorded traces: from files on disk to a schedule for each rank that is known to finish.
//!
//! [`files`] unpacks, [`choice`] picks among the files, [`names`] finds the ranks in their names,
//! [`text`] makes JSON of what editors saved, [`basic`] and
//! [`execution`] read the formats, [`matching`] holds the ranks against each other, and
//! [`schedule`] decides where each rank waits. Nothing here communicates.

pub mod basic;
mod choice;
mod entry;
mod execution;
mod files;
mod foreign;
mod json;
mod matching;
mod names;
mod profile;
mod schedule;
#[cfg(test)]
mod tests;
mod text;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

pub use entry::{Call, Dtype, Group, Kind};
pub use schedule::Step;

use entry::Recording;

/// The most entries of all ranks together.
const MAX_ENTRIES: usize = 10_000_000;

const GUESSED_GROUPS: &str = "Gloo does not record which group a call was on, so its calls are taken \
    to be on the default group. A trace from this library's backend names the groups";

/// What one rank does in one pass over the trace.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// The rank's file and what it calls an entry, as in `0.json: node`.
    pub source: String,
    /// The rank's groups, in an order that all ranks share.
    pub groups: Vec<Group>,
    pub calls: Vec<Call>,
    pub steps: Vec<Step>,
}

impl Program {
    /// Names a call in a message.
    pub fn describe(&self, call: &Call) -> String {
        printable(&format!("{} {} ({call})", self.source, call.entry))
    }
}

/// The files of a trace, each read but not yet compared with the others.
pub struct Trace {
    name: String,
    /// By rank, or one that all ranks follow.
    recordings: Vec<Recording>,
    /// Whether all ranks follow the same file.
    pub is_shared: bool,
    /// A sentence for each reason that files were not read.
    left_out: Vec<String>,
}

impl Trace {
    /// Reads a folder, an archive or one file. No file may be larger than `size_limit` bytes.
    pub fn read(path: &Path, size_limit: u64) -> Result<Self> {
        let (name, mut choice) = (path.display().to_string(), choice::Choice::default());
        let is_one_file = files::visit(path, size_limit, &mut choice)?;
        let choice::Outcome { mut recordings, profiled, notes: left_out } = choice.finish(&name)?;
        if !profiled.is_empty() {
            return Ok(Self { name, recordings: profiled, is_shared: false, left_out });
        }
        ensure!(!recordings.is_empty(), "{name} records no communication");
        let is_shared = matches!(&recordings[..], [only] if is_one_file || !is_whole_job(only));
        if !is_shared {
            // A file that was not read may be the one that is missing.
            let ordered = names::in_rank_order(recordings).map_err(|error| match &left_out[..] {
                [] => error,
                notes => anyhow!("{error}. {}", notes.join(" ")),
            });
            recordings = ordered.with_context(|| name.clone())?;
        }
        Ok(Self { name, recordings, is_shared, left_out })
    }

    /// The number of ranks that the files call for. For one file that does not say, it is 2.
    pub fn ranks(&self) -> usize {
        if self.is_shared { self.recordings[0].least_ranks() } else { self.recordings.len() }
    }

    /// The name of the files' format.
    pub fn format(&self) -> &'static str {
        self.recordings[0].format.name()
    }

    /// How many entries describe computation, which is not replayed.
    pub fn skipped(&self) -> usize {
        self.recordings.iter().map(|recording| recording.skipped).sum()
    }

    /// A sentence for each other thing that the replay leaves out or assumes.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if let [only] = &self.recordings[..]
            && self.is_shared
            && only.file != self.name
        {
            notes.push(format!("All ranks follow the only trace, {}.", only.file));
        }
        notes.extend(self.left_out.iter().cloned());
        let mut note = |count: fn(&Recording) -> usize, what: &str| {
            if let total @ 1.. = self.recordings.iter().map(count).sum::<usize>() {
                notes.push(format!("{total} {what}."));
            }
        };
        note(Recording::stray_waits, "wait(s) for calls that are not in the trace are left out");
        note(|it| it.unpaired, "c10d:: call(s) on GPUs that NCCL did not record are left out");
        note(|it| it.sparse, "sparse allreduce(s) move 0 bytes, since their size is not recorded");
        if self.recordings.iter().any(|recording| recording.guesses_groups) {
            notes.push(format!("{GUESSED_GROUPS}."));
        }
        notes.iter().map(|note| printable(note)).collect()
    }

    /// Checks the trace for a job of `ranks`, and gives each rank's program. With `blocking`, each
    /// collective ends before the next entry starts.
    pub fn programs(&self, ranks: usize, blocking: bool) -> Result<Vec<Program>> {
        let (name, files) = (&self.name, self.recordings.len());
        if !self.is_shared && files != ranks {
            let (first, last) = (&self.recordings[0].file, &self.recordings[files - 1].file);
            bail!(
                "{name} holds {files} ranks ({first} to {last}), but this job has {ranks}: \
                 run it with --np {files}"
            );
        }
        let recordings: Vec<_> = (0..ranks).map(|rank| &self.recordings[rank % files]).collect();
        let entries: usize = recordings.iter().map(|recording| recording.entries.len()).sum();
        ensure!(entries <= MAX_ENTRIES, "{name}: {ranks} ranks have over {MAX_ENTRIES} entries");
        let is_guess = recordings.iter().any(|recording| recording.guesses_groups);
        let matched = matching::match_ranks(&recordings, self.is_shared);
        let matched = match self.is_shared {
            true => matched.context("all ranks follow the only trace"),
            false => matched,
        };
        let matched = if is_guess { matched.context(GUESSED_GROUPS) } else { matched }?;
        ensure!(matched.meetings > 0, "{name} records no communication");
        schedule::schedule(matched, blocking)
    }
}

/// Whether the only file of a folder or archive is rank 0 of a job that cannot have had more.
fn is_whole_job(only: &Recording) -> bool {
    names::numbers_in(&only.file).contains(&0)
        && matching::match_ranks(&[only], false).is_ok()
        && matching::match_ranks(&[only, only], true).is_err()
}

/// Escapes control characters, with which a file's name could forge a line or steer the terminal.
pub fn printable(text: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(shown).collect()
}

/// Reads one file, in whichever format it has.
fn parse(file: &str, bytes: Vec<u8>) -> Result<Recording> {
    let format = foreign::by_contents(&bytes).or(foreign::by_name(file));
    let recording = text::to_json(bytes).and_then(|text| match json::outline(&text)? {
        (entry::Format::Execution, entries) => execution::read(file, entries),
        (_, entries) => basic::read(file, entries),
    });
    let named = |error| format.map_or(error, foreign::refusal);
    recording.map_err(named).with_context(|| file.to_owned())
}
