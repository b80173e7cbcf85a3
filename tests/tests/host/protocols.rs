//! Each way that bytes travel through shared memory.

use ucc::{Allreduce, Alltoall, Bcast, Context, Memory, Op, Result, SharedBuffer, Team};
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

/// The names of the paths under `prefix` that have run.
fn paths(context: &Context, prefix: &str) -> Vec<String> {
    let counters = context.path_counters().into_iter().filter(|&(_, count)| count > 0);
    counters.filter_map(|(name, _)| name.strip_prefix(prefix).map(String::from)).collect()
}

#[test]
fn each_forced_way_runs_and_gives_the_same_bits() {
    const WAYS: [(&str, &str); 8] = [
        ("single_copy", "vector"),
        ("vector", "vector"),
        ("avx512", "avx512"),
        ("rep_movsb", "rep_movsb"),
        ("streaming", "streaming"),
        ("vector+streaming", "streaming"),
        ("rep_movsb+streaming", "rep_movsb"),
        ("streaming+streaming", "streaming"),
    ];
    Ranks::new(3).run_bare(|me| {
        let input = Vec::from_iter((0..210_000).map(|index| 1.0 / (index + me * 7 + 1) as f32));
        let mut sums = Vec::new();
        for (way, method) in WAYS {
            let settings = [
                ("UCC_TL_SHM_WAY", way),
                ("UCC_COPY_METHOD", method),
                ("UCC_TL_SHM_EAGER_MAX", if way == "single_copy" { "4K" } else { "auto" }),
            ];
            let context = match configured(&settings).and_then(|builder| builder.build()) {
                Err(error) if error.to_string().contains("this processor lacks") => continue,
                built => built?,
            };
            let (world, mut sum) = (context.world(), input.clone());
            world.run(Alltoall::new(&input, &mut sum))?;
            world.run(Allreduce::new(&input, &mut sum, Op::Sum))?;
            assert_eq!(paths(&context, "shm."), [way]);
            assert_eq!(paths(&context, "copy."), [method]);
            sums.push(sum);
            Case::all(&[449, 33_000]).try_for_each(|case| case.check(world).map(drop))?;
        }
        assert!(sums.len() >= 2 && sums.iter().all(|sum| *sum == sums[0]));
        Ok(())
    });
}

#[test]
fn by_default_several_ways_are_tried_and_the_trace_names_them() {
    let outputs =
        Ranks::new(2).env("UCC_COLL_TRACE", "y").env("UCC_OVERSUBSCRIBED", "n").run(|context| {
            let (world, mut blocks) = (context.world(), vec![0u32; 32_000]);
            for call in 0..100 {
                let input = vec![call * 2 + world.rank() as u32; blocks.len()];
                world.run(Alltoall::new(&input, &mut blocks))?;
                assert!(
                    blocks.iter().enumerate().all(|(at, &it)| it == call * 2 + at as u32 / 16_000)
                );
            }
            assert!(paths(context, "shm.").starts_with(&["single_copy".into(), "vector".into()]));
            Ok(())
        });
    outputs.inspect(|outputs| {
        for way in ["single_copy", "vector"] {
            assert!(outputs[0].contains(&format!("came by way of {way}")), "{}", outputs[0]);
        }
    });
}

#[test]
fn a_single_copy_that_was_chosen_for_speed_does_not_wait_for_a_late_receiver() {
    Ranks::new(2).env("UCC_TL_SHM_WAY", "single_copy").run(|context| {
        let world = context.world();
        let teams = [world.duplicate()?, world.duplicate()?];
        // Each rank is a root before it receives, so both wait until their offers are recalled.
        for call in 0..20u8 {
            let (mine, theirs) = (world.rank(), 1 - world.rank());
            let mut blocks =
                [0, 1].map(|root| vec![if root == mine { call + 1 } else { 0 }; 100_000]);
            teams[mine].run(Bcast::new(&mut blocks[mine], mine))?;
            teams[theirs].run(Bcast::new(&mut blocks[theirs], theirs))?;
            assert!(blocks[theirs].iter().all(|&byte| byte == call + 1));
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

#[test]
fn a_single_copy_is_whole_at_every_gap_within_a_page() {
    const BYTES: usize = (1 << 20) + 77;
    let job = Ranks::new(2).env("UCC_TL_SHM_WAY", "single_copy").env("UCC_TL_SHM_EAGER_MAX", "4K");
    job.run(|context| {
        let world = context.world();
        let expected = Vec::from_iter((0..BYTES).map(|index| (index % 251 + 1) as u8));
        for gap in [0, 1, 16, 31, 32] {
            let mut memory = vec![0; BYTES + 8192];
            let start = memory.as_ptr().align_offset(4096) + gap * world.rank();
            if world.rank() == 0 {
                memory[start..][..BYTES].copy_from_slice(&expected);
            }
            world.run(Bcast::new(&mut memory[start..][..BYTES], 0))?;
            assert!(memory[start..][..BYTES] == expected && memory[start + BYTES] == 0, "{gap}");
        }
        Ok(())
    });
}
