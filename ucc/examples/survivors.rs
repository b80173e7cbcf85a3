//! Carries on without a rank that dies.
//!
//! `ucc_run -n 4 --keep-going target/debug/examples/survivors`
//!
//! The survivors of a fault do not know the same things: one may have finished a step that another
//! has not, and if two ranks die, each may hear of a different one. A team forms only among ranks
//! that ask for the same members, so they first agree on who is left, and on where to go on.

use ucc::{Allreduce, Context, ErrorKind, Op, RecvFrom, Result, SendTo, Team};

const STEPS: u32 = 6;

fn main() -> Result<()> {
    let context = Context::from_env()?;
    let world = context.world();
    let (mut team, mut step) = (world.duplicate()?, 0);
    while step < STEPS {
        if step == STEPS / 2 && world.rank() == 1 {
            eprintln!("rank 1 dies");
            std::process::exit(1);
        }
        let mut workers = [1];
        match team.run(Allreduce::in_place(&mut workers, Op::Sum)) {
            Ok(()) if team.rank() == 0 => println!("step {step}: {} workers", workers[0]),
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                // Standard error has no buffer, so the ranks' lines would mix if written in pieces.
                let line = format!("rank {}: {error}\n", world.rank());
                eprint!("{line}");
                (team, step) = regroup(&team, step)?;
                continue;
            }
            Err(error) => return Err(error),
        }
        step += 1;
    }
    Ok(())
}

/// The team of those who answer a roll call, and the earliest step that any of them is at.
///
/// All agree unless one more rank dies during the roll call itself. A job that must outlive that
/// too takes the list from its scheduler, or sets `UCC_TIMEOUT` and starts afresh.
fn regroup(failed: &Team, step: u32) -> Result<(Team, u32)> {
    let me = failed.rank();
    let (mut alive, mut earliest) = (Vec::new(), step);
    for rank in 0..failed.size() {
        match if rank == me { Ok(step) } else { swap_steps(failed, rank, step) } {
            Ok(theirs) => {
                alive.push(rank);
                earliest = earliest.min(theirs);
            }
            Err(error) if error.kind() == ErrorKind::PeerLost => {}
            Err(error) => return Err(error),
        }
    }
    Ok((failed.subset(&alive)?.expect("this rank is alive"), earliest))
}

/// Each pair has a team of its own, so that a dead rank fails no exchange between living ones.
fn swap_steps(failed: &Team, other: usize, step: u32) -> Result<u32> {
    let me = failed.rank();
    let pair = failed.subset(&[me.min(other), me.max(other)])?.expect("this rank is listed");
    let (peer, mut theirs) = (1 - pair.rank(), [0]);
    pair.run((SendTo::new([step], peer, 0), RecvFrom::new(&mut theirs, peer, 0)))?;
    Ok(theirs[0])
}
