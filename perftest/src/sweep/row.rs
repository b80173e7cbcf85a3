//! One result, with counts and bandwidths as UCC defines them.

use serde::Serialize;
use ucc::Collective::*;

use crate::contender::Route;
use crate::layout::{Case, Operation, Size};
use crate::stats::Spread;
use crate::timing::{Schedule, Times};

/// From this many elements in a buffer, a call counts as large.
const LARGE_COUNT: usize = 64 << 10;

/// How much a call moves.
pub struct Volume {
    /// The elements of the source: rank 0's, or the root's.
    count: usize,
    bytes: usize,
    /// What the bus bandwidth counts.
    bus_bytes: Option<f64>,
    /// The larger buffer, which the algorithm bandwidth counts.
    buffer_bytes: usize,
    pub is_large: bool,
}

impl Volume {
    pub fn new(case: &Case, size: &Size, ranks: usize) -> Self {
        let sent = |rank| (0..ranks).map(|to| size.between(rank, to)).sum::<usize>();
        let received = |rank| (0..ranks).map(|from| size.between(from, rank)).sum::<usize>();
        let busiest = || (0..ranks).map(|rank| sent(rank).max(received(rank))).max().unwrap_or(0);
        let (block, whole) = (size.between(0, 0), sent(0).max(received(0)));
        let remote = (ranks - 1) as f64 / ranks as f64;
        let (count, largest, bus) = match case.operation {
            Operation::Memcpy => (block, block, (2 * case.inputs * block) as f64),
            Operation::ReduceDt | Operation::ReduceDtStrided => {
                (block, block, ((case.inputs + 1) * block) as f64)
            }
            Operation::Transfers(_) => (block, block, block as f64),
            Operation::Collective(collective) => match collective {
                Allreduce => (block, block, 2.0 * remote * block as f64),
                Allgather | Allgatherv | Gather | Gatherv => (block, whole, remote * whole as f64),
                Alltoall | Alltoallv | ReduceScatter | ReduceScatterv | Scatter | Scatterv => {
                    (sent(0), busiest(), remote * whole as f64)
                }
                _ => (block, block, block as f64),
            },
        };
        let width = case.datatype.bytes();
        let bus_bytes = case.operation.moves_data().then_some(bus * width as f64);
        Self {
            count,
            bytes: count * width,
            bus_bytes,
            buffer_bytes: largest * width,
            is_large: largest >= LARGE_COUNT,
        }
    }
}

/// One contender at one size.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub contender: String,
    pub count: usize,
    pub bytes: usize,
    pub warmup: usize,
    pub iterations: usize,
    pub time_us: Times,
    pub bus_gb_per_s: Option<Spread>,
    pub algorithm_gb_per_s: Option<f64>,
    pub checked: bool,
    /// The average time over that of the first contender.
    pub ratio: f64,
    #[serde(flatten)]
    pub route: Route,
}

impl Row {
    pub fn new(
        contender: String,
        volume: &Volume,
        Schedule { warmup, iterations, .. }: Schedule,
        time_us: Times,
        first: &Times,
        route: Route,
    ) -> Self {
        let Spread { avg, min, max } = time_us.spread;
        let bus_gb_per_s = volume.bus_bytes.map(|bytes| {
            let rate = |microseconds: f64| bytes / microseconds / 1000.0;
            Spread { avg: rate(avg), min: rate(max), max: rate(min) }
        });
        let (count, bytes, ratio) = (volume.count, volume.bytes, avg / first.spread.avg);
        let algorithm_gb_per_s = bus_gb_per_s.map(|_| volume.buffer_bytes as f64 / avg / 1000.0);
        let checked = time_us.is_checked;
        Self {
            contender,
            count,
            bytes,
            warmup,
            iterations,
            time_us,
            bus_gb_per_s,
            algorithm_gb_per_s,
            checked,
            ratio,
            route,
        }
    }
}

#[test]
fn volumes_are_those_of_ucc() {
    let volume = |name, size: &Size, ranks| {
        let (operation, datatype) = (Operation::parse(name).unwrap(), ucc::Datatype::Float32);
        let case = Case { inputs: 3, ..Case::plain(operation, datatype) };
        let volume = Volume::new(&case, size, ranks);
        (volume.count, volume.bus_bytes.unwrap() as usize, volume.is_large)
    };
    let k = 16 << 10;
    assert_eq!(volume("alltoall", &Size::Even(k), 4), (4 * k, 12 * k, true));
    assert_eq!(volume("allgather", &Size::Even(k), 4), (k, 12 * k, true));
    assert_eq!(volume("allreduce", &Size::Even(k), 4), (k, 6 * k, false));
    assert_eq!(volume("bcast", &Size::Even(k), 4), (k, 4 * k, false));
    assert_eq!(volume("reduce_scatter", &Size::Even(k), 2), (2 * k, 4 * k, false));
    assert_eq!(volume("reducedt", &Size::Even(k), 1), (k, 16 * k, false));
    let skewed = Size::Matrix(vec![vec![1, 2], vec![99, 4 * k]]);
    assert_eq!(volume("alltoallv", &skewed, 2), (3, 200, true));
}
