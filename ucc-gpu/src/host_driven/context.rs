//! What the lanes of a host-driven post work with, each time that they are moved on.

use ucc_base::Result;
use ucc_core::accelerator::{EndpointGuard, Port};
use ucc_proto::endpoint::Token;

use crate::flags::Flags;
use crate::resources::CallResources;
use crate::stream::FenceValue;
use crate::tasks::Traffic;

/// The lanes' `unsafe` calls all rest on one fact: the request's maker vouches for the buffers, the
/// lane holds everything that it has mapped or borrowed, and the task ends only once its steps are
/// done or cancelled and its streams have drained.
pub struct ProgressContext<'a> {
    pub port: &'a dyn Port,
    pub call: &'a mut CallResources,
    pub lease: &'a Flags,
    pub traffic: &'a mut Traffic,
    pub lane: usize,
    pub moved: bool,
}

impl<'a> ProgressContext<'a> {
    /// No driver call is made while it is locked. A team that has failed meanwhile takes no step.
    pub fn endpoint(&self) -> Result<EndpointGuard<'a>> {
        self.port.endpoint(self.call.job.task)
    }

    /// How the endpoint names a step of the present lane.
    pub fn token(&self, step: usize) -> Token {
        Token { task: self.call.job.task.0, lane: self.lane as u32, step: step as u32 }
    }

    /// Whether the main stream has reached `fence`.
    pub fn has_reached(&self, fence: FenceValue) -> Result<bool> {
        self.call.device.streams().main.has_reached(fence)
    }
}
