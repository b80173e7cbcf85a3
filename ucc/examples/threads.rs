//! Runs ranks as threads, with no launcher: a ring of sends, and a reduction of one's own.
//!
//! `cargo run --example threads`

use ucc::{Allreduce, RecvFrom, Reduction, SendTo};

const RANKS: usize = 4;

fn main() -> ucc::Result<()> {
    // Pairs compare by value first, so this finds the greatest value and who holds it.
    let greatest = Reduction::from_fn(<[usize; 2]>::max);
    let winners = ucc::run_threads(RANKS, |context| {
        let world = context.world();
        let rank = world.rank();
        let (next, previous) = ((rank + 1) % RANKS, (rank + RANKS - 1) % RANKS);
        let mut value = [0];
        world.run((SendTo::new([rank * rank], next, 0), RecvFrom::new(&mut value, previous, 0)))?;

        let mut winner = [[value[0], rank]];
        world.run(Allreduce::in_place(&mut winner, &greatest))?;
        Ok(winner[0])
    })?;
    let [value, rank] = winners[0];
    println!("the greatest value is {value}, at rank {rank}");
    Ok(())
}
