//! Averages each layer's gradients while the next layer's are computed.
//!
//! `ucc_run -n 4 target/debug/examples/overlap`

use ucc::{Allreduce, Context, Op};

fn main() -> ucc::Result<()> {
    let context = Context::builder().progress_thread(true).build()?;
    let world = context.world();
    let layer = |length| world.persistent(Allreduce::in_place(vec![0.0_f32; length], Op::Avg));
    let mut layers = [layer(1 << 20)?, layer(1 << 16)?, layer(10)?];

    for step in 0..3 {
        for layer in &mut layers {
            layer.get_mut()?.dst.fill((step + world.rank()) as f32);
            layer.start()?;
        }
        for layer in &mut layers {
            let average = &layer.wait()?.dst;
            if world.rank() == 0 {
                println!("step {step}: {} gradients average {}", average.len(), average[0]);
            }
        }
    }
    Ok(())
}
