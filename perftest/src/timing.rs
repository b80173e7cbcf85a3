//! Times contenders by turns, and then checks each one's result.

use std::time::{Duration, Instant, SystemTime};

use clap::ValueEnum;
use serde::Serialize;
use ucc::raw::{Buffer, Call};
use ucc::{Allreduce, Collective, Op};

use crate::check::{Buffers, ChangingInput, Input};
use crate::contender::{Contender, Entrant};
use crate::error::{Error, Result};
use crate::layout::Calls;
use crate::rank::Rank;
use crate::stats::{Percentiles, Spread};

/// How often each of several contenders runs, so that a machine's moods reach all alike.
const TURNS: usize = 10;
/// The most calls that go back to back between two readings of the clock.
const LONGEST_BURST: usize = 16;
/// Percentiles come from the first samples, at most this many.
const MOST_SAMPLES: usize = 1 << 20;
/// The turns of each contender in [`race_in_pairs`], and the time that the calls of one should take.
const PAIRED_TURNS: usize = 11;
const PAIRED_TURN_US: f64 = 2000.0;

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
    /// What is written before each call. Without it, all timed calls have the same input.
    pub input: Option<Input>,
}

impl Schedule {
    /// A barrier between calls, which all have the same input.
    pub fn isolated(warmup: usize, iterations: usize) -> Self {
        Self { warmup, iterations, mode: IterationMode::Isolated, input: None }
    }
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
    /// Whether there was a result to check afterwards. A wrong one ends the run.
    #[serde(skip)]
    pub is_checked: bool,
}

/// One rank's times for one contender.
#[derive(Default)]
struct Stopwatch {
    total: Duration,
    samples: Vec<f64>,
}

/// What the contenders of one size share on a rank.
struct Track<'a> {
    calls: Calls<'a>,
    buffers: &'a mut Buffers,
    changing: Option<ChangingInput>,
}

impl<'a> Track<'a> {
    fn new(calls: Calls<'a>, buffers: &'a mut Buffers, input: Option<Input>) -> Result<Self> {
        let Calls { case, layouts, .. } = calls;
        buffers.fill(case, &layouts[0])?;
        let changing = input.map(|input| ChangingInput::new(input, case, layouts, buffers));
        Ok(Self { calls, buffers, changing })
    }

    /// Gives an entrant one turn of so many calls, and `record` the time of each `burst` of them.
    fn turn(
        &mut self,
        entrant: &mut Entrant,
        (calls, burst): (usize, usize),
        mode: IterationMode,
        mut record: impl FnMut(Duration, usize),
    ) -> Result {
        let (world, subject) = (self.calls.rank.world(), self.subject(entrant));
        let Entrant { contender, next_root, .. } = entrant;
        let burst = if self.changing.is_some() { 1 } else { burst };
        if self.changing.is_some() {
            *next_root = 0;
        }
        let mut roots = Vec::with_capacity(burst);
        world.barrier()?;
        for done in (0..calls).step_by(burst) {
            let (calls, places) = (burst.min(calls - done), self.calls.layouts.len());
            roots.clear();
            roots.extend((*next_root..).take(calls).map(|place| place % places));
            *next_root = (*next_root + calls) % places;
            if let Some(changing) = &mut self.changing {
                changing.write(roots[0], self.buffers);
            }
            contender.prepare(roots[0])?;
            if mode == IterationMode::Isolated {
                world.barrier()?;
            }
            let start = Instant::now();
            contender.run(&roots)?;
            record(start.elapsed(), calls);
            if let Some(changing) = &self.changing {
                changing.verify(roots[0], self.buffers, &subject)?;
            }
        }
        // Nobody starts the next contender's work while a slower rank is still timed.
        self.leave(&**contender)
    }

    /// A barrier after calls. A call may return while its library still holds data for a peer.
    fn leave(&self, contender: &dyn Contender) -> Result {
        let barrier = Call::new(Collective::Barrier, Buffer::NONE, Buffer::NONE);
        // SAFETY: the call has no buffers.
        let mut request = unsafe { self.calls.rank.world().raw().init(&barrier) }?;
        request.post()?;
        while !request.test()? {
            contender.progress();
            std::thread::yield_now();
        }
        Ok(())
    }

    fn subject(&self, entrant: &Entrant) -> String {
        let (name, operation) = (&entrant.name, self.calls.case.operation.name());
        format!("wrong result of {operation} ({name}) on rank {}", self.calls.rank.index())
    }

    /// Makes one call for each root on new data, and checks it. No rank goes on if any fails.
    /// Says whether there was anything to check.
    fn check(&mut self, entrant: &mut Entrant) -> Result<bool> {
        let Calls { rank, case, layouts, .. } = self.calls;
        let (subject, contender) = (self.subject(entrant), &mut *entrant.contender);
        if !contender.has_result() {
            return Ok(false);
        }
        for (root, layout) in layouts.iter().enumerate() {
            self.buffers.fill(case, layout)?;
            contender.prepare(root)?;
            self.leave(contender)?;
            contender.run(&[root])?;
            self.buffers.verify(case, layout, &subject)?;
        }
        self.leave(contender)?;
        let has_one_clock = rank.node_mates.len() == rank.size();
        if case.operation.collective() == Some(Collective::Barrier) && has_one_clock {
            return self.check_barrier(contender, &subject).map(|()| true);
        }
        Ok(case.operation.moves_data())
    }

    /// The first rank comes late, and nobody may leave before it has come.
    fn check_barrier(&self, contender: &mut dyn Contender, subject: &str) -> Result {
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        if self.calls.rank.is_first() {
            std::thread::sleep(Duration::from_millis(2));
        }
        let came = now();
        contender.run(&[0])?;
        let left = now();
        self.leave(contender)?;
        if left < self.calls.rank.gather(came)?[0] {
            return Err(Error::Failed(format!("{subject}: it left before rank 0 had come")));
        }
        Ok(())
    }
}

impl Stopwatch {
    fn run(
        &mut self,
        track: &mut Track,
        entrant: &mut Entrant,
        calls: usize,
        plan: Schedule,
    ) -> Result {
        let is_isolated = plan.mode == IterationMode::Isolated;
        // Bursts hide the cost of the clock, and still leave a hundred samples.
        let burst = if is_isolated { 1 } else { (plan.iterations / 100).clamp(1, LONGEST_BURST) };
        self.samples.reserve(calls.min(MOST_SAMPLES - self.samples.len()));
        let messages = track.calls.case.messages();
        track.turn(entrant, (calls, burst), plan.mode, |time, calls| {
            self.total += time;
            if self.samples.len() < MOST_SAMPLES {
                self.samples.push(time.as_secs_f64() * 1e6 / (calls * messages) as f64);
            }
        })
    }

    fn summarise(
        mut self,
        rank: &Rank,
        entrant: &Entrant,
        count: usize,
        is_checked: bool,
    ) -> Result<Times> {
        let mean = self.total.as_secs_f64() * 1e6 / count as f64;
        let mut means = rank.gather(if entrant.contender.is_idle() { f64::NAN } else { mean })?;
        means.retain(|mean| !mean.is_nan());
        rank.world().run(Allreduce::in_place(&mut self.samples, Op::Max))?;
        let slowest = Percentiles::of(self.samples);
        Ok(Times {
            spread: Spread::of(&means),
            p50: slowest.at(50.0),
            p99: slowest.at(99.0),
            is_checked,
        })
    }
}

/// Times the entrants, which make these calls. Then it checks them.
pub fn race(
    entrants: &mut [Entrant],
    call: Calls,
    buffers: &mut Buffers,
    plan: Schedule,
) -> Result<Vec<Times>> {
    let mut track = Track::new(call, buffers, plan.input)?;
    for entrant in &mut *entrants {
        Stopwatch::default().run(&mut track, entrant, plan.warmup, plan)?;
    }
    let turns = if entrants.len() == 1 { 1 } else { TURNS.min(plan.iterations) };
    let mut watches = Vec::from_iter(entrants.iter().map(|_| Stopwatch::default()));
    for turn in 0..turns {
        let calls = plan.iterations / turns + usize::from(turn < plan.iterations % turns);
        for place in 0..entrants.len() {
            let index = (place + turn) % entrants.len();
            watches[index].run(&mut track, &mut entrants[index], calls, plan)?;
        }
    }
    let mut times = Vec::new();
    for (watch, entrant) in watches.into_iter().zip(entrants) {
        let (count, is_checked) = (plan.iterations * call.case.messages(), track.check(entrant)?);
        times.push(watch.summarise(call.rank, entrant, count, is_checked)?);
    }
    Ok(times)
}

/// Medians over a contender's turns.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Paired {
    /// Microseconds per call, on the slowest rank.
    pub time_us: f64,
    /// That time over the first contender's in the same round of turns.
    pub ratio: f64,
}

/// As [`race`], in turns so short that neighbouring ones meet the same state of the machine.
pub fn race_in_pairs(
    entrants: &mut [Entrant],
    call: Calls,
    buffers: &mut Buffers,
    input: Input,
) -> Result<Vec<Paired>> {
    let mut track = Track::new(call, buffers, Some(input))?;
    entrants.iter_mut().try_for_each(|entrant| track.check(entrant).map(drop))?;
    let mut turn = |entrant: &mut Entrant, calls: usize| -> Result<f64> {
        // The first call takes the caches over from the last contender, and does not count.
        let mut total = None;
        let record = |time, _| total = Some(total.map_or(Duration::ZERO, |total| total + time));
        track.turn(entrant, (calls + 1, 1), IterationMode::Streaming, record)?;
        let mean = total.unwrap_or_default().as_secs_f64() * 1e6 / calls as f64;
        Ok(Spread::of(&call.rank.gather(mean)?).max.max(1e-3))
    };
    let mut calls = Vec::new();
    for entrant in &mut *entrants {
        let fitting = (PAIRED_TURN_US / turn(entrant, 4)?) as usize;
        calls.push((fitting + 1).next_multiple_of(call.layouts.len().max(2)));
    }
    let mut rounds = vec![vec![0.0; entrants.len()]; PAIRED_TURNS];
    for (round, times) in rounds.iter_mut().enumerate() {
        for index in (0..times.len()).map(|place| (place + round) % calls.len()) {
            times[index] = turn(&mut entrants[index], calls[index])?;
        }
    }
    entrants.iter_mut().try_for_each(|entrant| track.check(entrant).map(drop))?;
    let median =
        |of: &dyn Fn(&Vec<f64>) -> f64| Percentiles::of(rounds.iter().map(of).collect()).at(50.0);
    let paired = |index: usize| Paired {
        time_us: median(&|times| times[index]),
        ratio: median(&|times| times[index] / times[0]),
    };
    Ok((0..entrants.len()).map(paired).collect())
}
