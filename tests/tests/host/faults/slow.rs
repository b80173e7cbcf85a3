//! Ranks that are late or stopped, but alive.

use std::time::Duration;

use ucc::*;
use ucc_tests::Ranks;

use super::system::{sleep_ms, stop_after};
use super::{COUNTS, assert_one_warning, assert_says, sum};

#[test]
fn a_stall_is_reported_once_and_a_stopped_rank_is_not_taken_for_dead() {
    let job = Ranks::new(2).rank_env(0, "UCC_STALL_TIME", "200ms").run(|context| {
        if context.world().rank() == 1 {
            stop_after(Duration::ZERO, Duration::from_millis(1500));
            sleep_ms(1500);
        }
        sum(context.world(), 2)
    });
    let report = ["stalled for", "rank 0 waits for rank 1 in in-place allreduce of 8 bytes"];
    job.inspect(|outputs| assert_one_warning(outputs, &report));
}

#[test]
fn a_late_rank_is_no_mismatch_when_a_tag_comes_back_with_another_call() {
    Ranks::new(2).run(|context| {
        let world = context.world();
        for count in [1, 2, 9000, 3] {
            sleep_ms(if world.rank() == 1 { 250 } else { 0 });
            let mut data = vec![1; count];
            world.run(Allreduce::in_place(&mut data, Op::Sum).tag(5))?;
            assert!(data == vec![2; count]);
        }
        Ok(())
    });
}

#[test]
fn after_a_timeout_the_buffers_are_left_alone_and_the_late_rank_fails() {
    Ranks::new(3).run(|context| {
        let (world, is_late) = (context.world(), context.world().rank() == 2);
        for count in COUNTS {
            let team = world.duplicate()?;
            let (mut src, mut dst) = (SharedBuffer::<u32>::zeroed(count)?, vec![0; count]);
            if is_late {
                world.barrier()?;
            }
            let call = Allreduce::new(&src[..], &mut dst, Op::Sum);
            let error = team.run(call.timeout(Duration::from_millis(100))).unwrap_err();
            assert_says(&error, ErrorKind::TimedOut, &["timed out after 100ms", "allreduce"]);
            src.fill(7);
            dst.fill(7);
            if !is_late {
                world.barrier()?;
            }
            world.barrier()?;
            assert!(src.iter().chain(&dst).all(|&value| value == 7));
        }
        Ok(())
    });
}

/// The receiver makes no call until the sender has given up and reused its buffer.
#[test]
fn a_late_reader_never_takes_a_reused_buffer() {
    for is_shared in [false, true] {
        Ranks::new(2).run_bare(|me| {
            let (context, other) = (Context::from_env()?, Context::from_env()?);
            let (mut private, mut shared) = (vec![1; 1 << 20], SharedBuffer::zeroed(1 << 20)?);
            let buffer = if is_shared { &mut shared[..] } else { &mut private[..] };
            if me == 0 {
                let send = SendTo::new(&*buffer, 1, 0).timeout(Duration::from_millis(50));
                assert_eq!(context.world().run(send).unwrap_err().rank(), Some(1));
                buffer.fill(7);
            }
            other.world().barrier()?;
            if me == 1 {
                let error = context.world().run(RecvFrom::new(buffer, 0, 0)).unwrap_err();
                assert_says(&error, ErrorKind::TimedOut, &["rank 0 waits for rank 1"]);
            }
            other.world().barrier()
        });
    }
}
