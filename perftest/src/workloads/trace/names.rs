//! What the names of files say: which are traces, and of which rank.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

use super::entry::Recording;

const NAMES_SHOWN: usize = 5;

/// What a name says of a rank, from the least to the most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Naming {
    /// It has no number.
    #[default]
    Plain,
    /// Its numbers look like versions.
    Version,
    Rank,
}

impl Naming {
    pub fn of(path: &str) -> Self {
        match (likely_ranks(path).is_empty(), numbers_in(path).is_empty()) {
            (false, _) => Self::Rank,
            (true, false) => Self::Version,
            (true, true) => Self::Plain,
        }
    }
}

/// The last part of a path, in lower case and without what packing or an editor has added.
pub fn file_name(path: &str) -> String {
    let name = path.rsplit_once('/').or(path.rsplit_once(": ")).map_or(path, |parts| parts.1);
    name.to_ascii_lowercase().trim_end_matches(".gz").trim_end_matches(".txt").to_owned()
}

/// What editors and macOS leave beside a file.
pub fn is_clutter(path: &str) -> bool {
    let is_hidden = |part: &str| part.starts_with(['.', '~']) && part != "." && part != "..";
    path.split('/').any(|part| is_hidden(part) || part == "__MACOSX")
}

pub fn is_json(path: &str) -> bool {
    let name = file_name(path);
    (name.ends_with(".json") || name.ends_with(".jsonl")) && !is_clutter(path)
}

/// All numbers in a file's name, from the right.
pub fn numbers_in(path: &str) -> Vec<usize> {
    let name = file_name(path);
    let runs = name.rsplit(|c: char| !c.is_ascii_digit()).filter(|run| !run.is_empty());
    runs.map(|run| run.parse().unwrap_or(usize::MAX)).collect()
}

/// Those that look like a rank, from the right. One after `rank` is the only
/// one. Versions are none: `v2`, `v1.0`, and three or more numbers with dots between them.
fn likely_ranks(path: &str) -> Vec<usize> {
    let (name, mut numbers) = (file_name(path), Vec::new());
    let mut rest = &*name;
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let (before, from) = rest.split_at(start);
        let end = from.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(from.len());
        let runs = from[..end].split('.').filter(|run| !run.is_empty());
        let dotted = Vec::from_iter(runs.map(|run| run.parse().unwrap_or(usize::MAX)));
        let word = before.trim_end_matches(['-', '_']).rsplit(|c: char| !c.is_alphabetic()).next();
        match word {
            Some("rank") => return vec![dotted[0]],
            Some("v" | "version") => {}
            _ if dotted.len() >= 3 => {}
            _ => numbers.extend(dotted),
        }
        rest = &from[end..];
    }
    numbers.reverse();
    numbers
}

/// Orders the files by the number in their names that counts up from 0: `3.json`, `rank-3.json`,
/// `rank3_of_8.json`.
pub fn in_rank_order(recordings: Vec<Recording>) -> Result<Vec<Recording>> {
    let columns = |read: fn(&str) -> Vec<usize>| {
        let numbers = Vec::from_iter(recordings.iter().map(|it| read(&it.file)));
        let places = 0..numbers.iter().map(Vec::len).max().unwrap_or(0);
        places.rev().map(move |place| {
            Vec::from_iter(numbers.iter().map(|it| it.get(place).copied().unwrap_or(usize::MAX)))
        })
    };
    // The best place gives the most ranks a file. On a tie it looks like a rank, and is the last.
    let ranks = columns(numbers_in).chain(columns(likely_ranks)).max_by_key(|ranks| {
        ranks.iter().filter(|&&rank| rank < ranks.len()).collect::<HashSet<_>>().len()
    });
    let mut ranked: Vec<_> = ranks.unwrap_or_default().into_iter().zip(recordings).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    for (expected, (rank, recording)) in ranked.iter().enumerate() {
        let file = &recording.file;
        if *rank < expected {
            bail!("{} and {file} are both for rank {rank}", ranked[expected - 1].1.file);
        }
        ensure!(*rank == expected, "rank {expected} has no file: the next is {file}");
    }
    Ok(ranked.into_iter().map(|(_, recording)| recording).collect())
}

/// The first few of these names.
pub fn list(names: &[String]) -> String {
    match names.split_at_checked(NAMES_SHOWN) {
        Some((shown, more @ [_, ..])) => format!("{} and {} more", shown.join(", "), more.len()),
        _ => names.join(", "),
    }
}
