//! The smallest distributed program: `ucc_run -n 4 target/debug/examples/hello`.

use ucc::{Allreduce, Context, Op};

fn main() -> ucc::Result<()> {
    let context = Context::from_env()?;
    let world = context.world();
    let mut sum = [world.rank() + 1];
    world.run(Allreduce::in_place(&mut sum, Op::Sum))?;
    println!("rank {} of {}: the sum is {}", world.rank(), world.size(), sum[0]);
    Ok(())
}
