//! The state of a context: its teams and operations, and the loop that moves them.
//!
//! All of it sits behind one lock, so nothing here is concurrent.

mod failure;
mod host;
mod init;
mod numbering;
mod offload;
mod operation;
mod pattern;
mod program;
mod rebind;
mod recipes;
mod renew;
mod run;
mod running;
mod sprint;
mod teams;
mod watch;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use numbering::STAGED_CALL;
pub use operation::MAX_REQUESTS;
pub(crate) use operation::Notify;
pub use renew::Renewal;
pub(crate) use teams::TeamSlot;

use crate::accelerator::Accelerator;
pub(crate) use crate::accelerator::TaskId as OperationId;
use crate::config::{self, Config};
use crate::copy::Copier;
use crate::endpoint::Endpoint;
use crate::select::Selector;
use crate::transport::{Caller, PeerId};
use crate::{Error, Result};
use operation::Operation;
use teams::TeamState;

pub(crate) struct Engine {
    pub endpoint: Endpoint,
    /// Every context that this one has met, by its token.
    pub peers_by_token: FxHashMap<u64, PeerId>,
    /// Completions to announce once the lock is released.
    pub fired: VecDeque<(Notify, Result<()>)>,
    /// How many loops are announcing them, on all threads.
    pub firing: usize,
    accelerator: Option<Arc<dyn Accelerator>>,
    /// How many tasks are running on the accelerator, and how many belong to graphs.
    offloaded: usize,
    selector: Selector,
    /// For the copies within a rank.
    copier: Copier,
    /// Boxed, because posted receives point at an operation's reducer.
    #[allow(clippy::vec_box)]
    operations: Vec<Box<Operation>>,
    free_operations: Vec<OperationId>,
    /// Free slots with little scratch, which are used once the others have run out.
    spare_operations: Vec<OperationId>,
    running: running::Running,
    /// How many of the teams have failed.
    failed_teams: usize,
    teams: Vec<Option<TeamState>>,
    free_teams: Vec<usize>,
    teams_by_id: FxHashMap<u64, TeamSlot>,
    /// How many teams were made from the context with each list of ranks and id.
    generations: FxHashMap<u64, u64>,
    /// Failures of teams that this rank has not made yet.
    early_failures: VecDeque<(u64, Error)>,
    /// The teams closed last, with their failures: their peers may still send and probe.
    closed_teams: VecDeque<(u64, Option<Error>)>,
    watch: watch::Watch,
    default_timeout: Option<Duration>,
    traces: bool,
}

// SAFETY: every `Rc` is cloned and dropped only inside the engine, under its lock. The pointers
// are to buffers that their owners have lent to whichever thread makes progress.
unsafe impl Send for Engine {}

impl Engine {
    pub fn new(
        config: &Config,
        selector: Selector,
        accelerator: Option<Arc<dyn Accelerator>>,
        token: u64,
    ) -> Result<Self> {
        let timeout = config.get(&config::core::TIMEOUT)?;
        let method = config.get(&config::core::COPY_METHOD)?;
        if let Some(method) = method.filter(|method| !method.is_available()) {
            let message = format!("UCC_COPY_METHOD: this processor lacks {}", method.name());
            return Err(Error::new(crate::ErrorKind::NotSupported, message));
        }
        let endpoint =
            Endpoint::new(config.get(&config::core::UNEXPECTED_MAX)?.0, Copier::new(method));
        Ok(Self {
            endpoint,
            copier: Copier::new(method),
            accelerator,
            offloaded: 0,
            peers_by_token: [(token, crate::endpoint::SELF)].into_iter().collect(),
            fired: VecDeque::new(),
            firing: 0,
            selector,
            operations: Vec::new(),
            free_operations: Vec::new(),
            spare_operations: Vec::new(),
            running: Default::default(),
            failed_teams: 0,
            teams: Vec::new(),
            free_teams: Vec::new(),
            teams_by_id: FxHashMap::default(),
            generations: FxHashMap::default(),
            early_failures: VecDeque::new(),
            closed_teams: VecDeque::new(),
            watch: watch::Watch::new(config.get(&config::core::STALL_TIME)?),
            default_timeout: (timeout != Duration::MAX).then_some(timeout),
            traces: config.get(&config::core::COLL_TRACE)?.0,
        })
    }

    pub fn path_counters(&self) -> Vec<(String, u64)> {
        let mut counters = self.endpoint.path_counters();
        let copies = self.copier.counts().zip(self.endpoint.copier().counts());
        counters.extend(
            copies.map(|((method, own), (_, mapped))| {
                (format!("copy.{}", method.name()), own + mapped)
            }),
        );
        counters
    }

    /// Whether a poll has anything to do.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.running.count() > 0 || self.endpoint.is_busy()
    }

    /// Whether a running operation's caller is known to do nothing but wait.
    pub fn has_blocking_caller(&self) -> bool {
        self.running.has_blocking()
    }

    /// Moves the host's tasks as far as they go without waiting, and says whether any did move.
    #[inline]
    pub fn poll_endpoint(&mut self, caller: Caller) -> bool {
        // Awaited packets come first: what the transports have to say is seldom urgent.
        let moved = self.endpoint.poll_peers() && self.watch.may_skip_transports()
            || self.endpoint.poll_transports(caller);
        self.settle() | moved
    }

    /// Acts on what the protocol has reported, and says whether it had reported anything.
    #[inline]
    pub fn settle(&mut self) -> bool {
        let mut acted = false;
        loop {
            // Finished steps first: a call whose data has all come succeeds, whatever follows.
            if let Some((owner, what)) = self.endpoint.pop_completion() {
                self.step_done(owner, what);
            } else if !self.endpoint.has_events() {
                return acted;
            } else {
                self.handle_notices();
            }
            acted = true;
        }
    }
}
