//! Finds the launcher's process on this node.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Launchers give these to their ranks. Users have no reason to set them by hand.
const MARKS: &str = "UCC_RUN_PID OMPI_COMM_WORLD_RANK PMIX_RANK PMI_RANK PMI_ID SLURM_PROCID \
                     TORCHELASTIC_RUN_ID FLUX_TASK_RANK PALS_RANKID";
/// Launchers that run as root, so that their variables cannot be read.
const DAEMONS: [&[u8]; 2] = [b"slurmstepd\n", b"palsd\n"];
/// The names of launchers that may be the first process of a container.
const FIRST_PROCESSES: &str =
    "ucc_run mpirun mpiexec orte prte hydra_ torchrun pt_elastic slurmstepd";

/// The nearest ancestor that lacks this process's launcher variables, and so has set them. Wrapper
/// scripts are passed over, and so are processes that hide their variables, such as a container's
/// set-uid starter. A process that was started by hand has none, and neither has an orphan.
pub fn launcher_pid() -> Option<u32> {
    let read = |pid: u32, file| std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    // Those that the process has started with, and not what an MPI in it has set since.
    let own = std::fs::read("/proc/self/environ").ok()?;
    let is_mark = |entry: &&[u8]| {
        let name = entry.split(|&byte| byte == b'=').next();
        MARKS.split_whitespace().any(|mark| name == Some(mark.as_bytes()))
    };
    let marks = Vec::from_iter(own.split(|&byte| byte == 0).filter(is_mark));
    marks.first()?;
    let is_launcher = |&pid: &u32| match std::fs::read(format!("/proc/{pid}/environ")) {
        Ok(all) => {
            marks.iter().any(|&mark| all.split(|&byte| byte == 0).all(|entry| entry != mark))
        }
        Err(_) => DAEMONS.contains(&&read(pid, "comm")[..]),
    };
    let parent = |&pid: &u32| {
        let status = String::from_utf8_lossy(&read(pid, "status")).into_owned();
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    let ancestors = std::iter::successors(Some(std::os::unix::process::parent_id()), parent);
    let pid = ancestors.take_while(|&pid| pid != 0).find(is_launcher)?;
    // These adopt orphans. The first process of a container may well be a launcher.
    let name = read(pid, "comm");
    let is_init = matches!(&name[..], b"systemd\n" | b"init\n" | b"tini\n");
    let is_known = FIRST_PROCESSES.split(' ').any(|start| name.starts_with(start.as_bytes()));
    (!is_init && (pid != 1 || is_known)).then_some(pid)
}

/// A library in the prefix of Open MPI 5's launcher, if that has started this process. It puts the
/// folder on the search path only on other nodes than its own, so ranks would load different copies.
pub fn launchers_library(name: &str) -> Option<PathBuf> {
    let program = std::fs::read_link(format!("/proc/{}/exe", launcher_pid()?)).ok()?;
    program.file_name().filter(|name| name.as_bytes().starts_with(b"prte"))?;
    Some(program.parent()?.with_file_name("lib").join(name)).filter(|library| library.exists())
}
