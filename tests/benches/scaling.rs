//! How time grows with the number of calls, messages and teams: `cargo bench -p ucc-tests`.
//!
//! Two threads are the ranks. Each figure is the best of some runs. Each run is a new process, or
//! the small sizes would reuse memory that the large ones must fault in.

use std::process::Command;
use std::time::{Duration, Instant};

use ucc::{Allreduce, Op, RecvFrom, Request, Result, SendTo, Team, run_threads};
use ucc_tests::in_flight::{check_many_sums, check_reverse_order};

const RUNS: usize = 3;
const SIZES: [usize; 2] = [10_000, 100_000];

/// Does its work for one size, and returns the time of the part that counts.
type Workload = fn(&Team, usize) -> Result<Duration>;

const WORKLOADS: [(&str, Workload); 8] = [
    ("Allreduces in flight", |team, count| {
        timed(team, || check_many_sums(count, Duration::ZERO, team))
    }),
    ("The same, after a rank that was 0.3 s late", late_rank),
    ("Receives posted in reverse order", posted_in_reverse),
    ("Unexpected messages received in reverse order", |team, count| {
        timed(team, || check_reverse_order(count, 1, team))
    }),
    ("Rendezvous messages received in reverse order", rendezvous_in_reverse),
    ("Making teams", |team, count| {
        let mut teams = Vec::new();
        timed(team, || (0..count).try_for_each(|_| team.duplicate().map(|it| teams.push(it))))
    }),
    ("Aborting teams that each have a receive posted", abort_teams),
    ("50,000 allreduces beside idle receives", beside_idle_receives),
];

fn timed(team: &Team, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    team.barrier()?;
    let start = Instant::now();
    work()?;
    team.barrier()?;
    Ok(start.elapsed())
}

fn wait_all<T: Send>(requests: Vec<Request<T>>) -> Result<()> {
    requests.into_iter().try_for_each(|request| request.wait().map(drop))
}

fn late_rank(team: &Team, count: usize) -> Result<Duration> {
    const DELAY: Duration = Duration::from_millis(300);
    Ok(timed(team, || check_many_sums(count, DELAY, team))?.saturating_sub(DELAY))
}

fn posted_in_reverse(team: &Team, count: usize) -> Result<Duration> {
    timed(team, || {
        if team.rank() == 0 {
            team.barrier()?;
            return (0..count).try_for_each(|tag| team.run(SendTo::new([tag], 1, tag as u32)));
        }
        let post = |tag: usize| team.post(RecvFrom::new([0usize], 0, tag as u32));
        let recvs = (0..count).rev().map(post).collect::<Result<_>>()?;
        team.barrier()?;
        wait_all(recvs)
    })
}

/// From 8 KiB on, a message in a shared buffer waits for its receiver.
fn rendezvous_in_reverse(team: &Team, count: usize) -> Result<Duration> {
    let data = std::sync::Arc::new(ucc::SharedBuffer::<u8>::zeroed(8 << 10)?);
    timed(team, || {
        if team.rank() == 0 {
            let post = |tag| team.post(SendTo::new(data.clone(), 1, tag));
            return wait_all((0..count as u32).map(post).collect::<Result<_>>()?);
        }
        let mut into = vec![0u8; data.len()];
        (0..count as u32).rev().try_for_each(|tag| team.run(RecvFrom::new(&mut into, 0, tag)))
    })
}

fn abort_teams(team: &Team, count: usize) -> Result<Duration> {
    let teams = (0..count).map(|_| team.duplicate()).collect::<Result<Vec<_>>>()?;
    let post = |it: &Team| it.post(RecvFrom::new([0u8], 1 - team.rank(), 0));
    let recvs = teams.iter().map(post).collect::<Result<Vec<_>>>()?;
    timed(team, || {
        teams.iter().skip(team.rank()).step_by(2).for_each(|it| it.abort("enough"));
        assert!(recvs.into_iter().all(|recv| recv.wait().is_err()));
        Ok(())
    })
}

fn beside_idle_receives(team: &Team, count: usize) -> Result<Duration> {
    let other = 1 - team.rank();
    let post = |tag| team.post(RecvFrom::new([0u8], other, tag));
    let recvs = (0..count as u32).map(post).collect::<Result<_>>()?;
    let sums = || (0..50_000).try_for_each(|_| team.run(Allreduce::in_place([1u64], Op::Sum)));
    let time = timed(team, sums)?;
    (0..count as u32).try_for_each(|tag| team.run(SendTo::new([0u8], other, tag)))?;
    wait_all(recvs).map(|()| time)
}

fn best_ms(workload: usize, size: usize) -> f64 {
    let run = |_| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command.args(["--one", &workload.to_string(), &size.to_string()]).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().parse().unwrap()
    };
    (0..RUNS).map(run).fold(f64::INFINITY, f64::min)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    if let [flag, workload, size] = &arguments[..]
        && flag == "--one"
    {
        let (workload, size) =
            (WORKLOADS[workload.parse::<usize>().unwrap()].1, size.parse().unwrap());
        let times = run_threads(2, |context| workload(context.world(), size))?;
        println!("{}", times[0].as_secs_f64() * 1e3);
    } else if arguments.iter().any(|argument| argument == "--bench") {
        println!("| Work | {}, ms | {}, ms | Ratio |\n|---|---|---|---|", SIZES[0], SIZES[1]);
        for (workload, (name, _)) in WORKLOADS.iter().enumerate() {
            let [few, many] = SIZES.map(|size| best_ms(workload, size));
            println!("| {name} | {few:.1} | {many:.1} | {:.1} |", many / few);
        }
        println!("Without idle receives: {:.1} ms", best_ms(WORKLOADS.len() - 1, 0));
    }
    Ok(())
}
