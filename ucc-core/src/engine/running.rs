//! The operations that are running, so that nothing has to search all slots for them.

use super::OperationId;
use super::operation::Operation;
use ucc_base::keyed_queue::KeyedQueue;

#[derive(Default)]
pub(super) struct Running {
    /// By team, call and slot.
    ids: KeyedQueue<(u64, u64, u32), OperationId>,
    blocking: usize,
}

impl Running {
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.ids.len()
    }

    /// Whether the caller of one is known to do nothing but wait.
    pub fn has_blocking(&self) -> bool {
        self.blocking > 0
    }

    #[inline(always)]
    pub fn insert(&mut self, id: OperationId, operation: &Operation) {
        self.ids.push((operation.job.team_id, operation.job.call, id.0), id);
        self.blocking += usize::from(operation.is_blocking);
    }

    #[inline(always)]
    pub fn remove(&mut self, id: OperationId, operation: &Operation) {
        let removed = self.ids.pop((operation.job.team_id, operation.job.call, id.0));
        debug_assert_eq!(removed, Some(id));
        self.blocking -= usize::from(operation.is_blocking);
    }

    pub fn iter(&self) -> impl Iterator<Item = OperationId> {
        self.ids.values().copied()
    }

    pub fn of_team(&mut self, team: u64) -> Vec<OperationId> {
        self.ids.range((team, 0, 0)..=(team, u64::MAX, u32::MAX)).map(|id| *id).collect()
    }

    pub fn of_call(&mut self, team: u64, call: u64) -> Option<OperationId> {
        self.ids.range((team, call, 0)..=(team, call, u32::MAX)).next().copied()
    }
}
