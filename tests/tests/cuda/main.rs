//! Conformance on device memory. The ranks run on the stand-in driver, or on the machine's own with
//! `UCC_TEST_REAL_GPU=1`. Tests with `stand_in` in their names need its counters or its machines.

mod backlog;
mod blocking;
mod chunks;
mod collectives;
mod copies;
mod driver;
mod explain;
mod faults;
mod graphs;
mod machines;
mod memory;
mod reductions;
mod rig;
mod streams;
mod sums;
mod training;

use ucc_fake_cuda::FakeCuda;
use ucc_tests::Ranks;

/// The values of the settings that choose between the copy engine and the executor.
const FLOWS: [&str; 2] = ["y", "n"];

trait GpuRanks: Sized {
    /// Runs the ranks on this simulated machine, unless real GPUs are asked for.
    fn on(self, machine: &FakeCuda) -> Self;

    fn flow(self, copy_engine: &str) -> Self;
}

impl GpuRanks for Ranks {
    fn on(self, machine: &FakeCuda) -> Self {
        if std::env::var_os("UCC_TEST_REAL_GPU").is_some_and(|value| value == "1") {
            return self;
        }
        let variables = machine.clone().log().env();

        variables.iter().fold(self, |ranks, (name, value)| ranks.env(name, value.display()))
    }

    fn flow(self, copy_engine: &str) -> Self {
        self.env("UCC_TL_CUDA_ALLTOALL_USE_COPY_ENGINE", copy_engine)
            .env("UCC_TL_CUDA_USE_COPY_ENGINE", copy_engine)
    }
}

/// A job on the default machine.
fn ranks(size: usize) -> Ranks {
    Ranks::new(size).on(&FakeCuda::new())
}
