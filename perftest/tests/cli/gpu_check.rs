//! What the script of `scripts/gpu-check` leaves when things go wrong, on the stand-in driver.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use ucc_fake_cuda::FakeCuda;

use crate::run::{Ended, PROGRAM, Run, folder, watched};

/// Runs two ranks without end, and stops the second when the first has printed a line.
const HANGS: &str = r#"
    [ "$2" != barrier ] || exec "$PROGRAM" "$@"
    export UCC_WORLD_SIZE=2 UCC_JOB_KEY=$$
    flags='-c alltoallv -m cuda -n 1 --gen matrix:token_size=1@num_tokens=1@nrep=1G'
    UCC_RANK=1 "$PROGRAM" $flags &
    UCC_RANK=0 "$PROGRAM" $flags | { read -r line; kill -STOP $!; echo "$line, $! stopped"; cat; }"#;
const WORKS: &str = r#"exec "$PROGRAM" "$@""#;

/// A pack whose programs are these shell scripts.
struct Pack(PathBuf);

impl Pack {
    fn new(name: &str, perftest: &str) -> Self {
        let pack = Self(folder(name));
        std::fs::create_dir(pack.0.join("bin")).unwrap();
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/gpu-check-run");
        std::fs::copy(script, pack.0.join("run")).unwrap();
        std::fs::write(pack.0.join("gpu-check-build.txt"), "a test's pack\n").unwrap();
        pack.add("cuda-contract", "echo 'GPU 0: simulated'").add("ucc_perftest", perftest)
    }

    fn add(self, name: &str, script: &str) -> Self {
        // Written by a child, since a file that another test's fork holds open cannot be run.
        let (path, text) = (self.0.join("bin").join(name), format!("#!/bin/bash\n{script}\n"));
        watched("sh").args(["-c", r#"printf %s "$1" >"$0""#]).arg(&path).arg(text).text();
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
        self
    }

    fn run(&self, flags: &str) -> Command {
        let path = format!("{}/bin:{}", self.0.display(), std::env::var("PATH").unwrap());
        let mut command = watched("bash");
        command.arg("run").args(flags.split(' ')).current_dir(&self.0).process_group(0);
        command.envs(FakeCuda::new().env()).env("PROGRAM", PROGRAM).env("PATH", path);
        command.env("UCC_STALL_TIME", "300ms");
        command
    }

    fn report(&self) -> String {
        std::fs::read_to_string(self.0.join("gpu-check-report.txt")).unwrap_or_default()
    }

    /// Sends a signal to the run's own process group, once a rank has reported its stall.
    fn signal_at_the_stall(&self, signal: &str) -> Ended {
        let (child, start) = (self.run("--parts headline").spawn().unwrap(), Instant::now());
        while !self.report().contains("waits for rank 1") && start.elapsed().as_secs() < 30 {
            std::thread::sleep(Duration::from_millis(20));
        }
        watched("bash").args(["-c", &format!("kill -{signal} -- -{}", child.id())]).text();
        Ended::of(child)
    }
}

#[track_caller]
fn assert_has_in_order(text: &str, phrases: &[&str]) {
    phrases.iter().fold(text, |rest, phrase| match rest.split_once(phrase) {
        Some((_, rest)) => rest,
        None => panic!("no {phrase:?} at its place in:\n{text}"),
    });
}

#[test]
fn a_hang_is_described_and_ended_within_the_budget() {
    let pack = Pack::new("gpu-check-hang", HANGS);
    let ended = pack.run("--budget 9 --parts headline,overlap").end();
    let report = pack.report();
    assert_eq!(ended.code, Some(1), "{ended:#?}");
    assert_has_in_order(
        &report,
        &[
            "rank 1 has node id",
            "==== headline, copy engine",
            "rank 0 waits for rank 1",
            "thread ucc_perftest: state T",
            "headline, copy engine: FAILED (timed out)",
            "overlap: FAILED (not run: the budget was used up)",
            "RESULT: FAILED",
        ],
    );
    let stopped = report.split(" stopped").next().unwrap().rsplit(' ').next().unwrap();
    let state = std::fs::read_to_string(format!("/proc/{stopped}/stat")).unwrap_or_default();
    assert!(state.is_empty() || state.contains(") Z"), "the rank is still there: {state}");
}

#[test]
fn a_kill_from_outside_leaves_the_report_so_far() {
    let pack = Pack::new("gpu-check-kill", HANGS);
    assert_eq!(pack.signal_at_the_stall("KILL").code, None);
    let report = pack.report();
    assert_has_in_order(&report, &["SIMULATED", "==== headline", "Alltoallv", "waits for rank 1"]);
    assert!(!report.contains("RESULT"), "{report}");

    let pack = Pack::new("gpu-check-term", HANGS);
    pack.signal_at_the_stall("TERM");
    assert_has_in_order(&pack.report(), &["waits for rank 1", "(interrupted)", "RESULT: FAILED"]);
}

#[test]
fn the_sanitizer_counts_only_where_it_runs_a_trivial_program() {
    for (sanitizer, code, verdict) in [
        ("echo Device not supported; exit 1", 0, "not run: it fails on a trivial program"),
        (r#"[ "${*: -1}" = trivial ]"#, 1, "FAILED (exit status 1)"),
        (r#"shift 4; exec "$@""#, 0, "passed"),
    ] {
        let pack = Pack::new("gpu-check-sanitizer", WORKS).add("compute-sanitizer", sanitizer);
        assert_eq!(pack.run("--parts sanitizer").end().code, Some(code), "{}", pack.report());
        assert_has_in_order(&pack.report(), &[&format!("compute-sanitizer: {verdict}")]);
    }
}

#[test]
fn targets_allow_for_the_traffic_of_each_collective() {
    let table = "printf '  ucc plain-copy plain-copy ucc plain-copy\\n'
        printf '1 4 9.00 9.00 0.99 1 1\\n4 16 10.00 6.00 0.60 1 1\\nTotal time: 1 ms\\n'";
    let pack = Pack::new("gpu-check-targets", table);
    assert_eq!(pack.run("--parts large").end().code, Some(0));
    let lines = ["0.61: missed", "0.56: met", "0.85: missed", "0.53: met"];
    let lines = lines.map(|end| format!("0.60 of a plain copy, target {end}"));
    assert_has_in_order(&pack.report(), &lines.each_ref().map(String::as_str));
}

#[test]
fn bad_arguments_are_refused_before_anything_runs() {
    let pack = Pack::new("gpu-check-arguments", WORKS);
    for (flags, cause) in [
        ("--parts headline,all", "no part 'all'"),
        ("--budget 5m", "whole seconds"),
        ("-x", "usage"),
    ] {
        let ended = pack.run(flags).end();
        assert!(ended.code == Some(2) && ended.stderr.contains(cause), "{ended:#?}");
        assert_eq!(pack.report(), "");
    }
}
