//! `ucc_perftest overlap`: what a collective and a kernel that fills the GPU cost each other.

mod load;

use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;
use ucc::bootstrap::Job;
use ucc::{Allreduce, Collective, Datatype, Op};

use self::load::Load;
use crate::check::Buffers;
use crate::contender::{Entrant, Flows, Library, Posting};
use crate::error::{Result, refuse};
use crate::launch::LaunchFlags;
use crate::layout::{Calls, Case, Layout, Operation, Size};
use crate::output::{self, Format, Machine, cells};
use crate::rank::{MemoryKind, Rank, RankKind};
use crate::stats::Percentiles;
use crate::timing::{self, Schedule};
use crate::{cli, generate};

/// How often the kernel runs, alone and beside the collective.
const TRIALS: usize = 3;
/// The kernel's blocks last about as long as those of a large matrix product.
const BLOCK_TIME: Duration = Duration::from_micros(100);

/// Times a collective and a kernel that fills the GPU, apart and together.
#[derive(Args, Debug)]
pub struct Overlap {
    /// The collective
    #[arg(short = 'c', value_name = "NAME", default_value = "alltoall")]
    #[arg(value_parser = cli::collective)]
    collective: Collective,

    /// The first count of elements, per peer for alltoall [default: 4k, or -e if that is less]
    #[arg(short = 'b', value_name = "COUNT", value_parser = cli::elements::<1>)]
    min_count: Option<cli::Elements>,

    /// The last count [default: 4M, or -b if that is more]
    #[arg(short = 'e', value_name = "COUNT", value_parser = cli::elements::<1>)]
    max_count: Option<cli::Elements>,

    /// The factor from one count to the next
    #[arg(short = 'f', value_name = "N", default_value = "32", value_parser = cli::at_least::<2>)]
    factor: usize,

    /// The datatype
    #[arg(short = 'd', value_name = "TYPE", default_value = "float32")]
    #[arg(value_parser = cli::datatype)]
    datatype: Datatype,

    /// Timed calls of the collective alone
    #[arg(short = 'n', value_name = "N", default_value = "20", value_parser = cli::at_least::<1>)]
    iterations: usize,

    #[command(flatten)]
    posting: Posting,

    /// The flows to measure
    #[arg(long, default_value = "both")]
    flows: Flows,

    /// How long the kernel runs alone, in milliseconds
    #[arg(long, value_name = "MS", default_value = "50")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1000))]
    kernel_ms: u64,

    /// How to print the results
    #[arg(long, default_value = "table")]
    format: Format,

    #[command(flatten)]
    launch: LaunchFlags,

    /// Make the ranks processes. Here they are threads, since processes take turns on a GPU
    #[arg(long, conflicts_with = "threads")]
    processes: bool,
}

/// A median time without the other's work, and with it.
#[derive(Serialize)]
struct Slowdown {
    alone_us: f64,
    together_us: f64,
    slowdown: f64,
}

impl Slowdown {
    fn new(alone_us: f64, together_us: f64) -> Self {
        Self { alone_us, together_us, slowdown: together_us / alone_us }
    }
}

/// One flow at one size.
#[derive(Serialize)]
struct Row {
    count: usize,
    flow: String,
    collective: Slowdown,
    kernel: Slowdown,
    /// Unknown where processes share a GPU.
    needs_sms: Option<bool>,
}

#[derive(Serialize)]
struct Report {
    collective: &'static str,
    datatype: &'static str,
    #[serde(flatten)]
    posting: Posting,
    results: Vec<Row>,
}

impl Overlap {
    /// Measures on all ranks, and gives the status to exit with.
    pub fn run(&self) -> Result<u8> {
        let ends = cli::Ends([&self.min_count, &self.max_count]);
        let [first, last] = cli::count_range(ends.counts(), [4 << 10, 4 << 20])?;
        if !self.collective.moves_data() {
            refuse!("overlap needs a collective that moves data, not {}", self.collective);
        }
        if let Err(error) = ucc::cuda::Gpu::count() {
            refuse!("overlap needs a GPU: {error}");
        }
        let sizes = generate::exponential(first, last, self.factor);
        let mut launch = self.launch.clone();
        launch.threads |= !self.processes && Job::from_env()?.launcher().is_none();
        launch.run(None, MemoryKind::Cuda, &|rank| {
            ends.remind(rank, "");
            self.run_rank(rank, &sizes)
        })
    }

    fn run_rank(&self, rank: &Rank, sizes: &[Size]) -> Result {
        let case = Case::plain(Operation::Collective(self.collective), self.datatype);
        let mut buffers = Buffers::for_sizes(rank, &case, sizes, 0)?;
        let contexts = self.flows.connect(rank)?;
        let machine = Machine::survey(rank)?;
        let prints_table = rank.is_first() && self.format == Format::Table;
        if prints_table {
            output::print(self.header(&machine))?;
        }
        let duration = Duration::from_millis(self.kernel_ms);
        let waves = duration.div_duration_f64(BLOCK_TIME) as usize;
        let mut load = load_of(rank, duration, waves)?;

        let mut results = Vec::new();
        for (size, (flow, context)) in
            sizes.iter().flat_map(|size| contexts.iter().map(move |it| (size, it)))
        {
            let layouts = Layout::for_each_root(&case, size, rank);
            let addresses = buffers.addresses();
            let calls = Calls { rank, case: &case, layouts: &layouts, addresses };
            // SAFETY: the buffers were made for this size, outlive the entrant, and are filled and
            // read only between calls.
            let library = unsafe { Library::new(calls, context.world(), self.posting) }?;
            let mut entrants = [Entrant::new(flow, library)];
            let plan = Schedule::isolated(3, self.iterations);
            let alone = timing::race(&mut entrants, calls, &mut buffers, plan)?[0].p50;
            let [mut entrant] = entrants;

            buffers.fill(&case, &layouts[0])?;
            let (together, kernel) = share_gpu(rank, &mut entrant, load.as_mut())?;
            let needs_sms = needs_sms(rank, &mut entrant, duration, alone)?;
            if rank.is_first() && flow == "executor" && needs_sms == Some(false) {
                eprintln!(
                    "ucc_perftest: warning: the executor ran although the kernel should have held every SM, so \"Needs SMs\" says nothing here"
                );
            }
            let subject =
                format!("wrong result beside the kernel ({flow}) on rank {}", rank.index());
            buffers.verify(&case, &layouts[0], &subject)?;

            let (count, collective) = (size.between(0, 0), Slowdown::new(alone, together));
            let row = Row { count, flow: flow.clone(), collective, kernel, needs_sms };
            if prints_table {
                output::print(row.line())?;
            }
            results.push(row);
        }
        if rank.is_first() && !prints_table {
            let (collective, datatype) = (self.collective.name(), self.datatype.name());
            let report = Report { collective, datatype, posting: self.posting, results };
            output::print_json("overlap", Some(&machine), &report)?;
        }
        Ok(())
    }

    fn header(&self, machine: &Machine) -> String {
        let kind = if machine.rank_kind == RankKind::Threads { "threads" } else { "processes" };
        let facts = [
            ("Collective:", self.collective.to_string()),
            ("Device:", machine.devices.join(", ")),
            ("Datatype:", self.datatype.to_string()),
            ("Ranks:", format!("{} {kind}", machine.ranks)),
        ];
        let facts = facts.map(|(label, value)| format!("{label:24}{value}\n")).concat();
        let titles = format!("{:>36}{:>36}{:>12}", "Collective, us", "Kernel, us", "Needs SMs");
        let times = cells(["alone", "together", "slowdown"]).repeat(2);
        format!("{facts}\n{}{titles}\n{}{times}", cells(["Count", "Flow"]), cells(["", ""]))
    }
}

impl Row {
    fn line(&self) -> String {
        let times = [&self.collective, &self.kernel].into_iter();
        let times = times.flat_map(|it| [it.alone_us, it.together_us, it.slowdown]);
        let verdict = self.needs_sms.map_or("unknown", |needs| if needs { "yes" } else { "no" });
        let times = cells(times.map(|time| format!("{time:.2}")));
        cells([&self.count.to_string(), &self.flow]) + &times + &cells([verdict])
    }
}

/// A load for the first rank on each GPU. All ranks call it.
fn load_of(rank: &Rank, duration: Duration, waves: usize) -> Result<Option<Load>> {
    rank.world().barrier()?;
    let gpu = rank.gpu.as_ref().filter(|_| rank.is_first_on_gpu());
    let load = gpu.map(|gpu| Load::new(gpu, duration, waves)).transpose()?;
    rank.world().barrier()?;
    Ok(load)
}

/// The median over samples of the slowest rank's time, in microseconds.
fn median(rank: &Rank, times: Vec<Duration>) -> Result<f64> {
    let mut times = Vec::from_iter(times.iter().map(|time| time.as_secs_f64() * 1e6));
    rank.world().run(Allreduce::in_place(&mut times, Op::Max))?;
    Ok(Percentiles::of(times).at(50.0))
}

/// Calls the collective for as long as the kernels run. Gives its time, and the kernel's slowdown.
fn share_gpu(
    rank: &Rank,
    entrant: &mut Entrant,
    mut load: Option<&mut Load>,
) -> Result<(f64, Slowdown)> {
    let (mut calls, mut alone, mut together) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..TRIALS {
        rank.world().barrier()?;
        alone.push(load.as_deref_mut().map_or(Ok(Duration::ZERO), Load::time)?);
        rank.world().barrier()?;
        load.as_deref_mut().map_or(Ok(()), Load::start)?;
        rank.world().barrier()?;
        loop {
            let start = Instant::now();
            entrant.contender.run(&[0])?;
            calls.push(start.elapsed());
            if !rank.all(load.as_deref().map_or(Ok(true), Load::is_running)?)? {
                break;
            }
        }
        together.push(load.as_deref().map_or(Ok(Duration::ZERO), Load::finish)?);
    }
    Ok((median(rank, calls)?, Slowdown::new(median(rank, alone)?, median(rank, together)?)))
}

/// Whether a call has to wait for a kernel whose blocks all start at once and hold every SM.
fn needs_sms(
    rank: &Rank,
    entrant: &mut Entrant,
    least: Duration,
    call_us: f64,
) -> Result<Option<bool>> {
    // Processes take turns on a GPU, so a call would get SMs in its own turn.
    if !rank.all(rank.kind == RankKind::Threads || rank.gpu_mates.len() == 1)? {
        return Ok(None);
    }
    let hold = least.max(Duration::from_secs_f64(call_us / 1e6) * 10);
    let mut load = load_of(rank, hold, 1)?;
    // The host can make a call look late, but never early. So one early call settles it.
    for _ in 0..TRIALS {
        let start = Instant::now();
        load.as_mut().map_or(Ok(()), Load::start)?;
        std::thread::sleep(hold / 10);
        rank.world().barrier()?;
        entrant.contender.run(&[0])?;
        rank.world().barrier()?;
        let ended = start.elapsed();
        // SMs that hold only 1,024 threads run the blocks in two waves, and are free at half time.
        let is_early = |load: &Load| load.finish().map(|held| ended < held.mul_f64(0.4));
        if rank.all(load.as_ref().map_or(Ok(true), is_early)?)? {
            return Ok(Some(false));
        }
    }
    Ok(Some(true))
}
