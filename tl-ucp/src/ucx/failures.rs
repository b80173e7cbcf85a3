//! The open endpoints that have failed. UCX may report one from a thread of its own.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use ucc_ucx_sys::{ucp_ep_h, ucp_err_handler_t};

use super::Status;

#[derive(Default)]
pub(super) struct Failures {
    /// By the address of the endpoint.
    list: Mutex<Vec<(usize, Status)>>,
    /// Spares each round of progress the lock.
    has_any: AtomicBool,
}

impl Failures {
    /// A handler that adds to the list, and may be called for as long as that lives.
    pub fn handler(self: &Arc<Self>) -> ucp_err_handler_t {
        unsafe extern "C" fn add(failures: *mut c_void, endpoint: ucp_ep_h, status: Status) {
            // SAFETY: the list outlives the worker that calls this.
            let failures = unsafe { &*failures.cast::<Failures>() };
            let mut list = failures.list.lock();
            list.push((endpoint.addr(), status));
            failures.has_any.store(true, Relaxed);
        }
        ucp_err_handler_t { cb: Some(add), arg: Arc::as_ptr(self).cast_mut().cast() }
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    pub fn of(&self, endpoint: ucp_ep_h) -> Option<Status> {
        self.list.lock().iter().find(|(failed, _)| *failed == endpoint.addr()).map(|entry| entry.1)
    }

    pub fn forget(&self, endpoint: ucp_ep_h) {
        let mut list = self.list.lock();
        list.retain(|(failed, _)| *failed != endpoint.addr());
        self.has_any.store(!list.is_empty(), Relaxed);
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
            for number in 1..=1000 {
                while !failures.has_any() {
                    std::thread::yield_now();
                }
                assert_eq!(failures.of(endpoint(number)), Some(-3));
                failures.forget(endpoint(number));
            }
        });
        assert!(!failures.has_any());
    }
}
