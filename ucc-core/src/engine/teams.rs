//! The engine's record of each team.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use ucc_plan::Shape;

use super::Engine;
use super::operation::Planned;
use crate::roster::Roster;
use crate::signature::Signature;
use crate::{Error, host};

/// How many of the latest calls a late message or a probe can be compared with.
const HISTORY: usize = 64;
/// How many closed teams are remembered.
const CLOSED_TEAMS: usize = 1024;
/// Call numbers from here up carry a user's tag. Those below count the team's calls.
const TAGGED_CALLS: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TeamSlot(pub(super) usize);

/// All that selection and planning go by.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PlanKey {
    pub shape: Shape,
    pub selection_bytes: usize,
    pub on_device: bool,
}

pub(super) struct TeamState {
    pub id: u64,
    pub roster: Arc<Roster>,
    /// The handle and the requests that keep this record.
    pub users: usize,
    pub failure: Option<Error>,
    next_call: u32,
    /// How many calls have had each tagged number.
    tag_uses: FxHashMap<u32, u32>,
    pub plans: FxHashMap<PlanKey, Rc<Planned>>,
    pub recipes: super::recipes::Recipes,
    pub last_plan: Option<(PlanKey, Rc<Planned>)>,
    history: Box<[Option<(u32, Signature)>; HISTORY]>,
    /// How many teams were made from this one with each list of ranks.
    generations: FxHashMap<u64, u64>,
}

impl TeamState {
    /// The number of a new call.
    #[inline(always)]
    pub fn number_call(&mut self, tag: Option<u16>) -> u32 {
        match tag {
            Some(tag) => self.number_tagged_call(tag),
            None => {
                let number = self.next_call;
                self.next_call = (number + 1) % TAGGED_CALLS;
                number
            }
        }
    }

    #[inline(never)]
    fn number_tagged_call(&mut self, tag: u16) -> u32 {
        let number = TAGGED_CALLS | u32::from(tag);
        let uses = self.tag_uses.entry(number).or_default();
        *uses = uses.wrapping_add(1);
        number
    }

    /// Tells a probe of a tag's latest call from one of an earlier or later call with that tag.
    pub fn uses_of(&self, call: u32) -> u32 {
        self.tag_uses.get(&call).copied().unwrap_or(0)
    }

    /// A tag may come back with another call, so only counted calls are kept.
    #[inline(always)]
    pub fn remember(&mut self, call: u32, signature: Signature) {
        if call < TAGGED_CALLS {
            self.history[call as usize % HISTORY] = Some((call, signature));
        }
    }

    pub fn recall(&self, call: u32) -> Option<Signature> {
        self.history[call as usize % HISTORY].filter(|entry| entry.0 == call).map(|entry| entry.1)
    }
}

impl Engine {
    /// The id of the next team that `recipe` (its ranks and label) describes. Each member counts
    /// the same teams, so they agree without a message, and never reuse an id.
    pub fn derive_team_id(&mut self, parent: Option<TeamSlot>, recipe: u64) -> u64 {
        let (parent_id, generations) = match parent {
            Some(slot) => {
                let team = self.team_mut(slot);
                (team.id, &mut team.generations)
            }
            None => (0, &mut self.generations),
        };
        let generation = generations.entry(recipe).or_default();
        *generation += 1;
        host::digest([parent_id, recipe, *generation])
    }

    pub fn add_team(&mut self, id: u64, roster: Arc<Roster>) -> TeamSlot {
        let failed_early = self.early_failures.iter().position(|(team, _)| *team == id);
        let failure = failed_early.and_then(|index| self.early_failures.remove(index));
        self.failed_teams += usize::from(failure.is_some());
        let team = TeamState {
            id,
            roster,
            users: 1,
            failure: failure.map(|(_, error)| error),
            next_call: 0,
            tag_uses: FxHashMap::default(),
            plans: FxHashMap::default(),
            last_plan: None,
            recipes: Default::default(),
            history: Box::new([None; HISTORY]),
            generations: FxHashMap::default(),
        };
        let slot = self.teams.iter().position(Option::is_none).unwrap_or_else(|| {
            self.teams.push(None);
            self.teams.len() - 1
        });
        self.teams[slot] = Some(team);
        self.teams_by_id.insert(id, TeamSlot(slot));
        TeamSlot(slot)
    }

    #[inline(always)]
    pub(super) fn team(&self, slot: TeamSlot) -> &TeamState {
        self.teams[slot.0].as_ref().expect("a team outlives its users")
    }

    #[inline(always)]
    pub(super) fn team_mut(&mut self, slot: TeamSlot) -> &mut TeamState {
        self.teams[slot.0].as_mut().expect("a team outlives its users")
    }

    pub fn team_failure(&self, slot: TeamSlot) -> Option<Error> {
        self.team(slot).failure.clone()
    }

    #[inline]
    pub fn release_team(&mut self, slot: TeamSlot) {
        let team = self.team_mut(slot);
        team.users -= 1;
        if team.users == 0 {
            self.remove_team(slot);
        }
    }

    #[cold]
    fn remove_team(&mut self, slot: TeamSlot) {
        if let Some(team) = self.teams[slot.0].take() {
            self.teams_by_id.remove(&team.id);
            self.failed_teams -= usize::from(team.failure.is_some());
            team.roster.peers.iter().for_each(|&peer| self.exchange.cancel(team.id, peer));
            if self.closed_teams.len() == CLOSED_TEAMS {
                self.closed_teams.pop_front();
            }
            self.closed_teams.push_back((team.id, team.failure));
        }
    }
}
