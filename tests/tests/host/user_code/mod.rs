//! The user's code that the library runs may panic, or change its answers. `scripts/memcheck` runs
//! these tests under valgrind too.

mod buffers;
mod oob;
mod transports;

use std::panic::{AssertUnwindSafe, catch_unwind};

use ucc::*;
use ucc_tests::Ranks;

/// Runs `body` in a process of its own, under a watchdog.
#[track_caller]
fn watched(body: impl FnOnce() -> Result<()>) {
    Ranks::new(1).env("RUST_BACKTRACE", 0).run_bare(|_| body());
}

fn unwinds<T>(code: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(code)).is_err()
}

#[track_caller]
fn assert_says(error: &Error, kind: ErrorKind, text: &str) {
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

/// Panics when it is dropped, with a payload that does the same.
struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        std::panic::panic_any(Bomb)
    }
}

#[test]
fn a_reduction_whose_panic_panics_again_fails_its_call() {
    watched(|| {
        let reduction = Reduction::from_fn(|_: u32, _| std::panic::panic_any(Bomb));
        run_threads(2, |context| {
            for count in [1, 100_000] {
                let team = context.world().duplicate()?;
                let error = team.run(Allreduce::in_place(vec![1; count], &reduction)).unwrap_err();
                assert_says(&error, ErrorKind::Aborted, "reduction panicked");
            }
            context.world().barrier()
        })
        .map(drop)
    });
}

#[test]
fn a_closure_that_panics_when_it_is_dropped_leaves_the_team_usable() {
    struct Noisy;
    impl Drop for Noisy {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }
    watched(|| {
        run_threads(2, |context| {
            let (noisy, mut sum) = (Noisy, [1]);
            let add = Reduction::from_fn(move |a: u32, b| (&noisy, a + b).1);
            assert!(unwinds(|| context.world().run(Allreduce::in_place(&mut sum, add))));
            context.world().run(Allreduce::in_place(&mut sum, Op::Sum))?;
            assert_eq!(sum, [4]);
            Ok(())
        })
        .map(drop)
    });
}
