//! Makes a short call that has ended into its team's next call, with no selection and no new slot.

use ucc_plan::{Area, Extent};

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
    /// After `true`, it needs [`renumber`](Self::renumber).
    /// `blocks` is asked only for those of an alltoallv.
    #[inline(always)]
    pub fn renew<'a>(
        &mut self,
        id: OperationId,
        renewal: Renewal,
        blocks: impl FnOnce() -> Option<[Elements<'a>; 2]>,
    ) -> bool {
        let operation = &mut *self.operations[id.0 as usize];
        let team = self.teams[operation.team.0].as_ref().expect("a team outlives its users");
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
            recipe.serves([&side(0), &side(1)], &team.roster, &mut job.blocks)
        } else {
            recipe.admits(renewal.bases)
        };
        if !is_served {
            return false;
        }
        [job.bases[Area::Src as usize], job.bases[Area::Dst as usize]] = renewal.bases;
        true
    }

    /// The first byte that each side of a renewed operation uses, or null. `None` if its
    /// displacements are addresses, which may be of different kinds of memory.
    pub fn first_bytes(&self, id: OperationId) -> Option<[*mut u8; 2]> {
        let (recipe, job) = (self.operation(id).recipe.as_ref()?, &self.operation(id).job);
        let side = |index: usize, blocks: &[Extent]| {
            let whole = [Extent { offset: 0, bytes: recipe.bytes[index] }];
            let (base, blocks) =
                (job.bases[index], if recipe.is_vector() { blocks } else { &whole });
            match blocks.iter().find(|block| block.bytes > 0) {
                Some(block) => (!base.is_null()).then(|| base.wrapping_add(block.offset)),
                None => Some(std::ptr::null_mut()),
            }
        };
        Some([side(0, &job.blocks.src)?, side(1, &job.blocks.dst)?])
    }

    /// Makes a renewed operation its team's next untagged call.
    #[inline(always)]
    pub fn renumber(&mut self, id: OperationId) {
        let operation = &mut *self.operations[id.0 as usize];
        let team = self.teams[operation.team.0].as_mut().expect("a team outlives its users");
        operation.job.call = team.calls.next(None);
        team.calls.remember(operation.job.call, operation.job.signature);
        if self.traces {
            self.trace(id);
        }
    }
}
