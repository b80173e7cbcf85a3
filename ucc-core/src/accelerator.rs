//! The border between the core and a GPU runtime.
//!
//! The core validates and plans a call on device memory like any other, and then offloads its task
//! to the [`Accelerator`]. That runs the plan, and reaches the core only through a [`Port`].

use std::sync::{Arc, LazyLock};

use ucc_base::lock::{ENGINE, MappedGuard};
use ucc_base::{Error, Reducer, Result};
use ucc_plan::{BlockTable, Collective, Plan};
use ucc_proto::endpoint::{Completion, Endpoint, Envelope, Token};
use ucc_proto::transport::{Caller, Counters};

pub use crate::members::TeamMembers;
pub use crate::route::Flow;
use crate::route::Route;

/// A stream as its driver names it, such as a `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawStream(pub usize);

/// A device as one driver context sees it, such as a `CUcontext`. It is unique in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId(pub usize);

/// A request's slot in its context. It is the `task` of its [`Token`]s, and is reused once released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub u32);

/// Whether a process has a device, as far as that shows before the driver is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The machine has none, so memory of unknown kind is the host's.
    Absent,
    /// The environment hides it, though the program may yet change that.
    Hidden,
    /// It has one, so plans should suit it.
    Visible,
}

/// A plan that any thread may read.
pub struct SharedPlan {
    /// This rank's plan.
    pub plan: Plan,
    /// See [`ucc_plan::rounds_are_aligned`], which is slow.
    pub rounds_are_aligned: LazyLock<bool, Box<dyn FnOnce() -> bool + Send>>,
}

/// One post of a task.
pub struct DeviceJob {
    /// The task.
    pub task: TaskId,
    /// What it does.
    pub plan: Arc<SharedPlan>,
    /// Its team.
    pub members: Arc<TeamMembers>,
    /// That of the call, with tag 0.
    pub envelope: Envelope,
    /// The addresses of the source, the destination and the scratch, which the accelerator provides.
    pub bases: [usize; 3],
    /// The blocks of a vector call.
    pub blocks: BlockTable,
    /// Set if the collective reduces.
    pub reducer: Option<Reducer>,
}

/// A GPU runtime. Each context has its own.
///
/// The methods from [`on_completion`](Self::on_completion) on are called under the engine's lock,
/// so they take only leaf locks and never call the driver. The others are called with no lock held.
pub trait Accelerator: Send + Sync {
    /// Its name in `UCC_TLS`, if that lets ranks read each other's device memory in place.
    fn transport_name(&self) -> Option<&'static str>;

    /// Whether there seems to be such a device. It loads nothing.
    fn presence(&self) -> Presence;

    /// The device whose memory `address` is in. A faulted device gives a transport error.
    fn locate(&self, address: usize) -> Result<Option<DeviceId>>;

    /// Starts a task that the core has begun. It ends through [`Port::finish`].
    ///
    /// # Safety
    /// The job's buffers are valid until then, and `device` is from [`locate`](Self::locate).
    unsafe fn post(&self, job: DeviceJob, device: DeviceId, port: &dyn Port);

    /// Puts a task on a stream, and begins it unless the stream is capturing.
    ///
    /// # Safety
    /// As for [`Request::post_on`](crate::Request::post_on).
    unsafe fn post_on(&self, job: DeviceJob, stream: RawStream, port: &dyn Port) -> Result<()>;

    /// Moves its tasks on without waiting, and says whether any did move.
    fn progress(&self, port: &dyn Port, caller: Caller) -> bool;

    /// One iteration of the proxy thread, which serves streams while no caller polls. It may park.
    fn run_proxy(&self, port: &dyn Port);

    /// The endpoint has reported a send or receive of an offloaded task.
    fn on_completion(&self, token: Token, what: Completion);

    /// A team has failed, and its messages are cancelled. Its running tasks still end through
    /// [`Port::finish`], once the device has left their buffers.
    fn on_failure(&self, team: u64, error: &Error);

    /// Forgets a task that is not running. Returns what must be dropped outside the lock.
    fn release(&self, task: TaskId) -> Option<Box<dyn Send>>;

    /// The ranks that a task waits for other than through the endpoint.
    fn awaited_ranks(&self, task: TaskId) -> Vec<usize>;

    /// Adds the flow, the staging and the transport to the route of a task on a device.
    fn describe(
        &self,
        task: TaskId,
        of: Option<Collective>,
        members: &TeamMembers,
        route: &mut Route,
    );

    /// Its name and what ranks have read in place, once that has happened.
    fn counters(&self) -> Option<(&'static str, Counters)>;
}

/// A context's endpoint, with the engine's lock held.
pub type EndpointGuard<'a> = MappedGuard<'a, Endpoint, ENGINE>;

/// All that an accelerator sees of the core.
///
/// The methods take the engine's lock. Only [`wait_until`](Self::wait_until) runs callbacks.
pub trait Port {
    /// The endpoint, or the error that has failed the task's team.
    fn endpoint(&self, task: TaskId) -> Result<EndpointGuard<'_>>;

    /// Polls the endpoint once, and acts on what it reports.
    fn poll_endpoint(&self, caller: Caller);

    /// Marks a task as running, unless it is, or its team has failed.
    fn begin(&self, task: TaskId) -> Result<()>;

    /// Tells the watchdog that a task has moved. A new run also restarts its timeout.
    fn note_progress(&self, task: TaskId, is_new_run: bool);

    /// Ends a running task.
    fn finish(&self, task: TaskId, outcome: Result<()>);

    /// Fails the task's team, for a cause on this rank's device or at the rank `peer`. Returns the
    /// team's error, which may be an earlier one.
    fn fail(&self, task: TaskId, peer: Option<usize>, cause: &Error) -> Error;

    /// Makes a copy of a task for a graph, which may outlive the request.
    fn fork(&self, task: TaskId) -> Result<TaskId>;

    /// Frees a task from [`fork`](Self::fork) that is not running.
    fn release_fork(&self, task: TaskId);

    /// Drops a value after the callbacks that are due, with no lock held, and not on the proxy.
    fn drop_later(&self, value: Box<dyn Send>);

    /// Logs the task's route again, if calls are traced.
    fn trace(&self, task: TaskId);

    /// Makes progress until `is_done`, the task's end or its team's failure. The caller holds no
    /// lock, and `is_done` runs under the engine's.
    fn wait_until(&self, task: TaskId, is_done: &mut dyn FnMut() -> bool) -> Result<()>;

    /// Makes progress once on the proxy thread. Returns how many polls in a row were idle, and
    /// whether another thread is polling in a wait.
    fn poll_as_proxy(&self) -> (u32, bool);

    /// Unparks the proxy thread.
    fn wake_proxy(&self);
}
