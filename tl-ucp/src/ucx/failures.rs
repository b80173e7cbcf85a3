//! The open endpoints that have failed. UCX may report one from a thread of its own.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;
use ucc_ucx_sys::{ucp_ep_h, ucp_err_handler_t};

use super::Status;

#[derive(Default)]
pub(super) struct Failures {
    /// By the address of the endpoint.
    list: Mutex<Vec<(usize, Status)>>,
    /// Whether the list has grown since that was last asked.
    has_news: AtomicBool,
}

impl Failures {
    /// A handler that adds to the list, and may be called for as long as that lives.
    pub fn handler(self: &Arc<Self>) -> ucp_err_handler_t {
        unsafe extern "C" fn add(failures: *mut c_void, endpoint: ucp_ep_h, status: Status) {
            // SAFETY: the list outlives the worker that calls this.
            let failures = unsafe { &*failures.cast::<Failures>() };
            let mut list = failures.list.lock();
            list.push((endpoint.addr(), status));
            failures.has_news.store(true, Release);
        }
        ucp_err_handler_t { cb: Some(add), arg: Arc::as_ptr(self).cast_mut().cast() }
    }

    #[inline]
    pub fn take_news(&self) -> bool {
        self.has_news.load(Relaxed) && self.has_news.swap(false, Acquire)
    }

    pub fn of(&self, endpoint: ucp_ep_h) -> Option<Status> {
        self.list.lock().iter().find(|(failed, _)| *failed == endpoint.addr()).map(|entry| entry.1)
    }

    pub fn forget(&self, endpoint: ucp_ep_h) {
        self.list.lock().retain(|(failed, _)| *failed != endpoint.addr());
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::without_provenance_mut as endpoint;

    use super::*;

    #[test]
    fn no_failure_is_lost_that_another_thread_reports() {
        let failures = Arc::<Failures>::default();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let ucp_err_handler_t { cb, arg } = failures.handler();
                // SAFETY: the list is live.
                (1..=1000).for_each(|number| unsafe { cb.unwrap()(arg, endpoint(number), -3) });
            });
            let mut next = 1;
            while next <= 1000 {
                while !failures.take_news() {
                    std::thread::yield_now();
                }
                while failures.of(endpoint(next)) == Some(-3) {
                    failures.forget(endpoint(next));
                    next += 1;
                }
            }
        });
        assert!(failures.list.lock().is_empty());
    }
}
