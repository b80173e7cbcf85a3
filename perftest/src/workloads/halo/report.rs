//! What `halo` prints.

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use ucc::halo::Tiling;

use super::convolution::Shape;
use super::{Halo, Slices};
use crate::output::Machine;
use crate::workloads::{Report, setting};

/// The parts of an iteration. `exchange` is the time that computing did not hide.
#[derive(Clone, Copy, Default, Pod, Zeroable, Serialize)]
#[repr(C)]
pub struct Phases {
    pub pack: f64,
    pub exchange: f64,
    pub unpack: f64,
    #[serde(rename = "compute_interior")]
    pub interior: f64,
    #[serde(rename = "compute_rim")]
    pub rim: f64,
}

impl Phases {
    pub fn add(&mut self, other: &Self, scale: f64) {
        let sums: &mut [f64; 5] = bytemuck::cast_mut(self);
        let terms: [f64; 5] = bytemuck::cast(*other);
        sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term * scale);
    }
}

/// What a rank has measured.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RankOutcome {
    pub milliseconds: Phases,
    pub halo_bytes: usize,
    /// The iterations with a wrong halo, and those that failed each convolution check.
    pub failures: [usize; 3],
}

#[derive(Serialize)]
pub struct Outcome {
    image_size: usize,
    kernel: [usize; 2],
    slice_method: Slices,
    iterations: usize,
    overlap: bool,
    sequential_ms: Option<f64>,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    rank: usize,
    input_shape: [usize; 4],
    output_shape: [usize; 4],
    halo_bytes: usize,
    total_ms: f64,
    phases_ms: Phases,
    recv_passed: bool,
    conv_passed: bool,
    small_conv_passed: bool,
}

impl Outcome {
    pub(super) fn new(
        flags: &Halo,
        shape: &Shape,
        (slice_method, tiling): (Slices, &Tiling),
        ranks: &[RankOutcome],
        sequential_ms: Option<f64>,
    ) -> Self {
        let row = |(rank, outcome): (usize, &RankOutcome)| Row {
            rank,
            input_shape: shape.input(&tiling.tile(rank)),
            output_shape: shape.output(&tiling.tile(rank)),
            halo_bytes: outcome.halo_bytes,
            total_ms: bytemuck::cast::<_, [f64; 5]>(outcome.milliseconds).iter().sum(),
            phases_ms: outcome.milliseconds,
            recv_passed: outcome.failures[0] == 0,
            conv_passed: outcome.failures[1] == 0,
            small_conv_passed: outcome.failures[2] == 0,
        };
        Self {
            image_size: shape.side,
            kernel: shape.window(),
            slice_method,
            iterations: flags.iterations,
            overlap: !flags.no_overlap,
            sequential_ms,
            results: ranks.iter().enumerate().map(row).collect(),
        }
    }
}

impl Report for Outcome {
    fn lines(&self, machine: &Machine) -> Vec<String> {
        let Self { image_size: side, kernel: [height, width], .. } = *self;
        let slices = format!("{:?}", self.slice_method).to_lowercase();
        let mut lines = vec![format!(
            "Convolution of {side} x {side} by {height} x {width} in {slices} slices: {}",
            setting(machine)
        )];
        for Row { rank, input_shape, output_shape, halo_bytes, .. } in &self.results {
            lines.push(format!(
                "Rank: {rank} input {input_shape:?} output {output_shape:?} halo {halo_bytes} bytes"
            ));
        }
        for Row { rank, total_ms, .. } in &self.results {
            lines.push(format!("Rank: {rank} Time taken (ms): {total_ms:.4}"));
        }
        lines.extend(self.sequential_ms.map(|ms| format!("Rank: 0 Time taken Seq (ms): {ms:.4}")));
        let columns = ["pack", "exchange", "unpack", "compute interior", "compute rim"];
        lines.push(format!(
            "{:>9}{}",
            "rank / ms",
            columns.map(|name| format!(" {name:>16}")).concat()
        ));
        for Row { rank, phases_ms, .. } in &self.results {
            let times = bytemuck::cast::<_, [f64; 5]>(*phases_ms).map(|ms| format!(" {ms:>16.4}"));
            lines.push(format!("{rank:>9}{}", times.concat()));
        }
        for row in &self.results {
            let passed = [row.recv_passed, row.conv_passed, row.small_conv_passed];
            for (check, passed) in ["", "CONV : ", "SMALL CONV : "].into_iter().zip(passed) {
                let verdict = if passed { "passed" } else { "failed" };
                lines.push(format!("{check}Validation {verdict} for rank: {}", row.rank));
            }
        }
        lines
    }
}
