//! Outside graphs, each rank counts its way through a call in one flag, which all its peers wait on.
//!
//! So one write says that all of a round's sends are ready, and one that all its receives are read.
//! Each end of a message tells the other at which step that is. The count goes on from run to run,
//! so a graph, whose values are frozen, cannot use it.

use std::sync::atomic::Ordering::SeqCst;

use rustc_hash::FxHashMap;
use ucc_base::Result;

use crate::chunks::DeviceChunks;
use crate::flags::{FLAG_BYTES, Flags, FlagsHandle, Hold};
use crate::negotiate::IMPORTERS;
use crate::resources::CallResources;
use crate::round::ResolvedRound;

/// The start of a rank's shared flags. In a graph the counter is 0 between replays.
pub const COUNTER: usize = IMPORTERS + 1;
/// How far the counter goes in one run.
pub const STEPS: usize = COUNTER + 1;
/// 1 more than a rank that has failed, and has raised the counter to release its own stream.
const RAISED_BY: usize = STEPS + 1;
pub const FIRST_MESSAGE: usize = RAISED_BY + 1;

/// The steps of a round. Those between them are for its chunks.
#[derive(Clone, Copy)]
pub struct RoundSteps {
    pub ready: u32,
    pub done: u32,
}

/// They depend only on the plan, since peers are told before the paths are agreed.
pub fn number(rounds: &[ResolvedRound], chunks: DeviceChunks) -> Vec<RoundSteps> {
    let steps = rounds.iter().scan(0, |last, round| {
        let turns = round.sends.iter().chain(&round.recvs).map(|it| chunks.count(it.bytes)).max();
        let ready = *last + 1;
        *last = ready + 2 * turns.unwrap_or(0) as u32 + 1;
        Some(RoundSteps { ready, done: *last })
    });
    steps.collect()
}

/// A value that rises by `per_run` with each run.
#[derive(Clone, Copy)]
pub struct Count {
    pub first: u32,
    pub per_run: u32,
}

impl Count {
    /// The number of the run itself.
    pub const RUN: Self = Self { first: 1, per_run: 1 };

    pub fn at(self, run: u32) -> u32 {
        self.first.wrapping_add(run.wrapping_sub(1).wrapping_mul(self.per_run))
    }
}

/// What a stream waits for in a flag.
#[derive(Clone, Copy)]
pub enum Until {
    Bits(u32),
    AtLeast(Count),
}

/// A flag that a peer's stream or host writes.
#[derive(Clone)]
pub struct Awaited {
    pub rank: usize,
    pub flags: Flags,
    pub index: usize,
    /// Its address for the device.
    pub address: usize,
    pub until: Until,
}

impl Awaited {
    pub fn is_met(&self, run: u32) -> bool {
        let value = self.flags.get(self.index).load(SeqCst);
        match self.until {
            Until::Bits(bits) => value & bits != 0,
            Until::AtLeast(count) => value.wrapping_sub(count.at(run)) as i32 >= 0,
        }
    }

    /// Lets the stream of the failed rank `by` pass in all runs up to `run`. Only it waits for the
    /// bits. But a counter also releases other streams, so their ranks must be able to tell.
    pub fn release(&self, run: u32, by: usize) {
        let flag = self.flags.get(self.index);
        match self.until {
            _ if self.is_met(run) => {}
            Until::Bits(bits) => drop(flag.fetch_or(bits, SeqCst)),
            Until::AtLeast(count) => {
                self.flags.get(RAISED_BY).store(by as u32 + 1, SeqCst);
                flag.store(count.at(run), SeqCst);
            }
        }
    }
}

/// The failed rank that has raised this counter, if one has.
pub fn raised_by(flags: &Flags) -> Option<usize> {
    (flags.get(RAISED_BY).load(SeqCst) as usize).checked_sub(1)
}

/// The shared flags of a call's peers. A peer may be through the call, and free them, before this
/// rank's stream has looked.
#[derive(Default)]
pub struct PeerFlags(FxHashMap<FlagsHandle, Hold>);

impl PeerFlags {
    pub fn hold(&mut self, flags: &Flags) {
        self.0.entry(flags.handle()).or_insert_with(|| flags.hold());
    }

    /// A step of the counter in `flags`, which are those of `rank`.
    pub fn step(
        &mut self,
        (rank, flags): (usize, &Flags),
        step: u32,
        call: &CallResources,
    ) -> Result<Awaited> {
        self.hold(flags);
        let address = call.address_of(flags)? + COUNTER * FLAG_BYTES;
        let until = Until::AtLeast(Count { first: step, per_run: flags.get(STEPS).load(SeqCst) });
        Ok(Awaited { rank, flags: flags.clone(), index: COUNTER, address, until })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Flags> {
        self.0.values().map(|hold| &**hold)
    }
}

const HANDLE_FLAGS: usize = size_of::<FlagsHandle>() / FLAG_BYTES;

/// What the two ends of a message write before its flags, for each other's host to read.
pub struct MessageHeader<'a> {
    pub flags: &'a Flags,
    pub first: usize,
}

impl MessageHeader<'_> {
    const READY: usize = 0;
    const DONE: usize = 1;
    const RECEIVER: usize = 2;
    pub const FLAGS: usize = Self::RECEIVER + HANDLE_FLAGS;

    /// The sender's step at which the message is ready.
    pub fn ready(&self) -> u32 {
        self.get(Self::READY)
    }

    pub fn set_ready(&self, step: u32) {
        self.set(Self::READY, step);
    }

    /// The receiver's flags, and its step at which the message is read.
    pub fn done(&self) -> (FlagsHandle, u32) {
        let words: [u32; HANDLE_FLAGS] =
            std::array::from_fn(|index| self.get(Self::RECEIVER + index));
        (bytemuck::cast(words), self.get(Self::DONE))
    }

    pub fn set_done(&self, receiver: FlagsHandle, step: u32) {
        let words: &[u32] = bytemuck::cast_slice(std::slice::from_ref(&receiver));
        (Self::RECEIVER..).zip(words).for_each(|(index, &word)| self.set(index, word));
        self.set(Self::DONE, step);
    }

    fn get(&self, index: usize) -> u32 {
        self.flags.get(self.first + index).load(SeqCst)
    }

    fn set(&self, index: usize, value: u32) {
        self.flags.get(self.first + index).store(value, SeqCst);
    }
}

#[test]
fn a_count_is_compared_round_its_wrap() {
    let flags = crate::flags::FlagPool::default().take(FIRST_MESSAGE).unwrap();
    let (count, run) = (Count { first: 3, per_run: 4 }, 1 << 30);
    let awaited =
        Awaited { rank: 1, flags, index: COUNTER, address: 0, until: Until::AtLeast(count) };
    awaited.flags.get(COUNTER).store(count.at(run), SeqCst);
    assert!(count.at(run + 1) < count.at(run) && awaited.is_met(run) && !awaited.is_met(run + 1));
    awaited.release(run, 5);
    assert_eq!(raised_by(&awaited.flags), None);
    awaited.release(run + 1, 5);
    assert!(awaited.is_met(run + 1) && raised_by(&awaited.flags) == Some(5));
}
