//! The state of a context: its endpoint, teams and tasks, and the steps that move them.
//!
//! All of it sits behind one lock, so nothing here is concurrent. `TaskTable`, `TeamTable` and
//! `Watchdog` each keep their own state. The other modules are the steps that need several of them.

mod blame;
mod call_cache;
mod failure;
mod fast_paths;
mod init;
mod inquiry;
mod numbering;
mod offload;
mod profile;
mod ranges;
mod reports;
mod run;
mod stalls;
mod status;
mod task;
mod tasks;
mod teams;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use fast_paths::FastPaths;
use inquiry::Inquiry;
pub use numbering::STAGED_CALL;
use rustc_hash::FxHashMap;
use status::Spell;
pub use task::Bindings;
pub use tasks::MAX_REQUESTS;
use tasks::TaskTable;
pub(crate) use teams::TeamSlot;
use teams::TeamTable;
use ucc_base::Result;
use ucc_base::config::{Config, core};
use ucc_base::copy::Copier;
use ucc_proto::endpoint::{Endpoint, SELF};
use ucc_proto::transport::PeerId;
use ucc_status::Recorder;
use ucc_status::profile::Profile;
use watchdog::{Pace, Watchdog};

use crate::accelerator::{Accelerator, TaskId};
use crate::callback::PendingCallbacks;
use crate::select::Selector;

pub(crate) struct Engine {
    pub endpoint: Endpoint,
    pub tasks: TaskTable,
    pub teams: TeamTable,
    pub callbacks: PendingCallbacks,
    pub recorder: Recorder,
    pub pace: Pace,
    watchdog: Watchdog,
    spell: Spell,
    /// The tasks whose waits the record shows.
    shown: Vec<TaskId>,
    inquiry: Inquiry,
    /// The stalled tasks that the inquiry is to report.
    reporting: Vec<TaskId>,
    on_deadlock: core::OnDeadlock,
    profile: Option<Profile>,
    fast_paths: FastPaths,
    selector: Selector,
    accelerator: Option<Arc<dyn Accelerator>>,
    /// For the copies within a rank.
    copier: Copier,
    /// Every context that this one has met, by its token.
    peers: FxHashMap<u64, PeerId>,
    default_timeout: Option<Duration>,
    traces: bool,
    /// Whether it has warned that it keeps more than `UCC_UNEXPECTED_MAX`.
    has_passed_limit: bool,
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
        node: u64,
    ) -> Result<Self> {
        let method = config.get(&core::COPY_METHOD)?;
        let mut endpoint = Endpoint::new(config.get(&core::UNEXPECTED_MAX)?.0, Copier::new(method));
        Ok(Self {
            fast_paths: FastPaths::new(&config.get(&core::FAST_PATHS)?.0, &mut endpoint),
            endpoint,
            tasks: TaskTable::default(),
            teams: TeamTable::default(),
            callbacks: PendingCallbacks::default(),
            watchdog: Watchdog::new(config.get(&core::STALL_TIME)?),
            recorder: Recorder::new(token, node),
            pace: Pace::default(),
            spell: Spell::default(),
            shown: Vec::new(),
            inquiry: Inquiry::default(),
            reporting: Vec::new(),
            on_deadlock: config.get(&core::ON_DEADLOCK)?,
            profile: None,
            selector,
            accelerator,
            copier: Copier::new(method),
            peers: [(token, SELF)].into_iter().collect(),
            default_timeout: Some(config.get(&core::TIMEOUT)?).filter(|&it| it != Duration::MAX),
            traces: config.get(&core::COLL_TRACE)?.0,
            has_passed_limit: false,
        })
    }

    /// The peer whose context has this token. It is added if it is new.
    pub fn peer(&mut self, token: u64) -> PeerId {
        *self.peers.entry(token).or_insert_with(|| self.endpoint.add_peer())
    }

    /// Notes that this rank shares its core, so that it yields after each idle poll.
    pub fn expect_yields(&mut self) {
        self.spell.expect_yields();
        self.watchdog.expect_yields();
    }

    pub fn path_counters(&self) -> Vec<(String, u64)> {
        let copies = self.copier.counts().zip(self.endpoint.copier().counts());
        let copies =
            copies.map(|((how, own), (_, read))| (format!("copy.{}", how.name()), own + read));
        self.fast_paths.counters().chain(self.endpoint.path_counters()).chain(copies).collect()
    }

    /// Whether a poll has anything to do.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.tasks.running_count() > 0 || self.endpoint.is_busy()
    }
}
