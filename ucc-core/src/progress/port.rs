//! A context as its accelerator sees it.

use std::sync::atomic::Ordering::Relaxed;
use std::thread::Thread;

use ucc_base::lock::Guard;

use super::Shared;
use crate::accelerator::{EndpointGuard, Port, TaskId};
use crate::callback::Notify;
use crate::{Error, Result};
use ucc_proto::transport::Caller;

impl Port for Shared {
    fn endpoint(&self, task: TaskId) -> Result<EndpointGuard<'_>> {
        let engine = self.lock_quietly();
        engine.teams[engine.tasks[task].team()].check()?;
        Ok(Guard::map(engine, |engine| &mut engine.endpoint))
    }

    fn poll_endpoint(&self, caller: Caller) {
        let mut engine = self.lock_quietly();
        engine.endpoint.poll_peers();
        engine.endpoint.poll_transports(caller);
        engine.process_completions();
    }

    fn begin(&self, task: TaskId) -> Result<()> {
        self.lock_quietly().begin(task, true)
    }

    fn note_progress(&self, task: TaskId, is_new_run: bool) {
        self.lock_quietly().note_progress(task, is_new_run);
    }

    fn finish(&self, task: TaskId, outcome: Result<()>) {
        self.lock_quietly().finish(task, outcome);
    }

    fn fail(&self, task: TaskId, peer: Option<usize>, cause: &Error) -> Error {
        self.lock_quietly().fail_offloaded(task, peer, cause)
    }

    fn fork(&self, task: TaskId) -> Result<TaskId> {
        self.lock_quietly().fork(task)
    }

    fn release_fork(&self, task: TaskId) {
        self.lock_quietly().release_fork(task);
    }

    fn drop_later(&self, value: Box<dyn Send>) {
        self.lock_quietly().callbacks.push(Notify::Release(value), Ok(()));
    }

    fn trace(&self, task: TaskId) {
        self.lock_quietly().trace(task);
    }

    fn wait_until(&self, task: TaskId, is_done: &mut dyn FnMut() -> bool) -> Result<()> {
        self.lock().wait_until(|engine| match engine.teams[engine.tasks[task].team()].check() {
            Err(failure) => Some(Err(failure)),
            Ok(()) => engine.tasks[task].outcome().or_else(|| is_done().then_some(Ok(()))),
        })
    }

    fn poll_as_proxy(&self) -> (u32, bool) {
        (self.poll_quietly(), self.waiters.load(Relaxed) > 0)
    }

    fn wake_proxy(&self) {
        self.proxy.get().into_iter().for_each(Thread::unpark);
    }
}
