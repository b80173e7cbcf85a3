//! A context's teams: those that are open, those that are closed, and their failures.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;
use ucc_base::{Error, Result, host};
use ucc_proto::endpoint::Endpoint;

use super::call_cache::{CachedCall, CallCache};
use super::numbering::Numbering;
use super::ranges::RangeSet;
use crate::call::Call;
use crate::exec::{CompiledPlan, Job, PlanCache, PlanKey};
use crate::members::TeamMembers;

/// How many failures are remembered of teams that are not open.
const OTHER_FAILURES: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TeamSlot(usize);

pub(crate) struct TeamState {
    id: u64,
    members: Arc<TeamMembers>,
    calls: Numbering,
    plans: PlanCache,
    call_cache: CallCache,
    /// The handle and the tasks that keep this record.
    users: usize,
    failure: Option<Error>,
    /// How many teams were made from this one with each list of ranks.
    generations: FxHashMap<u64, u64>,
}

impl TeamState {
    #[inline(always)]
    pub(super) fn id(&self) -> u64 {
        self.id
    }

    #[inline(always)]
    pub(super) fn members(&self) -> &Arc<TeamMembers> {
        &self.members
    }

    #[inline(always)]
    pub(super) fn calls(&mut self) -> &mut Numbering {
        &mut self.calls
    }

    #[inline(always)]
    pub(super) fn cached_call(&self, call: &Call) -> Option<&Rc<CachedCall>> {
        self.call_cache.find(call)
    }

    /// See [`CallCache::add`].
    pub(super) fn cache_call(
        &mut self,
        call: &Call,
        bytes: [usize; 2],
        job: &Job,
    ) -> Option<Rc<CachedCall>> {
        self.call_cache.add(call, bytes, job)
    }

    /// The plan with this key, which is compiled if it is not cached.
    #[inline(always)]
    pub(super) fn plan(
        &mut self,
        key: PlanKey,
        compile: impl FnOnce(&TeamMembers) -> Result<CompiledPlan>,
    ) -> Result<&Rc<CompiledPlan>> {
        self.plans.get_or_compile(key, || compile(&self.members))
    }

    /// The error that has failed the team, if this rank knows of one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    #[inline(always)]
    pub(super) fn add_user(&mut self) {
        self.users += 1;
    }
}

#[derive(Default)]
struct Failures(VecDeque<(u64, Error)>);

impl Failures {
    fn get(&self, team: u64) -> Option<Error> {
        self.0.iter().rfind(|failed| failed.0 == team).map(|failed| failed.1.clone())
    }

    fn insert(&mut self, team: u64, error: Error) {
        self.0.drain(..self.0.len().saturating_sub(OTHER_FAILURES - 1));
        self.0.push_back((team, error));
    }
}

#[derive(Default)]
pub(crate) struct TeamTable {
    open: Slab<TeamState>,
    by_id: FxHashMap<u64, TeamSlot>,
    /// How many of the open teams have failed.
    failed: usize,
    /// How many teams were made from the context with each list of ranks and label.
    generations: FxHashMap<u64, u64>,
    /// The ids of closed teams, whose peers may still send and probe.
    closed: RangeSet,
    /// The latest failures of teams that are closed, and of those that this rank has yet to make.
    closed_failures: Failures,
    early_failures: Failures,
}

impl TeamTable {
    /// The id of the next team whose ranks and label have this digest. Each member counts the same
    /// teams, so they agree without a message, and never reuse an id. Their ids are consecutive, so
    /// that any number of them is remembered as one range once they are closed.
    pub fn derive_id(&mut self, parent: Option<TeamSlot>, digest: u64) -> u64 {
        let (parent_id, generations) = match parent {
            Some(slot) => (self[slot].id, &mut self[slot].generations),
            None => (0, &mut self.generations),
        };
        let generation = generations.entry(digest).or_default();
        *generation += 1;
        host::digest([parent_id, digest]).wrapping_add(*generation)
    }

    pub fn add(&mut self, id: u64, members: Arc<TeamMembers>) -> TeamSlot {
        let failure = self.early_failures.get(id);
        self.failed += usize::from(failure.is_some());
        let (calls, plans, call_cache, generations) = Default::default();
        let team =
            TeamState { id, members, calls, plans, call_cache, users: 1, failure, generations };
        let slot = TeamSlot(self.open.insert(team));
        self.by_id.insert(id, slot);
        slot
    }

    /// Closes the team if this was its last user.
    #[inline]
    pub fn remove_user(&mut self, slot: TeamSlot, endpoint: &mut Endpoint) {
        let team = &mut self[slot];
        team.users -= 1;
        if team.users == 0 {
            self.close(slot, endpoint);
        }
    }

    #[cold]
    fn close(&mut self, slot: TeamSlot, endpoint: &mut Endpoint) {
        let team = self.open.remove(slot.0);
        self.by_id.remove(&team.id);
        self.failed -= usize::from(team.failure.is_some());
        team.members.peers.iter().for_each(|&peer| endpoint.drop_unexpected(team.id, peer));
        self.closed.insert(team.id);
        team.failure.into_iter().for_each(|error| self.closed_failures.insert(team.id, error));
    }

    pub(super) fn find(&self, id: u64) -> Option<TeamSlot> {
        self.by_id.get(&id).copied()
    }

    /// If a team has failed or is closed: its failure, if any.
    pub(super) fn ending(&self, id: u64) -> Option<Option<Error>> {
        match self.find(id) {
            Some(slot) => self[slot].failure.clone().map(Some),
            None => self.closed.contains(id).then(|| self.closed_failures.get(id)),
        }
    }

    #[inline(always)]
    pub(super) fn has_failed(&self, slot: TeamSlot) -> bool {
        self.failed > 0 && self[slot].failure.is_some()
    }

    /// Records a team's failure, and says whether it is the first.
    pub(super) fn mark_failed(&mut self, slot: TeamSlot, error: &Error) -> bool {
        let is_first = !self.has_failed(slot);
        self[slot].failure.get_or_insert_with(|| error.clone());
        self.failed += usize::from(is_first);
        is_first
    }

    /// Keeps the failure of a team that is not open, in case this rank has yet to make it.
    pub(super) fn mark_failed_early(&mut self, id: u64, error: Error) {
        if !self.closed.contains(id) && self.early_failures.get(id).is_none() {
            self.early_failures.insert(id, error);
        }
    }
}

ucc_base::impl_index!(TeamTable[slot: TeamSlot] -> TeamState = open[slot.0]);
