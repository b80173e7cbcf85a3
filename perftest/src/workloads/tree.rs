//! Allreduce up and down a tree of any base, with a closure as the reduction.

use clap::Args;
use serde::Serialize;
use ucc::bootstrap::Job;
use ucc::{Allreduce, Bcast, Context, Op, Reduce, Reduction};

use super::data::Data;
use super::{Common, Report, Stopwatch, iterations, product, setting};
use crate::cli::at_least;
use crate::error::{Result, refuse};
use crate::launch;
use crate::memory::{self, Array};
use crate::output::{self, Machine};
use crate::rank::{MemoryKind, Rank};

#[derive(Args)]
#[command(mut_arg("np", crate::launch::np_default("1")))]
#[command(mut_arg("memory", |it| it.help("Where the data lives [default: host]")))]
pub struct Tree {
    /// Where node 1 runs. Nodes on several machines all need the same UCC_JOB_KEY
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port that the nodes meet at
    #[arg(short, long, default_value_t = 8080)]
    port: u16,

    /// How many processes are started by hand [default: 1]
    #[arg(short, long = "numNodes", alias = "num-nodes", value_parser = at_least::<1>)]
    num_nodes: Option<usize>,

    /// Which of them this is, from 1
    #[arg(short = 'x', long, default_value_t = 1, value_parser = at_least::<1>)]
    node: usize,

    /// The tree's base
    #[arg(short, long, default_value_t = 2, value_parser = at_least::<2>)]
    base: usize,

    /// The shape of the float32 tensor
    #[arg(short, long, default_value = "1000,1000", value_delimiter = ',', value_parser = at_least::<1>)]
    dimensions: Vec<usize>,

    /// Timed allreduces
    #[arg(short, long, default_value_t = 1000, value_parser = iterations::<1>)]
    iterations: usize,

    /// Allreduces before those
    #[arg(short, long, default_value_t = 5, value_parser = iterations::<0>)]
    warmup: usize,

    /// Check every result, not only the first and the last
    #[arg(long)]
    verify: bool,

    /// Print what each transport has carried for the tree
    #[arg(long)]
    verbose: bool,

    /// The same as -m cuda
    #[arg(long)]
    cuda: bool,

    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Outcome {
    base: usize,
    elements: usize,
    iterations: usize,
    checked_iterations: usize,
    /// The slowest node's.
    tree_seconds: f64,
    default_seconds: f64,
    default_algorithm: String,
    traffic: Vec<Traffic>,
}

/// What one transport of one node carried in the timed iterations.
#[derive(Serialize)]
struct Traffic {
    node: usize,
    transport: String,
    bytes_sent: u64,
    messages_sent: u64,
    bytes_received: u64,
    messages_received: u64,
}

impl Tree {
    pub fn run(&self) -> Result<u8> {
        let switch = self.cuda.then_some(("--cuda", MemoryKind::Cuda));
        let memory = self.common.chosen_memory(switch)?.unwrap_or(MemoryKind::Host);
        let elements = product("the tensor", &self.dimensions)?;
        let (node, nodes) = (self.node, self.num_nodes.unwrap_or(1));
        if node > nodes {
            refuse!("--node is {node}, but --numNodes is {nodes}");
        }
        let work = |rank: &Rank| self.run_rank(rank, elements);
        if self.is_started_by_hand() {
            if memory.is_device() {
                crate::rank::count_gpus()?;
            }
            crate::verdict::report_on_every_rank();
            let key = std::env::var("UCC_JOB_KEY").ok();
            let job = Job::at(node - 1, nodes, &self.host, self.port, key.as_deref())?;
            return launch::join(job, memory, &work);
        }
        if self.num_nodes.is_some() && (self.common.launch.np != Some(nodes) || node > 1) {
            refuse!("--np starts all nodes itself: leave out --numNodes and --node");
        }
        self.common.launch.run(Some(1), memory, &work)
    }

    fn is_started_by_hand(&self) -> bool {
        self.num_nodes.is_some() && self.common.launch.np.is_none()
    }

    fn run_rank(&self, rank: &Rank, elements: usize) -> Result {
        let flags = rank.gather([elements, self.warmup, self.iterations, self.base])?;
        if let Some(other) = flags.iter().position(|theirs| *theirs != flags[0]) {
            refuse!("nodes 1 and {} differ in -d, -w, -i or -b", other + 1);
        }
        memory::ensure_room(rank, 2 * elements * size_of::<f32>(), "use smaller --dimensions")?;
        let mut tree = TreeAllreduce::new(rank, self.base, elements)?;
        let (src, dst) = (Array::zeroed(rank, elements)?, Array::zeroed(rank, elements)?);
        let mut default = rank.world().persistent(Allreduce::new(src, dst, Op::Sum))?;

        let rounds = self.warmup + self.iterations;
        let bar = output::progress_bar(rank, rounds).with_message("tree");
        let (mut micros, mut checked_iterations, mut warm) = ([0.0; 2], 0, Vec::new());
        for round in 0..rounds {
            let is_timed = round >= self.warmup;
            let is_checked = self.verify || round == self.warmup || round + 1 == rounds;
            if round == self.warmup {
                warm = tree.context.counters();
            }
            for (way, name) in ["tree", "default"].into_iter().enumerate() {
                let data = Data::new(rank.size(), &[self.common.seed, round as u64, way as u64]);
                data.fill_operand(&mut default.get_mut()?.src, rank.index())?;
                rank.world().barrier()?;
                let mut watch = Stopwatch::start();
                if way == 0 {
                    let Allreduce { src, dst, .. } = default.get_mut()?;
                    tree.run(src, dst)?;
                } else {
                    default.run()?;
                }
                micros[way] += if is_timed { watch.lap() } else { 0.0 };
                if is_checked {
                    let node = rank.index() + 1;
                    let what = || format!("{name} allreduce {round} on node {node}");
                    data.check_sum(&default.get()?.dst, &what)?;
                }
            }
            checked_iterations += usize::from(is_timed && is_checked);
            bar.inc(1);
        }
        bar.finish_and_clear();

        let all = rank.gather(micros)?;
        let slowest = |way: usize| all.iter().map(|micros| micros[way]).fold(0.0, f64::max) / 1e6;
        let outcome = Outcome {
            base: self.base,
            elements,
            iterations: self.iterations,
            checked_iterations,
            tree_seconds: slowest(0),
            default_seconds: slowest(1),
            default_algorithm: default.route().algorithm.to_owned(),
            traffic: self.traffic(rank, &tree.context, &warm)?,
        };
        // Each process that was started by hand has a terminal of its own.
        let prints = rank.is_first() || self.is_started_by_hand();
        self.common.print(rank, "tree", prints.then_some(&outcome))
    }

    /// Gathers how far every node's counters have moved since `start`.
    fn traffic(
        &self,
        rank: &Rank,
        context: &Context,
        start: &[(&str, ucc::transport::Counters)],
    ) -> Result<Vec<Traffic>> {
        let end = context.counters();
        let names = Vec::from_iter(end.iter().map(|(name, _)| *name)).join(" ");
        let names = rank.distinct_names(&names)?.join(" ");
        let mut traffic = Vec::new();
        for transport in std::collections::BTreeSet::from_iter(names.split_whitespace()) {
            let [start, end] = [start, &end].map(|counters| {
                let found = counters.iter().find(|(name, _)| *name == transport);
                let c = found.map(|(_, counters)| *counters).unwrap_or_default();
                [c.bytes_sent, c.messages_sent, c.bytes_received, c.messages_received]
            });
            let moved: [u64; 4] = std::array::from_fn(|index| end[index] - start[index]);
            for (node, moved) in (1..).zip(rank.gather(moved)?) {
                let [bytes_sent, messages_sent, bytes_received, messages_received] = moved;
                traffic.extend((self.verbose && moved != [0; 4]).then(|| Traffic {
                    node,
                    transport: transport.to_owned(),
                    bytes_sent,
                    messages_sent,
                    bytes_received,
                    messages_received,
                }));
            }
        }
        Ok(traffic)
    }
}

/// A reduce and a broadcast, in a context whose settings choose the tree.
struct TreeAllreduce {
    context: Context,
    add: Reduction<f32>,
    /// A closure runs on the host, so a GPU's tensor is reduced here.
    staged: Option<Vec<f32>>,
}

impl TreeAllreduce {
    fn new(rank: &Rank, base: usize, elements: usize) -> Result<Self> {
        // Every base from the team's size on gives the same flat tree.
        let radix = base.min(rank.size().max(2)).to_string();
        let context = rank.connect(&[
            ("UCC_TUNE", "reduce,bcast:inf:@knomial"),
            ("UCC_TL_SHM_KN_RADIX", &radix),
            ("UCC_TL_UCP_KN_RADIX", &radix),
            ("UCC_TL_CUDA_KN_RADIX", &radix),
        ])?;
        let staged = rank.gpu.map(|_| vec![0.0; elements]);
        Ok(Self { context, add: Reduction::from_fn(|left: f32, right| left + right), staged })
    }

    fn run(&mut self, src: &Array<f32>, dst: &mut Array<f32>) -> Result {
        let team = self.context.world();
        match &mut self.staged {
            None => team.run(Reduce::new(src, &mut *dst, &self.add, 0))?,
            Some(staged) => {
                src.download(0, staged)?;
                team.run(Reduce::in_place(&mut *staged, &self.add, 0))?;
                if team.rank() == 0 {
                    dst.upload(0, staged)?;
                }
            }
        }
        Ok(team.run(Bcast::new(dst, 0))?)
    }
}

impl Report for Outcome {
    fn lines(&self, machine: &Machine) -> Vec<String> {
        let Self { base, elements, iterations, tree_seconds: seconds, default_seconds, .. } = *self;
        let each = |seconds: f64| seconds * 1e6 / iterations as f64;
        let mut lines = vec![
            format!("Tree of base {base}, {elements} floats: {}", setting(machine)),
            format!("did {iterations} in {seconds:.6} seconds ({:.1} us each)", each(seconds)),
            format!(
                "default allreduce ({}): {iterations} in {default_seconds:.6} seconds ({:.1} us each)",
                self.default_algorithm,
                each(default_seconds)
            ),
            format!("verified {} of {iterations} iterations", self.checked_iterations),
        ];
        let flow = |bytes: u64, messages: u64| {
            let (rate, pace) = (bytes as f64 / seconds / 1e6, messages as f64 / seconds);
            format!("{bytes} bytes in {messages} messages, {rate:.1} MB/s, {pace:.0} messages/s")
        };
        for traffic in &self.traffic {
            let place = format!("node {} {}", traffic.node, traffic.transport);
            let sent = flow(traffic.bytes_sent, traffic.messages_sent);
            let received = flow(traffic.bytes_received, traffic.messages_received);
            lines.extend([format!("{place} tx: {sent}"), format!("{place} rx: {received}")]);
        }
        lines
    }
}
