//! The threads that move a context's requests on while no caller does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{JoinHandle, Thread};
use std::time::Duration;

use super::Shared;
use crate::{Error, ErrorKind, Result, logging};

/// How long the thread stands back when a waiting caller is doing its work.
const STAND_BACK: Duration = Duration::from_micros(200);

pub(crate) struct ProgressThread {
    must_stop: Arc<AtomicBool>,
    handle: Option<JoinHandle<()>>,
}

impl ProgressThread {
    pub fn start(shared: Arc<Shared>) -> Result<Self> {
        Self::spawn("ucc-progress", move || {
            if !shared.is_busy() {
                std::thread::park();
            } else if shared.waiters.load(Relaxed) > 0 {
                std::thread::sleep(STAND_BACK);
            } else if shared.lock().poll() > 0 {
                // It may share a core with the program, so it never spins.
                std::thread::yield_now();
                shared.poll_or_pause();
            }
        })
    }

    /// Starts a thread that repeats `step` until it is dropped. A step may park it.
    pub fn spawn(name: &str, step: impl Fn() + Send + 'static) -> Result<Self> {
        let must_stop = Arc::new(AtomicBool::new(false));
        let stop = Arc::clone(&must_stop);
        let handle = std::thread::Builder::new().name(name.into()).spawn(move || {
            while !stop.load(Relaxed) {
                step();
            }
        });
        let handle = handle.map_err(|error| {
            Error::new(ErrorKind::NoResource, format!("cannot start the thread {name}: {error}"))
        })?;
        Ok(Self { must_stop, handle: Some(handle) })
    }

    pub fn thread(&self) -> &Thread {
        self.handle.as_ref().expect("only the drop takes it").thread()
    }

    pub fn wake(&self) {
        self.thread().unpark();
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.must_stop.store(true, Relaxed);
        self.wake();
        // A callback on the thread itself may be what drops the context.
        let handle =
            self.handle.take().filter(|it| it.thread().id() != std::thread::current().id());
        if handle.is_some_and(|handle| handle.join().is_err()) {
            logging::emit!(Error, "the progress thread panicked");
        }
    }
}
