//! Waits that do not end name their root cause, once for the job.

mod causes;
mod deadlocks;
mod random;

use std::time::Duration;

use ucc::{Context, Result};
use ucc_tests::datagram_transport;

/// A context that can join pretended nodes without UCX. Its ranks ask each other over UDP.
fn connect() -> Result<Context> {
    let builder = Context::builder();
    match std::env::var_os("UCC_NODE_ID") {
        Some(_) => builder.transport(datagram_transport()).build(),
        None => builder.build(),
    }
}

fn sleep_ms(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

fn stop() {
    // SAFETY: takes no pointer.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Has a rank say how a report would name it.
fn introduce(context: &Context) {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let (rank, pid) = (context.world().rank(), std::process::id());
    println!("I am world rank {rank} (process {pid} on {})", host.trim());
}

fn name_in(output: &str) -> &str {
    output.lines().find_map(|line| line.strip_prefix("I am ")).expect("it has been introduced")
}

fn warnings(outputs: &[String]) -> Vec<&str> {
    outputs.iter().flat_map(|output| output.lines()).filter(|line| line.contains("WARN")).collect()
}

#[track_caller]
fn assert_one_warning(outputs: &[String], parts: &[&str]) {
    let is_right = |warning: &str| parts.iter().all(|part| warning.contains(part));
    assert!(matches!(warnings(outputs)[..], [only] if is_right(only)), "{parts:?}: {outputs:#?}");
}
