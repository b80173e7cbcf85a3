//! The time from a kill to the survivors' first good allreduce, on one node:
//! `cargo bench -p ucc-tests --bench recovery`.

use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use ucc::launch::Launcher;
use ucc::{Allreduce, Context, Op, Result};

const RUNS: usize = 5;

fn micros() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).expect("the clock is past 1970").as_micros() as u64
}

/// The last rank dies, and rank 0 prints the time until the slowest survivor had a sum.
fn rank() -> Result<()> {
    let context = Context::from_env()?;
    let world = context.world();
    let victim = world.size() - 1;
    world.barrier()?;
    let mut killed = [micros()];
    world.run(Allreduce::in_place(&mut killed, Op::Min))?;
    if world.rank() == victim {
        ucc_tests::die();
    }
    while world.run(Allreduce::in_place([1], Op::Sum)).is_ok() {}
    let (team, mut count) = (world.shrink()?, [1]);
    team.run(Allreduce::in_place(&mut count, Op::Sum))?;
    let mut took = [micros() - killed[0]];
    assert_eq!(count, [victim]);
    team.run(Allreduce::in_place(&mut took, Op::Max))?;
    if team.rank() == 0 {
        println!("  {:.0}", took[0] as f64 / 1e3);
    }
    Ok(())
}

fn main() -> Result<()> {
    if std::env::var_os("UCC_RANK").is_some() {
        return rank();
    }
    let program = std::env::current_exe().expect("this program has a file");
    for ranks in [2, 4, 8, 16] {
        println!("{ranks} ranks, ms:");
        for _ in 0..RUNS {
            // The job always ends as failed, by the kill.
            let _ = Launcher::new(ranks).keep_going(true).run(|_| Command::new(&program))?;
        }
    }
    Ok(())
}
