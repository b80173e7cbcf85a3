//! Asks a CUDA driver, real or stand-in, what ucc-rs assumes about it. It shares no code with the
//! product, so the two cannot share a mistake. See `docs/gpu-testing.md`.

pub mod contract;
pub mod driver;
pub mod exchange;
pub mod gpu;
pub mod peer;
pub mod probes;
pub mod process;
