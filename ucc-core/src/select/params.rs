//! Which setting turns which algorithm's params.

use ucc_plan::Collective::{self, *};
use ucc_plan::{Algorithm, Params};

use super::Query;
use super::tuned::Tuned;
use crate::Result;
use crate::config::core::*;
use crate::config::{BySize, Config, Entry, Pipeline, Setting, Value};

type Table<T> = [(&'static [Collective], &'static str, &'static Setting<T>)];

static RADICES: &Table<BySize> = &[
    (&[Allgather, Allgatherv], "knomial", &ALLGATHER_KN_RADIX),
    (&[Allreduce], "knomial", &ALLREDUCE_KN_RADIX),
    (&[Allreduce], "sra_knomial", &ALLREDUCE_SRA_KN_RADIX),
    (&[Barrier], "knomial", &BARRIER_KN_RADIX),
    (&[Barrier], "dissemination", &BARRIER_KN_RADIX),
    (&[Bcast], "knomial", &BCAST_KN_RADIX),
    (&[Bcast], "sag_knomial", &BCAST_SAG_KN_RADIX),
    (&[Fanin], "knomial", &FANIN_KN_RADIX),
    (&[Fanout], "knomial", &FANOUT_KN_RADIX),
    (&[Gather], "knomial", &GATHER_KN_RADIX),
    (&[Reduce], "knomial", &REDUCE_KN_RADIX),
    (&[Reduce], "srg", &REDUCE_SRG_KN_RADIX),
    (&[ReduceScatter], "knomial", &REDUCE_SCATTER_KN_RADIX),
    (&[Scatter], "knomial", &SCATTER_KN_RADIX),
];

static WINDOWS: &Table<BySize> = &[
    (&[Allgather, Allgatherv], "batched", &ALLGATHER_BATCHED_NUM_POSTS),
    (&[Alltoall], "pairwise", &ALLTOALL_PAIRWISE_NUM_POSTS),
    (&[Alltoall], "node_split", &ALLTOALL_PAIRWISE_NUM_POSTS),
    (&[Alltoallv], "pairwise", &ALLTOALLV_PAIRWISE_NUM_POSTS),
    (&[Alltoallv], "node_split", &ALLTOALLV_PAIRWISE_NUM_POSTS),
];

static PIPELINES: &Table<Option<Pipeline>> = &[
    (&[Allreduce], "sra_knomial", &ALLREDUCE_SRA_KN_PIPELINE),
    (&[Allreduce], "two_shot", &ALLREDUCE_TWO_SHOT_PIPELINE),
    (&[Allreduce], "ring", &ALLREDUCE_RING_PIPELINE),
    (&[Allreduce, Bcast, Reduce], "dbt", &DBT_PIPELINE),
    (&[Reduce], "srg", &REDUCE_SRG_KN_PIPELINE),
    (&[Allreduce], "rab", &ALLREDUCE_RAB_PIPELINE),
    (&[Allreduce], "split_rail", &ALLREDUCE_SPLIT_RAIL_PIPELINE),
    (&[Bcast], "2step", &BCAST_2STEP_PIPELINE),
    (&[Reduce], "2step", &REDUCE_2STEP_PIPELINE),
];

/// The settings of one algorithm, the strongest first.
pub(super) struct ParamSettings {
    radices: Vec<Tuned<BySize>>,
    windows: Vec<Tuned<BySize>>,
    pipelines: Vec<Tuned<Option<Pipeline>>>,
}

impl ParamSettings {
    pub fn read(config: &Config, algorithm: &Algorithm) -> Result<Self> {
        fn read<T: Value>(
            config: &Config,
            algorithm: &Algorithm,
            table: &Table<T>,
            check: fn(T, &str, &Entry) -> Result<T>,
        ) -> Result<Vec<Tuned<T>>> {
            let rows = table.iter().filter(|(collectives, name, _)| {
                collectives.contains(&algorithm.collective) && algorithm.name == *name
            });
            rows.map(|row| Tuned::read(config, row.2, check)).collect()
        }
        // 0 is UCC's way to leave a radix unset.
        fn check_radix(radix: BySize, _: &str, entry: &Entry) -> Result<BySize> {
            if radix.holds(1) { Err(entry.refuse("a radix is at least 2")) } else { Ok(radix) }
        }
        let mut radices = vec![Tuned::read(config, &KN_RADIX, check_radix)?];
        radices.extend(read(config, algorithm, RADICES, check_radix)?);
        let windows = read(config, algorithm, WINDOWS, |value, _, _| Ok(value))?;
        Ok(Self {
            radices,
            windows,
            pipelines: read(config, algorithm, PIPELINES, |value, _, _| Ok(value))?,
        })
    }

    pub fn params(&self, query: &Query) -> Params {
        let at = |by_size: &BySize| by_size.at(query.bytes, query.on_device);
        let radix = first(&self.radices, query, |radix| at(radix).filter(|&radix| radix >= 2));
        let window = first(&self.windows, query, at);
        let window = window.map(|window| if window == 0 { query.topology.size() } else { window });
        let cut = first(&self.pipelines, query, |pipeline| *pipeline).map(|pipeline| {
            if query.bytes <= pipeline.threshold {
                return (usize::MAX, 1);
            }
            let bytes = pipeline.fragment_bytes.min(query.bytes.div_ceil(pipeline.least_fragments));
            let element = query.shape.element_bytes.max(1);
            (bytes.div_ceil(element).saturating_mul(element), pipeline.depth)
        });
        let (fragment_bytes, pipeline_depth) = cut.unzip();
        Params { radix, window, fragment_bytes, pipeline_depth }
    }
}

/// The first value that says something about this call.
fn first<T, U>(settings: &[Tuned<T>], query: &Query, pick: impl Fn(&T) -> Option<U>) -> Option<U> {
    settings.iter().find_map(|tuned| {
        let own = query.transports.iter().chain(&[""]);
        let own = own.filter_map(|transport| tuned.get(transport, query.topology));
        own.chain(tuned.borrowed(query.transports)).find_map(&pick)
    })
}
