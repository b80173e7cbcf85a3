//! Reads a job from the variables that its launcher sets.

use std::str::FromStr;

use ucc_core::config::{AnySetting, Config};

use super::{Job, TIMEOUT, socket};
use crate::{Error, ErrorKind, Result};

pub(crate) const RANK: &str = "UCC_RANK";
pub(crate) const WORLD_SIZE: &str = "UCC_WORLD_SIZE";
pub(crate) const JOB_KEY: &str = "UCC_JOB_KEY";
pub(crate) const ADDRESS: &str = "UCC_MASTER_ADDR";
const PORT: &str = "UCC_MASTER_PORT";

/// Slurm numbers its batch, interactive and other special steps from here.
const SLURM_SPECIAL_STEPS: u64 = 0xffff_fff0;

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        (self.0)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let invalid = |value: &str| config(format!("{name}={value} is not a valid number"));
        self.text(name).map(|value| value.parse().map_err(|_| invalid(&value))).transpose()
    }

    /// A launcher that gives rank and size in these two variables, and nothing else so far.
    fn launcher(&self, name: &'static str, rank: &str, size: &str) -> Result<Launcher> {
        let lone = |set, unset| config(format!("{set} is set, but {unset} is not"));
        let rank_value = self.number(rank)?.ok_or_else(|| lone(size, rank))?;
        let size_value = self.number(size)?.ok_or_else(|| lone(rank, size))?;
        Job::local(rank_value, size_value, "").map_err(|error| {
            config(format!("{rank}={rank_value} and {size}={size_value}: {error}"))
        })?;
        Ok(Launcher { name, rank: rank_value, size: size_value, ..Launcher::default() })
    }
}

#[derive(Default)]
struct Launcher {
    name: &'static str,
    rank: usize,
    size: usize,
    /// Whether the job has one node, if the launcher says.
    one_node: Option<bool>,
    /// The job's id, the same on all nodes.
    id: Option<String>,
    /// What else tells this job from others on a node.
    local_id: String,
    /// Where rank 0 runs.
    host: Option<String>,
    /// Whether the launcher itself listens on `MASTER_PORT`.
    holds_master_port: bool,
}

pub(super) fn job(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Job> {
    let variables = Variables(lookup);
    let Some(launcher) = launcher(&variables)? else { return Ok(Job::alone()) };
    let mut job = place(&variables, &launcher)?;
    job.launcher = Some(launcher.name);
    let Some(text) = variables.text(&format!("UCC_{}", TIMEOUT.name())) else { return Ok(job) };
    Ok(job.with_timeout(Config::default().set(TIMEOUT.name(), &text).get(&TIMEOUT)?))
}

/// Launchers nest, as in `srun torchrun`, so the ones that run innermost are tried first.
fn launcher(variables: &Variables) -> Result<Option<Launcher>> {
    let all_here = |name, size| Ok::<_, Error>(variables.number(name)?.map(|n: usize| n == size));
    let slurm_step = variables.number::<u64>("SLURM_STEP_ID").ok().flatten();
    let slurm_step = slurm_step.filter(|&step| step < SLURM_SPECIAL_STEPS);
    let slurm_job = variables.text("SLURM_JOB_ID");
    let mut found;
    if variables.has(RANK) || variables.has(WORLD_SIZE) {
        found = variables.launcher("ucc_run", RANK, WORLD_SIZE)?;
        found.one_node = Some(!variables.has(ADDRESS));
    } else if let Some(id) = variables.text("TORCHELASTIC_RUN_ID") {
        found = variables.launcher("torchrun", "RANK", "WORLD_SIZE")?;
        found.one_node = all_here("LOCAL_WORLD_SIZE", found.size)?;
        found.id = Some(id).filter(|id| id != "none");
        found.local_id = variables.text("TORCHELASTIC_RESTART_COUNT").unwrap_or_default();
        found.holds_master_port = true;
    } else if variables.has("OMPI_COMM_WORLD_RANK") {
        found = variables.launcher("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
        found.one_node = all_here("OMPI_COMM_WORLD_LOCAL_SIZE", found.size)?;
        // The first is a random number where it exists, and so makes the better key.
        found.id = variables.text("OMPI_MCA_orte_precondition_transports");
        found.id = found.id.or(variables.text("PMIX_NAMESPACE"));
        found.host = variables.text("OMPI_MCA_orte_hnp_uri").and_then(|uri| mpirun_host(&uri));
    } else if variables.has("PMI_RANK") && variables.has("MPI_LOCALNRANKS") {
        found = variables.launcher("mpiexec", "PMI_RANK", "PMI_SIZE")?;
        found.one_node = all_here("MPI_LOCALNRANKS", found.size)?;
        // Hydra has no id to give, but a node's ranks all hold a socket to the same proxy.
        let proxy = variables.number("PMI_FD")?.and_then(socket::peer).map(|peer| peer.pid as u32);
        found.local_id = proxy.unwrap_or_else(std::os::unix::process::parent_id).to_string();
    } else if variables.has("RANK") && variables.has("WORLD_SIZE") {
        found = variables.launcher("RANK and WORLD_SIZE", "RANK", "WORLD_SIZE")?;
        found.one_node = all_here("LOCAL_WORLD_SIZE", found.size)?;
    } else if let (Some(job), Some(step)) = (&slurm_job, slurm_step) {
        found = variables.launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
        found.one_node = all_here("SLURM_STEP_NUM_NODES", 1)?;
        found.id = Some(format!("{job}.{step}"));
        found.host = variables.text("SLURM_STEP_NODELIST").map(|list| first_slurm_host(&list));
    } else {
        return Ok(None);
    }
    found.id = found.id.or(slurm_job);
    Ok(Some(found))
}

fn place(variables: &Variables, launcher: &Launcher) -> Result<Job> {
    let Launcher { name, rank, size, one_node, ref id, ref local_id, .. } = *launcher;
    let key = variables.text(JOB_KEY);
    let id_text = id.as_deref().unwrap_or_default();
    let master_port = variables.number::<u16>("MASTER_PORT")?;
    let port = match (variables.number(PORT)?, master_port) {
        (Some(port), _) => port,
        (None, Some(port)) if !launcher.holds_master_port => port,
        (None, taken) => derived_port(id_text, taken),
    };
    let host = variables.text(ADDRESS).or(variables.text("MASTER_ADDR")).or(launcher.host.clone());
    if size == 1 || (one_node.unwrap_or(host.is_none()) && !variables.has(ADDRESS)) {
        let key = key.unwrap_or_default();
        return Job::local(rank, size, &format!("{name} {id_text} {local_id} {port} {key}"));
    }
    let Some(host) = host else {
        return Err(config(format!("this job spans nodes: set {ADDRESS} to rank 0's host")));
    };
    let key = key.or(id.clone());
    if key.is_none() && one_node == Some(false) && !variables.has(ADDRESS) {
        return Err(needs_key());
    }
    Job::at(rank, size, &host, port, key.as_deref())
}

/// A port below the ephemeral ones and torchrun's usual ones, which all ranks compute alike.
fn derived_port(id: &str, taken: Option<u16>) -> u16 {
    let hash = hmac_sha256::Hash::hash(format!("{id} {taken:?}").as_bytes());
    let port = 20_000 + u16::from_le_bytes([hash[0], hash[1]]) % 9_000;
    port + u16::from(taken == Some(port))
}

/// The first address in `1234.0;tcp://10.0.0.1,10.1.0.1:4000`: mpirun's node, and usually rank 0's.
fn mpirun_host(uri: &str) -> Option<String> {
    uri.split_once("tcp://")?.1.split([',', ':']).next().map(str::to_owned)
}

/// The first name in a list such as `rack[1-2]n[03,07-09],login`.
fn first_slurm_host(list: &str) -> String {
    let (mut host, mut in_brackets, mut past_first) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' => in_brackets = true,
            ']' => (in_brackets, past_first) = (false, false),
            ',' | '-' if in_brackets => past_first = true,
            ',' => break,
            _ if past_first => {}
            _ => host.push(character),
        }
    }
    host
}

pub(super) fn needs_key() -> Error {
    config(format!("a job on several nodes needs a key: give every rank the same {JOB_KEY}"))
}

fn config(problem: String) -> Error {
    Error::new(ErrorKind::Config, problem)
}

#[cfg(test)]
mod tests {
    use super::super::Place;
    use super::*;

    const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=3 WORLD_SIZE=4 MASTER_ADDR=localhost \
                            MASTER_PORT=29500 LOCAL_WORLD_SIZE=4";
    const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 \
                        SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu-[08-11,14],big";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=8 PMIX_NAMESPACE=9 \
                          OMPI_COMM_WORLD_LOCAL_SIZE=8";
    const MPICH: &str = "PMI_RANK=4 PMI_SIZE=6 MPI_LOCALNRANKS=6";

    /// Later assignments win.
    fn detect(assignments: &[&str]) -> Result<Job> {
        let pairs = assignments.iter().flat_map(|text| text.split_whitespace());
        let map: std::collections::HashMap<_, _> =
            pairs.filter_map(|pair| pair.split_once('=')).collect();
        job(&|name| map.get(name).map(|value| value.to_string()))
    }

    fn network(host: &str, port: u16) -> Place {
        Place::Network { host: host.into(), port }
    }

    #[test]
    fn the_innermost_launcher_decides_and_one_node_opens_no_port() {
        for (variables, launcher, rank, size) in [
            (&[SRUN, MPIRUN, TORCHRUN, "UCC_RANK=0 UCC_WORLD_SIZE=5"][..], "ucc_run", 0, 5),
            (&[SRUN, MPIRUN, TORCHRUN], "torchrun", 3, 4),
            (&[SRUN, MPIRUN], "mpirun", 2, 8),
            (&[SRUN, MPICH], "mpiexec", 4, 6),
            (&[SRUN, "SLURM_STEP_NUM_NODES=1"], "srun", 1, 2),
            (&["RANK=1 WORLD_SIZE=3 MASTER_ADDR=127.0.0.1"], "RANK and WORLD_SIZE", 1, 3),
        ] {
            let job = detect(variables).unwrap();
            assert_eq!((job.launcher, job.rank, job.size), (Some(launcher), rank, size));
            assert_eq!(job.place, Place::ThisNode, "{launcher}");
        }
    }

    #[test]
    fn a_batch_script_or_a_plain_shell_is_alone() {
        for variables in [&[][..], &[SRUN, "SLURM_STEP_ID="], &[SRUN, "SLURM_STEP_ID=4294967290"]] {
            assert_eq!(detect(variables).unwrap(), Job::alone());
        }
    }

    #[test]
    fn jobs_that_share_a_node_have_different_names() {
        let key = |variables: &[&str]| detect(variables).unwrap().key;
        assert_ne!(key(&[TORCHRUN]), key(&[TORCHRUN, "MASTER_PORT=29501"]));
        assert_ne!(key(&[MPIRUN]), key(&[MPIRUN, "PMIX_NAMESPACE=10"]));
        assert_eq!(key(&[MPIRUN]), key(&[MPIRUN, "OMPI_COMM_WORLD_RANK=0"]));
    }

    #[test]
    fn several_nodes_meet_at_rank_zero_with_a_key() {
        let job = detect(&[SRUN, "MASTER_PORT=4000"]).unwrap();
        assert_eq!((job.place, &*job.key), (network("gpu-08", 4000), "77.0"));
        let uri = "OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_MCA_orte_hnp_uri=1.0;tcp://head,other:99";
        let job = detect(&[MPIRUN, uri, "UCC_MASTER_PORT=5 UCC_JOB_KEY=secret"]).unwrap();
        assert!(!format!("{job:?}").contains("secret"));
        assert_eq!((job.place, &*job.key), (network("head", 5), "secret"));
        let job = detect(&[TORCHRUN, "LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=run"]).unwrap();
        assert!(matches!(job.place, Place::Network { port, .. } if port != 29500));
        assert_eq!(first_slurm_host("rack[1-2]n[03,07-09],login"), "rack1n03");
    }

    #[test]
    fn errors_name_the_variable() {
        for (variables, expected) in [
            (&["UCC_RANK=1"][..], "UCC_WORLD_SIZE is not"),
            (&["UCC_RANK=2 UCC_WORLD_SIZE=2"], "UCC_RANK=2"),
            (&["UCC_RANK=-1 UCC_WORLD_SIZE=2"], "UCC_RANK=-1"),
            (&["UCC_RANK=0 UCC_WORLD_SIZE=99999999999"], "UCC_WORLD_SIZE=99999999999"),
            (&[TORCHRUN, "MASTER_PORT=70000"], "MASTER_PORT=70000"),
            (&[TORCHRUN, "UCC_BOOTSTRAP_TIMEOUT=nan"], "UCC_BOOTSTRAP_TIMEOUT"),
            (&[TORCHRUN, "LOCAL_WORLD_SIZE=2"], "UCC_JOB_KEY"),
            (&[MPICH, "MPI_LOCALNRANKS=3"], "UCC_MASTER_ADDR"),
        ] {
            let error = detect(variables).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
