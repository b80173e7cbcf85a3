//! Carries on without the ranks that die.
//!
//! `ucc_run -n 4 --keep-going target/debug/examples/survivors`

use ucc::{Allreduce, Context, ErrorKind, Op, Result, Team};

const STEPS: u32 = 6;

fn main() -> Result<()> {
    let context = Context::from_env()?;
    let world = context.world();
    let (mut team, mut step) = (world.duplicate()?, 0);
    loop {
        match work(&team, &mut step, world.rank() == 1) {
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                // Standard error has no buffer, so the ranks' lines would mix if written in pieces.
                let line = format!("rank {}: {error}\n", world.rank());
                eprint!("{line}");
                team = team.shrink()?;
            }
            outcome => return outcome,
        }
    }
}

fn work(team: &Team, step: &mut u32, dies: bool) -> Result<()> {
    // A step may have ended on one rank and failed on another, so all go on from the earliest.
    let mut earliest = [*step];
    team.run(Allreduce::in_place(&mut earliest, Op::Min))?;
    *step = earliest[0];
    while *step < STEPS {
        if dies && *step == STEPS / 2 {
            eprintln!("rank 1 dies");
            std::process::exit(1);
        }
        let mut workers = [1];
        team.run(Allreduce::in_place(&mut workers, Op::Sum))?;
        if team.rank() == 0 {
            println!("step {step}: {} workers", workers[0]);
        }
        *step += 1;
    }
    Ok(())
}
