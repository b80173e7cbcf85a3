//! Each way that bytes travel through shared memory.

use ucc::{Memory, Result, SharedBuffer, Team};
use ucc_tests::{Case, Ranks};

use crate::configured;

/// Counts around the sizes of slots, cells and pools.
const COUNTS: [usize; 6] = [1, 57, 449, 4097, 33_000, 270_001];

#[test]
fn every_collective_by_every_copying_protocol() {
    Ranks::new(3).run_bare(|me| {
        let (single_copy, eager_max) = ("UCC_TL_SHM_SINGLE_COPY", "UCC_TL_SHM_EAGER_MAX");
        let streaming = "UCC_TL_SHM_STREAMING_STORES";
        let choices = [
            [(single_copy, "y"), (eager_max, "0"), (streaming, "auto")],
            [(single_copy, "n"), (eager_max, "0"), (streaming, "y")],
            [(single_copy, "n"), (eager_max, "1G"), (streaming, "n")],
        ];
        // The last round gives each rank a different choice.
        for choice in [0, 1, 2, me] {
            let context = configured(&choices[choice])?.build()?;
            Case::all(&COUNTS).try_for_each(|case| case.check(context.world()).map(drop))?;
        }
        Ok(())
    });
}

fn check_in_shared_buffers(case: Case, team: &Team) -> Result<()> {
    let mut prepared = case.prepare(team);
    let mut src = SharedBuffer::from_slice(&prepared.src.bytes)?;
    let mut dst = SharedBuffer::from_slice(&prepared.dst.bytes)?;
    // SAFETY: the buffers are copies of the two sides, and outlive the call.
    unsafe { team.raw().run(&prepared.call(src.as_mut_ptr(), dst.as_mut_ptr(), Memory::Host))? };
    (prepared.src.bytes, prepared.dst.bytes) = (src.to_vec(), dst.to_vec());
    prepared.verify();
    Ok(())
}

#[test]
fn every_collective_on_shared_buffers_that_not_all_ranks_use() {
    Ranks::new(3).run(|context| {
        let world = context.world();
        Case::all(&COUNTS).try_for_each(|case| match (case.seed >> 40) as usize % 6 {
            rank if rank == world.rank() => case.check(world).map(drop),
            _ => check_in_shared_buffers(case, world),
        })
    });
}
