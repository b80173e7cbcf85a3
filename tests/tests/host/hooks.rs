//! Loggers and wakers that panic, block or call the library.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Wake, Waker};
use std::time::Duration;

use ucc::*;
use ucc_tests::Ranks;

/// Gives each line to a function.
struct Logger(fn(String));

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0(record.args().to_string());
    }

    fn flush(&self) {}
}

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Makes the library log at set-up, at a call, at a stall and at a failure.
fn log_everything_to(logger: fn(String), on_start: fn(&Team)) {
    Ranks::new(2).env("UCC_COLL_TRACE", "y").env("UCC_STALL_TIME", "50ms").run_bare(|me| {
        log::set_logger(Box::leak(Box::new(Logger(logger)))).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        let (context, other) = (Context::from_env()?, Context::from_env()?);
        let (world, team) = (context.world(), context.world().duplicate()?);
        on_start(world);
        let mut buffer = vec![0u8; 64];
        if me == 0 {
            let recv = RecvFrom::new(&mut buffer, 1, 0).timeout(Duration::from_millis(800));
            assert_eq!(team.run(recv).unwrap_err().kind(), ErrorKind::TimedOut);
            buffer.fill(0xaa);
        }
        other.world().barrier()?;
        if me == 1 {
            // It may have heard of the failure by now, or not.
            let _ = team.run(SendTo::new([7u8; 64], 0, 0));
        }
        world.barrier()?;
        if me == 0 {
            assert_eq!(buffer, [0xaa; 64]);
            let lines = LINES.lock().unwrap();
            for part in ["talk over", "barrier", "stalled for", "the team has failed"] {
                assert!(lines.iter().any(|line| line.contains(part)), "{part}: {lines:?}");
            }
        }
        Ok(())
    });
}

/// A panic's payload that panics again.
struct Spiteful;

impl Drop for Spiteful {
    fn drop(&mut self) {
        panic!("on purpose");
    }
}

#[test]
fn a_logger_that_panics_changes_no_outcome() {
    let logger = |line| {
        LINES.lock().unwrap().push(line);
        std::panic::panic_any(Spiteful);
    };
    log_everything_to(logger, |_| {});
}

#[test]
fn a_logger_may_wait_for_another_thread_that_calls_the_library() {
    static TEAM: OnceLock<Team> = OnceLock::new();
    let logger = |line| {
        std::thread::spawn(|| TEAM.get().map(Team::failure)).join().unwrap();
        LINES.lock().unwrap().push(line);
    };
    log_everything_to(logger, |world| _ = TEAM.set(world.duplicate().unwrap()));
}

/// A waker that runs one function when it is woken, and one when it is dropped.
struct Hooks(Box<dyn Fn() + Send + Sync>, Box<dyn Fn() + Send + Sync>);

impl Wake for Hooks {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0();
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        self.1();
    }
}

/// Leaves the only copy of a waker with a request that is still running.
fn register(request: &mut (impl Future + Unpin), hooks: Hooks) {
    let waker = Waker::from(Arc::new(hooks));
    let poll = || Pin::new(request).poll(&mut std::task::Context::from_waker(&waker)).is_ready();
    // Without a progress thread the poll itself wakes, and so may panic.
    assert!(!catch_unwind(AssertUnwindSafe(poll)).unwrap_or(false));
}

#[test]
fn a_waker_that_panics_or_calls_the_library_harms_no_call() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    for progress_thread in [false, true] {
        Ranks::new(1).run_bare(|_| {
            let context = Context::builder().progress_thread(progress_thread).build()?;
            let (world, team) = (context.world(), Arc::new(context.world().duplicate()?));
            let hooks = |panics_at_drop: bool| {
                let team = team.clone();
                let on_drop = move || {
                    assert!(team.failure().is_none());
                    DROPS.fetch_add(1, SeqCst);
                    assert!(!panics_at_drop, "on purpose");
                };
                let on_wake = move || assert!(panics_at_drop, "on purpose");
                Hooks(Box::new(on_wake), Box::new(on_drop))
            };
            for value in 0..4 {
                let mut recv = world.post(RecvFrom::new([0], 0, 0))?;
                let mut abandoned = world.post(RecvFrom::new([0usize], 0, 1))?;
                for panics_at_drop in [true, false, value % 2 == 0] {
                    register(&mut recv, hooks(panics_at_drop));
                }
                register(&mut abandoned, hooks(true));
                drop(abandoned);
                world.run([SendTo::new([value], 0, 0), SendTo::new([value], 0, 1)])?;
                // With a progress thread, that must have survived to end the receive.
                while DROPS.load(SeqCst) < 4 * (value + 1) {
                    if progress_thread { std::thread::yield_now() } else { context.progress() }
                }
                assert_eq!(recv.wait()?.buffer, [value]);
            }
            assert!(world.failure().is_none());
            Ok(())
        });
    }
}

#[test]
fn wakers_that_call_the_library_do_not_nest_without_bound() {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    const REQUESTS: usize = 100_000;
    Ranks::new(1).run(|context| {
        let team = Arc::new(context.world().duplicate()?);
        let mut requests = Vec::new();
        for _ in 0..REQUESTS {
            let (mut request, team) = (team.post(RecvFrom::new([0u8], 0, 0))?, team.clone());
            let on_drop = move || _ = DROPS.fetch_add(team.failure().iter().count(), SeqCst);
            register(&mut request, Hooks(Box::new(|| {}), Box::new(on_drop)));
            requests.push(request);
        }
        team.abort("enough");
        assert_eq!(DROPS.load(SeqCst), REQUESTS);
        Ok(())
    });
}
