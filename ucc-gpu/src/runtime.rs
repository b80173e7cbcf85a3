//! A context's accelerator: it opens devices, and gives each task to one of the two posts.

use std::sync::Arc;

use ucc_base::lock::{LEAF, Mutex};
use ucc_base::{Error, Result};
use ucc_core::Route;
use ucc_core::accelerator::{Accelerator, DeviceJob, Port, TaskId, TeamMembers};
use ucc_plan::Collective;
use ucc_proto::endpoint::{Completion, Token};
use ucc_proto::transport::{Caller, Counters};

use crate::device::DeviceContext;
use crate::flags::FlagPool;
use crate::hal::{DeviceDriver, DeviceId, Presence, RawStream, Space};
use crate::host_driven::HostDriven;
use crate::resources::CallResources;
use crate::stream_ordered::StreamOrdered;
use crate::tasks::{InFlightGuard, TaskTable};

/// The GPU runtime of one context.
pub struct GpuRuntime {
    driver: Arc<dyn DeviceDriver>,
    reads_peers: bool,
    tasks: Arc<TaskTable>,
    host_driven: HostDriven,
    stream_ordered: StreamOrdered,
    flags: Arc<FlagPool>,
    devices: Mutex<Vec<Arc<DeviceContext>>, LEAF>,
}

impl GpuRuntime {
    /// Without `reads_peers`, all data between ranks is staged through the host.
    pub fn new(driver: Arc<dyn DeviceDriver>, reads_peers: bool) -> Self {
        let (tasks, flags, devices): (Arc<TaskTable>, _, _) = Default::default();
        let host_driven = HostDriven::new(tasks.clone());
        let stream_ordered = StreamOrdered::new(tasks.clone());
        Self { driver, reads_peers, tasks, host_driven, stream_ordered, flags, devices }
    }

    /// Gives a job its resources on a device, which the first call there opens.
    ///
    /// # Safety
    /// As for [`DeviceDriver::open`].
    unsafe fn equip(&self, job: DeviceJob, id: DeviceId, may_free: bool) -> Result<CallResources> {
        let known = self.devices.lock().iter().find(|device| device.id == id).cloned();
        if let Some(device) = known {
            return CallResources::new(job, device, may_free);
        }
        // SAFETY: the caller's contract.
        let device = unsafe { DeviceContext::open(id, self.driver.clone(), self.flags.clone()) }?;
        let device = Arc::new(device);
        self.devices.lock().push(device.clone());
        CallResources::new(job, device, may_free)
    }
}

impl Accelerator for GpuRuntime {
    fn transport_name(&self) -> Option<&'static str> {
        self.reads_peers.then(|| self.driver.name())
    }

    fn presence(&self) -> Presence {
        self.driver.presence()
    }

    fn locate(&self, address: usize) -> Result<Option<DeviceId>> {
        Ok(self.driver.locate(address)?.filter(|it| it.space == Space::Device).map(|it| it.device))
    }

    unsafe fn post(&self, job: DeviceJob, device: DeviceId, port: &dyn Port) {
        let task = job.task;
        // SAFETY: the caller's contract.
        let started = unsafe {
            let call = self.equip(job, device, !InFlightGuard::any_exists());
            call.and_then(|call| self.host_driven.post(call, port))
        };
        if let Err(cause) = started {
            port.finish(task, Err(port.fail(task, None, &cause)));
        }
    }

    unsafe fn post_on(&self, job: DeviceJob, stream: RawStream, port: &dyn Port) -> Result<()> {
        // SAFETY: the caller's contract.
        let stream = unsafe { self.driver.stream_info(stream) }?;
        // Earlier calls on streams end by themselves, unless a peer first waits for a host-driven
        // post of this rank.
        let may_free = || self.host_driven.is_idle() || !InFlightGuard::any_exists();
        // SAFETY: the driver has named the device.
        let equip = |job| unsafe { self.equip(job, stream.device, may_free()) };
        // SAFETY: the caller's contract.
        unsafe { self.stream_ordered.post(job, &stream, &equip, port) }
    }

    fn progress(&self, port: &dyn Port, caller: Caller) -> bool {
        self.stream_ordered.progress(port, caller)
            | (caller == Caller::Program && self.host_driven.progress(port))
    }

    fn run_proxy(&self, port: &dyn Port) {
        self.stream_ordered.run_proxy(port);
    }

    fn on_completion(&self, token: Token, what: Completion) {
        self.tasks.add_completion(token, what);
    }

    fn on_failure(&self, team: u64, error: &Error) {
        self.stream_ordered.on_failure(team, error);
    }

    fn release(&self, task: TaskId) -> Option<Box<dyn Send>> {
        self.tasks.remove(task);
        self.stream_ordered.release(task)
    }

    fn awaited_ranks(&self, task: TaskId) -> Vec<usize> {
        self.stream_ordered.awaited_ranks(task)
    }

    fn describe(
        &self,
        task: TaskId,
        of: Option<Collective>,
        members: &TeamMembers,
        route: &mut Route,
    ) {
        (route.flow, route.staging) =
            (Some(self.driver.policy().flow(of)), self.tasks.staging(task));
        let mut others = (0..members.peers.len()).filter(|&rank| rank != members.rank);
        if others.clone().any(|rank| members.is_near(rank)) {
            if !route.staging.through_host && others.all(|rank| members.is_near(rank)) {
                route.transports.clear();
            }
            route.transports.insert(0, self.driver.name());
        }
    }

    fn counters(&self) -> Option<(&'static str, Counters)> {
        let counters = self.tasks.counters();
        (counters != Counters::default()).then(|| (self.driver.name(), counters))
    }
}
