//! Makes a job of what its launcher and its user have said.

use ucc_core::config::{AnySetting, Config};

use super::launcher::{self, ADDRESS, JOB_KEY, Launcher, Variables};
use super::service::{Protocol, Service};
use super::{Credentials, Job, Place, Server, TIMEOUT, config, socket};
use crate::loaded::LoadedLibrary;
use crate::{Error, Result};

const PORT: &str = "UCC_MASTER_PORT";

pub(super) fn job(variables: &Variables) -> Result<Job> {
    let Some(launcher) = launcher::recognise(variables)? else { return Ok(Job::alone()) };
    let mut job = place(variables, &launcher)?;
    (job.launcher, job.has_all_hosts) = (Some(launcher.name), launcher.has_all_hosts);
    if job.place != Place::ThisNode && !variables.has(JOB_KEY) {
        let is_under_slurm = variables.has("SLURM_JOB_ID");
        job.credentials = if is_under_slurm { Credentials::Demanded } else { Credentials::Shown };
    }
    let Some(text) = variables.text(&format!("UCC_{}", TIMEOUT.name())) else { return Ok(job) };
    Ok(job.with_timeout(Config::default().set(TIMEOUT.name(), &text).get(&TIMEOUT)?))
}

fn place(variables: &Variables, launcher: &Launcher) -> Result<Job> {
    let Launcher { name, rank, size, one_node, ref id, ref local_id, .. } = *launcher;
    let (own_host, own_key) = (variables.text(ADDRESS), variables.text(JOB_KEY));
    let id_text = id.as_deref().unwrap_or_default();
    let master_port = master_port(variables, launcher)?;
    let own_port = variables.number(PORT)?.or(master_port.filter(|_| !launcher.holds_master_port));
    let port = own_port.unwrap_or_else(|| derived_port(id_text, master_port));
    let named = own_host.clone().or(variables.text("MASTER_ADDR"));
    let host = named.clone().map(|host| (host, Server::RankZero)).or(launcher.host.clone());

    let is_local = one_node.unwrap_or(host.is_none() && launcher.protocol.is_none());
    if size == 1 || (is_local && own_host.is_none()) {
        let name = format!("{name} {id_text} {local_id} {port} {}", own_key.unwrap_or_default());
        let doubt = one_node.is_none().then_some("ranks on other nodes need UCC_MASTER_ADDR");
        let job = Job { doubt, ..Job::local(rank, size, &name)? };
        // A rank in a user namespace of its own may have another number for the same user.
        return Ok(if launcher.has_unique_ids { Job { key: name, ..job } } else { job });
    }

    let key = own_key.clone().or(id.clone());
    let is_wanted = |protocol: &Protocol| match protocol {
        // Anyone may read that store, so its key is no better than an id.
        Protocol::TorchStore(..) => key.is_none(),
        Protocol::OrtePmix => own_host.is_none(),
        // Open MPI 5 may hang as it starts after another client, so there an id has to do as the key.
        Protocol::Pmix if named.is_some() && key.is_some() && LoadedLibrary::of_mpi().is_some() => {
            false
        }
        _ => one_node != Some(true) && (named.is_none() || own_key.is_none()),
    };
    if let Some(protocol) = launcher.protocol.clone().filter(is_wanted) {
        let (host, server) = host.unzip();
        let likely_host = variables.text("MASTER_ADDR");
        let service =
            Service { protocol, host: own_host, likely_host, port: own_port, key: own_key };
        return Ok(Job {
            place: Place::Network { hosts: Vec::from_iter(host), port },
            key: key.unwrap_or_default(),
            server: server.unwrap_or(Server::RankZero),
            service: Some(service),
            ..Job::local(rank, size, "")?
        });
    }

    let Some((host, server)) = host else {
        let key = if key.is_none() { format!(", and {JOB_KEY}") } else { String::new() };
        return Err(config(format!("this job spans nodes: set {ADDRESS} to rank 0's host{key}")));
    };
    let means_this_node = own_host.is_some() && (name == "ucc_run" || socket::is_loopback(&host));
    if key.is_none() && one_node == Some(false) && !means_this_node {
        return Err(needs_key());
    }
    let job = Job::at(rank, size, &host, port, key.as_deref())?;
    let doubt = (one_node == Some(false) && own_host.is_none() && socket::is_loopback(&host))
        .then_some("other nodes cannot reach that: unset MASTER_ADDR, or name rank 0's host in it");
    Ok(Job { server, doubt: job.doubt.or(doubt), ..job })
}

/// `MASTER_PORT` is not only this library's, so a value that is no port counts only where it must.
fn master_port(variables: &Variables, launcher: &Launcher) -> Result<Option<u16>> {
    // Kubernetes sets it to a URL if a service is called master.
    let is_url = variables.text("MASTER_PORT").is_some_and(|text| text.contains("://"));
    let is_unused = variables.has(PORT) || launcher.name == "ucc_run" && !variables.has(ADDRESS);
    variables
        .number("MASTER_PORT")
        .or_else(|error| (is_url || is_unused).then_some(None).ok_or(error))
}

/// A port that all ranks compute alike.
fn derived_port(id: &str, taken: Option<u16>) -> u16 {
    let hash = hmac_sha256::Hash::hash(format!("{id} {taken:?}").as_bytes());
    let port = socket::port_from([hash[0], hash[1]]);
    port + u16::from(taken == Some(port))
}

pub(super) fn needs_key() -> Error {
    config(format!("a job on several nodes needs a key: give every rank the same {JOB_KEY}"))
}

#[cfg(test)]
mod tests {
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
        let pairs = pairs.filter_map(|pair| pair.split_once('='));
        job(&Variables::new(pairs.map(|(name, value)| (name.into(), value.into()))))
    }

    fn network(host: &str, port: u16) -> Place {
        Place::Network { hosts: vec![host.into()], port }
    }

    #[test]
    fn the_innermost_launcher_decides_and_one_node_opens_no_port() {
        for (variables, launcher, rank, size) in [
            (&[SRUN, MPIRUN, TORCHRUN, "UCC_RANK=0 UCC_WORLD_SIZE=5"][..], "ucc_run", 0, 5),
            (&[SRUN, MPIRUN, TORCHRUN], "torchrun", 3, 4),
            (&[SRUN, MPIRUN], "mpirun", 2, 8),
            (&[SRUN, MPICH], "mpiexec", 4, 6),
            (&[SRUN, "SLURM_STEP_NUM_NODES=1"], "srun", 1, 2),
            (&[SRUN, "FLUX_TASK_RANK=2 FLUX_JOB_SIZE=3 FLUX_JOB_NNODES=1"], "flux", 2, 3),
            (&[SRUN, "PMI_RANK=2 PMI_SIZE=3"], "PMI", 2, 3),
            (&[SRUN, "SLURM_STEP_NUM_NODES=1 PMI_RANK=1 PMI_SIZE=2"], "srun", 1, 2),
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
        assert!(detect(&[SRUN, "MASTER_ADDR=localhost"]).unwrap().doubt.is_some());
        let uri = "OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_MCA_orte_hnp_uri=1.0;tcp://head,other:99";
        let job = detect(&[MPIRUN, uri, "UCC_MASTER_PORT=5 UCC_JOB_KEY=secret"]).unwrap();
        assert!(!format!("{job:?}").contains("secret"));
        assert_eq!((job.place, &*job.key), (network("head", 5), "secret"));
        let job = detect(&[TORCHRUN, "LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=run"]).unwrap();
        assert!(matches!(job.place, Place::Network { port, .. } if port != 29500));
    }

    #[test]
    fn a_master_port_that_is_no_number_matters_only_where_it_is_used() {
        let by_hand = "UCC_RANK=0 UCC_WORLD_SIZE=2 UCC_MASTER_ADDR=a UCC_JOB_KEY=key";
        assert!(detect(&[by_hand, "MASTER_PORT=http"]).is_err());
        let job = detect(&[by_hand, "MASTER_PORT=http UCC_MASTER_PORT=5"]).unwrap();
        assert_eq!(job.place, network("a", 5));
        assert!(detect(&["UCC_RANK=0 UCC_WORLD_SIZE=2 MASTER_PORT=http"]).is_ok());
        assert_eq!(
            detect(&[SRUN, "MASTER_PORT=tcp://10.0.0.1:80"]).unwrap(),
            detect(&[SRUN]).unwrap()
        );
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
            (&[MPICH, "MPI_LOCALNRANKS=3 UCC_MASTER_ADDR=192.0.2.1"], "UCC_JOB_KEY"),
            (&["PALS_RANKID=0"], "PALS_RANKID is set by a launcher"),
            (&["PMIX_RANK=1"], "PMIX_RANK is set by a launcher"),
        ] {
            let error = detect(variables).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
