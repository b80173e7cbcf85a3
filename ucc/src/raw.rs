//! The raw tier: calls on pointers, as UCC has them.
//!
//! It serves foreign tensors and streams, and graph capture. [`Team::raw`](crate::Team::raw) leads
//! here from the safe tiers, and `From` leads back.
//!
//! ```
//! use ucc::raw::{Buffer, Call};
//! use ucc::{Collective, Datatype, Memory};
//!
//! ucc::run_threads(2, |context| {
//!     let mut values = [1.5_f32; 4];
//!     let dst = Buffer::new(values.as_mut_ptr().cast(), 4, Datatype::Float32, Memory::Host);
//!     let mut call = Call::new(Collective::Allreduce, Buffer::NONE, dst);
//!     call.in_place = true;
//!     // SAFETY: `values` is what the call describes, and outlives it.
//!     unsafe { context.world().raw().run(&call) }?;
//!     assert_eq!(values, [3.0; 4]);
//!     Ok(())
//! })?;
//! # Ok::<(), ucc::Error>(())
//! ```

pub use ucc_core::accelerator::RawStream;
pub use ucc_core::{
    Buffer, Call, Context, Counts, CustomOp, Direction, Elements, MAX_REQUESTS, MAX_TEAM_SIZE,
    Request, Team, Transfer,
};
