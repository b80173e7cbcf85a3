//! One rank of a run: its team, its memory and GPU, and small exchanges with the others.

use std::cell::RefCell;
use std::rc::Rc;

use bytemuck::Pod;
use clap::ValueEnum;
use serde::Serialize;
use ucc::cuda::Gpu;
use ucc::{Allgather, Bcast, Config, Context, Oob, Team};

use crate::error::{Result, refuse};

/// A rank's channel to the others, which works also when the library's teams have failed.
pub type Meeting = Box<dyn Oob + Send>;

/// What the ranks are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RankKind {
    Processes,
    Threads,
}

/// The kinds of memory that `-m` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum MemoryKind {
    Host,
    Cuda,
    #[value(name = "cuda-mng", alias = "cuda-managed")]
    Managed,
    /// Host memory that the node's ranks map. `--buffers` asks for it.
    #[value(skip)]
    Shared,
    /// A GPU's memory from `cuMemAllocAsync`, also by `--buffers`.
    #[value(skip)]
    Pool,
    /// The same from `cuMemCreate`.
    #[value(skip)]
    Virtual,
}

impl MemoryKind {
    /// Whether it is a GPU's.
    pub fn is_device(self) -> bool {
        !matches!(self, Self::Host | Self::Shared)
    }

    /// The name in UCC's table.
    pub fn name(self) -> &'static str {
        match self {
            Self::Host | Self::Shared => "host",
            Self::Cuda | Self::Pool | Self::Virtual => "cuda",
            Self::Managed => "cuda-managed",
        }
    }
}

/// One rank of a run.
pub struct Rank {
    context: Context,
    meeting: Rc<RefCell<Meeting>>,
    /// What the ranks are.
    pub kind: RankKind,
    /// The memory that the run was asked to use.
    pub memory: MemoryKind,
    /// The rank's GPU, if that memory is a GPU's.
    pub gpu: Option<Gpu>,
    /// The ranks on this node, this one included.
    pub node_mates: Vec<usize>,
    /// Those of them that use the same GPU. Without a GPU it is empty.
    pub gpu_mates: Vec<usize>,
}

impl Rank {
    /// Connects to the other ranks. Those of a node take its GPUs in turn.
    pub fn new(meeting: Rc<RefCell<Meeting>>, kind: RankKind, memory: MemoryKind) -> Result<Self> {
        let context = Context::builder().build_with(&mut **meeting.borrow_mut())?;
        let world = context.world();
        let is_here = |&rank: &usize| world.node_of(rank) == world.node_of(world.rank());
        let node_mates = Vec::from_iter((0..world.size()).filter(is_here));
        let (mut gpu, mut gpu_mates) = (None, Vec::new());
        if memory.is_device() {
            let gpus = count_gpus()?;
            let ordinal = node_mates.partition_point(|&rank| rank < world.rank()) % gpus;
            gpu.insert(Gpu::open(ordinal)?).select()?;
            gpu_mates.extend(node_mates.iter().skip(ordinal).step_by(gpus));
        }
        Ok(Self { context, meeting, kind, memory, gpu, node_mates, gpu_mates })
    }

    /// Does the rank's work. If that fails or panics, the other ranks' calls fail too.
    pub fn run(self, work: impl FnOnce(&Self) -> Result) -> Result {
        struct Abort<'a>(&'a Team);
        impl Drop for Abort<'_> {
            fn drop(&mut self) {
                self.0.abort("its benchmark has stopped");
            }
        }

        let abort = Abort(self.world());
        work(&self)?;
        self.world().barrier()?;
        std::mem::forget(abort);
        Ok(())
    }

    /// The context, made with the environment's settings.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The team of all ranks.
    pub fn world(&self) -> &Team {
        self.context().world()
    }

    /// This rank's number.
    pub fn index(&self) -> usize {
        self.world().rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.world().size()
    }

    /// Whether this is the rank that prints.
    pub fn is_first(&self) -> bool {
        self.index() == 0
    }

    /// Whether this is the first of the ranks that use its GPU.
    pub fn is_first_on_gpu(&self) -> bool {
        self.gpu_mates.first() == Some(&self.index())
    }

    /// Whether something is true on every rank.
    pub fn all(&self, is_true: bool) -> Result<bool> {
        Ok(!self.gather(u8::from(is_true))?.contains(&0))
    }

    /// Makes one more context of all ranks, in which these settings replace the environment's.
    pub fn connect(&self, settings: &[(&str, &str)]) -> Result<Context> {
        // A rank that has failed uses the meeting to say so, and must not be taken for a guest.
        self.world().barrier()?;
        let mut config = Config::from_env()?;
        for (name, value) in settings {
            config.set(name, value);
        }
        Ok(Context::builder().config(config).build_with(&mut **self.meeting.borrow_mut())?)
    }

    /// Every rank's value, in rank order.
    pub fn gather<T: Pod>(&self, mine: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.size()];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut all);
        self.world().run(Allgather::new(bytemuck::bytes_of(&mine), bytes))?;
        Ok(all)
    }

    /// The different names that ranks give, in rank order, each cut to 256 bytes.
    pub fn distinct_names(&self, mine: &str) -> Result<Vec<String>> {
        let mut padded = [0u8; 256];
        padded.iter_mut().zip(mine.bytes()).for_each(|(to, from)| *to = from);
        let mut names = Vec::new();
        for name in self.gather(padded)? {
            let name = String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned();
            if !name.is_empty() && !names.contains(&name) {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// Has the first rank alone make some bytes, such as a file's, and gives them to all.
    pub fn share(&self, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let mut bytes = if self.is_first() { make()? } else { Vec::new() };
        bytes.resize(self.gather(bytes.len())?[0], 0);
        self.world().run(Bcast::new(&mut bytes, 0))?;
        Ok(bytes)
    }
}

/// The number of visible GPUs, which is at least 1.
pub fn count_gpus() -> Result<usize> {
    match Gpu::count() {
        Ok(0) => refuse!("no GPU is visible; use -m host"),
        Ok(count) => Ok(count),
        Err(error) => refuse!("no GPU is usable ({error}); use -m host"),
    }
}
