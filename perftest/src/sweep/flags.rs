//! The flags of the sweep, and which of them go together.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use ucc::internals::Reducer;
use ucc::{Collective, Datatype, Op};

use crate::check::Input;
use crate::cli;
use crate::contender::{Flows, Posting};
use crate::error::{Result, refuse};
use crate::generate::Generator;
use crate::launch::LaunchFlags;
use crate::layout::{Case, Operation, Pattern};
use crate::rank::MemoryKind;
use crate::rivals::RivalFlags;
use crate::timing::{IterationMode, Schedule};

/// The count at which UCC starts and ends unless told otherwise.
const DEFAULT_COUNT: usize = 128;
/// The most buffers of a local operation.
const MOST_INPUTS: usize = 1024;

/// Times one operation over a range of sizes.
#[derive(Args, Debug)]
#[command(about = None, long_about = None)]
#[command(mut_arg("np", crate::launch::np_default("2, or one per GPU; 1 for a local operation")))]
pub struct Sweep {
    #[arg(short = 'c', value_name = "NAME", default_value = "allreduce")]
    #[arg(value_parser = Operation::parse)]
    #[arg(help = Vec::from_iter(Operation::all().map(Operation::name)).join(", "))]
    pub operation: Operation,

    /// The first count of elements, per peer for alltoall [default: 128, or -e if that is less]
    #[arg(short = 'b', value_name = "COUNT", value_parser = cli::elements::<0>)]
    min_count: Option<cli::Elements>,

    /// The last count [default: 128, or -b if that is more]
    #[arg(short = 'e', value_name = "COUNT", value_parser = cli::elements::<0>)]
    max_count: Option<cli::Elements>,

    /// As -b, in bytes, and so also per peer for alltoall
    #[arg(long, alias = "minbytes", value_name = "BYTES", value_parser = cli::count)]
    #[arg(conflicts_with_all = ["min_count", "generator"])]
    min_bytes: Option<usize>,

    /// As -e, in bytes
    #[arg(long, alias = "maxbytes", value_name = "BYTES", value_parser = cli::count)]
    #[arg(conflicts_with_all = ["max_count", "generator"])]
    max_bytes: Option<usize>,

    /// The factor from one count to the next
    #[arg(short = 'f', value_name = "N", default_value = "2", value_parser = cli::at_least::<2>)]
    pub factor: usize,

    /// The kind of memory
    #[arg(short = 'm', value_name = "MEMORY", default_value = "host", ignore_case = true)]
    memory: MemoryKind,

    /// The datatype, such as int8, half, bfloat16, float or float64_complex
    #[arg(short = 'd', value_name = "TYPE", default_value = "float32")]
    #[arg(value_parser = cli::datatype)]
    datatype: Datatype,

    /// The reduction: sum, prod, min, max, avg, land, lor, lxor, band, bor or bxor
    #[arg(short = 'o', value_name = "OP", default_value = "sum", value_parser = cli::op)]
    op: Op,

    /// Timed calls at each size [default: 1000, and 200 from 64k elements]
    #[arg(short = 'n', value_name = "N", value_parser = cli::at_least::<1>)]
    iterations: Option<usize>,

    /// Calls before the timing [default: 100, and 20 from 64k elements]
    #[arg(short = 'w', value_name = "N", value_parser = cli::count)]
    warmup: Option<usize>,

    /// Call in place
    #[arg(short = 'i')]
    in_place: bool,

    #[command(flatten)]
    pub posting: Posting,

    /// The root
    #[arg(short = 'r', value_name = "RANK", default_value = "0")]
    root: usize,

    /// Move the root by N ranks after each call
    #[arg(short = 'S', value_name = "N", default_value = "0")]
    root_shift: usize,

    /// The buffers of a local operation, or the messages that send_bandwidth has in flight
    /// [default: 1 to copy, 2 to reduce, 16 to send]
    #[arg(short = 'N', value_name = "N", value_parser = cli::at_least::<1>)]
    inputs: Option<usize>,

    /// UCC's memory mapping. All run alike, since the library takes any memory without a handle
    #[arg(short = 'M', value_name = "KIND", default_value = "none", ignore_case = true)]
    #[arg(value_parser = ["none", "local", "global"])]
    _mapping: String,

    /// Also print the bus bandwidth
    #[arg(short = 'F')]
    pub full: bool,

    /// What lies between two calls
    #[arg(long, value_name = "MODE", default_value = "isolated")]
    pub iteration_mode: IterationMode,

    /// Write new input before each call, and check each result [default: neither]
    #[arg(long, value_name = "KIND")]
    pub input: Option<Input>,

    /// Take sizes from exp:min=N[@max=M], file:name=PATH[@nrep=N] or
    /// matrix:[kind=K][@nrep=N][@token_size=KB][@num_tokens=N][@tgt_group_size=N]
    #[arg(long = "gen", value_name = "GENERATOR", value_parser = Generator::parse)]
    generator: Option<Generator>,

    /// The seed of --gen matrix
    #[arg(long, value_name = "N", default_value = "0")]
    pub seed: u64,

    /// Who allocates the buffers
    #[arg(long, value_name = "KIND", default_value = "malloc")]
    pub buffers: BufferKind,

    /// How to print the results
    #[arg(long, default_value = "table")]
    pub format: Format,

    /// Draw time and bandwidth against size
    #[arg(long, value_name = "FILE.svg", value_parser = crate::plot::path)]
    pub plot: Option<PathBuf>,

    /// The GPU flows to time [default: as the settings say]
    #[arg(long, help_heading = "Comparisons")]
    pub flows: Option<Flows>,

    /// Also time a plain device copy, and for alltoall(v) UCC's scheme
    #[arg(long, help_heading = "Comparisons")]
    pub baselines: bool,

    /// Also time calls whose source is a new allocation, which the peers must map
    #[arg(long, help_heading = "Comparisons", conflicts_with_all = ["in_place", "persistent", "graph"])]
    pub cold: bool,

    #[command(flatten)]
    pub rivals: RivalFlags,

    #[command(flatten)]
    pub launch: LaunchFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum BufferKind {
    /// The heap, or cuMemAlloc
    Malloc,
    /// The library, in memory that the node's ranks map
    Shared,
    /// cuMemAllocAsync
    Pool,
    /// cuMemCreate and cuMemMap, as for PyTorch's expandable_segments
    Virtual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// UCC's table
    Table,
    /// With both bandwidths, percentiles, the route and the check
    Full,
    Json,
    Csv,
}

impl Sweep {
    /// Refuses flags that cannot go together, however many ranks there are.
    pub(super) fn validate(&self) -> Result {
        let (name, collective) = (self.operation.name(), self.operation.collective());
        let is_uneven = !matches!(self.generator()?, Generator::Exponential { .. });
        if is_uneven && collective != Some(Collective::Alltoallv) {
            refuse!("--gen file and --gen matrix need -c alltoallv, not {name}");
        }
        if self.operation.reduces() {
            Reducer::new(self.datatype, &self.op)?;
        }
        let fewest = if self.operation.reduces() { 2 } else { 1 };
        if collective.is_none() && !(fewest..=MOST_INPUTS).contains(&self.inputs()) {
            refuse!("-N must be from {fewest} to {MOST_INPUTS} for {name}");
        }
        let (flows, on_stream) = (self.flows.is_some(), self.posting.stream_ordered);
        for (flag, is_given) in [
            ("--flows", flows),
            ("--baselines", self.baselines),
            ("--cold", self.cold),
            ("--graph", self.posting.graph),
            ("--legacy-stream", self.posting.legacy_stream),
            ("-T", on_stream),
        ] {
            if is_given && !self.memory.is_device() {
                refuse!("{flag} needs -m cuda or -m cuda-mng");
            }
        }
        for (flag, is_given) in [("--baselines", self.baselines), ("--plot", self.plot.is_some())] {
            if is_given && !self.operation.moves_data() {
                refuse!("{flag} needs an operation that moves data, which {name} does not");
            }
        }
        if self.buffers == BufferKind::Shared && self.memory.is_device() {
            refuse!("--buffers shared needs -m host");
        }
        let is_gpus = matches!(self.buffers, BufferKind::Pool | BufferKind::Virtual);
        if is_gpus && self.memory != MemoryKind::Cuda {
            refuse!("--buffers pool and --buffers virtual need -m cuda");
        }
        let has_source = collective.is_some() && self.operation.has_in_place();
        if self.cold && !(has_source && self.iteration_mode == IterationMode::Isolated) {
            refuse!("--cold needs isolated calls of a collective that has a source");
        }
        if self.input.is_some() && self.memory.is_device() {
            refuse!("--input needs -m host");
        }
        if self.rivals.any() && on_stream {
            refuse!("-T cannot go with --vs or --libucc, whose calls are not posted on a stream");
        }
        if self.rivals.libucc.is_some() && flows {
            refuse!("--flows chooses for the built-in library, which --libucc replaces");
        }
        Ok(())
    }

    pub(super) fn memory(&self) -> MemoryKind {
        match self.buffers {
            BufferKind::Malloc => self.memory,
            BufferKind::Shared => MemoryKind::Shared,
            BufferKind::Pool => MemoryKind::Pool,
            BufferKind::Virtual => MemoryKind::Virtual,
        }
    }

    pub(super) fn generator(&self) -> Result<Generator> {
        let width = self.datatype.bytes();
        let first = self.min_bytes.map(|bytes| bytes.div_ceil(width));
        let last = self.max_bytes.map(|bytes| bytes / width);
        match (self.min_bytes, self.max_bytes) {
            (_, Some(1..)) if last == Some(0) => {
                refuse!("--max-bytes is less than one {}", self.datatype)
            }
            (Some(min), Some(max)) if first > last => {
                refuse!("no whole number of {} has from {min} to {max} bytes", self.datatype)
            }
            _ => {}
        }
        let [min, max] = self.ends().counts();
        let [min, max] = cli::count_range([min.or(first), max.or(last)], [DEFAULT_COUNT; 2])?;
        Ok(self.generator.clone().unwrap_or(Generator::Exponential { min, max }))
    }

    pub(super) fn ends(&self) -> cli::Ends<'_> {
        cli::Ends([&self.min_count, &self.max_count])
    }

    fn inputs(&self) -> usize {
        match self.operation {
            Operation::Transfers(Pattern::Window) => self.inputs.unwrap_or(16),
            Operation::Collective(_) | Operation::Transfers(_) => 1,
            Operation::Memcpy => self.inputs.unwrap_or(1),
            Operation::ReduceDt | Operation::ReduceDtStrided => self.inputs.unwrap_or(2),
        }
    }

    pub(super) fn case(&self, ranks: usize) -> Result<Case> {
        let in_pairs = matches!(self.operation, Operation::Transfers(it) if it != Pattern::Ring);
        if in_pairs && ranks % 2 == 1 {
            refuse!("{} runs between pairs of ranks, and there are {ranks}", self.operation.name());
        }
        let mut roots = vec![0];
        if self.operation.collective().is_some_and(Collective::has_root) {
            if self.root >= ranks {
                refuse!("-r is {}, but the ranks are 0 to {}", self.root, ranks - 1);
            }
            let next = |root: &usize| (root + self.root_shift % ranks) % ranks;
            let next = |root: &usize| Some(next(root)).filter(|&next| next != self.root);
            roots = std::iter::successors(Some(self.root), next).collect();
        }
        Ok(Case {
            operation: self.operation,
            datatype: self.datatype,
            op: self.op.clone(),
            in_place: self.in_place && self.operation.has_in_place(),
            roots,
            inputs: self.inputs(),
            bcast_from_source: false,
        })
    }

    pub(super) fn schedule(&self, is_large: bool) -> Schedule {
        let (warmup, iterations) = if is_large { (20, 200) } else { (100, 1000) };
        Schedule {
            warmup: self.warmup.unwrap_or(warmup),
            iterations: self.iterations.unwrap_or(iterations),
            mode: self.iteration_mode,
            input: self.input,
        }
    }
}
