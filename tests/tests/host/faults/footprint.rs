//! What a rank takes from its node: memory among many ranks, and a core while it waits.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use ucc::*;
use ucc_tests::Ranks;
use ucc_tests::usage::resident_kib;

use super::system::{processor_time, sleep_ms};

#[test]
fn a_rank_of_64_holds_at_most_8_mib() {
    const RANKS: usize = 64;
    Ranks::new(RANKS).run_bare(|me| {
        let (src, mut dst) = (vec![me as u8 + 1; RANKS << 16], vec![1u8; RANKS << 16]);
        let before = resident_kib();
        let context = Context::from_env()?;
        // Ranks that have drifted apart use more cells, so the size that fills them is repeated.
        for block in [8, 1 << 10, 4 << 10, 16 << 10, 64 << 10].into_iter().chain([8 << 10; 60]) {
            let bytes = RANKS * block;
            context.world().run(Alltoall::new(&src[..bytes], &mut dst[..bytes]))?;
            assert!((0..RANKS).all(|rank| dst[(rank + 1) * block - 1] == rank as u8 + 1));
        }
        let grown = resident_kib() - before;
        assert!(grown <= 8 << 10, "{grown} KiB");
        Ok(())
    });
}

#[test]
fn three_hundred_threads_map_each_segment_once_and_touch_only_the_rings_in_use() {
    const RANKS: usize = 300;
    Ranks::new(RANKS).run_threads(|context| {
        let (world, mut sum) = (context.world(), [1]);
        world.run(Allreduce::in_place(&mut sum, Op::Sum))?;
        assert_eq!(sum, [RANKS]);
        // Closing looks for messages from every rank.
        world.duplicate()?.close()?;
        world.barrier()?;
        if world.rank() == 0 {
            let files = std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|it| it.path());
            let is_segment = |text: &str| text.contains("memfd:ucc-shm");
            let segments =
                files.filter(|it| it.read_link().is_ok_and(|to| is_segment(&to.to_string_lossy())));
            let kib: u64 = segments.map(|it| it.metadata().unwrap().blocks() / 2).sum();
            // A ring for each pair would be 2,500 KiB a rank.
            assert!((1..400 * RANKS as u64).contains(&kib), "{kib} KiB");
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            assert_eq!(maps.lines().filter(|line| is_segment(line)).count(), RANKS);
        }
        world.barrier()
    });
}

#[test]
fn a_long_wait_leaves_the_core_to_others() {
    Ranks::new(2).run(|context| {
        sleep_ms(1000 * context.world().rank() as u64);
        let before = processor_time();
        context.world().barrier()?;
        let used = processor_time() - before;
        assert!(used < Duration::from_millis(100), "{used:?}");
        Ok(())
    });
}
