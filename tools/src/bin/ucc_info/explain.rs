//! What one call would select, and what its plans add up to.

use clap::{Args, ValueEnum};
use ucc::internals::DeviceCost;
use ucc::internals::config::{Bytes, Config, Value, core};
use ucc::internals::scale::Job;
use ucc::internals::select::{Candidate, Choice, Query, Selector};
use ucc::{Collective, Error, Result, internals};

use crate::table::table;

/// Counting builds every rank's plan, and an alltoall's have the square of this many steps.
const MAX_RANKS: usize = 16_384;
const MAX_BYTES: usize = 1 << 40;

const COUNTS: [&str; 5] =
    ["rounds", "messages", "network messages", "network bytes", "network peers"];
const DEVICE_COUNTS: [&str; 3] = ["busiest link bytes", "flag writes", "flag waits"];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Memory {
    Host,
    Cuda,
}

#[derive(Args)]
#[command(next_help_heading = "Explaining a call")]
pub struct Call {
    /// Show what this collective would select, and count its rounds, messages and network bytes, and
    /// on GPUs its signals and the bytes on its busiest link
    #[arg(long, value_name = "COLLECTIVE", value_parser = collective)]
    explain: Option<Collective>,

    /// The vector of an allreduce, bcast or reduce, and otherwise one rank's block
    #[arg(long, default_value = "8", value_parser = size, requires = "explain")]
    size: usize,

    /// The number of nodes
    #[arg(long, default_value = "1", value_parser = positive, requires = "explain")]
    nodes: usize,

    /// The ranks on each node
    #[arg(long, default_value = "2", value_parser = positive, requires = "explain")]
    ppn: usize,

    /// Where the buffers are
    #[arg(long, default_value = "host", ignore_case = true, requires = "explain")]
    memory: Memory,

    /// The nodes have GPUs, as --memory cuda implies
    #[arg(long, requires = "explain")]
    gpus: bool,

    /// The nodes have fewer cores than ranks
    #[arg(long, requires = "explain")]
    oversubscribed: bool,

    /// Count every algorithm, not only the selected one
    #[arg(long, requires = "explain")]
    compare: bool,
}

fn collective(name: &str) -> Result<Collective, String> {
    let names = || format!("expected one of {}", Collective::ALL.map(Collective::name).join(", "));
    Collective::from_name(&name.replace('-', "_")).ok_or_else(names)
}

fn size(text: &str) -> Result<usize, String> {
    Some(Bytes::parse(text)?.0).filter(|&bytes| bytes <= MAX_BYTES).ok_or("the most is 1T".into())
}

fn positive(text: &str) -> Result<usize, String> {
    text.parse().ok().filter(|&number| number > 0).ok_or("expected a whole number from 1".into())
}

impl Call {
    pub fn is_given(&self) -> bool {
        self.explain.is_some()
    }

    pub fn explain(&self, config: &Config, selector: &Selector) -> Result<Option<String>> {
        let Self { explain: Some(collective), size, nodes, ppn, .. } = *self else {
            return Ok(None);
        };
        if nodes.saturating_mul(ppn) > MAX_RANKS {
            return Err(Error::invalid(format!("--nodes times --ppn may be at most {MAX_RANKS}")));
        }
        let transports = self.transports(config)?;
        let mut job = Job::new(collective, size, nodes, ppn);
        job.topology.oversubscribed =
            self.oversubscribed || config.get(&core::OVERSUBSCRIBED)? == Some(true);
        job.topology.cache_bytes = internals::host::private_cache_bytes();
        job.topology.accelerated = transports.contains(&"cuda");
        if collective.reduces() {
            let sum = internals::Reducer::new(ucc::Datatype::Float32, &ucc::Op::Sum)?;
            job.shape.accumulation = selector.accumulation(&sum, &job.topology);
        }
        let (bytes, on_device) = (job.collective_bytes(), self.memory == Memory::Cuda);
        let query = Query {
            shape: &job.shape,
            bytes,
            on_device,
            topology: &job.topology,
            transports: &transports,
        };
        let choice = selector.select(&query)?;

        let memory = if on_device { "cuda" } else { "host" };
        let call = format!("{collective}, {} bytes a block, in {memory} memory", job.block_bytes);
        let used = if transports.is_empty() { "none".into() } else { transports.join(", ") };
        let facts = [
            ("call", call),
            ("team", format!("size {}, nodes {nodes}, ppn {ppn}", job.topology.size())),
            ("transports", used),
            ("size for TUNE", bytes.to_string()),
            ("selected", describe(&choice)),
        ];
        let facts = facts.map(|(name, value)| vec![format!("{name}:"), value]);
        let head = [&["", "algorithm"], &COUNTS[..], self.device_columns(), &["why"]].concat();
        let numeric = 2..head.len() - 1;
        let mut rows = vec![head.into_iter().map(String::from).collect()];
        rows.extend(selector.explain(&query).into_iter().map(|each| self.row(&job, each)));
        Ok(Some(format!("{}\n{}", table(&facts, 0..0), table(&rows, numeric))))
    }

    /// Between nodes the host serves the stream, with signals that depend on its chunks.
    fn device_columns(&self) -> &'static [&'static str] {
        match (self.memory, self.nodes) {
            (Memory::Host, _) => &[],
            (Memory::Cuda, 1) => &DEVICE_COUNTS,
            (Memory::Cuda, _) => &DEVICE_COUNTS[..1],
        }
    }

    /// Those that such a team would use, whether or not this machine has them.
    fn transports(&self, config: &Config) -> Result<Vec<&'static str>> {
        let allowed = config.get(&core::TLS)?;
        let on_device = self.memory == Memory::Cuda;
        let allows = |name| internals::allows(&allowed, name);
        let basic = config.get(&core::CL_BASIC_TLS)?;
        let prefers = |name| allows(name) && internals::allows(&basic, name);
        let shm = self.ppn > 1 && allows("shm") && (prefers("shm") || !prefers("ucp"));
        let ucp = self.nodes > 1 || self.ppn > 1 && !shm;
        let cuda = on_device || self.gpus && allows("cuda");
        let needed = [("shm", shm), ("ucp", ucp), ("cuda", cuda)];
        let needed = needed.into_iter().filter_map(|(name, is_needed)| is_needed.then_some(name));
        let refuse =
            |name| Error::invalid(format!("this call needs {name}, which UCC_TLS leaves out"));
        needed.map(|name| allows(name).then_some(name).ok_or_else(|| refuse(name))).collect()
    }

    fn row(&self, job: &Job, candidate: Candidate) -> Vec<String> {
        let Choice { algorithm, layer, params, .. } = candidate.choice;
        let is_counted = candidate.selected || self.compare && candidate.supported;
        let counts = is_counted.then(|| job.cost(algorithm, &params)).map(|cost| {
            [
                cost.rounds,
                cost.messages,
                cost.network_messages,
                cost.network_bytes,
                cost.network_peers,
            ]
            .map(|count| count.to_string())
        });
        let mark = if candidate.selected { "*" } else { "" };
        let mut row = vec![mark.into(), format!("{layer}/{}", algorithm.name)];
        row.extend(counts.unwrap_or_default());
        let columns = self.device_columns().len();
        let on_device = (is_counted && columns > 0).then(|| {
            let plans = (0..job.topology.size()).map(|rank| job.plan(algorithm, &params, rank));
            let cost = DeviceCost::of(plans, job.block_bytes);
            [cost.busiest_link_bytes, cost.writes, cost.waits].map(|count| count.to_string())
        });
        row.extend(on_device.unwrap_or_default().into_iter().take(columns));
        row.push(candidate.reason);
        row
    }
}

fn describe(choice: &Choice) -> String {
    let params = [
        ("radix", choice.params.radix),
        ("window", choice.params.window),
        ("fragment bytes", choice.params.fragment_bytes.filter(|&bytes| bytes < usize::MAX)),
        ("pipeline depth", choice.params.pipeline_depth),
    ];
    let params = params.iter().filter_map(|(name, value)| Some(format!(", {name} {}", (*value)?)));
    format!("{}/{}{}", choice.layer, choice.algorithm.name, params.collect::<String>())
}
