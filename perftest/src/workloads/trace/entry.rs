//! What all trace formats are read into.

use std::fmt;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

/// The root of a call that names none.
pub const FIRST_MEMBER: usize = usize::MAX;

/// An operation that can be replayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Allgather,
    Allgatherv,
    Allreduce,
    Alltoall,
    Alltoallv,
    Barrier,
    Bcast,
    Gather,
    Reduce,
    ReduceScatter,
    ReduceScatterv,
    Scatter,
    Send,
    Recv,
}

impl Kind {
    pub fn name(self) -> &'static str {
        #[rustfmt::skip]
        const NAMES: [&str; 14] = [
            "allgather", "allgatherv", "allreduce", "alltoall", "alltoallv", "barrier", "bcast",
            "gather", "reduce", "reduce_scatter", "reduce_scatterv", "scatter", "send", "recv",
        ];
        NAMES[self as usize]
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Bcast | Self::Gather | Self::Reduce | Self::Scatter)
    }

    pub fn is_transfer(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::Allreduce | Self::Reduce | Self::ReduceScatter | Self::ReduceScatterv)
    }
}

/// What an entry's name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Call(Kind),
    Wait,
    /// Declares a group.
    Init,
    /// Ends a batch of sends and receives.
    Batch,
}

impl Verb {
    /// Knows the spellings of PARAM, PyTorch and this tool.
    pub fn from_name(name: &str) -> Result<Self> {
        let letters = letters(name);
        let stem = ["coalesced", "base", "oop", "single", "tensor", "into"]
            .iter()
            .fold(&*letters, |stem, suffix| stem.strip_suffix(suffix).unwrap_or(stem));
        Ok(Self::Call(match stem {
            "allgather" | "allgatherv" => Kind::Allgather,
            "allreduce" => Kind::Allreduce,
            "alltoall" => Kind::Alltoall,
            "alltoallv" => Kind::Alltoallv,
            "barrier" | "allreducebarrier" | "monitoredbarrier" => Kind::Barrier,
            "broadcast" | "bcast" => Kind::Bcast,
            "gather" => Kind::Gather,
            "reduce" => Kind::Reduce,
            "reducescatter" | "reducescatterv" => Kind::ReduceScatter,
            "scatter" => Kind::Scatter,
            "send" | "isend" => Kind::Send,
            "recv" | "irecv" => Kind::Recv,
            "recvanysource" => bail!("a receive from any source is recorded without its sender"),
            "wait" => return Ok(Self::Wait),
            "init" => return Ok(Self::Init),
            "batchisendirecv" => return Ok(Self::Batch),
            "" if letters == "coalesced" => return Ok(Self::Batch),
            _ => bail!(
                "{name:?} is no known operation: use all_reduce, all_to_all, all_to_allv, \
                 all_gather, reduce_scatter, broadcast, reduce, gather, scatter, barrier, send, \
                 recv, batch_isend_irecv, wait or init"
            ),
        }))
    }
}

/// A name without its case and punctuation.
pub fn letters(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase()).collect()
}

/// The type of a call's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dtype {
    Uint8,
    Int8,
    Int16,
    Int32,
    Int64,
    Float16,
    Bfloat16,
    Float32,
    Float64,
    Complex64,
    Complex128,
}

impl Dtype {
    /// Knows the names of PARAM, of Python (`torch.float32`) and of C++ (`c10::Half`).
    pub fn from_name(name: &str) -> Result<Self> {
        let letters = letters(name);
        let bare = letters.trim_start_matches("torch").trim_start_matches("c10");
        Ok(match bare {
            "uint8" | "byte" | "unsignedchar" | "bool" => Self::Uint8,
            _ if bare.starts_with("float8") => Self::Uint8,
            "int8" | "char" | "signedchar" => Self::Int8,
            "int16" | "uint16" | "short" | "shortint" => Self::Int16,
            "int32" | "uint32" | "int" | "unsignedint" => Self::Int32,
            "int64" | "uint64" | "long" | "longint" | "longlong" => Self::Int64,
            "float16" | "half" | "fp16" => Self::Float16,
            "bfloat16" | "bf16" => Self::Bfloat16,
            "float32" | "float" | "fp32" => Self::Float32,
            "float64" | "double" | "fp64" => Self::Float64,
            "complex64" | "complexfloat" => Self::Complex64,
            "complex128" | "complexdouble" => Self::Complex128,
            _ => bail!("{name:?} is no known dtype: use float32, float16, int64 or the like"),
        })
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Uint8 | Self::Int8 => 1,
            Self::Int16 | Self::Float16 | Self::Bfloat16 => 2,
            Self::Int32 | Self::Float32 => 4,
            Self::Int64 | Self::Float64 | Self::Complex64 => 8,
            Self::Complex128 => 16,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A process group. Two may have the same ranks, and then differ by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    /// Its ranks in the job. As read from a file, none means all.
    pub ranks: Vec<usize>,
}

/// One rank's part in one operation. Counts are in elements.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// Where the file has it: an entry's position from 1, or a node's id.
    pub entry: usize,
    pub kind: Kind,
    pub dtype: Dtype,
    /// An index into the rank's groups.
    pub group: usize,
    /// The root, or the other end of a send or receive, as a rank of the group.
    pub peer: usize,
    /// Of a send or receive.
    pub tag: u32,
    pub input: usize,
    pub output: usize,
    /// The count for each rank in a vector collective.
    pub in_split: Vec<usize>,
    pub out_split: Vec<usize>,
    /// A number that the operation has on all its ranks, and no other has.
    pub meeting: usize,
}

impl Call {
    /// A call without data.
    pub fn new(entry: usize, kind: Kind, group: usize) -> Self {
        let (dtype, in_split, out_split) = (Dtype::Uint8, Vec::new(), Vec::new());
        let (peer, tag, input, output, meeting) = (0, 0, 0, 0, 0);
        Self { entry, kind, dtype, group, peer, tag, input, output, in_split, out_split, meeting }
    }

    /// The size of the larger buffer.
    pub fn bytes(&self) -> usize {
        self.input.max(self.output) * self.dtype.bytes()
    }
}

impl fmt::Display for Call {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { input, output, dtype, .. } = self;
        match (self.kind.name(), self.kind) {
            (name, Kind::Barrier) => formatter.write_str(name),
            (name, _) if input == output => write!(formatter, "{name} of {input} {dtype}"),
            (name, _) => write!(formatter, "{name} of {input} {dtype} in and {output} out"),
        }
    }
}

/// When a call has to have ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Ending {
    /// Before the next entry.
    AtOnce,
    /// At the end of its batch.
    WithBatch,
    /// At the wait that names this request, if there is one.
    Request(String),
    /// Whenever it suits.
    Open,
}

/// What a file says a rank did.
#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    /// `owner` is the job's rank that the entry is for, where it says so.
    Call { call: Call, ending: Ending, owner: Option<usize> },
    /// Waits for the calls that have this ending, or without one for all.
    Wait(Option<Ending>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Basic,
    Dlrm,
    Execution,
    Profile,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Basic => "PARAM basic",
            Self::Dlrm => "PARAM dlrm.py",
            Self::Execution => "PyTorch execution trace",
            Self::Profile => "UCC_PROFILE",
        }
    }

    /// What the format calls the thing that [`Call::entry`] counts.
    pub fn unit(self) -> &'static str {
        if self == Self::Execution { "node" } else { "entry" }
    }
}

/// One file. Roots and peers are ranks of the group in an execution trace, and else of the job.
#[derive(Debug, PartialEq)]
pub struct Recording {
    pub file: String,
    pub format: Format,
    pub groups: Vec<Group>,
    pub entries: Vec<Entry>,
    /// The size that the file gives the whole job, and the entry that does.
    pub world_size: Option<(usize, usize)>,
    /// The entries that are computation.
    pub skipped: usize,
    /// Whether it has calls that do not name their group.
    pub guesses_groups: bool,
    /// The dispatcher's calls on GPUs that are left out, though NCCL has no record of them.
    pub unpaired: usize,
    /// The calls on sparse tensors.
    pub sparse: usize,
}

impl Recording {
    pub fn new(file: &str, format: Format) -> Self {
        let (file, groups, entries) = (file.to_owned(), Vec::new(), Vec::new());
        Self {
            file,
            format,
            groups,
            entries,
            world_size: None,
            skipped: 0,
            guesses_groups: false,
            unpaired: 0,
            sparse: 0,
        }
    }

    /// The index of `group`, which is added if it is new.
    pub fn group(&mut self, group: Group) -> Result<usize> {
        const MAX_GROUPS: usize = 4096;
        if let Some(index) = self.groups.iter().position(|known| *known == group) {
            return Ok(index);
        }
        let mut sorted = group.ranks.clone();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!("its group lists rank {} twice", pair[0]);
        }
        if self.groups.len() == MAX_GROUPS {
            bail!("the file has over {MAX_GROUPS} groups");
        }
        self.groups.push(group);
        Ok(self.groups.len() - 1)
    }

    /// Notes that `entry` takes the job to have `size` ranks.
    pub fn expect_world(&mut self, size: usize, entry: usize) -> Result<()> {
        let (known, first) = *self.world_size.get_or_insert((size, entry));
        if known != size {
            bail!("it has {size} ranks in the job, but {} {first} has {known}", self.format.unit());
        }
        Ok(())
    }

    /// The job's size if the file gives it, or else one of 2 or more that has every rank it names.
    pub fn least_ranks(&self) -> usize {
        let named = self.entries.iter().filter_map(|entry| match entry {
            Entry::Call { call, owner, .. } => {
                let peer = if call.peer == FIRST_MEMBER { 0 } else { call.peer };
                Some(call.in_split.len().max(peer + 1).max(owner.map_or(0, |rank| rank + 1)))
            }
            Entry::Wait(_) => None,
        });
        let members = self.groups.iter().flat_map(|group| &group.ranks).map(|rank| rank + 1);
        self.world_size.map_or_else(|| named.chain(members).fold(2, usize::max), |(size, _)| size)
    }

    /// How many waits name a request that no earlier call has.
    pub fn stray_waits(&self) -> usize {
        let mut made = std::collections::HashSet::new();
        let mut strays = 0;
        for entry in &self.entries {
            match entry {
                Entry::Call { ending, .. } => drop(made.insert(ending)),
                Entry::Wait(Some(ending @ Ending::Request(_))) if !made.contains(ending) => {
                    strays += 1
                }
                Entry::Wait(_) => {}
            }
        }
        strays
    }

    /// The file and entry, for a message.
    pub fn place(&self, entry: usize) -> String {
        format!("{}: {} {entry}", self.file, self.format.unit())
    }
}
