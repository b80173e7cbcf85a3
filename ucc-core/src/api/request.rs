//! The request: a call that is ready, running or done.

use std::task::{Poll, Waker};
use std::time::Duration;

use super::Context;
use crate::accelerator::{RawStream, TaskId};
use crate::callback::{Callback, Notify};
use crate::engine::{Bindings, Engine};
use crate::locate::no_accelerator;
use crate::progress::Locked;
use crate::{Call, Elements, Error, ErrorKind, Result, Route};

/// A call that can be posted, again each time that it has ended.
///
/// Dropping a running request lets it run to its end, so its buffers must stay valid: see
/// [`detach`](Self::detach).
pub struct Request {
    context: Context,
    id: TaskId,
    status: CachedStatus,
}

/// What a request knows of its task without taking the lock.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
enum CachedStatus {
    Unknown,
    /// Its last post has succeeded.
    Succeeded,
    /// The engine frees the task when it ends.
    Detached,
}

impl Request {
    #[inline]
    pub(crate) fn new(context: Context, id: TaskId) -> Self {
        Self { context, id, status: CachedStatus::Unknown }
    }

    /// Starts the call, and runs it until it must wait for a peer.
    #[inline]
    pub fn post(&mut self) -> Result<()> {
        self.post_after(|_| Ok(()))
    }

    /// Takes the pointers, timeout and custom reduction of `call` in place of those that the
    /// request was made with. `call` is `None` for sends and receives. With `posts`, it then does as
    /// [`post`](Self::post), under the same lock.
    ///
    /// # Safety
    /// As for [`Team::init`](crate::Team::init). The request is not running, and `call` has the
    /// addresses, counts and root that it was made with.
    #[inline]
    #[doc(hidden)] // Not API.
    pub unsafe fn rebind(
        &mut self,
        call: Option<&Call>,
        timeout: Option<Duration>,
        posts: bool,
    ) -> Result<()> {
        let id = self.id;
        if posts {
            return self.post_after(|engine| engine.rebind(id, call, timeout));
        }
        self.context.check_owner()?;
        self.context.shared().lock().rebind(id, call, timeout)
    }

    /// Counts a start that the caller has refused, so that later runs still meet the peers' own.
    #[doc(hidden)] // Not API.
    pub fn refuse_start(&self) {
        if !self.context.is_inherited() {
            self.context.shared().lock().refuse_run(self.id);
        }
    }

    #[inline(always)]
    fn post_after(&mut self, prepare: impl FnOnce(&mut Engine) -> Result<()>) -> Result<()> {
        self.status = CachedStatus::Unknown;
        if start(&self.context, self.id, None, prepare)? {
            self.status = CachedStatus::Succeeded;
        }
        Ok(())
    }

    /// As [`post`](Self::post), and calls `callback` at the end unless this returns an error.
    ///
    /// # Safety
    /// `request` is valid until the callback runs, and `context` is its context and outlives this
    /// call. These are apart so that the callback may free the request. A request is posted either
    /// always in this way or never.
    #[inline(always)]
    #[doc(hidden)] // Not API.
    pub unsafe fn post_with(
        request: *const Self,
        context: &Context,
        callback: Callback,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        let id = unsafe { (*request).id };
        start(context, id, Some(callback), |_| Ok(())).map(drop)
    }

    /// Puts the whole call on a stream. It follows the stream's earlier work, and later work may use
    /// its buffers at once. The request ends when the stream is through it, polled or not.
    ///
    /// All ranks post the call this way, in the same order among their stream-ordered calls. The
    /// first post of a collective, and each of a send or receive, blocks until the peers post theirs.
    /// A collective may be posted again before it has ended, and then ends with its last post.
    ///
    /// On a stream that is capturing, the call goes into the graph, and the request is not started.
    ///
    /// # Safety
    /// The stream is live. In stream order, the buffers are as [`Team::init`](crate::Team::init)
    /// demands. For a graph that holds at each replay, and the context outlives the replays.
    pub unsafe fn post_on(&mut self, stream: RawStream) -> Result<()> {
        self.status = CachedStatus::Unknown;
        // SAFETY: the caller's contract.
        unsafe { start_on(&self.context, self.id, stream, None) }
    }

    /// As [`post_on`](Self::post_on), with a callback as in [`post_with`](Self::post_with).
    ///
    /// # Safety
    /// As for both.
    #[doc(hidden)] // Not API.
    pub unsafe fn post_on_with(
        request: *const Self,
        context: &Context,
        stream: RawStream,
        callback: Callback,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { start_on(context, (*request).id, stream, Some(Notify::Callback(callback))) }
    }

    /// Says whether [`reuse`](Self::reuse) is worth trying once this new request has been used.
    #[doc(hidden)] // Not API.
    pub fn prepare_reuse(&mut self) -> bool {
        self.context.shared().lock().prepare_reuse(self.id)
    }

    /// Makes the request its team's next untagged call, with the same arguments apart from
    /// `bindings` and the `blocks` of an alltoallv. After `false` no call has been made, and the request may only be dropped.
    ///
    /// # Safety
    /// As for [`Team::init`](crate::Team::init). The request is not running, and has never been
    /// posted on a stream.
    #[inline(always)]
    #[doc(hidden)] // Not API.
    pub unsafe fn reuse<'a>(
        &mut self,
        bindings: Bindings,
        blocks: impl FnOnce() -> Option<[Elements<'a>; 2]>,
    ) -> bool {
        self.status = CachedStatus::Unknown;
        if self.context.is_inherited() {
            return false;
        }
        let locator = &self.context.shared().locator;
        let is_host = bindings.memory.iter().all(|&memory| locator.is_host(memory));
        let mut engine = self.context.shared().lock();
        let is_bound = engine.bind(self.id, bindings, blocks)
            && (is_host || self.is_on_host(&mut engine, bindings));
        is_bound.then(|| engine.renumber(self.id)).is_some()
    }

    /// Asks the driver about a reused request's buffers, with the lock released.
    #[inline(never)]
    fn is_on_host(&self, engine: &mut Locked, Bindings { bases, memory }: Bindings) -> bool {
        let Some(starts) = engine.tasks[self.id].first_bytes(bases) else { return false };
        let locator = &self.context.shared().locator;
        let mut sides = starts.into_iter().zip(memory).filter(|side| !side.0.is_null());
        engine.unlocked(|| sides.all(|side| matches!(locator.device_at(side.0, side.1), Ok(None))))
    }

    /// Makes progress once, and says whether the call has ended.
    #[inline]
    pub fn test(&mut self) -> Result<bool> {
        let outcome = self.outcome().or_else(|| {
            self.context.progress();
            self.outcome()
        });
        outcome.map_or(Ok(false), |outcome| outcome.map(|()| true))
    }

    /// How the last post ended, or `None` while it runs. It makes no progress.
    #[inline]
    pub fn outcome(&self) -> Option<Result<()>> {
        if self.status == CachedStatus::Succeeded {
            return Some(Ok(()));
        }
        self.context.check_owner().map_or_else(
            |error| Some(Err(error)),
            |()| self.context.shared().lock().tasks[self.id].outcome(),
        )
    }

    /// Makes progress until the call ends. Afterwards nothing uses its buffers, also on an error.
    #[inline]
    pub fn wait(&self) -> Result<()> {
        if self.status == CachedStatus::Succeeded {
            return Ok(());
        }
        self.context.check_owner()?;
        self.context.shared().lock().wait(self.id)
    }

    /// As [`wait`](Self::wait), but gives `None` after `limit`, and the call goes on. Unlike a loop
    /// of [`test`](Self::test), a loop of these counts as blocked.
    #[doc(hidden)] // Not API.
    pub fn wait_for(&self, limit: Duration) -> Option<Result<()>> {
        if self.status == CachedStatus::Succeeded || self.context.is_inherited() {
            return self.outcome();
        }
        self.context.shared().lock().wait_for(self.id, limit)
    }

    /// Makes progress once. If the call goes on, `waker` is woken by whoever ends it.
    pub fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        self.context.check_owner()?;
        let waker = waker.clone();
        let mut engine = self.context.shared().lock();
        engine.poll();
        let outcome = engine.tasks[self.id].outcome();
        if outcome.is_none() {
            engine.set_notify(self.id, Notify::Waker(waker));
        }
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Lets the call run to its end on its own, and only then drops `kept`, its buffers' owner.
    pub fn detach(mut self, kept: Box<dyn Send>) {
        if self.context.is_inherited() {
            return;
        }
        let mut engine = self.context.shared().lock();
        if engine.tasks[self.id].is_running() {
            engine.set_notify(self.id, Notify::Release(kept));
            self.status = CachedStatus::Detached;
        }
    }

    /// Fails the team unless the running call ends within `timeout` from now.
    #[doc(hidden)] // Not API.
    pub fn restart_timeout(&self, timeout: Duration) {
        if !self.context.is_inherited() {
            self.context.shared().lock().restart_timeout(self.id, timeout);
        }
    }

    /// The rank whose message a receive from any rank has taken, once it has succeeded.
    #[doc(hidden)] // Not API.
    pub fn source(&self) -> Option<usize> {
        self.outcome()?.ok()?;
        self.context.shared().lock().source(self.id)
    }

    /// The context that the request belongs to.
    #[inline]
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The algorithm and transports that serve the call.
    pub fn route(&self) -> Route {
        self.context.shared().lock().route(self.id)
    }
}

impl Drop for Request {
    #[inline(always)]
    fn drop(&mut self) {
        if self.status == CachedStatus::Detached || self.context.is_inherited() {
            return;
        }
        let mut engine = self.context.shared().lock();
        if engine.tasks[self.id].is_running() {
            engine.set_notify(self.id, Notify::Release(Box::new(())));
        } else {
            engine.release(self.id);
        }
    }
}

/// Posts a task, and says whether it is known to have succeeded.
#[inline(always)]
fn start(
    context: &Context,
    id: TaskId,
    callback: Option<Callback>,
    prepare: impl FnOnce(&mut Engine) -> Result<()>,
) -> Result<bool> {
    context.check_owner()?;
    let mut engine = context.shared().lock();
    prepare(&mut engine)?;
    let has_succeeded = engine.post(id)?;
    if !has_succeeded {
        notify_at_end(context, engine, id, callback.map(Notify::Callback));
    } else if let Some(callback) = callback {
        drop(engine);
        callback.call(Ok(()));
    }
    Ok(has_succeeded)
}

/// # Safety
/// As for [`Request::post_on`].
unsafe fn start_on(
    context: &Context,
    id: TaskId,
    stream: RawStream,
    notify: Option<Notify>,
) -> Result<()> {
    context.check_owner()?;
    let shared = context.shared();
    let accelerator = shared.components.accelerator.as_ref().ok_or_else(no_accelerator)?;
    context.start_proxy(accelerator)?;
    let job = shared.lock().stream_job(id);
    // SAFETY: the caller's contract.
    let posted = unsafe { accelerator.post_on(job, stream, shared) };
    let mut engine = shared.lock();
    let team = engine.tasks[id].team();
    posted.map_err(|cause| engine.refuse(team, cause))?;
    notify_at_end(context, engine, id, notify);
    Ok(())
}

/// Notifies now if a posted task has ended, and otherwise leaves that to whoever ends it.
fn notify_at_end(context: &Context, mut engine: Locked, id: TaskId, notify: Option<Notify>) {
    match (engine.tasks[id].outcome(), notify) {
        (Some(outcome), Some(notify)) => {
            drop(engine);
            notify.run(outcome);
        }
        (Some(_), None) => {}
        (None, notify) => {
            notify.into_iter().for_each(|notify| engine.set_notify(id, notify));
            drop(engine);
            context.wake_progress_thread();
        }
    }
}

/// Makes, posts, awaits and frees a task, under one lock if it need not wait long.
#[inline]
pub(crate) fn run_to_end(
    context: &Context,
    init: impl FnOnce(&mut Engine) -> Result<TaskId>,
) -> Result<()> {
    run_with_wait(context, init, |engine, id| engine.wait(id))?
}

/// As [`run_to_end`]. The outer error is that of `init`.
#[inline]
pub(crate) fn run_with_wait(
    context: &Context,
    init: impl FnOnce(&mut Engine) -> Result<TaskId>,
    wait: impl FnOnce(&mut Locked, TaskId) -> Result<()>,
) -> Result<Result<()>> {
    let mut engine = context.shared().lock();
    let id = init(&mut engine)?;
    let guard = CancelOnUnwind { engine: &mut engine, id };
    let outcome = match guard.engine.post(id) {
        Ok(false) => wait(guard.engine, id),
        posted => posted.map(drop),
    };
    std::mem::forget(guard);
    engine.release(id);
    Ok(outcome)
}

/// Takes a task's borrowed buffers back from the engine if its caller unwinds, whatever
/// has panicked.
struct CancelOnUnwind<'a, 'lock> {
    engine: &'a mut Locked<'lock>,
    id: TaskId,
}

impl Drop for CancelOnUnwind<'_, '_> {
    #[cold]
    fn drop(&mut self) {
        let Self { engine, id } = self;
        let team = engine.tasks[*id].team();
        engine.fail_team(team, Error::new(ErrorKind::Aborted, "a rank panicked during a call"));
        while engine.tasks[*id].is_running() && engine.tasks.has_offloaded() {
            engine.poll_accelerator_or_yield();
        }
        // The panic has left the engine broken. This second one aborts the process.
        assert!(
            !engine.tasks[*id].is_running(),
            "a call cannot unwind while its buffers are in use"
        );
        engine.release(*id);
    }
}
