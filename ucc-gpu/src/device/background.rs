//! One thread for each device makes the driver calls that no post is there to make: it looks for
//! faults, and gives freed memory back. The proxy cannot, since the driver may be blocked behind a
//! stream that waits for it.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ucc_base::{Error, ErrorKind, Result, logging};

use super::DeviceContext;
use crate::pool;
use crate::tasks::{self, InFlightGuard};

/// How soon a revoked lease is seen.
const TICK: Duration = Duration::from_millis(10);
const TICKS_PER_HEALTH_CHECK: u64 = 10;
/// A scan asks the driver about each exported allocation.
const SCAN_INTERVAL: Duration = Duration::from_millis(250);
/// How long [`empty_cache`] waits for peers.
const PATIENCE: Duration = Duration::from_secs(1);

/// Stops the thread when it is dropped.
pub struct BackgroundThread(Option<(Sender<()>, JoinHandle<()>)>);

impl BackgroundThread {
    pub fn start(device: Arc<DeviceContext>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let goes_on = move || stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout);
        let thread = thread::Builder::new().name("ucc-gpu".into());
        let thread = thread.spawn(move || run(&device, goes_on)).map_err(|error| {
            Error::new(ErrorKind::NoResource, format!("cannot start the thread ucc-gpu: {error}"))
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for BackgroundThread {
    fn drop(&mut self) {
        let (stop, thread) = self.0.take().expect("only the drop takes it");
        drop(stop);
        if thread.join().is_err() {
            logging::defer!(Error, "the thread ucc-gpu panicked");
        }
    }
}

fn run(device: &DeviceContext, goes_on: impl Fn() -> bool) {
    let (mut revocations, mut scanned) = (0, Instant::now());
    for tick in (0_u64..).take_while(|_| goes_on()) {
        // A faulted device writes no flag, so its streams would seem to wait for ever.
        if tick.is_multiple_of(TICKS_PER_HEALTH_CHECK)
            && InFlightGuard::any_exists()
            // SAFETY: the device owns the stream.
            && let Err(fault) = unsafe { device.hal.is_idle(&device.main_stream) }
        {
            device.fault.get_or_init(|| fault);
        }
        let scans = scanned.elapsed() >= SCAN_INTERVAL;
        if scans {
            device.exports.revoke_freed(&*device.driver);
            device.flags.find_orphans();
            pool::forget_ended_readers();
            scanned = Instant::now();
        }
        // A mapping that was in use at its revocation goes at a later scan.
        let before = std::mem::replace(&mut revocations, device.flags.revocations());
        if scans || revocations != before {
            device.hal.retire_dead();
        }
        device.free_retired(tasks::may_free_beside_posts);
        logging::flush();
    }
}

/// Gives back the GPU memory that this process no longer uses, without waiting for the library to
/// notice: buffers that it has freed while peers had them mapped, and idle staging memory.
///
/// Call it when an allocation has failed, or before measuring free memory. It is not collective.
/// It waits for the peers' library threads to close their mappings, but for at most a second. Like
/// any free, it may also wait for the GPU.
pub fn empty_cache() {
    let (devices, start) = (super::all(), Instant::now());
    for device in &devices {
        device.pool.lock().evict_idle();
        device.exports.revoke_freed(&*device.driver);
        device.hal.retire_dead();
        device.free_retired(|| true);
    }
    pool::forget_ended_readers();
    let is_mapped = || {
        pool::are_evicted_mapped() || devices.iter().any(|it| it.exports.are_freed_ones_mapped())
    };
    while is_mapped() && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_micros(200));
    }
    pool::free_evicted();
    logging::flush();
}
