//! A compiled plan with one call's buffers.

use std::rc::Rc;
use std::sync::Arc;

use ucc_base::{Op, Reducer};
use ucc_plan::{Area, BlockTable};
use ucc_proto::endpoint::{Envelope, Key};
use ucc_proto::signature::Signature;
use ucc_proto::transport::PeerId;

use super::CompiledPlan;
use super::program::Operand;
use crate::accelerator::{DeviceJob, TaskId};
use crate::call::Transfer;
use crate::members::TeamMembers;

/// What stays the same while a task runs.
#[derive(Clone, Default)]
pub(crate) struct Job {
    compiled: Rc<CompiledPlan>,
    /// The plan of the last group of transfers, whose allocations the next one reuses.
    spare_transfers: Option<Rc<CompiledPlan>>,
    team_id: u64,
    call: u64,
    signature: Signature,
    /// The bases of the source, the destination and the scratch.
    bases: [*mut u8; 3],
    blocks: BlockTable,
    reducer: Option<Reducer>,
}

/// An operand's bytes in the present pass.
pub(super) struct Resolved {
    pub data: *mut u8,
    pub bytes: usize,
    /// Its length before any window was taken.
    pub whole_bytes: usize,
}

impl Job {
    #[inline(always)]
    pub fn compiled(&self) -> &Rc<CompiledPlan> {
        &self.compiled
    }

    #[inline(always)]
    pub fn signature(&self) -> Signature {
        self.signature
    }

    #[inline(always)]
    pub fn reducer(&self) -> Option<&Reducer> {
        self.reducer.as_ref()
    }

    #[inline(always)]
    pub fn blocks(&self) -> &BlockTable {
        &self.blocks
    }

    /// For validation to list a vector call's blocks in.
    #[inline(always)]
    pub fn blocks_mut(&mut self) -> &mut BlockTable {
        &mut self.blocks
    }

    #[inline(always)]
    pub fn set_team(&mut self, id: u64) {
        self.team_id = id;
    }

    #[inline(always)]
    pub fn set_run(&mut self, number: u64) {
        self.call = number;
    }

    /// Sets the bases of the source and the destination.
    #[inline(always)]
    pub fn bind(&mut self, bases: [*mut u8; 2]) {
        [self.bases[Area::Src as usize], self.bases[Area::Dst as usize]] = bases;
    }

    #[inline(always)]
    pub fn set_scratch(&mut self, base: *mut u8) {
        self.bases[Area::Scratch as usize] = base;
    }

    /// Makes it a collective.
    #[inline(always)]
    pub fn load(
        &mut self,
        plan: &Rc<CompiledPlan>,
        signature: Signature,
        reducer: Option<Reducer>,
    ) {
        if !Rc::ptr_eq(&self.compiled, plan) {
            let previous = std::mem::replace(&mut self.compiled, Rc::clone(plan));
            if previous.signature == Signature::TRANSFER {
                self.spare_transfers = Some(previous);
            }
        }
        (self.signature, self.reducer) = (signature, reducer);
    }

    pub fn replace_reducer(&mut self, reducer: Reducer) -> Option<Reducer> {
        self.reducer.replace(reducer)
    }

    pub fn take_custom_reducer(&mut self) -> Option<Reducer> {
        self.reducer.take_if(|it| matches!(it.op(), Op::Custom(_)))
    }

    /// The copy that an accelerator runs.
    pub fn for_device(&self, task: TaskId, members: &Arc<TeamMembers>) -> DeviceJob {
        DeviceJob {
            task,
            plan: self.compiled.share(members),
            members: Arc::clone(members),
            envelope: self.call_envelope(),
            bases: self.bases.map(|base| base as usize),
            blocks: self.blocks.clone(),
            reducer: self.reducer.clone(),
        }
    }

    /// Makes it a group of sends and receives.
    pub fn set_transfers(&mut self, transfers: &[Transfer], members: &TeamMembers) {
        if let Some(spare) = self.spare_transfers.take() {
            self.compiled = spare;
        }
        CompiledPlan::set_transfers(&mut self.compiled, transfers, members);
        (self.signature, self.bases) = (Signature::TRANSFER, Default::default());
    }

    /// Lets the one receive that has just been set take a shorter message, and one from any of
    /// `senders` if they are given.
    pub fn open_receive(&mut self, senders: Option<&[PeerId]>) {
        let compiled = Rc::get_mut(&mut self.compiled).expect("a job's transfers are its own");
        compiled.program.open_receive(senders);
    }

    /// The envelope of the call as a whole.
    #[inline(always)]
    pub fn call_envelope(&self) -> Envelope {
        let key = Key { team: self.team_id, call: self.call, tag: 0 };
        Envelope { key, signature: self.signature }
    }

    /// The envelope of a message that carries `operand`.
    #[inline(always)]
    pub(super) fn envelope(&self, tag: u32, operand: &Resolved) -> Envelope {
        let Envelope { key, signature } = self.call_envelope();
        Envelope { key: Key { tag, ..key }, signature: signature.for_message(operand.whole_bytes) }
    }

    /// Finds an operand. `None` means that its step is skipped in this pass, or that it moves and
    /// no pass is given.
    #[inline(always)]
    pub(super) fn resolve(&self, operand: &Operand, pass: Option<usize>) -> Option<Resolved> {
        let (area, offset, bytes, whole_bytes) = match *operand {
            Operand::Fixed { area, offset, bytes } => (area, offset, bytes, bytes),
            Operand::Block { area, index } => {
                let block = self.blocks.block(area, index);
                (area, block.offset, block.bytes, block.bytes)
            }
            Operand::Moving(index) => self.resolve_moving(index, pass?)?,
        };
        Some(Resolved { data: self.bases[area as usize].wrapping_add(offset), bytes, whole_bytes })
    }

    #[inline(never)]
    fn resolve_moving(&self, index: usize, pass: usize) -> Option<(Area, usize, usize, usize)> {
        let (span, repeat) = &self.compiled.program.moving[index];
        let extent = span.extent(&self.blocks, *repeat, pass)?;
        Some((span.area, extent.offset, extent.bytes, span.whole_bytes(&self.blocks)))
    }
}
