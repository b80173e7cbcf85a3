//! The switch and the counter of each of the engine's fast paths.

use ucc_base::config::NameList;
use ucc_proto::endpoint::{self, Endpoint};

pub(super) struct FastPath {
    name: &'static str,
    pub is_on: bool,
    pub hits: u64,
}

pub(super) struct FastPaths {
    /// Calls that ran wholly inline.
    pub inline: FastPath,
    /// Calls that needed no validation and no selection.
    pub call_cache: FastPath,
    /// Calls that reused a request of the C interface.
    pub request_cache: FastPath,
}

impl FastPaths {
    /// Switches on the `allowed` ones, the endpoint's too.
    pub fn new(allowed: &NameList, endpoint: &mut Endpoint) -> Self {
        let [short_send, short_recv, eager_recv] =
            ["short_send", "short_recv", "eager_recv"].map(|name| allowed.allows(name));
        endpoint.set_fast_paths(endpoint::FastPaths { short_send, short_recv, eager_recv });
        let [inline, call_cache, request_cache] = ["inline", "call_cache", "request_cache"]
            .map(|name| FastPath { name, is_on: allowed.allows(name), hits: 0 });
        Self { inline, call_cache, request_cache }
    }

    pub fn counters(&self) -> impl Iterator<Item = (String, u64)> {
        let paths = [&self.inline, &self.call_cache, &self.request_cache];
        paths.into_iter().map(|path| (format!("fast.{}", path.name), path.hits))
    }
}
