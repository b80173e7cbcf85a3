//! The protocol's simulation, with its decisions taken from the input.

#![no_main]

#[path = "../../ucc-proto/tests/sim/simulation/mod.rs"]
mod simulation;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    simulation::run(simulation::Dice::new(0, bytes));
});
