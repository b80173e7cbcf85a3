//! Makes a short call that has ended into its team's next call, with no selection and no new slot.

use ucc_plan::Area;

use super::{Engine, OperationId};
use crate::call::{Buffer, Elements, Memory};

/// The most scratch that a slot may hold while it waits to be renewed.
const KEPT_SCRATCH_BYTES: usize = 64 << 10;

/// What may differ between two calls of one request. Each pair is the source and the destination.
#[derive(Clone, Copy)]
pub struct Renewal {
    /// The first bytes. A side that is not used has null.
    pub bases: [*mut u8; 2],
    /// Where the sides live.
    pub memory: [Memory; 2],
}

impl Engine {
    /// Says whether an operation that is not running can be renewed, and is short enough to gain.
    pub fn prepare_renewal(&mut self, id: OperationId) -> bool {
        let operation = self.operation(id);
        let is_small = operation.job.planned.plan.scratch_bytes <= KEPT_SCRATCH_BYTES;
        if !(operation.recipe.is_some() && operation.may_sprint && is_small) {
            return false;
        }
        if operation.scratch_bytes() > KEPT_SCRATCH_BYTES {
            let indices = [id, self.next_free()].map(|id| id.0 as usize);
            let [own, free] = self.operations.get_disjoint_mut(indices).expect("one is free");
            own.pass_scratch_to(free);
            own.lend_scratch().expect("a little memory is left");
        }
        self.operation_mut(id).is_kept = true;
        true
    }

    /// `false` means that the call needs an operation of its own, and that this one is spoilt.
    /// `blocks` is asked only for those of an alltoallv.
    #[inline(always)]
    pub fn renew<'a>(
        &mut self,
        id: OperationId,
        renewal: Renewal,
        blocks: impl FnOnce() -> Option<[Elements<'a>; 2]>,
    ) -> bool {
        let operation = &mut *self.operations[id.0 as usize];
        let team = self.teams[operation.team.0].as_mut().expect("a team outlives its users");
        let (Some(recipe), job) = (&operation.recipe, &mut operation.job) else { return false };
        let is_served = if recipe.is_vector() || renewal.memory != [Memory::Host; 2] {
            let counts = Some(recipe.arguments.counts.map(Elements::Count));
            let Some(elements) = (if recipe.is_vector() { blocks() } else { counts }) else {
                return false;
            };
            let side = |index: usize| Buffer {
                base: renewal.bases[index],
                datatype: recipe.datatypes[index],
                memory: renewal.memory[index],
                elements: elements[index],
            };
            recipe.serves([&side(0), &side(1)], &team.roster, &self.devices, &mut job.blocks)
        } else {
            recipe.admits(renewal.bases)
        };
        if !is_served {
            return false;
        }
        [job.bases[Area::Src as usize], job.bases[Area::Dst as usize]] = renewal.bases;
        job.call = team.calls.next(None);
        team.calls.remember(job.call, job.signature);
        if self.traces {
            self.trace(id);
        }
        true
    }
}
