//! Seeded random jobs of 2 to 16 ranks, with sub-teams and up to four nodes. Each seed gives one job
//! with a planted culprit and one that is healthy but slow. `UCC_TEST_STALL_SEEDS=0..100` runs more.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ucc::internals::status::diagnosis::{Cause, verdict};
use ucc::internals::status::find_jobs;
use ucc::*;
use ucc_tests::{Ranks, mix};

use super::*;

const STEPS: u64 = 12;
const SUB_TEAMS: u64 = 3;
/// Past the first check for a deadlock.
const SLOWEST_MS: u64 = 3600;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Asleep,
    Spinning,
    Stopped,
    Late,
    WrongCall,
}

/// Each seed is run by one of five tests.
fn seeds(part: u64) -> impl Iterator<Item = u64> {
    let range = std::env::var("UCC_TEST_STALL_SEEDS").unwrap_or("0..5".into());
    let (first, end) = range.split_once("..").expect("UCC_TEST_STALL_SEEDS is like 0..100");
    (first.parse().unwrap()..end.parse::<u64>().unwrap()).filter(move |seed| seed % 5 == part)
}

/// A job, as all its ranks derive it.
#[derive(Clone, Copy)]
struct Job {
    seed: u64,
    size: usize,
}

impl Job {
    fn new(seed: u64) -> Self {
        Self { seed, size: 2 + (mix(&[seed, 0]) % 15) as usize }
    }

    fn pick(&self, what: [u64; 2], among: usize) -> usize {
        (mix(&[self.seed, what[0], what[1], 1]) % among as u64) as usize
    }

    fn ranks(&self) -> Ranks {
        let nodes = 1 + self.pick([1, 0], 4);
        let layout = Vec::from_iter((0..self.size as u64).map(|rank| self.pick([2, rank], nodes)));
        let job = if nodes == 1 { Ranks::new(self.size) } else { Ranks::on_nodes(&layout) };
        job.env("UCC_ON_DEADLOCK", "error").env("SEED", self.seed).watchdog(Duration::from_secs(60))
    }

    /// The rank and the step at which it does something else.
    fn planted(&self) -> (usize, u64) {
        (self.pick([3, 0], self.size), self.pick([4, 0], STEPS as usize) as u64)
    }

    /// Runs its calls, and `before_step` ahead of each. The planted step is on the world if
    /// `needs_all`, and so is the last.
    fn run(
        &self,
        world: &Team,
        needs_all: bool,
        mut before_step: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let shuffled = |team: u64| {
            let mut ranks = Vec::from_iter(0..self.size);
            ranks.sort_by_key(|&rank| mix(&[self.seed, team, rank as u64, 2]));
            world.subset(&ranks[..2 + self.pick([5, team], self.size - 1)])
        };
        let sub_teams = (0..SUB_TEAMS).map(shuffled).collect::<Result<Vec<_>>>()?;
        world.barrier()?;
        for step in 0..=STEPS {
            before_step(step)?;
            let is_common = step == STEPS || needs_all && step == self.planted().1;
            let team =
                sub_teams.get(self.pick([6, step], SUB_TEAMS as usize + 1)).filter(|_| !is_common);
            let Some(team) = team.map_or(Some(world), Option::as_ref) else { continue };
            let (me, size, count) =
                (team.rank(), team.size(), [1, 300, 20_000][self.pick([7, step], 3)]);
            match self.pick([8, step], if is_common { 3 } else { 6 }) {
                0 => team.barrier()?,
                1 => team.run(Allreduce::in_place(vec![1u8; count], Op::Max))?,
                2 => team.run(Alltoall::in_place(vec![1u8; count.min(300) * size]))?,
                3 => team.run(Bcast::new(vec![1u8; count], self.pick([9, step], size)))?,
                4 => team.run(Allgather::new(vec![1u8; count], vec![0; count * size]))?,
                _ => {
                    let send = SendTo::new(vec![1u8; count], (me + 1) % size, 0);
                    team.run((send, RecvFrom::new(vec![0u8; count], (me + size - 1) % size, 0)))?;
                }
            }
        }
        Ok(())
    }
}

/// Runs `body`, and meanwhile shows `look` the verdict that `ucc_status` would give.
fn watched<T>(
    after: Duration,
    mut look: impl FnMut(Option<Cause>) + Send,
    body: impl FnOnce() -> T,
) -> T {
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let job = find_jobs(Some(std::process::id())).pop().expect("this process is a rank");
            while !has_ended.load(Relaxed) {
                look(verdict(&job.survey(), after));
                sleep_ms(200);
            }
        });
        (body(), has_ended.store(true, Relaxed)).0
    })
}

fn plant(fault: Fault) {
    for job in seeds(fault as u64).map(Job::new) {
        let (culprit, at) = job.planted();
        let ranks = match fault {
            Fault::WrongCall => job.ranks(),
            Fault::Late => job.ranks().env("UCC_STALL_TIME", "1s"),
            _ => job
                .ranks()
                .env("UCC_STALL_TIME", "1s")
                .env("UCC_TIMEOUT", "3s")
                .expect_death(culprit),
        };
        let outputs = ranks.run_bare(|me| {
            let context = connect()?;
            let (world, other) = (context.world(), context.world().duplicate()?);
            introduce(&context);
            let misbehave = |step| match fault {
                _ if (me, step) != (culprit, at) => Ok(()),
                Fault::WrongCall => match job.pick([10, 0], 3) {
                    0 => other.barrier(),
                    1 => world.run(Barrier::new().tag(1)),
                    _ => world.run(RecvFrom::new([0], (me + 1) % job.size, 99)),
                },
                _ => {
                    absent(fault);
                    Ok(())
                }
            };
            let (run, mut named) =
                (|| job.run(world, fault == Fault::WrongCall, misbehave), Vec::new());
            let is_watcher = me == (culprit + 1) % job.size;
            let note = |cause: Option<Cause>| {
                named.extend(cause.map(|it| it.culprit().map(|it| it.rank as usize)))
            };
            let outcome =
                if is_watcher { watched(Duration::from_secs(1), note, run) } else { run() };
            // Of two ranks that differ, neither is the odd one.
            let expected = Some(culprit).filter(|_| fault != Fault::WrongCall || job.size > 2);
            assert!(!is_watcher || named.first() == Some(&expected), "{named:?}");
            if fault == Fault::Late {
                return outcome;
            }
            let error = outcome.unwrap_err();
            assert_eq!(error.culprit().map(Culprit::world_rank), expected, "{error}");
            // The others are to time out, and not to find this rank gone.
            sleep_ms(1200);
            Ok(())
        });
        outputs.inspect(|outputs| {
            let cause = match fault {
                Fault::WrongCall if job.size == 2 => "deadlock: ".to_owned(),
                Fault::WrongCall => {
                    format!("deadlock, in which world rank {culprit} is the odd one")
                }
                _ => format!("the cause is {}", name_in(&outputs[culprit])),
            };
            assert_one_warning(outputs, &[&cause, name_in(&outputs[culprit])]);
            println!("seed {}: {}", job.seed, warnings(outputs)[0]);
        });
    }
}

fn absent(fault: Fault) {
    match fault {
        Fault::Spinning => {
            // SAFETY: takes no pointer.
            unsafe { libc::nice(19) };
            loop {
                std::hint::spin_loop();
            }
        }
        Fault::Stopped => stop(),
        Fault::Late => sleep_ms(2500),
        _ => sleep_ms(600_000),
    }
}

/// All ranks work for different times. At one step they wait so long that they look for a deadlock,
/// and a receive stands between neighbours throughout.
fn stay_healthy(part: u64) {
    for job in seeds(part).map(Job::new) {
        let outputs = job.ranks().run_bare(|me| {
            let context = connect()?;
            let (world, (slowest, at)) = (context.world(), job.planted());
            let standing = world.post(RecvFrom::new([0], (me + 1) % job.size, 99))?;
            let work = |step| {
                let random = |most| job.pick([100 + step, me as u64], most) as u64;
                sleep_ms(if (me, step) == (slowest, at) {
                    SLOWEST_MS
                } else {
                    random(if step == at { 500 } else { 20 })
                });
                Ok(())
            };
            let (run, after) = (|| job.run(world, false, work), Duration::from_secs(1));
            // The slowest rank does hold the others up for a while, but no other does, and no cycle.
            let check = |cause: Option<Cause>| match cause {
                Some(Cause::Rank((card, _))) if card.rank as usize == slowest => {}
                Some(cause) => println!("WARN {}", cause.describe(Duration::ZERO)),
                None => {}
            };
            if me == 0 { watched(after, check, run) } else { run() }?;
            world.run(SendTo::new([0], (me + job.size - 1) % job.size, 99))?;
            standing.wait().and_then(|_| world.barrier())
        });
        outputs.inspect(|outputs| {
            assert_eq!(warnings(outputs), [""; 0], "seed {}", job.seed);
            println!("seed {}: healthy", job.seed);
        });
    }
}

macro_rules! tests {
    ($($planted:ident, $healthy:ident: $fault:ident;)*) => {$(
        #[test]
        fn $planted() {
            plant(Fault::$fault);
        }

        #[test]
        fn $healthy() {
            stay_healthy(Fault::$fault as u64);
        }
    )*};
}

tests! {
    planted_asleep, healthy_0: Asleep;
    planted_spinning, healthy_1: Spinning;
    planted_stopped, healthy_2: Stopped;
    planted_late, healthy_3: Late;
    planted_wrong_call, healthy_4: WrongCall;
}
