//! The engine's record of each team.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use ucc_plan::Shape;

use super::Engine;
use super::numbering::Numbering;
use super::operation::Planned;
use crate::roster::Roster;
use crate::{Error, host};

/// How many closed teams are remembered.
const CLOSED_TEAMS: usize = 1024;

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
    pub calls: Numbering,
    pub plans: FxHashMap<PlanKey, Rc<Planned>>,
    pub recipes: super::recipes::Recipes,
    pub last_plan: Option<(PlanKey, Rc<Planned>)>,
    /// How many teams were made from this one with each list of ranks.
    generations: FxHashMap<u64, u64>,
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
            calls: Numbering::default(),
            plans: FxHashMap::default(),
            last_plan: None,
            recipes: Default::default(),
            generations: FxHashMap::default(),
        };
        let slot = self.free_teams.pop().unwrap_or_else(|| {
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
            self.free_teams.push(slot.0);
            self.teams_by_id.remove(&team.id);
            self.failed_teams -= usize::from(team.failure.is_some());
            team.roster.peers.iter().for_each(|&peer| self.endpoint.drop_unexpected(team.id, peer));
            if self.closed_teams.len() == CLOSED_TEAMS {
                self.closed_teams.pop_front();
            }
            self.closed_teams.push_back((team.id, team.failure));
        }
    }
}
