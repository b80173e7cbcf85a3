//! Times contenders by turns, and then checks each one's result.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use serde::Serialize;
use ucc::{Allreduce, Op};

use crate::check::Buffers;
use crate::contender::Entrant;
use crate::error::Result;
use crate::layout::{Case, Layout};
use crate::rank::Rank;
use crate::stats::{Percentiles, Spread};

/// How often each of several contenders runs, so that a machine's moods reach all alike.
const TURNS: usize = 10;
/// The most calls that go back to back between two readings of the clock.
const LONGEST_BURST: usize = 16;
/// Percentiles come from the first samples, at most this many.
const MOST_SAMPLES: usize = 1 << 20;

/// What lies between two calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum IterationMode {
    /// A barrier, which is not timed, follows each call
    Isolated,
    /// Calls follow each other directly
    Streaming,
}

/// How many calls to make.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub warmup: usize,
    pub iterations: usize,
    pub mode: IterationMode,
}

/// Microseconds per call.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Times {
    /// Of the ranks' means.
    #[serde(flatten)]
    pub spread: Spread,
    /// Of the slowest rank in each sample.
    pub p50: f64,
    pub p99: f64,
}

/// One rank's times for one contender.
#[derive(Default)]
struct Stopwatch {
    total: Duration,
    samples: Vec<f64>,
}

impl Stopwatch {
    fn run(&mut self, rank: &Rank, entrant: &mut Entrant, calls: usize, plan: Schedule) -> Result {
        let is_isolated = plan.mode == IterationMode::Isolated;
        // Bursts hide the cost of the clock, and still leave a hundred samples.
        let burst = if is_isolated { 1 } else { (plan.iterations / 100).clamp(1, LONGEST_BURST) };
        self.samples.reserve(calls.div_ceil(burst).min(MOST_SAMPLES - self.samples.len()));
        let (world, contender, mut left) = (rank.world(), &mut *entrant.contender, calls);
        world.barrier()?;
        while left > 0 {
            let calls = burst.min(left);
            let start = Instant::now();
            contender.run(calls)?;
            let time = start.elapsed();
            self.total += time;
            if self.samples.len() < MOST_SAMPLES {
                self.samples.push(time.as_secs_f64() * 1e6 / calls as f64);
            }
            left -= calls;
            if is_isolated {
                world.barrier()?;
            }
        }
        // Nobody starts the next contender's work while a slower rank is still timed.
        Ok(world.barrier()?)
    }

    fn summarise(mut self, rank: &Rank, entrant: &Entrant, iterations: usize) -> Result<Times> {
        let mean = self.total.as_secs_f64() * 1e6 / iterations as f64;
        let mut means = rank.gather(if entrant.contender.is_idle() { f64::NAN } else { mean })?;
        means.retain(|mean| !mean.is_nan());
        rank.world().run(Allreduce::in_place(&mut self.samples, Op::Max))?;
        let slowest = Percentiles::of(self.samples);
        Ok(Times { spread: Spread::of(&means), p50: slowest.at(50.0), p99: slowest.at(99.0) })
    }
}

/// Times the entrants, whose calls have these layouts, one for each root. Then it checks them.
pub fn race(
    rank: &Rank,
    entrants: &mut [Entrant],
    (case, layouts): (&Case, &[Layout]),
    buffers: &mut Buffers,
    plan: Schedule,
) -> Result<Vec<Times>> {
    buffers.fill(case, &layouts[0])?;
    for entrant in &mut *entrants {
        Stopwatch::default().run(rank, entrant, plan.warmup, plan)?;
    }
    let turns = if entrants.len() == 1 { 1 } else { TURNS.min(plan.iterations) };
    let mut watches = Vec::from_iter(entrants.iter().map(|_| Stopwatch::default()));
    for turn in 0..turns {
        let calls = plan.iterations / turns + usize::from(turn < plan.iterations % turns);
        for place in 0..entrants.len() {
            let index = (place + turn) % entrants.len();
            watches[index].run(rank, &mut entrants[index], calls, plan)?;
        }
    }
    let mut times = Vec::new();
    for (watch, entrant) in watches.into_iter().zip(entrants) {
        check(rank, entrant, (case, layouts), buffers)?;
        times.push(watch.summarise(rank, entrant, plan.iterations)?);
    }
    Ok(times)
}

/// Makes one call for each root on fresh data, and checks it. No rank goes on if any fails.
fn check(
    rank: &Rank,
    entrant: &mut Entrant,
    (case, layouts): (&Case, &[Layout]),
    buffers: &mut Buffers,
) -> Result {
    if !entrant.contender.has_result() {
        return Ok(());
    }
    let (name, operation, index) = (&entrant.name, case.operation.name(), rank.index());
    let subject = format!("wrong result of {operation} ({name}) on rank {index}");
    entrant.contender.rewind();
    for layout in layouts {
        buffers.fill(case, layout)?;
        rank.world().barrier()?;
        entrant.contender.run(1)?;
        buffers.verify(case, layout, &subject)?;
    }
    Ok(rank.world().barrier()?)
}
