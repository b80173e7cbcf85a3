//! Gives a task that has ended new buffers: for a persistent request's next run, or as a new call
//! that the C interface's request cache has matched.

use std::sync::Arc;
use std::time::Duration;

use ucc_base::{Error, Op, Reducer, Result};

use super::Engine;
use crate::accelerator::TaskId;
use crate::call::{Buffer, Call, Elements, Memory};
use crate::callback::Notify;

/// What may differ between two calls of one request. Each pair is the source and the destination.
#[derive(Clone, Copy)]
pub struct Bindings {
    /// The first bytes. A side that is not used has null.
    pub bases: [*mut u8; 2],
    /// Where the sides live: the host, or unknown.
    pub memory: [Memory; 2],
}

impl Engine {
    /// See [`Request::rebind`](crate::Request::rebind). After an error nothing has changed.
    #[inline]
    pub fn rebind(
        &mut self,
        id: TaskId,
        call: Option<&Call>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        if let Some(call) = call {
            let reducer = self.tasks[id].job.reducer.as_ref();
            let is_same_op = reducer.is_none_or(|reducer| match (reducer.op(), &call.op) {
                (Op::Custom(old), Op::Custom(new)) => Arc::ptr_eq(old, new),
                (old, new) => old.code() == new.code(),
            });
            if !is_same_op && call.collective.reduces() {
                self.replace_reduction(id, &call.op)?;
            }
            self.tasks[id].job.bases[..2].copy_from_slice(&[call.src.base, call.dst.base]);
        }
        self.tasks[id].timer.timeout = timeout.or(self.default_timeout);
        Ok(())
    }

    /// One closure can take another's place, since the signature and the plan stay the same. The
    /// accelerator has its own copy.
    #[cold]
    fn replace_reduction(&mut self, id: TaskId, op: &Op) -> Result<()> {
        let task = &mut self.tasks[id];
        let reducer = task.job.reducer.as_mut().expect("the collective reduces");
        if !matches!((reducer.op(), op, task.was_offloaded), (Op::Custom(_), Op::Custom(_), false))
        {
            let (old, new) = (reducer.op().name(), op.name());
            let problem = format!(
                "a persistent operation's reduction has been replaced ({old} by {new}): make a new one"
            );
            return Err(Error::invalid(problem));
        }
        let new = Reducer::new(reducer.datatype(), op)?;
        self.callbacks.push(Notify::DropReducer(std::mem::replace(reducer, new)), Ok(()));
        Ok(())
    }

    /// Says whether a task that is not running can be reused, and is short enough to gain by it.
    pub fn prepare_reuse(&mut self, id: TaskId) -> bool {
        self.fast_paths.request_cache.is_on
            && self.tasks[id].cached_call.is_some()
            && self.tasks[id].job.compiled().is_short()
            && self.tasks.mark_cached(id)
    }

    /// Binds a task to a new call's buffers. After `true` it needs [`renumber`](Self::renumber),
    /// and after `false` it may only be released. `blocks` is asked only for an alltoallv.
    #[inline(always)]
    pub fn bind<'a>(
        &mut self,
        id: TaskId,
        Bindings { bases, memory }: Bindings,
        blocks: impl FnOnce() -> Option<[Elements<'a>; 2]>,
    ) -> bool {
        let task = &mut self.tasks[id];
        let (slot, Some(cached), job) = (task.team(), &task.cached_call, &mut task.job) else {
            return false;
        };
        [job.bases[0], job.bases[1]] = bases;
        if !cached.is_vector() {
            return cached.pointers_are_valid(bases);
        }
        let Some(elements) = blocks() else { return false };
        let side = |side: usize| {
            Buffer::new(bases[side], 0, cached.datatype(side), memory[side])
                .with_elements(elements[side])
        };
        cached.matches([&side(0), &side(1)], &self.teams[slot].members, &mut job.blocks)
    }

    /// The first byte that each side of a bound task uses, or null. `None` if its displacements are
    /// addresses, which may be of different kinds of memory.
    pub fn first_bytes(&self, id: TaskId) -> Option<[*mut u8; 2]> {
        let (cached, job) = (self.tasks[id].cached_call.as_ref()?, &self.tasks[id].job);
        let side = |side: usize| match (cached.first_block(job, side), job.bases[side]) {
            (Some(block), base) => (!base.is_null()).then(|| base.wrapping_add(block.offset)),
            (None, _) => Some(std::ptr::null_mut()),
        };
        Some([side(0)?, side(1)?])
    }

    /// Makes a bound task its team's next untagged call.
    #[inline(always)]
    pub fn renumber(&mut self, id: TaskId) {
        let task = &mut self.tasks[id];
        task.series = self.teams[task.team()].calls.add(None, task.job.signature);
        self.fast_paths.request_cache.hits += 1;
        self.trace(id);
    }
}
