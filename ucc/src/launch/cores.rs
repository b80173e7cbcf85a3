//! Divides this process's CPUs among ranks.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Each rank's CPUs, or `None` if there are fewer CPUs than ranks.
pub(super) fn shares(ranks: usize) -> Option<Vec<Vec<usize>>> {
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    let allowed = sched_getaffinity(None).unwrap_or_default();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let place = |name| {
            let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}");
            std::fs::read_to_string(path).ok()?.trim().parse::<usize>().ok()
        };
        let core = (place("physical_package_id"), place("core_id").unwrap_or(cpu));
        cores.entry(core).or_default().push(cpu);
    }
    divide(cores.into_values().collect(), ranks)
}

/// Hardware threads of one core go to different ranks only when whole cores run short.
fn divide(mut cores: Vec<Vec<usize>>, ranks: usize) -> Option<Vec<Vec<usize>>> {
    if cores.len() < ranks {
        cores = cores.concat().into_iter().map(|cpu| vec![cpu]).collect();
    }
    let start = |rank| rank * cores.len() / ranks;
    let share = |rank| cores[start(rank)..start(rank + 1)].concat();
    (cores.len() >= ranks).then(|| (0..ranks).map(share).collect())
}

/// Confines the command to `cpus`, which come from [`shares`].
pub(super) fn bind(command: &mut Command, cpus: &[usize]) {
    let set = set_of(cpus);
    // SAFETY: the closure makes one system call on its own copy of the set.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &set)?)) };
}

/// Confines this thread to the cores that [`Launcher::bind`](super::Launcher::bind) would give
/// `rank` of `ranks`, and says whether there were enough.
pub fn bind_thread(rank: usize, ranks: usize) -> bool {
    let bind = |own: &Vec<usize>| sched_setaffinity(None, &set_of(own)).is_ok();
    shares(ranks).is_some_and(|all| all.get(rank).is_some_and(bind))
}

fn set_of(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    set
}

#[test]
fn ranks_get_whole_cores_while_there_are_enough() {
    let cores = || vec![vec![0, 3], vec![1, 4], vec![2, 5]];
    assert_eq!(divide(cores(), 2).unwrap(), [vec![0, 3], vec![1, 4, 2, 5]]);
    assert_eq!(divide(cores(), 4).unwrap(), [vec![0], vec![3, 1], vec![4], vec![2, 5]]);
    assert_eq!(divide(cores(), 7), None);
}
