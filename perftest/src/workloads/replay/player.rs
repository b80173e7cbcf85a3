//! Runs one rank's program. Buffers are filled and checked in batches, between the timed steps.

use ucc::Team;

use super::flight::{self, Flight};
use crate::error::Result;
use crate::memory;
use crate::random::Random;
use crate::rank::Rank;
use crate::workloads::Stopwatch;
use crate::workloads::data::Data;
use crate::workloads::trace::{Call, Program, Step};

/// A batch holds this much, or one call. A trace that is one batch keeps its buffers for all passes.
const BATCH_BYTES: usize = 256 << 20;
/// What a call counts for at least, since each has allocations of its own.
const LEAST_BYTES: usize = 16 << 10;

pub struct Player<'a> {
    rank: &'a Rank,
    program: &'a Program,
    seed: u64,
    teams: Vec<Team>,
    flights: Vec<Option<Box<dyn Flight>>>,
}

fn footprint(call: &Call) -> usize {
    ((call.input + call.output) * call.dtype.bytes()).max(LEAST_BYTES)
}

/// The end of the batch that starts with the call `first`.
fn batch_end(calls: &[Call], first: usize) -> usize {
    let mut bytes = 0;
    let fits = |call: &&Call| {
        bytes += footprint(call);
        bytes <= BATCH_BYTES
    };
    first + calls[first..].iter().take_while(fits).count().max(1)
}

/// The most memory that a pass holds: a batch, and the calls still running when it starts.
fn peak_bytes(Program { calls, steps, .. }: &Program) -> usize {
    let (mut peak, mut running, mut prepared) = (0usize, 0usize, 0);
    for &step in steps {
        match step {
            Step::Post(index) => {
                if index == prepared {
                    prepared = batch_end(calls, index);
                    let batch = calls[index..prepared].iter().map(footprint).sum();
                    peak = peak.max(running.saturating_add(batch));
                }
                running = running.saturating_add(footprint(&calls[index]));
            }
            Step::Wait(index) => running = running.saturating_sub(footprint(&calls[index])),
        }
    }
    peak
}

impl<'a> Player<'a> {
    pub fn new(rank: &'a Rank, program: &'a Program, seed: u64) -> Result<Self> {
        let largest = program.calls.iter().max_by_key(|call| call.bytes());
        let advice = largest.map(|call| format!("the largest call is {}", program.describe(call)));
        memory::ensure_room(rank, peak_bytes(program), &advice.unwrap_or_default())?;
        let mut teams = Vec::new();
        for group in &program.groups {
            // The label keeps apart groups of the same ranks, of which a rank may use only some.
            let name = Vec::from_iter(group.name.bytes().map(u64::from));
            let label = Random::new(&name).bits();
            teams.push(rank.context().raw().team(&group.ranks, label)?.into());
        }
        let flights = program.calls.iter().map(|_| None).collect();
        Ok(Self { rank, program, seed, teams, flights })
    }

    /// Runs the program once, and gives the microseconds in each call's post and wait.
    pub fn play(&mut self, pass: usize, tick: &dyn Fn()) -> Result<Vec<f64>> {
        let Program { calls, steps, .. } = self.program;
        let (mut times, mut ended) = (vec![0.0; calls.len()], Vec::new());
        let is_one_batch = batch_end(calls, 0) >= calls.len();
        let mut prepared = self.prepare(pass, 0)?;
        self.rank.world().barrier()?;
        for &step in steps {
            if step == Step::Post(prepared) {
                self.check(pass, ended.drain(..), false)?;
                prepared = self.prepare(pass, prepared)?;
            }
            let (Step::Post(index) | Step::Wait(index)) = step;
            let flight = self.flights[index].as_mut().expect("its batch has been prepared");
            let mut watch = Stopwatch::start();
            match step {
                Step::Post(_) => flight.post(&self.teams[calls[index].group])?,
                Step::Wait(_) => flight.wait()?,
            }
            times[index] += watch.lap();
            if step == Step::Wait(index) {
                ended.push(index);
                tick();
            }
        }
        // The checks must not take the core of a rank that is still being timed.
        self.rank.world().barrier()?;
        self.check(pass, ended.into_iter(), is_one_batch)?;
        Ok(times)
    }

    fn data(&self, pass: usize, call: &Call) -> Data {
        Data::new(self.teams[call.group].size(), &[self.seed, pass as u64, call.meeting as u64])
    }

    /// Fills the batch that starts with the call `first`, and gives its end.
    fn prepare(&mut self, pass: usize, first: usize) -> Result<usize> {
        let calls = &self.program.calls;
        let end = batch_end(calls, first).min(calls.len());
        for (index, call) in calls.iter().enumerate().take(end).skip(first) {
            let mut flight = match self.flights[index].take() {
                Some(flight) => flight,
                None => flight::prepare(self.rank, &self.teams[call.group], call)?,
            };
            flight.fill(self.data(pass, call))?;
            self.flights[index] = Some(flight);
        }
        Ok(end)
    }

    fn check(&mut self, pass: usize, ended: impl Iterator<Item = usize>, keep: bool) -> Result {
        for index in ended {
            let call = &self.program.calls[index];
            let mut flight = self.flights[index].take().expect("the call has just run");
            let what = || format!("{} on rank {}", self.program.describe(call), self.rank.index());
            flight.check(self.data(pass, call), &what)?;
            self.flights[index] = keep.then_some(flight);
        }
        Ok(())
    }
}

#[test]
fn memory_is_counted_for_a_batch_and_the_calls_that_outlast_theirs() {
    use crate::workloads::trace::Kind;
    let call = |mebibytes: usize| Call { input: mebibytes << 20, ..Call::new(1, Kind::Send, 0) };
    let calls = [100, 100, 300, 10].map(call).to_vec();
    assert_eq!([0, 2, 3].map(|first| batch_end(&calls, first)), [2, 3, 4]);
    let (post, wait) = (Step::Post, Step::Wait);
    let steps = vec![post(0), post(1), wait(1), post(2), wait(2), wait(0), post(3), wait(3)];
    assert_eq!(peak_bytes(&Program { calls, steps, ..Program::default() }), 400 << 20);
}
