//! What this process holds of the system's resources.

use std::fs::{read_dir, read_to_string};

/// The kernel's `PF_EXITING`, among the flags in a thread's `stat` file.
const EXITING: u64 = 4;

/// How many descriptors are open.
pub fn descriptors() -> usize {
    read_dir("/proc/self/fd").unwrap().count()
}

/// How many threads are alive. One that has been joined stays listed for a moment, as exiting.
pub fn threads() -> usize {
    let tasks = read_dir("/proc/self/task").unwrap().flatten();
    let stats = tasks.filter_map(|task| read_to_string(task.path().join("stat")).ok());
    let flags = |stat: &str| -> u64 {
        let (_, after_name) = stat.rsplit_once(')').unwrap();
        after_name.split_whitespace().nth(6).unwrap().parse().unwrap()
    };
    stats.filter(|stat| flags(stat) & EXITING == 0).count()
}

/// How many of the library's memory files are mapped.
pub fn mappings() -> usize {
    read_to_string("/proc/self/maps").unwrap().matches("/memfd:ucc-").count()
}

/// Private memory in use, and shared memory that has been touched.
pub fn resident_kib() -> usize {
    let status = read_to_string("/proc/self/status").unwrap();
    let is_data = |line: &&str| line.starts_with("RssAnon") || line.starts_with("RssShmem");
    let kib = |line: &str| line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap();
    status.lines().filter(is_data).map(kib).sum()
}
