//! The driver. Entry points follow `cuda.h` of CUDA 13.0; where it leaves a choice, they take the
//! one that is hardest on the caller.

mod abi;
mod alloc;
mod calls;
mod capture;
mod context;
mod copy;
mod device;
mod error;
mod event;
mod graph;
mod ipc;
mod kernel;
mod memop;
mod physical;
mod pointer;
mod pool;
mod queue;
mod settings;
mod space;
mod stream;
mod vmm;

pub(crate) use calls::LEAKABLE;
