//! Joining a job, and the ways in which a run ends.

use std::io::{BufRead, BufReader};

use crate::run::{BRIEF, Ended, Run, perftest};

/// Runs a job as a launcher would, with flags of its own for each rank.
fn job(name: &str, flags: &[&str]) -> Vec<Ended> {
    let start = |(rank, own): (usize, &&str)| {
        let mut command = perftest(&format!("{BRIEF} {own}"));
        command.env("UCC_RANK", rank.to_string()).env("UCC_WORLD_SIZE", flags.len().to_string());
        command.env("UCC_JOB_KEY", format!("{name} {}", std::process::id())).spawn().unwrap()
    };
    Vec::from_iter(flags.iter().enumerate().map(start)).into_iter().map(Ended::of).collect()
}

/// Asserts that all ranks exit with `code`, and gives the one line that they print together.
#[track_caller]
fn only_complaint(ranks: &[Ended], code: i32) -> String {
    let lines: String = ranks.iter().map(|rank| &*rank.stderr).collect();
    let all_agree = ranks.iter().all(|rank| rank.code == Some(code));
    assert!(all_agree && lines.lines().count() == 1, "{ranks:#?}");
    lines
}

#[test]
fn it_joins_a_launchers_job_and_only_rank_0_prints() {
    let ranks = job("join", &["--format json"; 3]);
    assert!(ranks.iter().all(|rank| rank.code == Some(0)), "{ranks:#?}");
    assert!(ranks[0].stdout.contains("\"ranks\": 3"));
    assert_eq!([&ranks[1].stdout, &ranks[2].stdout], ["", ""]);
}

#[test]
fn a_launchers_ranks_refuse_with_one_line() {
    assert!(only_complaint(&job("all", &["-f 1"; 3]), 2).contains("at least 2"));
    assert!(only_complaint(&job("one", &["", "", "--typo"]), 2).contains("--typo"));
    assert!(only_complaint(&job("np", &["--np 4"; 2]), 2).contains("--np is 4"));
}

#[test]
fn a_wrong_byte_fails_the_run() {
    // The library sees equal calls, but test data depends on the type from byte 16,382 on.
    let ranks = job("wrong", &["-c bcast -d int16 -b 8192", "-c bcast -d int32 -b 4096"]);
    let line = only_complaint(&ranks, 1);
    assert!(line.contains("wrong result of bcast (ucc) on rank 1: byte 16382 "), "{line}");
    assert_eq!(ranks[0].stdout, "");
}

#[test]
fn ranks_that_disagree_end_with_an_error() {
    let line = only_complaint(&job("disagree", &["-o sum", "-o max"]), 1);
    assert!(line.contains("sum") && line.contains("max"), "{line}");
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    for ranks in ["--np 3", "--threads"] {
        let endless = "--gen matrix:nrep=1G@token_size=1@num_tokens=1";
        let mut child =
            perftest(&format!("-c alltoallv {endless} {ranks} {BRIEF}")).spawn().unwrap();
        let first = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        assert!(first.starts_with("Collective:"));
        let ended = Ended::of(child);
        assert_eq!((ended.code, &*ended.stderr), (Some(0), ""));
    }
}

#[test]
fn a_full_disk_is_an_error() {
    let full = std::fs::File::create("/dev/full").unwrap();
    let line = only_complaint(&[perftest(BRIEF).stdout(full).end()], 1);
    assert!(line.contains("cannot write the output"), "{line}");
}
