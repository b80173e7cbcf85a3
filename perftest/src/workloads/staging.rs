//! Allreduce on GPU buffers, against copying out, an allreduce on the host, and copying back.

use clap::Args;
use serde::Serialize;
use ucc::cuda::{self, DeviceBuffer, Stream};
use ucc::{Allreduce, BufferMut, Op};

use super::compute::copy;
use super::data::Data;
use super::{Common, Report, Stopwatch, iterations, product, setting};
use crate::cli::{Elements, Ends, at_least, count_range, elements};
use crate::error::Result;
use crate::memory::{self, Array};
use crate::output::{self, Machine};
use crate::rank::Rank;

#[derive(Args)]
pub struct Staging {
    /// The number of floats. Without it, a range of counts is swept
    #[arg(value_parser = at_least::<1>, conflicts_with_all = ["begin", "end", "factor"])]
    count: Option<usize>,

    /// The sweep's first count [default: 1]
    #[arg(short, long, value_parser = elements::<1>)]
    begin: Option<Elements>,

    /// The sweep's limit [default: 4M, or -b if that is more]
    #[arg(short, long, value_parser = elements::<1>)]
    end: Option<Elements>,

    /// From one count to the next
    #[arg(short, long, default_value = "4", value_parser = at_least::<2>)]
    factor: usize,

    /// Timed calls of each kind [default: 1000, and fewer for a sweep's large counts]
    #[arg(short = 'n', long, value_parser = iterations::<1>)]
    iterations: Option<usize>,

    /// Calls before those
    #[arg(short, long, default_value_t = 5, value_parser = iterations::<0>)]
    warmup: usize,

    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Strategy {
    Direct,
    Staged,
}

#[derive(Serialize)]
struct Outcome {
    /// For each rank, how many GPUs it sees and its place on its node.
    #[serde(skip)]
    places: Vec<[usize; 2]>,
    results: Vec<Row>,
    /// The count from which on the strategy that wins at the last count wins everywhere, unless it
    /// wins from the first.
    crossover_count: Option<usize>,
    faster_at_last_count: Strategy,
}

#[derive(Default, Serialize)]
struct Row {
    count: usize,
    bytes: usize,
    iterations: usize,
    /// The slowest rank's mean.
    direct_us: f64,
    staged_us: f64,
    direct_us_by_rank: Vec<f64>,
    staged_us_by_rank: Vec<f64>,
}

impl Row {
    fn faster(&self) -> Strategy {
        if self.staged_us < self.direct_us { Strategy::Staged } else { Strategy::Direct }
    }
}

fn crossover(rows: &[Row]) -> Option<usize> {
    let last_change = rows.windows(2).rfind(|pair| pair[0].faster() != pair[1].faster());
    last_change.map(|pair| pair[1].count)
}

impl Staging {
    pub fn run(&self) -> Result<u8> {
        let ends = Ends([&self.begin, &self.end]);
        let given = ends.counts().map(|end| self.count.or(end));
        let [first, limit] = count_range(given, [1, 4 << 20])?;
        product("a buffer", &[limit])?;
        let counts = std::iter::successors(Some(first), |count| count.checked_mul(self.factor));
        let counts = Vec::from_iter(counts.take_while(|&count| count <= limit));
        self.common.launch.run(None, self.common.memory(None)?, &|rank| {
            ends.remind(rank, "");
            self.run_rank(rank, &counts)
        })
    }

    fn iterations(&self, count: usize) -> usize {
        const SWEPT_FLOATS: usize = 1 << 26;
        let swept = (SWEPT_FLOATS / count).clamp(10, 1000);
        self.iterations.unwrap_or(if self.count.is_some() { 1000 } else { swept })
    }

    fn run_rank(&self, rank: &Rank, counts: &[usize]) -> Result {
        let buffers = if rank.gpu.is_some() { 2 } else { 4 };
        let bytes = buffers * counts[counts.len() - 1] * size_of::<f32>();
        memory::ensure_room(rank, bytes, "use a smaller count")?;
        let rounds = counts.iter().map(|&count| self.warmup + self.iterations(count)).sum();
        let bar = output::progress_bar(rank, rounds);
        let measure = |&count: &usize| {
            bar.set_message(format!("{count} floats"));
            self.measure(rank, count, &|| bar.inc(1))
        };
        let results = counts.iter().map(measure).collect::<Result<Vec<_>>>()?;
        bar.finish_and_clear();

        let gpus = if rank.gpu.is_some() { cuda::Gpu::count()? } else { 0 };
        let local_rank = rank.node_mates.partition_point(|&mate| mate < rank.index());
        let outcome = Outcome {
            places: rank.gather([gpus, local_rank])?,
            crossover_count: crossover(&results),
            faster_at_last_count: results[results.len() - 1].faster(),
            results,
        };
        self.common.print(rank, "staging", rank.is_first().then_some(&outcome))
    }

    fn measure(&self, rank: &Rank, count: usize, tick: &dyn Fn()) -> Result<Row> {
        let (world, iterations) = (rank.world(), self.iterations(count));
        let (mut src, mut dst) = (Array::zeroed(rank, count)?, Array::zeroed(rank, count)?);
        let (mut host_src, mut host_dst) = (host_buffer(rank, count)?, host_buffer(rank, count)?);
        let stream = rank.gpu.as_ref().map(Stream::new).transpose()?;
        let mut means = [0.0; 2];
        for round in 0..self.warmup + iterations {
            // They take turns to go first, so that neither always finds the caches warm.
            for turn in [round % 2, 1 - round % 2] {
                let strategy = [Strategy::Direct, Strategy::Staged][turn];
                let keys = [self.common.seed, count as u64, round as u64, turn as u64];
                let data = Data::new(rank.size(), &keys);
                data.fill_operand(&mut src, rank.index())?;
                world.barrier()?;
                let mut watch = Stopwatch::start();
                match strategy {
                    Strategy::Direct => world.run(Allreduce::new(&src, &mut dst, Op::Sum))?,
                    Strategy::Staged => {
                        copy(stream.as_ref(), &mut host_src, &src)?;
                        world.run(Allreduce::new(&host_src, &mut host_dst, Op::Sum))?;
                        copy(stream.as_ref(), &mut dst, &host_dst)?;
                    }
                }
                if round >= self.warmup {
                    means[turn] += watch.lap() / iterations as f64;
                }
                let own = rank.index();
                let what = || format!("{strategy:?} allreduce {round} of {count} on rank {own}");
                data.check_sum(&dst, &what)?;
            }
            tick();
        }
        let (direct_us_by_rank, staged_us_by_rank) =
            (rank.gather(means[0])?, rank.gather(means[1])?);
        let slowest = |means: &[f64]| means.iter().copied().fold(0.0, f64::max);
        Ok(Row {
            count,
            bytes: src.len() * size_of::<f32>(),
            iterations,
            direct_us: slowest(&direct_us_by_rank),
            staged_us: slowest(&staged_us_by_rank),
            direct_us_by_rank,
            staged_us_by_rank,
        })
    }
}

/// Pinned if the rank has a GPU.
fn host_buffer(rank: &Rank, count: usize) -> Result<Box<dyn BufferMut<Element = f32>>> {
    Ok(match &rank.gpu {
        Some(gpu) => Box::new(DeviceBuffer::zeroed_in(gpu, cuda::MemoryKind::Pinned, count)?),
        None => Box::new(Array::zeroed(rank, count)?),
    })
}

impl Report for Outcome {
    fn lines(&self, machine: &Machine) -> Vec<String> {
        let mut lines = vec![format!("Allreduce, direct and staged: {}", setting(machine))];
        if machine.devices.is_empty() {
            lines.push("No GPU is used: host memory stands in for the GPU buffers.".into());
        }
        let place = |[gpus, place]: &[usize; 2]| format!("Device count {gpus} Local Rank: {place}");
        lines.extend(self.places.iter().map(place));
        if let [Row { count, direct_us_by_rank, staged_us_by_rank, .. }] = &self.results[..] {
            for (buffers, means) in
                [("GPU buffers", direct_us_by_rank), ("CPU buffers (+d2h +h2d)", staged_us_by_rank)]
            {
                lines.extend(means.iter().enumerate().map(|(rank, mean)| {
                    let seconds = mean / 1e6;
                    format!("Rank {rank} Allreduce ({count} floats) on {buffers}: time {seconds:.9} second.")
                }));
            }
        }
        lines.push(format!(
            "{:>12} {:>12} {:>12} {:>12} {:>14}",
            "floats", "bytes", "direct us", "staged us", "staged/direct"
        ));
        lines.extend(self.results.iter().map(
            |Row { count, bytes, direct_us, staged_us, .. }| {
                let ratio = staged_us / direct_us;
                format!("{count:>12} {bytes:>12} {direct_us:>12.2} {staged_us:>12.2} {ratio:>14.2}")
            },
        ));
        let faster = format!("{:?}", self.faster_at_last_count).to_lowercase();
        match self.crossover_count {
            Some(count) => lines.push(format!(
                "Crossover: {faster} is faster from {count} floats ({} bytes) on",
                count * size_of::<f32>()
            )),
            None if self.results.len() > 1 => {
                lines.push(format!("Crossover: none, {faster} is faster at every count"));
            }
            None => {}
        }
        lines
    }
}

#[test]
fn the_crossover_is_the_last_change_of_winner() {
    let crossover = |staged_us: &[f64]| {
        let row = |(count, &staged_us)| Row { count, staged_us, direct_us: 2.0, ..Row::default() };
        crossover(&Vec::from_iter((1..).zip(staged_us).map(row)))
    };
    assert_eq!(crossover(&[1.0, 3.0, 1.0, 3.0, 3.0]), Some(4));
    assert_eq!(crossover(&[3.0, 1.0]), Some(2));
    assert_eq!(crossover(&[3.0, 3.0]), None);
}
