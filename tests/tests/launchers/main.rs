//! Real launchers, on hosts that the script `hosts` makes out of namespaces, and containers.

mod by_hand;
mod containers;
mod mpi;
mod slurm;
mod torchrun;

use ucc::bootstrap::Job;
use ucc::{Allgather, Context, Result};
use ucc_tests::{Outputs, Ranks};

/// Runs `script` on `host`. It starts `size` ranks as `"$@"`, which run `body`.
#[track_caller]
fn launch(host: &str, script: &str, size: usize, body: impl FnOnce() -> Result<()>) -> Outputs {
    let hosts = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/launchers/hosts");
    let slurm = (script.contains("srun") || script.contains("salloc")).then_some("--slurm");
    let words = [hosts].into_iter().chain(slurm).chain([host, "bash", "-ec", script, "script"]);
    let job = Ranks::new(size).env("UCX_TLS", "tcp");
    job.run_under(&Vec::from_iter(words), body)
}

/// Makes two contexts in turn, and checks who started the job and the host of each rank: `a` for
/// node-a, and so on.
fn meet(launcher: &str, hosts: &str) -> Result<()> {
    assert_eq!(Job::from_env()?.launcher(), Some(launcher));
    let own = *std::fs::read("/proc/sys/kernel/hostname").unwrap().trim_ascii().last().unwrap();
    for _ in 0..2 {
        let context = Context::from_env()?;
        let mut all = vec![0; context.world().size()];
        context.world().run(Allgather::new([own], &mut all))?;
        assert_eq!(String::from_utf8_lossy(&all), hosts);
    }
    Ok(())
}

/// Checks that a context cannot be made, and why. The watchdog is far below the timeout of set-up.
fn is_refused(cause: &str) -> Result<()> {
    let error = Context::from_env().unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
    Ok(())
}

fn assert_no_warning(outputs: &[String]) {
    assert!(!outputs.concat().contains("WARN"), "{outputs:?}");
}
