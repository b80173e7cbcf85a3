//! `ucc_run` with shell commands as ranks. No rank lives longer than its `sleep`.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

/// A rank that outlives what should have ended it says so on the launcher's output.
const LINGER: &str = "sleep 20; echo survived";

fn ucc_run(flags: &str, script: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ucc_run"));
    command.args(flags.split(' ')).args(["sh", "-c", script]).stdin(Stdio::null());
    command
}

/// The exit code, the sorted lines of output, and the errors.
fn finish(mut command: Command) -> (Option<i32>, Vec<String>, String) {
    let output = command.output().unwrap();
    let mut lines: Vec<_> = output.stdout.lines().map(Result::unwrap).collect();
    lines.sort();
    (output.status.code(), lines, String::from_utf8(output.stderr).unwrap())
}

#[test]
fn each_rank_learns_its_place() {
    for flags in ["-n 3", "-np 3", "--np 3 --"] {
        let (code, lines, errors) = finish(ucc_run(flags, "echo $UCC_RANK/$UCC_WORLD_SIZE"));
        assert_eq!((code, lines.join(" "), errors), (Some(0), "0/3 1/3 2/3".into(), "".into()));
    }
}

#[test]
fn a_failed_rank_ends_the_others_and_their_children() {
    for (failure, expected) in [("exit 7", 7), ("kill -9 $$", 137)] {
        let script = format!("trap '' TERM; [ $UCC_RANK = 1 ] && {failure}; ({LINGER}) & wait");
        let (code, lines, errors) = finish(ucc_run("-n 3", &script));
        assert_eq!((code, lines.len()), (Some(expected), 0));
        assert!(errors.starts_with("ucc_run: rank 1 failed"), "{errors}");
    }
}

#[test]
fn keep_going_spares_the_survivors() {
    let script = "[ $UCC_RANK = 0 ] && exit 3; sleep 1; echo done";
    let (code, lines, _) = finish(ucc_run("-n 2 --keep-going", script));
    assert_eq!((code, lines), (Some(3), vec!["done".to_owned()]));
}

#[test]
fn a_signal_to_the_launcher_ends_every_rank() {
    for (signal, code) in
        [(libc::SIGINT, Some(130)), (libc::SIGTERM, Some(143)), (libc::SIGKILL, None)]
    {
        let script = "echo ready; for i in $(seq 200); do sleep 0.1; done; echo survived";
        let mut launcher = ucc_run("-n 2", script).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
        assert_eq!(lines.by_ref().take(2).count(), 2);
        // SAFETY: takes no pointer, and the id is that of a child not yet waited for.
        unsafe { libc::kill(launcher.id() as i32, signal) };
        assert_eq!(lines.count(), 0);
        assert_eq!(launcher.wait().unwrap().code(), code);
    }
}

#[test]
fn bound_ranks_get_different_cpus_when_there_are_enough() {
    let cpus = |ranks: usize| {
        let flags = format!("-n {ranks} --bind");
        let (_, mut lines, _) = finish(ucc_run(&flags, "grep Cpus_allowed_list /proc/self/status"));
        lines.dedup();
        lines.len()
    };
    let available: usize = finish(ucc_run("-n 1", "nproc")).1[0].parse().unwrap();
    assert_eq!((cpus(available), cpus(available + 1)), (available, 1));
}

#[test]
fn bad_commands_are_refused() {
    for (flags, expected, named) in
        [("-n 2 /no/such/program", 127, "/no/such/program"), ("-n 0", 2, "--np"), ("-x", 2, "-x")]
    {
        let (code, _, errors) = finish(ucc_run(flags, ""));
        assert_eq!(code, Some(expected));
        assert!(errors.contains(named), "{errors}");
    }
}
