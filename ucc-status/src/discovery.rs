//! Finds the jobs that have a rank on this machine. The kernel lets only a process's own user, and
//! root, open its descriptors.

use std::path::Path;

use crate::card::Card;
use crate::observer::Observer;
use crate::record::RecordFile;

/// An observer for each job that has a context in the process `only`, or in any.
pub fn find_jobs(only: Option<u32>) -> Vec<Observer> {
    let mut own = Card::new(0, 0);
    own.add_addresses();
    let mut jobs: Vec<Observer> = Vec::new();
    for pid in only.map_or_else(|| numbers_in("/proc"), |pid| vec![pid]) {
        for fd in numbers_in(format!("/proc/{pid}/fd")) {
            let Ok(file) = RecordFile::open(pid, fd) else { continue };
            // A forked child has its parent's descriptor, and so has a rank that reads another's.
            let is_owner = |card: &Card| card.fd == fd && innermost_pid(pid) == card.pid;
            let Some(card) = file.card(0).filter(is_owner) else { continue };
            let known = jobs.iter().position(|job| job.knows(card.token));
            let job = known.unwrap_or(jobs.len());
            if known.is_none() {
                // The processes of a rank's node have the same numbers here, if that rank's has.
                own.node = if card.pid == pid { card.node } else { 0 };
                jobs.push(Observer::new(own, []));
            }
            if file.card_count() > jobs[job].size() {
                jobs[job].add_cards(file.cards());
            }
            jobs[job].add_found(card, (pid, fd));
        }
    }
    jobs
}

fn numbers_in(folder: impl AsRef<Path>) -> Vec<u32> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// A process's number in its own namespace.
fn innermost_pid(pid: u32) -> u32 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let numbers = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    numbers.and_then(|it| it.split_whitespace().last()?.parse().ok()).unwrap_or(pid)
}
