//! `ucc_status` on jobs with default settings. One of each job's ranks starts it.

use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;
use ucc::*;
use ucc_tests::{Ranks, datagram_transport};

const PROGRAM: &str = env!("CARGO_BIN_EXE_ucc_status");

fn status(flags: &[&str]) -> Output {
    Command::new("timeout").args(["60", PROGRAM]).args(flags).output().unwrap()
}

/// What it prints about this process's job.
fn own_status(flags: &[&str]) -> String {
    let output = status(&[&[&*std::process::id().to_string()], flags].concat());
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn own_job() -> Value {
    serde_json::from_str::<Value>(&own_status(&["--json"])).unwrap()["jobs"][0].take()
}

/// This process's job, once it has a verdict.
fn await_verdict() -> Value {
    let start = Instant::now();
    loop {
        std::thread::sleep(Duration::from_millis(500));
        let job = own_job();
        if job["verdict"]["kind"] != "none" {
            return job;
        }
        assert!(start.elapsed() < Duration::from_secs(30), "{job:#}");
    }
}

#[test]
fn it_names_a_stopped_rank_on_another_node_with_its_last_calls() {
    Ranks::on_nodes(&[0, 0, 1, 1]).run_bare(|me| {
        let context = Context::builder().transport(datagram_transport()).build()?;
        let world = context.world();
        world.barrier()?;
        world.run(Allreduce::in_place([1.0f32; 2], Op::Sum))?;
        // SAFETY: takes no pointer.
        (me == 3).then(|| unsafe { libc::raise(libc::SIGSTOP) });
        std::thread::scope(|scope| {
            let blocked = scope.spawn(|| world.barrier());
            if me == 0 {
                let (job, table) = (await_verdict(), own_status(&["--calls"]));
                let states = Vec::from_iter((0..4).map(|rank| &job["ranks"][rank]["state"]));
                assert_eq!(states, ["blocked", "blocked", "blocked", "stopped"], "{job:#}");
                assert_eq!(
                    (&job["verdict"]["rank"], &job["ranks"][3]["calls"]),
                    (&3.into(), &2.into())
                );
                let last = job["ranks"][3]["last_calls"][0]["call"].as_str().unwrap();
                assert!(
                    last.starts_with("in-place allreduce of 8 bytes (sum of float32)"),
                    "{last}"
                );
                let verdict = format!(
                    "Verdict: the cause is world rank 3 (process {}",
                    job["ranks"][3]["pid"]
                );
                assert!(
                    table.contains(&verdict) && table.contains(" s ago: barrier on team"),
                    "{table}"
                );
                // SAFETY: takes no pointer.
                unsafe { libc::kill(job["ranks"][3]["pid"].as_i64().unwrap() as _, libc::SIGCONT) };
            }
            blocked.join().unwrap()
        })
    });
}

#[test]
fn it_finds_a_deadlock_among_threads_without_being_told_where() {
    Ranks::new(2).run_threads(|context| {
        let (world, me) = (context.world(), context.world().rank());
        std::thread::scope(|scope| {
            let blocked = scope.spawn(|| world.run(RecvFrom::new([0], 1 - me, 4)));
            if me == 0 {
                let job = await_verdict();
                assert_eq!(job["verdict"]["cycle"], Value::from([0, 1]), "{job:#}");
                let wait = &job["ranks"][1]["waits"][0];
                assert!(
                    wait["direction"] == "receive" && wait["tag"] == 4 && wait["rank"] == 0,
                    "{wait}"
                );
                let all = String::from_utf8(status(&[]).stdout).unwrap();
                assert!(
                    all.contains(&format!(
                        "deadlock: world rank 0 (process {}",
                        std::process::id()
                    )),
                    "{all}"
                );
                world.abort("it has been seen");
            }
            assert!(blocked.join().unwrap().is_err());
        });
        Ok(())
    });
}

#[test]
fn a_rank_that_is_always_late_stands_out() {
    // By more than a loaded machine delays any other.
    Ranks::new(4).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        for _ in 0..8 {
            std::thread::sleep(Duration::from_millis(if me == 2 { 500 } else { 50 }));
            world.run(Allreduce::in_place([1], Op::Sum))?;
        }
        if me == 0 {
            let job = own_job();
            let late = |rank: usize| job["ranks"][rank]["late_seconds"].as_f64().unwrap();
            assert!([0, 1, 3].iter().all(|&rank| late(rank) < late(2)), "{job:#}");
        }
        world.barrier()
    });
}

#[test]
fn a_process_that_is_no_rank_is_refused() {
    let output = status(&[&std::process::id().to_string()]);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    assert!(String::from_utf8_lossy(&output.stderr).contains("is no rank of a job of yours"));
}

#[test]
#[ignore = "needs root"]
fn another_user_sees_nothing_as_root() {
    use std::os::fd::AsRawFd;
    use std::os::unix::process::CommandExt;
    Ranks::new(1).run(|_| {
        // The other user may not be able to enter the program's folder.
        let program = std::fs::File::open(PROGRAM).unwrap();
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        let output = command.arg(std::process::id().to_string()).uid(65534).output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{output:?}");
        assert_eq!(own_job()["ranks"][0]["pid"], std::process::id());
        Ok(())
    });
}
