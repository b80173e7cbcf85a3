//! Divides this process's CPUs among ranks.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;

const SET_BYTES: usize = size_of::<libc::cpu_set_t>();

/// Each rank's CPUs, or `None` if there are fewer CPUs than ranks.
pub(super) fn shares(ranks: usize) -> Option<Vec<Vec<usize>>> {
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in allowed_cpus() {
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

fn allowed_cpus() -> Vec<usize> {
    // SAFETY: zeroes are an empty set, the size is the set's, and each index is inside it.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sched_getaffinity(0, SET_BYTES, &mut set);
        (0..8 * SET_BYTES).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

/// Confines the command to `cpus`, which come from [`shares`].
pub(super) fn bind(command: &mut Command, cpus: &[usize]) {
    let set = set_of(cpus);
    // SAFETY: the closure makes one system call on its own copy of the set.
    unsafe { command.pre_exec(move || confine(&set)) };
}

/// Confines this thread to the cores that [`Launcher::bind`](super::Launcher::bind) would give
/// `rank` of `ranks`, and says whether there were enough.
pub fn bind_thread(rank: usize, ranks: usize) -> bool {
    shares(ranks).is_some_and(|all| all.get(rank).is_some_and(|own| confine(&set_of(own)).is_ok()))
}

fn set_of(cpus: &[usize]) -> libc::cpu_set_t {
    // SAFETY: zeroes are an empty set, and each CPU came from such a set.
    unsafe {
        let mut set = std::mem::zeroed();
        cpus.iter().for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
        set
    }
}

fn confine(set: &libc::cpu_set_t) -> std::io::Result<()> {
    // SAFETY: the size is the set's.
    match unsafe { libc::sched_setaffinity(0, SET_BYTES, set) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

#[test]
fn ranks_get_whole_cores_while_there_are_enough() {
    let cores = || vec![vec![0, 3], vec![1, 4], vec![2, 5]];
    assert_eq!(divide(cores(), 2).unwrap(), [vec![0, 3], vec![1, 4, 2, 5]]);
    assert_eq!(divide(cores(), 4).unwrap(), [vec![0], vec![3, 1], vec![4], vec![2, 5]]);
    assert_eq!(divide(cores(), 7), None);
}
