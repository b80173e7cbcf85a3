//! Reductions that take all their inputs at once: 16-bit sums and floating-point averages.
//!
//! All but the last input to arrive are staged in scratch. So peers are read in the same staggered
//! order as in a pairwise reduction, whatever the order of the sum.

use smallvec::SmallVec;
use ucc_base::{Fold, Result, Weights};
use ucc_proto::endpoint::Folder;

use super::Job;

impl Job {
    /// Runs a fold whose inputs are all this rank's, unless its step is skipped in this pass.
    ///
    /// # Safety
    /// As the parent module says.
    pub(super) unsafe fn fold_local(&self, fold: u32, pass: usize) -> Result<()> {
        let output = &self.compiled().program.folds[fold as usize].output;
        let Some(output) = self.resolve(output, Some(pass)) else { return Ok(()) };
        // SAFETY: the caller's contract, and no input is read from the null pointer.
        unsafe { self.fold(fold, pass, 0, std::ptr::null(), output.bytes) }
    }
}

impl Folder for Job {
    fn element_bytes(&self) -> usize {
        self.reducer().map_or(1, |reducer| reducer.element_bytes())
    }

    #[inline(never)]
    unsafe fn fold(
        &self,
        fold: u32,
        pass: usize,
        offset: usize,
        from: *const u8,
        bytes: usize,
    ) -> Result<()> {
        let program = &self.compiled().program;
        let step = &program.folds[fold as usize];
        let find = |operand| {
            let whole = self.resolve(operand, Some(pass)).expect("the step runs in this pass");
            whole.data.wrapping_add(offset)
        };
        let mut inputs = SmallVec::<[*const u8; 32]>::new();
        for input in &step.inputs {
            inputs.push(input.as_ref().map_or(from, |operand| find(operand)));
        }
        let (output, weights) = (find(&step.output), Weights::new(&step.weights, program.ranks));
        let reducer = self.reducer().expect("only a reducing collective has folds");
        // SAFETY: the caller's contract, and each operand is as long as the message.
        unsafe { reducer.fold(&Fold { output, inputs: &inputs, bytes, weights }) }
    }
}
