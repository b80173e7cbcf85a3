//! Calls completion callbacks.
//!
//! A callback may post a call that ends at once and calls back in turn, as often as the client likes.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use crate::abi::{ucc_coll_callback_t, ucc_status_t};

/// A callback that would nest deeper waits until the outermost has returned.
const MAX_DEPTH: usize = 32;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static WAITING: RefCell<VecDeque<(ucc_coll_callback_t, ucc_status_t)>> =
        const { RefCell::new(VecDeque::new()) };
}

/// Whether this thread is inside a client's completion callback.
pub fn is_in_callback() -> bool {
    DEPTH.get() > 0
}

/// # Safety
/// The function may be called with its data, now or when this thread's other callbacks have returned.
pub unsafe fn call(callback: ucc_coll_callback_t, status: ucc_status_t) {
    let depth = DEPTH.get();
    let wait = |waiting: &RefCell<VecDeque<_>>| waiting.borrow_mut().push_back((callback, status));
    if depth >= MAX_DEPTH && WAITING.try_with(wait).is_ok() {
        return;
    }
    DEPTH.set(depth + 1);
    let mut next = Some((callback, status));
    while let Some((ucc_coll_callback_t { cb: Some(function), data }, status)) = next.take() {
        // SAFETY: the caller's contract, or that of the call which left it waiting.
        unsafe { function(data, status) };
        if depth == 0 {
            next = WAITING.try_with(|waiting| waiting.borrow_mut().pop_front()).ok().flatten();
        }
    }
    DEPTH.set(depth);
}
