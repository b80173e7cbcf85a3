//! Gives a persistent operation what its caller may change between two runs.

use std::sync::Arc;
use std::time::Duration;

use ucc_plan::Area;

use super::{Engine, Notify, OperationId};
use crate::{Call, Error, ErrorKind, Op, Reducer, Result};

impl Engine {
    /// See [`Request::rebind`](crate::Request::rebind). After an error nothing has changed.
    #[inline]
    pub fn rebind(
        &mut self,
        id: OperationId,
        call: Option<&Call>,
        timeout: Option<Duration>,
    ) -> Result<()> {
        if let Some(call) = call {
            let reducer = self.operation(id).job.reducer.as_ref();
            let is_kept = reducer.is_none_or(|reducer| match (reducer.op(), &call.op) {
                (Op::Custom(old), Op::Custom(new)) => Arc::ptr_eq(old, new),
                (old, new) => old.code() == new.code(),
            });
            if !is_kept && call.collective.reduces() {
                self.replace_reduction(id, &call.op)?;
            }
            let bases = &mut self.operation_mut(id).job.bases;
            (bases[Area::Src as usize], bases[Area::Dst as usize]) = (call.src.base, call.dst.base);
        }
        self.operation_mut(id).timeout = timeout.or(self.default_timeout);
        Ok(())
    }

    /// One closure can take another's place, since the signature and the plan stay the same. The
    /// accelerator has its own copy.
    #[cold]
    fn replace_reduction(&mut self, id: OperationId, op: &Op) -> Result<()> {
        let operation = &mut *self.operations[id.0 as usize];
        let reducer = operation.job.reducer.as_mut().expect("the collective reduces");
        if !matches!(
            (reducer.op(), op, operation.was_offloaded),
            (Op::Custom(_), Op::Custom(_), false)
        ) {
            let (old, new) = (reducer.op().name(), op.name());
            let problem = format!(
                "a persistent operation's reduction has been replaced ({old} by {new}): make a new one"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, problem));
        }
        let new = Reducer::new(reducer.datatype(), op)?;
        self.fired.push_back((Notify::DropReducer(std::mem::replace(reducer, new)), Ok(())));
        Ok(())
    }
}
