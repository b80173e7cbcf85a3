//! Compiles plans, and runs them on host memory.
//!
//! A plan becomes a flat `Program`, whose [`Lanes`] run until they must wait. Its first short steps
//! also become an `InlineProgram`, the fast path.
//!
//! The `unsafe` here rests on three facts. The request's maker vouches for the buffers until the
//! task ends, [`CompiledPlan::new`] checks that a plan stays inside them, and failing a team
//! cancels its steps.

mod compiled;
mod fold;
mod inline;
mod job;
mod lanes;
mod pattern;
mod program;

pub(crate) use compiled::{CompiledPlan, PlanCache, PlanKey};
pub(crate) use job::Job;
pub(crate) use lanes::Lanes;
