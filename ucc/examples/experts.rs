//! Routes tokens to experts and back, as a mixture-of-experts layer does.
//!
//! `ucc_run -n 4 target/debug/examples/experts`

use ucc::{Alltoall, Alltoallv, Blocks, Context};

fn main() -> ucc::Result<()> {
    let context = Context::from_env()?;
    let world = context.world();
    let (rank, size) = (world.rank(), world.size());

    let expert_of = |token: &usize| token.count_ones() as usize % size;
    let mut tokens = Vec::from_iter(100 * rank..100 * (rank + 1));
    tokens.sort_by_key(expert_of);
    let mut sent = vec![0; size];
    tokens.iter().for_each(|token| sent[expert_of(token)] += 1);

    // Each expert learns how much is coming, and then gets it.
    let mut received = vec![0; size];
    world.run(Alltoall::new(&sent, &mut received))?;
    let mut work = vec![0; received.iter().sum()];
    world.run(Alltoallv::new(
        Blocks::packed(&tokens, &sent),
        Blocks::packed(&mut work, &received),
    ))?;

    work.iter_mut().for_each(|token| *token *= 2);

    let mut results = vec![0; tokens.len()];
    world.run(Alltoallv::new(
        Blocks::packed(&work, &received),
        Blocks::packed(&mut results, &sent),
    ))?;
    assert!(tokens.iter().zip(&results).all(|(token, result)| *result == 2 * token));
    println!("expert {rank} served {} tokens", work.len());
    Ok(())
}
