//! Random mixes of collectives, in which a rank is killed, stopped or delayed at a random point.
//!
//! `UCC_TEST_CHAOS_ROUNDS` sets how many rounds run, and `UCC_TEST_CHAOS_SEED` the first one's seed.
//! A seed fixes the calls and the fault. Where in a call the fault strikes is up to the scheduler.

use std::collections::VecDeque;
use std::time::Duration;

use ucc::cuda::{DeviceBuffer, Gpu};
use ucc::*;
use ucc_fake_cuda::FakeCuda;
use ucc_tests::usage::{descriptors, mappings};
use ucc_tests::{Case, Prepared, Ranks, mix};

use super::assert_lost;
use super::system::{signal_after, stop_after};

const CALLS: usize = 10;
const TIMEOUT: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Medium {
    SharedMemory,
    Ucx,
    Gpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Kill,
    /// For long enough to be checked and probed.
    Stop,
    /// For longer than the calls' timeout.
    StopTooLong,
    Abort,
    /// Only those that every round has.
    Delays,
}

/// What all ranks know of a round.
#[derive(Clone, Copy, Debug)]
struct Round {
    seed: u64,
    medium: Medium,
    ranks: usize,
    fault: Fault,
    victim: usize,
    /// The fault comes this long after the victim has reached this call.
    moment: (usize, Duration),
    calls_in_flight: usize,
}

/// A number below `bound`, fixed by the others.
fn pick(bound: usize, numbers: &[u64]) -> usize {
    (mix(numbers) >> 8) as usize % bound
}

impl Round {
    fn new(seed: u64, medium: Medium) -> Self {
        use Fault::*;
        let ranks = 2 + pick(4, &[seed, 0]);
        let delay = Duration::from_micros(pick(2 << pick(11, &[seed, 1]), &[seed, 2]) as u64);
        Self {
            seed,
            medium,
            ranks,
            fault: [Kill, Stop, Kill, StopTooLong, Abort, Kill, Delays][seed as usize % 7],
            victim: pick(ranks, &[seed, 3]),
            moment: (pick(CALLS, &[seed, 4]), delay),
            calls_in_flight: 1 + pick(3, &[seed, 5]),
        }
    }

    fn case(&self, number: usize) -> Case {
        let seed = mix(&[self.seed, 6, number as u64]);
        let most = [3, 100, 3_000, 30_000][pick(4, &[seed, 0])];
        Case {
            collective: Collective::ALL[pick(Collective::ALL.len(), &[seed, 1])],
            count: pick(most, &[seed, 2]),
            datatype: [Datatype::Uint8, Datatype::Int32, Datatype::Int64][pick(3, &[seed, 3])],
            root: pick(self.ranks, &[seed, 4]),
            in_place: pick(2, &[seed, 5]) == 0,
            seed,
        }
    }

    fn job(&self) -> Ranks {
        let job = match self.medium {
            Medium::SharedMemory => Ranks::new(self.ranks),
            Medium::Ucx => {
                let node =
                    |rank| if rank < 2 { rank } else { pick(3, &[self.seed, 7, rank as u64]) };
                let job = Ranks::on_nodes(&Vec::from_iter((0..self.ranks).map(node)));
                let job = job.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo");
                let prefix = std::env::var("UCC_TEST_UCX_PREFIX").into_iter();
                prefix.fold(job, |job, prefix| job.env("UCC_TL_UCP_LIBRARY", prefix))
            }
            Medium::Gpu => {
                let set = |job: Ranks, (name, value): &(String, std::ffi::OsString)| {
                    job.env(name, value.display())
                };
                FakeCuda::new().env().iter().fold(Ranks::new(self.ranks), set)
            }
        };
        // Small messages are then read directly too.
        let job = job.env("UCC_TL_SHM_EAGER_MAX", ["auto", "2K"][pick(2, &[self.seed, 8])]);
        let job = job.env("UCC_TEST_CHAOS_ROUND", format!("{self:?}"));
        if self.fault == Fault::Kill { job.expect_death(self.victim) } else { job }
    }

    fn play(&self, me: usize) -> Result<()> {
        let gpu = if self.medium == Medium::Gpu { Some(Gpu::open(0)?) } else { None };
        let before = (descriptors(), mappings());
        let has_thread = pick(3, &[self.seed, 9, me as u64]) == 0;
        let context = Context::builder().progress_thread(has_thread).build()?;
        let (world, mut in_flight) = (context.world(), VecDeque::new());

        let outcome = self.run_calls(world, gpu.as_ref(), &mut in_flight);
        if self.fault == Fault::Kill && me == self.victim {
            // A kill is not instant, and the others must not get through the barrier meanwhile.
            outcome.clone()?;
            std::thread::sleep(Duration::from_secs(60));
        }
        match (self.fault, outcome.and_then(|()| world.barrier())) {
            (Fault::Kill, Err(error)) => assert_lost(&error, self.victim),
            (Fault::Abort, Err(error)) => assert_eq!(error.kind(), ErrorKind::Aborted, "{error}"),
            (Fault::StopTooLong, Err(error)) => {
                assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}")
            }
            (Fault::Kill | Fault::Abort, Ok(())) => panic!("the fault went unnoticed"),
            (_, outcome) => outcome?,
        }
        // A call may have succeeded behind the one that failed.
        in_flight.iter_mut().for_each(|call| drop(call.finish()));
        let left = Vec::from_iter(in_flight.iter().map(|call| call.prepared.dst.bytes.clone()));

        let is_alive = |rank: &usize| self.fault != Fault::Kill || *rank != self.victim;
        let survivors = world.subset(&Vec::from_iter((0..self.ranks).filter(is_alive)))?.unwrap();
        for number in CALLS..CALLS + 2 {
            Call::post(&self.case(number), &survivors, gpu.as_ref(), None)?.finish()?;
        }
        survivors.barrier()?;
        for (call, left) in in_flight.iter_mut().zip(left) {
            call.download()?;
            assert!(call.prepared.dst.bytes == left, "a buffer changed after its call's end");
        }
        drop((in_flight, survivors, context));
        // UCX and a GPU driver keep descriptors of their own for the life of the process.
        assert!(self.medium != Medium::SharedMemory || descriptors() == before.0);
        assert_eq!(mappings(), before.1);
        Ok(())
    }

    /// Leaves the call that failed, and those behind it, in `in_flight`.
    fn run_calls(
        &self,
        team: &Team,
        gpu: Option<&Gpu>,
        in_flight: &mut VecDeque<Call>,
    ) -> Result<()> {
        let (me, (call_at_fault, delay)) = (team.rank(), self.moment);
        let timeout = (self.fault == Fault::StopTooLong).then_some(TIMEOUT);
        for number in 0..CALLS + self.calls_in_flight - 1 {
            if pick(8, &[self.seed, 10, me as u64, number as u64]) == 0 {
                std::thread::sleep(delay);
            }
            let strikes = me == self.victim && number == call_at_fault;
            match self.fault {
                Fault::Kill if strikes => signal_after(libc::SIGKILL, delay, Duration::ZERO),
                Fault::Stop | Fault::StopTooLong if strikes => stop_after(delay, 4 * TIMEOUT),
                _ => {}
            }
            if number < CALLS {
                in_flight.push_back(Call::post(&self.case(number), team, gpu, timeout)?);
            }
            if strikes && self.fault == Fault::Abort {
                team.abort("chaos");
            }
            if number + 1 >= self.calls_in_flight {
                in_flight[0].finish()?;
                in_flight.pop_front();
            }
        }
        Ok(())
    }
}

/// A posted case with its buffers.
struct Call {
    request: raw::Request,
    prepared: Prepared,
    on_device: Option<[DeviceBuffer<u8>; 2]>,
}

impl Call {
    fn post(
        case: &Case,
        team: &Team,
        gpu: Option<&Gpu>,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let (mut prepared, mut on_device) = (case.prepare(team), None);
        let mut call = match gpu {
            None => prepared.host_call(),
            Some(gpu) => {
                let upload = |bytes| DeviceBuffer::from_slice(gpu, bytes);
                let sides = [upload(&prepared.src.bytes)?, upload(&prepared.dst.bytes)?];
                let [src, dst] = on_device.insert(sides);
                prepared.call(src.as_mut_ptr(), dst.as_mut_ptr(), Memory::Device)
            }
        };
        call.timeout = timeout;
        // SAFETY: the buffers stay beside the request, and every call is finished.
        let mut request = unsafe { team.raw().init(&call)? };
        request.post()?;
        Ok(Self { request, prepared, on_device })
    }

    /// Waits for the end. If that is a success, every byte is right.
    fn finish(&mut self) -> Result<()> {
        let outcome = self.request.wait();
        self.download()?;
        outcome.map(|()| self.prepared.verify())
    }

    fn download(&mut self) -> Result<()> {
        if let Some([src, dst]) = &self.on_device {
            src.download(0, &mut self.prepared.src.bytes)?;
            dst.download(0, &mut self.prepared.dst.bytes)?;
        }
        Ok(())
    }
}

fn chaos(medium: Medium, usual_rounds: u64) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = setting("UCC_TEST_CHAOS_SEED").unwrap_or(0);
    for seed in first..first + setting("UCC_TEST_CHAOS_ROUNDS").unwrap_or(usual_rounds) {
        let round = Round::new(seed, medium);
        round.job().watchdog(Duration::from_secs(45)).run_bare(|me| round.play(me));
    }
}

#[test]
fn over_shared_memory() {
    chaos(Medium::SharedMemory, 21);
}

#[test]
#[ignore = "needs UCX"]
fn over_ucx() {
    chaos(Medium::Ucx, 7);
}

#[test]
fn on_the_stand_in_gpu() {
    chaos(Medium::Gpu, 7);
}
