//! Counts the messages that have come by each way, and logs them for `UCC_COLL_TRACE`.

use ucc_base::logging::{self, TRACE_TARGET};

use crate::way::Way;

pub struct Arrivals {
    by_way: [u64; Way::COUNT],
    mapped: u64,
    traces: bool,
}

impl Arrivals {
    pub fn new(traces: bool) -> Self {
        Self { by_way: [0; _], mapped: 0, traces }
    }

    #[inline(always)]
    pub fn count(&mut self, way: Way, from_pid: u32) {
        self.by_way[way.index()] += 1;
        if self.traces {
            trace(way.name(), from_pid);
        }
    }

    pub fn count_mapped(&mut self, from_pid: u32) {
        self.mapped += 1;
        if self.traces {
            trace("mapped", from_pid);
        }
    }

    pub fn counts(&self) -> Vec<(&'static str, u64)> {
        Way::all().map(Way::name).zip(self.by_way).chain([("mapped", self.mapped)]).collect()
    }
}

#[cold]
fn trace(way: &str, from_pid: u32) {
    logging::defer!(target: TRACE_TARGET, Info, "shm: a message from process {from_pid} came by way of {way}");
}
