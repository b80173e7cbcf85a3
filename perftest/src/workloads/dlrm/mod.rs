//! The DLRM recommendation model's iteration: tables spread over the ranks, and MLPs on each.

mod batch;
mod embedding;
mod expected;
mod iteration;
mod model;
mod report;
mod tensors;

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};

use self::batch::Inputs;
use self::iteration::Trainer;
use self::model::Model;
use self::report::Outcome;
use super::trace::basic;
use super::{Common, Stopwatch, collect, iterations};
use crate::error::{Error, Result};
use crate::output;
use crate::rank::{MemoryKind, Rank};

#[derive(Args)]
pub struct Dlrm {
    /// Timed iterations
    #[arg(long, default_value_t = 10, value_parser = iterations::<1>)]
    num_batches: usize,

    /// Iterations before those
    #[arg(long, default_value_t = 5, value_parser = iterations::<0>)]
    warmup_batches: usize,

    /// Put a barrier before each exchange, so that its time holds no waiting for late ranks
    #[arg(long)]
    perf_debug: bool,

    /// Write a trace for `replay` to DIR/dlrm_np<RANKS>/<RANK>.json [default: .]
    #[arg(long, value_name = "DIR", num_args = 0..=1, default_missing_value = ".")]
    print_comms: Option<PathBuf>,

    /// The same as -m host or -m cuda
    #[arg(long)]
    device: Option<Device>,

    /// The model
    #[arg(long, default_value = "dlrm", value_parser = ["dlrm"])]
    model: String,

    /// Where rank 0 runs, in a launcher's job on several machines. It sets UCC_MASTER_ADDR
    #[arg(long, value_name = "HOST")]
    master_ip: Option<String>,

    /// The port that such a job meets at. It sets UCC_MASTER_PORT
    #[arg(long, value_name = "PORT")]
    master_port: Option<u16>,

    /// PARAM's flags for its libraries, logging and targets, which change nothing here
    #[arg(long = "backend", aliases = ["nw-stack", "log", "num-workers", "round-targets", "init-method", "data-size", "numpy-rand-seed"], hide = true)]
    without_effect: Vec<String>,

    #[command(flatten)]
    architecture: model::Architecture,

    #[command(flatten)]
    data: batch::DataFlags,

    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    Cpu,
    Cuda,
}

impl Dlrm {
    pub fn run(&self) -> Result<u8> {
        let port = self.master_port.map(|port| port.to_string());
        for (name, value) in [("UCC_MASTER_ADDR", &self.master_ip), ("UCC_MASTER_PORT", &port)] {
            if let Some(value) = value {
                // SAFETY: the program has started no thread yet.
                unsafe { std::env::set_var(name, value) };
            }
        }
        let memory = self.common.memory(self.device.map(|device| match device {
            Device::Cpu => ("--device cpu", MemoryKind::Host),
            Device::Cuda => ("--device cuda", MemoryKind::Cuda),
        }))?;
        let model = self.architecture.model()?;
        let inputs = self.data.inputs(&model.tables)?;
        self.common.launch.run(None, memory, &|rank| self.run_rank(rank, &model, &inputs))
    }

    fn run_rank(&self, rank: &Rank, model: &Model, inputs: &Inputs) -> Result {
        let mut trainer = Trainer::new(self, model, inputs, rank)?;
        let folder =
            self.print_comms.as_ref().map(|dir| dir.join(format!("dlrm_np{}", rank.size())));
        let file = folder.as_deref().map(|folder| trace_file(folder, rank)).transpose()?;

        let rounds = self.warmup_batches + self.num_batches;
        let bar = output::progress_bar(rank, rounds).with_message("dlrm");
        let (mut samples, mut trace) = (Vec::new(), Vec::new());
        for iteration in 0..rounds {
            let sample = trainer.iterate(iteration as u64)?;
            samples.extend((iteration >= self.warmup_batches).then_some(sample));
            if file.is_some() {
                trainer.record(&mut trace);
            }
            bar.inc(1);
        }
        bar.finish_and_clear();

        if let Some(file) = file {
            let written = basic::write(&trace).and_then(|text| Ok(std::fs::write(&file, text)?));
            written.map_err(|e| Error::Failed(format!("cannot write {}: {e}", file.display())))?;
        }
        let samples = collect(rank, &samples)?;
        let outcome = rank.is_first().then(|| {
            let (tables, batch) = (model.tables.len(), inputs.mini_batch_size);
            let mut outcome = Outcome::new(&samples, self.num_batches, tables, batch);
            outcome.trace_folder = folder.map(|folder| folder.display().to_string());
            outcome
        });
        self.common.print(rank, "dlrm", outcome.as_ref())
    }
}

/// Makes the folder, and names the rank's file in it as PARAM's replay expects.
fn trace_file(folder: &Path, rank: &Rank) -> Result<PathBuf> {
    std::fs::create_dir_all(folder)
        .map_err(|error| Error::Refused(format!("cannot make {}: {error}", folder.display())))?;
    let file = folder.join(format!("{}.json", rank.index()));
    output::ensure_writable(&file).map(|()| file)
}
