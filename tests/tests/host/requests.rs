//! Requests in flight together, from several threads, again and again, and as futures.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Poll, Wake, Waker};
use std::thread::Thread;

use ucc::*;
use ucc_tests::{Case, Ranks};

use crate::configured;

#[test]
fn many_calls_in_flight_posted_and_awaited_in_each_ranks_own_order() {
    Ranks::new(4).run(|context| {
        Case::check_together(Case::all(&[0, 3, 700, 5, 20_000, 64, 9000, 1]), context.world())
    });
}

#[test]
fn threads_share_a_context_by_teams_or_by_tags() {
    for progress_thread in [false, true] {
        Ranks::new(3).run_bare(|me| {
            let context = Context::builder().progress_thread(progress_thread).build()?;
            let world = context.world();
            std::thread::scope(|scope| {
                for thread in 0..3 {
                    let team = world.duplicate().unwrap();
                    scope.spawn(move || {
                        for case in Case::all(&[thread, 9000]) {
                            case.check(&team).unwrap();
                            let mut sum = [me + thread; 50];
                            let call = Allreduce::in_place(&mut sum, Op::Sum).tag(thread as u16);
                            world.run(call).unwrap();
                            assert_eq!(sum, [3 + 3 * thread; 50]);
                        }
                    });
                }
            });
            Ok(())
        });
    }
}

#[test]
fn a_persistent_pipeline_of_a_thousand_fragments_sums_new_input_each_time() {
    for (size, order) in [(2, "sequential"), (4, "parallel")] {
        Ranks::new(size).run_bare(|me| {
            let pipeline = format!("thresh=0:fragsize=4K:nfrags=2:pdepth=2:{order}");
            let settings = [
                ("UCC_TUNE", "allreduce:inf:@sra_knomial"),
                ("UCC_TL_SHM_ALLREDUCE_SRA_KN_PIPELINE", &pipeline),
            ];
            let context = configured(&settings)?.progress_thread(size == 4).build()?;
            let zeroes = vec![0u32; (1 << 20) + 3];
            let call = Allreduce::new(zeroes.clone(), zeroes, Op::Sum);
            let (mut sum, me, size) = (context.world().persistent(call)?, me as u32, size as u32);
            assert_eq!(sum.route().algorithm, "sra_knomial");
            for step in 0..20 {
                sum.get_mut()?.src.iter_mut().zip(step + me..).for_each(|(slot, n)| *slot = n);
                let mut sums = sum.run()?.dst.iter().zip(step..);
                assert!(sums.all(|(&sum, n)| sum == size * n + size * (size - 1) / 2));
            }
            Ok(())
        });
    }
}

#[test]
fn a_callback_fires_once_for_each_post_of_a_pipeline() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    fn count(_: *mut (), outcome: Result<()>) {
        CALLS.fetch_add(outcome.is_ok().into(), SeqCst);
    }
    let job = Ranks::new(2).env("UCC_TUNE", "allreduce:inf:@sra_knomial");
    job.env("UCC_TL_SHM_ALLREDUCE_SRA_KN_PIPELINE", "thresh=0:fragsize=4K:pdepth=2").run_bare(
        |_| {
            let context = Context::builder().progress_thread(true).build()?;
            let mut prepared = Case::new(Collective::Allreduce, 20_003).prepare(context.world());
            // SAFETY: the buffers are left alone until the last run has ended.
            let request = unsafe { context.world().raw().init(&prepared.host_call())? };
            for posts in 1..=20 {
                // SAFETY: `count` ignores its pointer, and the request outlives the run.
                unsafe {
                    let callback = ucc::internals::Callback::new(count, std::ptr::null_mut());
                    raw::Request::post_with(&request, context.raw(), callback)?;
                }
                while CALLS.load(SeqCst) < posts {
                    context.progress();
                }
                context.world().barrier()?;
                assert_eq!(CALLS.load(SeqCst), posts);
            }
            prepared.verify();
            Ok(())
        },
    );
}

#[test]
fn a_persistent_request_guards_its_buffers() {
    Ranks::new(2).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let group = (SendTo::new(vec![me], 1 - me, 0), RecvFrom::new(vec![9], 1 - me, 0));
        let mut swap = world.persistent(group)?;
        swap.start()?;
        assert!(swap.get().is_err() && swap.get_mut().is_err() && swap.start().is_err());
        assert_eq!(swap.wait()?.1.buffer, [1 - me]);

        let original = std::mem::replace(&mut swap.get_mut()?.1.buffer, vec![9]);
        assert_eq!(swap.start().unwrap_err().kind(), ErrorKind::InvalidArgument);
        swap.get_mut()?.1.buffer = original;
        swap.get_mut()?.0.buffer[0] = 5;
        swap.start()?;
        assert_eq!(swap.into_inner().1.buffer, [5]);

        let mut gather =
            world.persistent(Allgatherv::new([me], Blocks::packed(vec![9; 2], [1, 1])))?;
        assert_eq!(gather.run()?.dst.buffer, [0, 1]);
        gather.get_mut()?.dst.buffer.pop();
        assert!(gather.start().is_err());
        world.barrier()
    });
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(std::thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut std::task::Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::park(),
        }
    }
}

#[test]
fn requests_are_futures_with_or_without_a_progress_thread() {
    Ranks::new(3).run_bare(|me| {
        for progress_thread in [true, false] {
            let context = Context::builder().progress_thread(progress_thread).build()?;
            block_on(async {
                for count in [1, 200_000] {
                    let sum =
                        context.world().post(Allreduce::in_place(vec![me; count], Op::Sum))?;
                    let mut again = context.world().persistent(sum.await?)?;
                    again.start()?;
                    assert!(again.ended().await?.dst == vec![9; count]);
                }
                Ok(())
            })?;
        }
        Ok(())
    });
}
