//! Keeps links away from device memory while a stream may wait for the proxy.
//!
//! A link that moves device memory calls the driver, under the lock that the proxy needs, and that
//! call could block behind the waiting stream.

use std::sync::Arc;

use super::Endpoint;

/// While a clone exists, no link of its endpoint moves device memory. Such messages go as packets.
#[derive(Clone, Default)]
pub struct DevicePause(Arc<()>);

impl DevicePause {
    /// Whether the endpoint's own has a clone.
    pub(super) fn is_held(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Endpoint {
    /// Stops the transfers of device memory that have begun, which may call the driver. Waiting for
    /// them instead could deadlock, since a peer may come to them only after its own stream post.
    pub fn pause_devices(&mut self) -> DevicePause {
        let was_held = self.shared.device_pause.is_held();
        let pause = self.shared.device_pause.clone();
        if !was_held && self.links.iter().any(|link| link.transport.reaches_devices()) {
            self.revoke_device_keys();
            self.stop_device_gets();
        }
        pause
    }
}
