//! Chooses the files that make up a trace, and keeps the names of all others.

use std::collections::BTreeMap;
use std::mem;

use anyhow::{Context, Error, Result, bail, ensure};

use super::entry::Recording;
use super::json::Timeline;
use super::names::{self, Naming};
use super::profile::{self, Profiles};
use super::{MAX_ENTRIES, parse};

const NO_RANK: &str = "no rank in the name";

/// The files whose names say the most of a rank, among those seen so far.
#[derive(Default)]
pub struct Choice {
    naming: Naming,
    chosen: Chosen,
    /// The other files and folders, by the reason.
    skipped: BTreeMap<&'static str, Vec<String>>,
}

#[derive(Default)]
struct Chosen {
    files: Vec<String>,
    recordings: Vec<Recording>,
    profiles: Profiles,
    entries: usize,
    /// It counts only if no file with a better name follows.
    fault: Option<Error>,
}

/// What was chosen. One of the two lists is empty.
pub struct Outcome {
    pub recordings: Vec<Recording>,
    /// In the order of their ranks.
    pub profiled: Vec<Recording>,
    /// A sentence for each reason that a file was not read.
    pub notes: Vec<String>,
}

impl Choice {
    pub fn skip(&mut self, file: &str, reason: &'static str) {
        self.skipped.entry(reason).or_default().push(file.to_owned());
    }

    /// Whether there is no need to look further for the ranks' files.
    pub fn has_ranks(&self) -> bool {
        self.naming == Naming::Rank || self.naming == Naming::Version && self.chosen.files.len() > 1
    }

    /// Takes the file that the user named.
    pub fn take(&mut self, file: &str, bytes: Vec<u8>) -> Result<()> {
        self.chosen.files.push(file.to_owned());
        self.chosen.read(file, bytes)
    }

    /// Considers a JSON file of a folder or archive.
    pub fn offer(
        &mut self,
        file: &str,
        naming: Naming,
        contents: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<()> {
        if naming < self.naming {
            self.skip(file, NO_RANK);
            return Ok(());
        }
        let mut better = (naming > self.naming).then(Chosen::default);
        let chosen = better.as_mut().unwrap_or(&mut self.chosen);
        // After one fault, only the names of its fellows matter.
        let read = match chosen.fault.take() {
            Some(fault) => Err(fault),
            None => contents().and_then(|bytes| chosen.read(file, bytes)),
        };
        match read {
            Err(error) if error.is::<Timeline>() => {
                self.skip(file, Timeline::NAME);
                return Ok(());
            }
            Err(error) if naming == Naming::Rank => return Err(error),
            read => chosen.fault = read.err(),
        }
        chosen.files.push(file.to_owned());
        if let Some(better) = better {
            self.naming = naming;
            let worse = mem::replace(&mut self.chosen, better);
            worse.files.iter().for_each(|file| self.skip(file, NO_RANK));
        }
        Ok(())
    }

    /// `name` is the path of the whole trace.
    pub fn finish(self, name: &str) -> Result<Outcome> {
        let Chosen { files, recordings, profiles, fault, .. } = self.chosen;
        let note = |(reason, mut files): (_, Vec<_>)| {
            files.sort();
            format!("Not read ({reason}): {}.", names::list(&files))
        };
        let notes = Vec::from_iter(self.skipped.into_iter().map(note));
        match &files[..] {
            [] if notes.is_empty() => bail!("{name}: no files named like 0.json or rank-0.json.gz"),
            [] => bail!("{name} has no file that replay reads. {}", notes.join(" ")),
            [_, _, ..] if self.naming == Naming::Plain => {
                bail!("no name has a rank, as 0.json or rank-0.json has: {}", names::list(&files))
            }
            _ => fault.map_or(Ok(()), Err)?,
        }
        let profiled = profiles.into_recordings().with_context(|| name.to_owned())?;
        ensure!(
            profiled.is_empty() || recordings.is_empty(),
            "{name} has both a profile and another kind of trace"
        );
        Ok(Outcome { recordings, profiled, notes })
    }
}

impl Chosen {
    fn read(&mut self, file: &str, bytes: Vec<u8>) -> Result<()> {
        if profile::is_profile(&bytes) {
            self.entries += self.profiles.read(file, bytes).with_context(|| file.to_owned())?;
        } else {
            let recording = parse(file, bytes)?;
            self.entries += recording.entries.len();
            self.recordings.push(recording);
        }
        ensure!(self.entries <= MAX_ENTRIES, "{file}: the trace has over {MAX_ENTRIES} entries");
        Ok(())
    }
}
