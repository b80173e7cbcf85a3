//! The proxy thread, which polls a context's streams since their callers may never do so.

use std::time::Duration;

use ucc_core::accelerator::Port;

use super::StreamOrdered;

/// The shortest sleep while a waiting caller does the proxy's work.
const NAP_BESIDE_CALLERS: Duration = Duration::from_micros(200);

impl StreamOrdered {
    /// One iteration of the thread. It never calls the driver, nor runs a callback.
    pub fn run_proxy(&self, port: &dyn Port) {
        let (idle_polls, has_waiters) = port.poll_as_proxy();
        let nap = self.monitors.lock().values().map(|monitor| monitor.nap(idle_polls)).min();
        ucc_base::logging::flush();
        match nap {
            None => std::thread::park(),
            Some(nap) if has_waiters => std::thread::park_timeout(nap.max(NAP_BESIDE_CALLERS)),
            Some(Duration::ZERO) => std::thread::yield_now(),
            Some(nap) => std::thread::park_timeout(nap),
        }
    }
}
