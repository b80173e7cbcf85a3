//! Recorded traces: from files on disk to a schedule for each rank that is known to finish.
//!
//! [`files`] unpacks, [`names`] finds the ranks in their names,
//! [`text`] makes JSON of what editors saved, [`basic`] and
//! [`execution`] read the formats, [`matching`] holds the ranks against each other, and
//! [`schedule`] decides where each rank waits. Nothing here communicates.

pub mod basic;
mod entry;
mod execution;
mod files;
mod json;
mod matching;
mod names;
mod profile;
mod schedule;
#[cfg(test)]
mod tests;
mod text;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub use entry::{Call, Dtype, Group, Kind};
pub use schedule::Step;

use entry::Recording;

/// The most entries of all ranks together.
const MAX_ENTRIES: usize = 10_000_000;

const GUESSED_GROUPS: &str = "The job had several groups, and Gloo does not record which a call was \
    on, so all are taken to be on the default group. A trace from this library's backend names them";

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
        format!("{} {} ({call})", self.source, call.entry)
    }
}

/// The files of a trace, each read but not yet compared with the others.
pub struct Trace {
    name: String,
    /// By rank, or one that all ranks follow.
    recordings: Vec<Recording>,
    /// Whether all ranks follow the same file.
    pub is_shared: bool,
    /// The JSON files that were not read, since their names have no rank.
    left_out: Vec<String>,
}

impl Trace {
    /// Reads a folder, an archive or one file. No file may be larger than `size_limit` bytes.
    pub fn read(path: &Path, size_limit: u64) -> Result<Self> {
        let (mut recordings, mut entries) = (Vec::new(), 0);
        let mut profiles = profile::Profiles::default();
        let found = files::visit(path, size_limit, &mut |name, bytes| {
            if profile::is_profile(&bytes) {
                entries += profiles.read(name, bytes).with_context(|| name.to_owned())?;
            } else {
                let recording = parse(name, bytes)?;
                entries += recording.entries.len();
                recordings.push(recording);
            }
            ensure!(entries <= MAX_ENTRIES, "{name}: the trace has over {MAX_ENTRIES} entries");
            Ok(())
        })?;
        let name = path.display().to_string();
        let profiled = profiles.into_recordings().with_context(|| name.clone())?;
        if !profiled.is_empty() {
            ensure!(recordings.is_empty(), "{name} has both a profile and another kind of trace");
            return Ok(Self {
                name,
                recordings: profiled,
                is_shared: false,
                left_out: found.left_out,
            });
        }
        let is_shared = match &recordings[..] {
            [only] => found.is_one_file || !names::is_whole_job(only),
            _ => false,
        };
        if !is_shared {
            recordings = names::in_rank_order(recordings).with_context(|| name.clone())?;
        }
        Ok(Self { name, recordings, is_shared, left_out: found.left_out })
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
        if !self.left_out.is_empty() {
            let files = names::list(&self.left_out);
            notes.push(format!("Not read, for want of a rank in the name: {files}."));
        }
        if let waits @ 1.. = self.recordings.iter().map(Recording::stray_waits).sum::<usize>() {
            notes
                .push(format!("{waits} wait(s) for calls that are not in the trace are left out."));
        }
        if self.recordings.iter().any(|recording| recording.guesses_groups) {
            notes.push(format!("{GUESSED_GROUPS}."));
        }
        notes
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
        let matched = if is_guess { matched.context(GUESSED_GROUPS) } else { matched }?;
        ensure!(matched.meetings > 0, "{name} records no communication");
        schedule::schedule(matched, blocking)
    }
}

/// Reads one file, in whichever format it has.
fn parse(file: &str, bytes: Vec<u8>) -> Result<Recording> {
    let recording = text::to_json(bytes).and_then(|text| match json::outline(&text)? {
        (entry::Format::Execution, entries) => execution::read(file, entries),
        (_, entries) => basic::read(file, entries),
    });
    let named = |error| names::foreign_format(file).unwrap_or(error);
    recording.map_err(named).with_context(|| file.to_owned())
}
