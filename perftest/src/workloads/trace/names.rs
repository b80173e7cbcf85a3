//! What the names of files say: which are traces, in what format, and of which rank.

use std::collections::HashSet;

use anyhow::{Result, anyhow, bail, ensure};

use super::entry::Recording;

const NAMES_SHOWN: usize = 5;

/// Formats that are not read, by the ends of their names.
const FOREIGN: [(&str, &str); 9] = [
    (".et", "a Chakra trace in Protobuf"),
    (".pb", "a Protobuf file"),
    (".pkl", "a Python pickle, as PyTorch's flight recorder writes"),
    (".pickle", "a Python pickle, as PyTorch's flight recorder writes"),
    (".nsys-rep", "a report of Nsight Systems"),
    (".qdrep", "a report of Nsight Systems"),
    (".sqlite", "an SQLite database"),
    (".otf2", "an OTF2 trace"),
    (".pftrace", "a Perfetto trace"),
];

/// The error for a file whose name shows a format that is not read.
pub fn foreign_format(path: &str) -> Option<anyhow::Error> {
    let name = file_name(path);
    let (_, format) = FOREIGN.iter().find(|(ending, _)| name.ends_with(ending))?;
    Some(anyhow!("this is {format}, which replay does not read: it takes traces in JSON"))
}

/// The last part of a path, in lower case and without what packing or an editor has added.
fn file_name(path: &str) -> String {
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

/// A JSON file with a number in its name that may be a rank.
pub fn is_rank_file(path: &str) -> bool {
    is_json(path) && !numbers_in(path, 3).is_empty()
}

/// The numbers in a file's name that may be its rank, from the right. One after `rank` is the only
/// one. Versions are none: `v2`, `v1.0`, and `parts` or more numbers with dots between them.
fn numbers_in(path: &str, parts: usize) -> Vec<usize> {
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
            _ if dotted.len() >= parts => {}
            _ => numbers.extend(dotted),
        }
        rest = &from[end..];
    }
    numbers.reverse();
    numbers
}

/// Whether the only file of a folder or archive is rank 0 of a job of one.
pub fn is_whole_job(only: &Recording) -> bool {
    numbers_in(&only.file, 2).contains(&0) && only.world_size.is_none_or(|(size, _)| size == 1)
}

/// Orders the files by the number in their names that counts up from 0: `3.json`, `rank-3.json`,
/// `rank3_of_8.json`.
pub fn in_rank_order(recordings: Vec<Recording>) -> Result<Vec<Recording>> {
    let numbers = Vec::from_iter(recordings.iter().map(|it| numbers_in(&it.file, 3)));
    let column = |place: usize| -> Vec<usize> {
        numbers.iter().map(|numbers| numbers.get(place).copied().unwrap_or(usize::MAX)).collect()
    };
    // The best place is the one that gives the most ranks a file. On a tie it is the last.
    let places = 0..numbers.iter().map(Vec::len).max().unwrap_or(0);
    let ranks = places.rev().map(column).max_by_key(|ranks| {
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
