//! Gives a task that has ended new buffers: for a persistent request's next run, or as a new call
//! that the C interface's request cache has matched.

use std::sync::Arc;

use ucc_base::{Error, Op, Reducer, Result};

use super::Task;
use crate::call::{Buffer, Call, Elements, Memory};
use crate::callback::{Notify, PendingCallbacks};
use crate::engine::teams::TeamTable;

/// The most scratch that a task may hold while its request lies in a cache.
const CACHED_SCRATCH_BYTES: usize = 64 << 10;

/// What may differ between two calls of one request. Each pair is the source and the destination.
#[derive(Clone, Copy)]
pub struct Bindings {
    /// The first bytes. A side that is not used has null.
    pub bases: [*mut u8; 2],
    /// Where the sides live: the host, or unknown.
    pub memory: [Memory; 2],
}

impl Task {
    /// Takes the pointers and the custom reduction of `call`. After an error nothing has changed.
    #[inline]
    pub fn rebind(&mut self, call: &Call, callbacks: &mut PendingCallbacks) -> Result<()> {
        let is_same_op = self.job.reducer().is_none_or(|reducer| match (reducer.op(), &call.op) {
            (Op::Custom(old), Op::Custom(new)) => Arc::ptr_eq(old, new),
            (old, new) => old.code() == new.code(),
        });
        if !is_same_op && call.collective.reduces() {
            callbacks.push(Notify::DropReducer(self.replace_reduction(&call.op)?), Ok(()));
        }
        self.job.bind([call.src.base, call.dst.base]);
        Ok(())
    }

    /// One closure can take another's place, since the signature and the plan stay the same. The
    /// accelerator has its own copy.
    #[cold]
    fn replace_reduction(&mut self, op: &Op) -> Result<Reducer> {
        let reducer = self.job.reducer().expect("the collective reduces");
        if !matches!((reducer.op(), op, self.was_offloaded), (Op::Custom(_), Op::Custom(_), false))
        {
            let (old, new) = (reducer.op().name(), op.name());
            let problem = format!(
                "a persistent operation's reduction has been replaced ({old} by {new}): make a new one"
            );
            return Err(Error::invalid(problem));
        }
        let new = Reducer::new(reducer.datatype(), op)?;
        Ok(self.job.replace_reducer(new).expect("it had one"))
    }

    /// Lets it lie in a request cache, if it is short enough to gain by that and needs little
    /// scratch. A large scratch that it happens to have moves to the slot `free`.
    pub fn mark_cached(&mut self, free: &mut Self) -> bool {
        let compiled = self.job.compiled();
        self.is_cached = self.cached_call.is_some()
            && compiled.is_short()
            && compiled.scratch_bytes() <= CACHED_SCRATCH_BYTES;
        if self.is_cached && self.scratch_bytes() > CACHED_SCRATCH_BYTES {
            (free.scratch, free.cached_call) = (std::mem::take(&mut self.scratch), None);
            self.provide_scratch().expect("a little memory is left");
        }
        self.is_cached
    }

    /// Binds it to a new call's buffers. After `true` it needs [`renumber`](Self::renumber), and
    /// after `false` it may only be released. `blocks` is asked only for an alltoallv.
    #[inline(always)]
    pub fn bind<'a>(
        &mut self,
        Bindings { bases, memory }: Bindings,
        blocks: impl FnOnce() -> Option<[Elements<'a>; 2]>,
        teams: &TeamTable,
    ) -> bool {
        let Some(cached) = &self.cached_call else { return false };
        self.job.bind(bases);
        if !cached.is_vector() {
            return cached.pointers_are_valid(bases);
        }
        let Some(elements) = blocks() else { return false };
        let side = |side: usize| {
            Buffer::new(bases[side], 0, cached.datatype(side), memory[side])
                .with_elements(elements[side])
        };
        cached.matches([&side(0), &side(1)], teams[self.team].members(), self.job.blocks_mut())
    }

    /// The first byte that each side uses once it is bound to `bases`, or null. `None` if its
    /// displacements are addresses, which may be of different kinds of memory.
    pub fn first_bytes(&self, bases: [*mut u8; 2]) -> Option<[*mut u8; 2]> {
        let cached = self.cached_call.as_ref()?;
        let side = |side: usize| match (cached.first_block(&self.job, side), bases[side]) {
            (Some(block), base) => (!base.is_null()).then(|| base.wrapping_add(block.offset)),
            (None, _) => Some(std::ptr::null_mut()),
        };
        Some([side(0)?, side(1)?])
    }

    /// Makes it its team's next untagged call.
    #[inline(always)]
    pub fn renumber(&mut self, teams: &mut TeamTable) {
        self.series = teams[self.team].calls().add(None, self.job.signature());
    }
}
