//! `halo`, `tree`, `staging` and `dlrm`, on the host and on the stand-in CUDA driver.

use std::process::Command;

use serde_json::{Value, json};
use ucc_fake_cuda::FakeCuda;

use crate::run::{Ended, Run, column, folder, perftest};

const HALO: &str = "halo --warmup 1 --iterations 2 --out-channels 2";
const ALL_CHECKS: &str = "--enable-val-recv-tensors --enable-val-conv --enable-val-small-conv";
const MIXED_TABLES: &str = "--arch-embedding-size 50-3-20-7-1 --arch-sparse-feature-size 8-3-1-5-2";

pub fn on_stand_in(flags: &str) -> Command {
    let mut command = perftest(flags);
    command.envs(FakeCuda::new().devices(2).env());
    command
}

/// Starts a process for each set of flags, as the ranks of one job called `name`.
pub fn with_own_flags(name: &str, flags: [String; 2]) -> [Ended; 2] {
    let key = format!("{name}-{}", std::process::id());
    let children = [0, 1].map(|rank| {
        let mut command = perftest(&flags[rank]);
        command.env("UCC_RANK", rank.to_string()).env("UCC_WORLD_SIZE", "2");
        command.env("UCC_JOB_KEY", &key).spawn().unwrap()
    });
    children.map(Ended::of)
}

#[track_caller]
fn assert_validated(report: &Value, ranks: usize) {
    for check in ["recv_passed", "conv_passed", "small_conv_passed"] {
        assert_eq!(column(report, check), vec![true; ranks], "{report}");
    }
}

#[test]
fn halo_validates_in_every_cut() {
    for (ranks, flags) in [
        (1, ""),
        (2, "--slice-method vertical --image-size 37 --enable-one-h-dim-kernel"),
        (2, "--slice-method horizontal --halo-len 2 --enable-one-w-dim-kernel --no-overlap"),
        (3, "--halo-len 0"),
        (4, "--image-size 41 --batch-size 2 --in-channels 3 --halo-len 3"),
        (9, "--image-size 7 --halo-len 4"),
    ] {
        let report = perftest(&format!("{HALO} {ALL_CHECKS} --CPU --np {ranks} {flags}")).json();
        assert_validated(&report, ranks);
    }
}

#[test]
fn halo_prints_its_headline_lines_for_uneven_tiles() {
    let text = perftest(&format!("{HALO} -m host --image-size 9")).text();
    for line in [
        "Rank: 0 input [1, 1, 7, 7] output [1, 2, 5, 5] halo 44 bytes",
        "Rank: 3 input [1, 1, 6, 6] output [1, 2, 4, 4] halo 36 bytes",
        "Rank: 3 Time taken (ms): ",
        "Rank: 0 Time taken Seq (ms): ",
        "Validation passed for rank: 3",
        "CONV : Validation passed for rank: 3",
        "SMALL CONV : Validation passed for rank: 3",
    ] {
        assert!(text.lines().any(|found| found.starts_with(line)), "{line}: {text}");
    }
}

#[test]
fn tree_reaches_every_node_at_any_base() {
    // The root hears from one child for each digit but 0 at each level.
    for (nodes, base, children) in [(1, 2, 0), (5, 2, 3), (7, 3, 4), (16, 4, 6), (4, 100, 3)] {
        let flags = format!("tree --np {nodes} -b {base} -d 10,10 -i 4 -w 1 --verify --verbose");
        let report = perftest(&flags).json();
        assert_eq!(report["checked_iterations"], 4);
        let root = |field| report["traffic"][0][field].as_u64().unwrap_or(0);
        let expected = [4 * children, 4 * 400 * children];
        assert_eq!([root("messages_received"), root("bytes_sent")], expected, "{flags}");
    }
}

#[test]
fn tree_nodes_started_by_hand_meet_in_any_order() {
    // Without a job key the port only names the meeting, and is not opened.
    let port = 1024 + std::process::id() % 60_000;
    let flags =
        |node| format!("tree --host 127.0.0.1 -p {port} -n 3 -x {node} -d 9000 -i 3 --verbose");
    for node in [3, 1, 2].map(|node| perftest(&flags(node)).spawn().unwrap()) {
        let Ended { code, stdout, stderr } = Ended::of(node);
        assert_eq!(code, Some(0), "{stderr}");
        assert!(stdout.contains("\ndid 3 in ") && stdout.contains("default allreduce"), "{stdout}");
        assert!(stdout.contains("node 3 shm tx: 108000 bytes in 3 messages"), "{stdout}");
    }
}

#[test]
fn tree_nodes_with_different_flags_each_say_so() {
    let port = 1025 + std::process::id() % 60_000;
    let flags = |node| format!("tree --host 127.0.0.1 -p {port} -n 2 -x {node} -d 9 -i {node}");
    for node in [1, 2].map(|node| perftest(&flags(node)).spawn().unwrap()) {
        let Ended { code, stderr, .. } = Ended::of(node);
        assert!(code == Some(2) && stderr.contains("nodes 1 and 2 differ"), "{stderr}");
    }
}

#[test]
fn staging_sweeps_or_takes_one_count() {
    let report = perftest("staging -m host --np 3 -b 1 -e 200k -f 58 -n 2 -w 1").json();
    assert_eq!(column(&report, "count"), [1, 58, 3364, 195_112]);
    assert!(perftest("staging -m host -e 4 -n 2").text().contains("\nCrossover: "));
    let text = perftest("staging 100 -m host -n 2").text();
    assert!(text.contains("Rank 1 Allreduce (100 floats) on GPU buffers: time "), "{text}");
    assert!(text.contains("Rank 1 Allreduce (100 floats) on CPU buffers (+d2h +h2d): time "));
}

#[test]
fn dlrm_reports_21_regions_without_the_warm_up() {
    let report = perftest("dlrm --device cpu --np 2 --mini-batch-size 2 --num-batches 4").json();
    let regions = report["regions"].as_array().unwrap();
    assert_eq!((regions.len(), &report["iterations"]), (21, &json!(4)));
    let bytes = |name| &regions.iter().find(|region| region["name"] == name).unwrap()["bytes"];
    assert_eq!(["fwd_a2a", "bwd_top_ar", "bwd_bot_ar"].map(bytes), [96, 168, 72]);

    let text = perftest("dlrm -m host --np 1 --num-indices-per-lookup-fixed False").text();
    assert_eq!(text.lines().filter(|line| line.starts_with("10\t")).count(), 2 * 22, "{text}");
}

#[test]
fn dlrm_writes_a_trace_that_replays() {
    // Of 7 ranks, two hold no table.
    for (ranks, flags, barriers) in [(3, "--perf-debug", Some(18)), (7, "", None)] {
        let folder = folder(&format!("dlrm-{ranks}"));
        let flags = format!(
            "dlrm -m host --np {ranks} {MIXED_TABLES} --mini-batch-size 5 --num-batches 2 \
             --warmup-batches 1 --print-comms --num-indices-per-lookup-fixed {flags}"
        );
        perftest(&flags).current_dir(&folder).text();
        let replay = format!("replay dlrm_np{ranks} -m host -n 1");
        let report = perftest(&replay).current_dir(&folder).json();
        let rows = report["collectives"].as_array().unwrap();
        let calls = |name| rows.iter().find(|row| row["collective"] == name)?["calls"].as_u64();
        assert_eq!(report["ranks"], ranks);
        assert_eq!(
            ["alltoallv", "allreduce", "barrier"].map(calls),
            [Some(12), Some(15), barriers]
        );
    }
}

#[test]
fn a_wrong_result_fails_the_run() {
    // Ranks with different seeds give each other data that the other does not expect.
    let dlrm = "dlrm --mini-batch-size 8";
    for (name, workload) in
        ["halo", "tree", "staging", "dlrm"].into_iter().zip([HALO, "tree -d 9", "staging 9", dlrm])
    {
        let flags = [1, 2].map(|seed| format!("{workload} -m host --seed {seed}"));
        let ranks = with_own_flags(name, flags);
        assert!(ranks.iter().all(|rank| rank.code == Some(1)), "{ranks:#?}");
        assert!(ranks.iter().any(|rank| rank.stderr.contains("wrong result")), "{ranks:#?}");
        if name == "halo" {
            assert_eq!(ranks[0].stdout.matches("Validation failed for rank").count(), 6);
        }
    }
}

#[test]
fn impossible_set_ups_are_refused() {
    for (flags, cause) in [
        ("halo --np 3 --slice-method square", "not 3"),
        ("halo --np 2 --num-spatial-parts 4", "there are 2 ranks"),
        ("halo --np 9 --image-size 2", "too small for 3 x 3 tiles"),
        ("halo --slice-method diagonal", "possible values"),
        ("halo --image-size 1G", "beyond any memory"),
        ("halo --np 1 --image-size 200000", "is free"),
        ("halo --iterations 0", "at least 1"),
        ("tree -n 2 -x 3", "--numNodes is 2"),
        ("tree -n 2 -x 0", "at least 1"),
        ("tree -n 3 --np 2", "leave out --numNodes"),
        ("tree -b 1", "at least 2"),
        ("tree -d 10,x", "whole number"),
        ("tree --cuda", "--cuda contradicts -m host"),
        ("staging 0", "at least 1"),
        ("staging -b 8 -e 4", "-b (8) is above -e (4)"),
        ("dlrm --arch-sparse-feature-size 4-8", "2 widths for 3 tables"),
        ("dlrm --arch-embedding-size 4-0", "at least 1"),
        ("dlrm --arch-embedding-size 1000G", "is free"),
        ("dlrm --print-comms /dev/null", "cannot make"),
    ] {
        perftest(&format!("{flags} -m host")).is_refused(cause);
    }
}

#[test]
fn halo_on_the_stand_in() {
    for (ranks, flags) in [
        (2, "--image-size 11 --enable-one-h-dim-kernel"),
        (4, "--image-size 9 --batch-size 2 --in-channels 2 --halo-len 2"),
        // More neighbours than one launch packs.
        (10, "--image-size 10 --halo-len 9 --enable-one-h-dim-kernel --threads"),
    ] {
        let report = on_stand_in(&format!("{HALO} {ALL_CHECKS} --np {ranks} {flags}")).json();
        assert_eq!(report["memory"], "cuda");
        assert_validated(&report, ranks);
    }
}

#[test]
fn tree_staging_and_dlrm_on_the_stand_in() {
    let dlrm = format!(
        "dlrm --np 3 {MIXED_TABLES} --mini-batch-size 4 --num-batches 2 --warmup-batches 1"
    );
    for flags in [
        "tree --cuda --np 3 -d 30,30 -i 2 -w 1 --verify",
        "staging --np 3 -e 10k -f 100 -n 2 -w 1",
        &dlrm,
        "dlrm --np 4 --num-batches 1 --warmup-batches 0",
    ] {
        assert_eq!(on_stand_in(flags).json()["memory"], "cuda");
    }
}
