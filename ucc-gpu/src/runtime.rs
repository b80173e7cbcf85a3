//! A context's accelerator: it gives each task to one of the two posts.

use std::sync::Arc;

use ucc_base::{Error, Result};
use ucc_core::Route;
use ucc_core::accelerator::{Accelerator, DeviceJob, Port, TaskId, TeamMembers};
use ucc_plan::Collective;
use ucc_proto::endpoint::{Completion, Token};
use ucc_proto::transport::{Caller, Counters};

use crate::device::Devices;
use crate::hal::{DeviceDriver, DeviceId, Presence, RawStream, Space};
use crate::host_driven::HostDriven;
use crate::resources::CallResources;
use crate::stream_ordered::{Post, StreamOrdered};
use crate::tasks::InFlightGuard;

/// The GPU runtime of one context.
pub struct GpuRuntime {
    reads_peers: bool,
    host_driven: HostDriven,
    stream_ordered: StreamOrdered,
    devices: Devices,
}

impl GpuRuntime {
    /// Without `reads_peers`, all data between ranks is staged through the host.
    pub fn new(driver: Arc<dyn DeviceDriver>, reads_peers: bool) -> Self {
        let (host_driven, stream_ordered) = Default::default();
        Self { reads_peers, host_driven, stream_ordered, devices: Devices::new(driver) }
    }
}

impl Accelerator for GpuRuntime {
    fn transport_name(&self) -> Option<&'static str> {
        self.reads_peers.then(|| self.devices.driver.name())
    }

    fn presence(&self) -> Presence {
        self.devices.driver.presence()
    }

    fn locate(&self, address: usize) -> Result<Option<DeviceId>> {
        let found = self.devices.driver.locate(address)?;
        Ok(found.filter(|it| it.space == Space::Device).map(|it| it.device))
    }

    unsafe fn post(&self, job: DeviceJob, device: DeviceId, port: &dyn Port) {
        let (task, may_free) = (job.task, !InFlightGuard::any_exists());
        // SAFETY: the caller's contract.
        let started = unsafe {
            let call =
                self.devices.get(device).and_then(|it| CallResources::new(job, it, may_free, None));
            call.and_then(|call| self.host_driven.post(call, port))
        };
        if let Err(cause) = started {
            port.finish(task, Err(port.fail(task, None, &cause)));
        }
    }

    unsafe fn post_on(&self, job: DeviceJob, stream: RawStream, port: &dyn Port) -> Result<()> {
        // SAFETY: the caller's contract.
        let stream = unsafe { self.devices.driver.stream_info(stream) }?;
        // Earlier calls on streams end by themselves, unless a peer first waits for a host-driven
        // post of this rank.
        let may_free = self.host_driven.is_idle() || !InFlightGuard::any_exists();
        let post =
            Post { of: &self.stream_ordered, devices: &self.devices, stream, may_free, port };
        // SAFETY: the caller's contract.
        unsafe { post.run(job) }
    }

    fn progress(&self, port: &dyn Port, caller: Caller) -> bool {
        self.stream_ordered.progress(port, caller)
            | (caller == Caller::Program && self.host_driven.progress(port))
    }

    fn run_proxy(&self, port: &dyn Port) {
        self.stream_ordered.run_proxy(port);
    }

    fn on_completion(&self, token: Token, what: Completion) {
        self.devices.tasks.add_completion(token, what);
    }

    fn on_failure(&self, team: u64, error: &Error) {
        self.stream_ordered.on_failure(team, error);
    }

    fn release(&self, task: TaskId) -> Option<Box<dyn Send>> {
        self.devices.tasks.remove(task);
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
            (Some(self.devices.driver.policy().flow(of)), self.devices.tasks.staging(task));
        let mut others = (0..members.peers.len()).filter(|&rank| rank != members.rank);
        if others.clone().any(|rank| members.is_near(rank)) {
            if !route.staging.through_host && others.all(|rank| members.is_near(rank)) {
                route.transports.clear();
            }
            route.transports.insert(0, self.devices.driver.name());
        }
    }

    fn counters(&self) -> Option<(&'static str, Counters)> {
        let counters = self.devices.tasks.counters();
        (counters != Counters::default()).then(|| (self.devices.driver.name(), counters))
    }
}
