//! The limits that control groups put on a process's processor time.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The time that all processes of one control group share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct CpuQuota {
    /// Tells the group from others on the machine, also between containers.
    pub group: u64,
    /// Thousandths of a core, or 0 for no quota.
    pub millicores: u64,
}

/// The quotas on this process, innermost first, such as its container's and its pod's.
pub type CpuQuotas = [CpuQuota; 3];

/// Reads them from either version of control groups.
pub fn cpu_quotas() -> CpuQuotas {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    quotas_in(Path::new("/sys/fs/cgroup"), &groups)
}

fn quotas_in(root: &Path, groups: &str) -> CpuQuotas {
    let folders = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let has_cpu = controllers.split(',').any(|name| name == "cpu");
        let mount = if has_cpu { root.join("cpu") } else { root.to_owned() };
        // A container may have its own group at the top, under whatever name.
        let up = Path::new(group).ancestors().map(move |group| mount.join(group));
        (has_cpu || controllers.is_empty()).then_some(up)
    });
    let mut quotas = folders.flatten().filter_map(|folder| quota_of(&folder));
    std::array::from_fn(|_| quotas.next().unwrap_or_default())
}

fn quota_of(folder: &Path) -> Option<CpuQuota> {
    let read = |name| std::fs::read_to_string(folder.join(name)).ok();
    let text = read("cpu.max")
        .or_else(|| Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?))?;
    // No limit is written as `max` or -1.
    let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
    let (time, period) = (numbers.next()??, numbers.next()??);
    let millicores = time.saturating_mul(1000).checked_div(period)?.max(1);
    Some(CpuQuota { group: folder.metadata().ok()?.ino(), millicores })
}

#[test]
fn quotas_are_found_above_the_own_group_in_both_versions() {
    let root = std::env::temp_dir().join(format!("ucc-quotas-{}", std::process::id()));
    for (file, text) in [
        ("pod/box/job/cpu.max", "max 100000\n"),
        ("pod/box/cpu.max", "150000 100000\n"),
        ("pod/cpu.max", "40000 10000\n"),
        ("cpu/cpu.cfs_quota_us", "50000\n"),
        ("cpu/cpu.cfs_period_us", "100000\n"),
        ("cpu/free/cpu.cfs_quota_us", "-1\n"),
        ("cpu/free/cpu.cfs_period_us", "100000\n"),
    ] {
        std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        std::fs::write(root.join(file), text).unwrap();
    }
    let groups = ["0::/pod/box/job", "3:cpuset:/pod\n2:cpu,cpuacct:/free\n0::/", "1:cpu:/a/b", ""];
    let found = groups.map(|groups| quotas_in(&root, groups).map(|quota| quota.millicores));
    std::fs::remove_dir_all(&root).unwrap();
    assert_eq!(found, [[1500, 4000, 0], [500, 0, 0], [500, 0, 0], [0; 3]]);
}
