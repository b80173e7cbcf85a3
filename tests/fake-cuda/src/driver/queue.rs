//! An in-order queue of GPU work, run late by a thread that lives only while there is work.

use super::context::Context;
use super::error::{Code, Error, Result};
use super::settings::SETTINGS;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

/// A graph runs the same work many times.
pub type Work = Arc<dyn Fn(&mut Gpu) -> Result + Send + Sync>;

/// What running work sees.
pub struct Gpu {
    pub context: Arc<Context>,
    random: u64,
}

impl Gpu {
    /// SplitMix64.
    pub fn below(&mut self, bound: u64) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (z ^ z >> 31) % bound
    }

    /// Usually no delay, sometimes a short one, and rarely a long one.
    pub fn dawdle(&mut self) {
        let bound = match self.below(64) {
            0 => SETTINGS.delay_us.saturating_mul(10),
            1..16 => SETTINGS.delay_us,
            _ => 0,
        };
        if bound > 0 {
            thread::sleep(Duration::from_micros(self.below(bound)));
        }
    }

    pub fn run(&mut self, work: &Work) {
        if self.context.healthy().is_err() {
            return;
        }
        self.dawdle();
        if let Err(error) = work(self) {
            // What a call would refuse is a fault once the GPU meets it.
            let refused = error.code == Code::InvalidValue as u32;
            let code = if refused { Code::IllegalAddress as u32 } else { error.code };
            self.context.fail(Error { code, ..error });
        }
    }
}

pub struct Queue {
    state: Mutex<State>,
    arrived: Condvar,
    finished: Condvar,
}

struct State {
    waiting: VecDeque<Work>,
    submitted: u64,
    done: u64,
    /// The thread takes it while it lives.
    idle_gpu: Option<Gpu>,
}

/// A point in a queue.
#[derive(Clone)]
pub struct Mark(Arc<Queue>, u64);

impl Mark {
    pub fn is_reached(&self) -> bool {
        self.0.state.lock().unwrap().done >= self.1
    }

    pub fn wait(&self) {
        drop(self.0.finished.wait_while(self.0.state.lock().unwrap(), |state| state.done < self.1));
    }
}

impl Queue {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        let gpu = Gpu { context, random: SETTINGS.seed ^ CREATED.fetch_add(1, Relaxed) << 32 };
        let state = State { waiting: VecDeque::new(), submitted: 0, done: 0, idle_gpu: Some(gpu) };
        Arc::new(Self { state: state.into(), arrived: Condvar::new(), finished: Condvar::new() })
    }

    pub fn start(self: &Arc<Self>) -> Mark {
        Mark(self.clone(), 0)
    }

    pub fn end(self: &Arc<Self>) -> Mark {
        Mark(self.clone(), self.state.lock().unwrap().submitted)
    }

    pub fn push(self: &Arc<Self>, work: Work) -> Mark {
        let mut state = self.state.lock().unwrap();
        state.waiting.push_back(work);
        state.submitted += 1;
        if let Some(gpu) = state.idle_gpu.take() {
            let queue = self.clone();
            let thread = thread::Builder::new().name("fake-cuda".into());
            thread.spawn(move || queue.serve(gpu)).expect("a thread for the stream");
        }
        self.arrived.notify_one();
        Mark(self.clone(), state.submitted)
    }

    fn serve(&self, mut gpu: Gpu) {
        const LINGER: Duration = Duration::from_millis(200);
        loop {
            let state = self.state.lock().unwrap();
            let woken = self.arrived.wait_timeout_while(state, LINGER, |s| s.waiting.is_empty());
            let mut state = woken.unwrap().0;
            let Some(work) = state.waiting.pop_front() else {
                state.idle_gpu = Some(gpu);
                return;
            };
            drop(state);
            gpu.run(&work);
            drop(work);
            self.state.lock().unwrap().done += 1;
            self.finished.notify_all();
        }
    }
}
