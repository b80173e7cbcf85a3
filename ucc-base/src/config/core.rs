//! The settings of the core: components, logging, time limits and selection.

use std::time::Duration;

use super::{BySize, Bytes, FastPathList, NameList, Pipeline, Switch, Tune, Value};
use crate::copy::Method;

/// The value of `UCC_ON_DEADLOCK`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnDeadlock {
    /// One rank logs a warning, since another thread may yet break the cycle.
    Warn,
    /// The calls fail too.
    Error,
}

impl Value for OnDeadlock {
    fn parse(text: &str) -> Result<Self, String> {
        match &*text.to_lowercase() {
            "warn" => Ok(Self::Warn),
            "error" => Ok(Self::Error),
            _ => Err(super::value::expected::<Self>()),
        }
    }

    fn syntax() -> String {
        "warn or error".into()
    }
}

crate::settings! {
    TLS: NameList = "TLS", "all", "The transports that may be used.", agreed;
    CL_BASIC_TLS: NameList = "CL_BASIC_TLS", "all",
        "Narrows UCC_TLS. A transport that it leaves out joins only ranks that no other can.", agreed;
    CLS: NameList = "CLS", "all",
        "The layers whose algorithms may be selected: basic (flat) and hier (by node).", agreed;
    LOG_LEVEL: log::LevelFilter = "LOG_LEVEL", "warn",
        "How much goes to standard error, unless the program has a logger of its own.";
    COLL_TRACE: Switch = "COLL_TRACE", "n", "Log each call with its transports and algorithm.";
    CONFIG_FILE: String = "CONFIG_FILE", "auto",
        "A file of settings, which the environment overrides. With auto it is ~/ucc.conf, or else \
         ../share/ucc.conf from the library's folder, if one exists. An empty value reads no file.";
    NODE_ID: String = "NODE_ID", "",
        "Overrides this rank's node: ranks with different values are taken to be on different nodes.";
    ESTIMATED_NUM_EPS: usize = "ESTIMATED_NUM_EPS", "0",
        "The ranks in the job, by which UCX chooses its transports. With 0 it is the size of the \
         first team that needs UCX.";
    ESTIMATED_NUM_PPN: usize = "ESTIMATED_NUM_PPN", "0",
        "The ranks on a node, likewise. With 0 it is the most that this team has on one.";
    STALL_TIME: Duration = "STALL_TIME", "60s",
        "How long a call waits before the job reports, once, which rank holds it up.";
    ON_DEADLOCK: OnDeadlock = "ON_DEADLOCK", "warn",
        "What happens to ranks that are all blocked on each other: a warning, or their calls fail.";
    STATUS_NETWORK: bool = "STATUS_NETWORK", "y",
        "Whether ranks that cannot read each other's status from memory ask for it over UDP. \
         Without that, a search for the cause of a stall ends at the first rank on another node.";
    PROFILE: String = "PROFILE", "",
        "A file that gets each call's post and end, as a Chrome trace. %r stands for the rank.";
    TIMEOUT: Duration = "TIMEOUT", "inf",
        "How long a call without a timeout of its own waits before it fails.";
    UNEXPECTED_MAX: Bytes = "UNEXPECTED_MAX", "64M",
        "How much a context keeps of messages that came before their receives. Past it, their \
         senders' short messages wait for a receive, as long ones do.";
    COPY_METHOD: Option<Method> = "COPY_METHOD", "auto",
        "How a rank copies its own block, or one in a shared buffer. With auto it measures each \
         method as the job runs.";
    OVERSUBSCRIBED: Option<bool> = "OVERSUBSCRIBED", "auto",
        "Whether ranks outnumber their cores. They then yield at once, and prefer fewer rounds. With \
         auto the cores that they may run on are counted, and the CPU quotas of their control groups.", agreed;
    REPRODUCIBLE: bool = "REPRODUCIBLE", "n",
        "Whether floating-point reductions add in rank order, so that each element of a result \
         depends only on the inputs. It costs bandwidth across nodes.", agreed;
    FAST_PATHS: FastPathList = "FAST_PATHS", "all",
        "The fast paths that may run, for finding a fault. request_cache needs call_cache, and \
         short_send and short_recv are parts of inline.";
    ABORT_ON_ERROR: Option<bool> = "ABORT_ON_ERROR", "auto",
        "Whether a failed collective of the C interface ends the process. With auto it does under \
         Open MPI and MPICH, which would otherwise miss the error or retry on damaged buffers.";
    MPI_SERVE_ALL: bool = "MPI_SERVE_ALL", "n",
        "Whether scatter and in-place alltoall(v) are served by libucc.so.1 under an MPI, which \
         UCC leaves to it. They hang or fail if only some ranks pass a derived datatype.", agreed;
    MPI_ROLL_CALL_TIME: Duration = "MPI_ROLL_CALL_TIME", "3s",
        "How long libucc_mpi.so waits in MPI_Init to hear that another process has it too. With 0 on \
         all ranks they do not ask, and hang unless every process has it.";
    TORCH_REPLACE: String = "TORCH_REPLACE", "",
        "With gloo, the PyTorch backend serves every group that would be Gloo's. Only the \
         environment can set it, before torch is imported.";
    TORCH_REPEAT_MAX: Bytes = "TORCH_REPEAT_MAX", "32M",
        "The largest input or output of a PyTorch collective on CUDA tensors that goes through a \
         buffer of its group, and so repeats without waiting for the other hosts. 0 allows none.", agreed;
    TORCH_STREAM_TRANSFERS: bool = "TORCH_STREAM_TRANSFERS", "y",
        "Whether PyTorch's sends and receives of CUDA tensors are ordered on streams. With n they \
         synchronise the stream, and the other end may have a CPU tensor.", agreed;

    TUNE: Tune = "TUNE", "",
        "Selection rules for every team. Those of a transport or a layer override them.", agreed;
    TL_TUNE: Tune = "TL_<NAME>_TUNE", "",
        "Selection rules for teams that use this transport.", agreed;
    CL_BASIC_TUNE: Tune = "CL_BASIC_TUNE", "", "Selection rules for the flat algorithms.", agreed;
    CL_HIER_TUNE: Tune = "CL_HIER_TUNE", "",
        "Selection rules for the hierarchical algorithms.", agreed;
    USE_TUNING: bool = "TL_<NAME>_USE_TUNING", "y",
        "Whether the configuration file's sections apply to this transport.", agreed;

    KN_RADIX: BySize = "TL_<NAME>_KN_RADIX", "auto",
        "The radix of every algorithm that has one. It overrides the radices below.", agreed;
    ALLGATHER_KN_RADIX: BySize = "TL_<NAME>_ALLGATHER_KN_RADIX", "auto",
        "The radix of the knomial allgather and allgatherv.", agreed;
    ALLREDUCE_KN_RADIX: BySize = "TL_<NAME>_ALLREDUCE_KN_RADIX", "auto",
        "The radix of the knomial allreduce.", agreed;
    ALLREDUCE_SRA_KN_RADIX: BySize = "TL_<NAME>_ALLREDUCE_SRA_KN_RADIX", "auto",
        "The radix of the sra_knomial allreduce.", agreed;
    BARRIER_KN_RADIX: BySize = "TL_<NAME>_BARRIER_KN_RADIX", "auto",
        "The radix of the knomial and dissemination barriers.", agreed;
    BCAST_KN_RADIX: BySize = "TL_<NAME>_BCAST_KN_RADIX", "auto",
        "The radix of the knomial bcast.", agreed;
    BCAST_SAG_KN_RADIX: BySize = "TL_<NAME>_BCAST_SAG_KN_RADIX", "auto",
        "The radix of the sag_knomial bcast.", agreed;
    FANIN_KN_RADIX: BySize = "TL_<NAME>_FANIN_KN_RADIX", "auto",
        "The radix of the knomial fanin.", agreed;
    FANOUT_KN_RADIX: BySize = "TL_<NAME>_FANOUT_KN_RADIX", "auto",
        "The radix of the knomial fanout.", agreed;
    GATHER_KN_RADIX: BySize = "TL_<NAME>_GATHER_KN_RADIX", "auto",
        "The radix of the knomial gather.", agreed;
    REDUCE_KN_RADIX: BySize = "TL_<NAME>_REDUCE_KN_RADIX", "auto",
        "The radix of the knomial reduce.", agreed;
    REDUCE_SRG_KN_RADIX: BySize = "TL_<NAME>_REDUCE_SRG_KN_RADIX", "auto",
        "The radix of the srg reduce.", agreed;
    REDUCE_SCATTER_KN_RADIX: BySize = "TL_<NAME>_REDUCE_SCATTER_KN_RADIX", "auto",
        "The radix of the knomial reduce_scatter.", agreed;
    SCATTER_KN_RADIX: BySize = "TL_<NAME>_SCATTER_KN_RADIX", "auto",
        "The radix of the knomial scatter.", agreed;

    ALLGATHER_BATCHED_NUM_POSTS: BySize = "TL_<NAME>_ALLGATHER_BATCHED_NUM_POSTS", "auto",
        "How many peers the batched allgather serves at once; 0 is all.", agreed;
    ALLTOALL_PAIRWISE_NUM_POSTS: BySize = "TL_<NAME>_ALLTOALL_PAIRWISE_NUM_POSTS", "auto",
        "How many peers the pairwise and node_split alltoall serve at once; 0 is all.", agreed;
    ALLTOALLV_PAIRWISE_NUM_POSTS: BySize = "TL_<NAME>_ALLTOALLV_PAIRWISE_NUM_POSTS", "auto",
        "How many peers the pairwise and node_split alltoallv serve at once; 0 is all.", agreed;

    ALLREDUCE_SRA_KN_PIPELINE: Option<Pipeline> = "TL_<NAME>_ALLREDUCE_SRA_KN_PIPELINE", "auto",
        "The fragments of the sra_knomial allreduce.", agreed;
    ALLREDUCE_TWO_SHOT_PIPELINE: Option<Pipeline> = "TL_<NAME>_ALLREDUCE_TWO_SHOT_PIPELINE", "auto",
        "The fragments of the two_shot allreduce.", agreed;
    ALLREDUCE_RING_PIPELINE: Option<Pipeline> = "TL_<NAME>_ALLREDUCE_RING_PIPELINE", "auto",
        "The fragments of the ring allreduce.", agreed;
    DBT_PIPELINE: Option<Pipeline> = "TL_<NAME>_DBT_PIPELINE", "auto",
        "The fragments of the dbt allreduce, bcast and reduce. The tree sets their depth.", agreed;
    REDUCE_SRG_KN_PIPELINE: Option<Pipeline> = "TL_<NAME>_REDUCE_SRG_KN_PIPELINE", "auto",
        "The fragments of the srg reduce.", agreed;
    ALLREDUCE_RAB_PIPELINE: Option<Pipeline> = "CL_HIER_ALLREDUCE_RAB_PIPELINE", "auto",
        "The fragments of the rab allreduce.", agreed;
    ALLREDUCE_SPLIT_RAIL_PIPELINE: Option<Pipeline> = "CL_HIER_ALLREDUCE_SPLIT_RAIL_PIPELINE",
        "auto", "The fragments of the split_rail allreduce.", agreed;
    BCAST_2STEP_PIPELINE: Option<Pipeline> = "CL_HIER_BCAST_2STEP_PIPELINE", "auto",
        "The fragments of the 2step bcast.", agreed;
    REDUCE_2STEP_PIPELINE: Option<Pipeline> = "CL_HIER_REDUCE_2STEP_PIPELINE", "auto",
        "The fragments of the 2step reduce.", agreed;
}
