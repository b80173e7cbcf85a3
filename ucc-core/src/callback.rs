//! The user's code that is due when a task ends. It never runs under the engine's lock.

use std::collections::VecDeque;
use std::task::Waker;

use ucc_base::{Reducer, Result};

/// A callback that calls the library runs the next callback from within itself. From this depth on
/// that is left to the loops further out, or many completions would overflow the stack.
const MAX_DEPTH: usize = 32;

/// A function to call when a posted request ends. It runs with no lock held, on whichever thread
/// makes progress, perhaps inside the post. It may drop the request.
pub struct Callback {
    function: unsafe fn(*mut (), Result<()>),
    data: *mut (),
}

impl Callback {
    /// # Safety
    /// It is sound to call `function` once with `data`, on any thread, while the request lives.
    #[inline]
    pub unsafe fn new(function: unsafe fn(*mut (), Result<()>), data: *mut ()) -> Self {
        Self { function, data }
    }

    #[inline]
    pub(crate) fn call(self, outcome: Result<()>) {
        // SAFETY: the contract of `new`.
        unsafe { (self.function)(self.data, outcome) }
    }
}

/// What to call, wake or drop. A destructor is the user's code too.
pub(crate) enum Notify {
    Callback(Callback),
    Waker(Waker),
    /// What keeps the buffers of a detached task alive.
    Release(Box<dyn Send>),
    DropWaker(Waker),
    DropReducer(Reducer),
}

impl Notify {
    /// It never unwinds, since the thread may be in the middle of another call.
    #[inline]
    pub fn run(self, outcome: Result<()>) {
        ucc_base::unwind::contain(|| match self {
            Self::Callback(callback) => callback.call(outcome),
            Self::Waker(waker) => waker.wake(),
            Self::Release(kept) => drop(kept),
            Self::DropWaker(waker) => drop(waker),
            Self::DropReducer(reducer) => drop(reducer),
        })
    }
}

/// What waits for the lock to be released.
#[derive(Default)]
pub(crate) struct PendingCallbacks {
    queue: VecDeque<(Notify, Result<()>)>,
    /// How many callbacks are running, on all threads.
    depth: usize,
}

impl PendingCallbacks {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    pub fn push(&mut self, notify: Notify, outcome: Result<()>) {
        self.queue.push_back((notify, outcome));
    }

    /// Takes the next one to run. [`end`](Self::end) follows once it has.
    #[inline]
    pub fn begin(&mut self) -> Option<(Notify, Result<()>)> {
        (self.depth < MAX_DEPTH).then(|| self.queue.pop_front())?.inspect(|_| self.depth += 1)
    }

    #[inline]
    pub fn end(&mut self) {
        self.depth -= 1;
    }
}
