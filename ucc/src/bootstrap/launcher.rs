//! Recognises the launcher of this process by the variables that it sets.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Once;

use super::service::{Protocol, pmi, pmix};
use super::{Job, Server, config, slurm, warn};
use crate::Result;

pub(crate) const RANK: &str = "UCC_RANK";
pub(crate) const WORLD_SIZE: &str = "UCC_WORLD_SIZE";
pub(crate) const JOB_KEY: &str = "UCC_JOB_KEY";
pub(crate) const ADDRESS: &str = "UCC_MASTER_ADDR";
/// Only `ucc_run` sets it, so it tells its ranks from those that were started by hand.
pub(crate) const RUN_PID: &str = "UCC_RUN_PID";

/// Set only for the ranks of one parallel job, by launchers that this library cannot ask for more.
const FOREIGN_RANKS: &str = "PMI_RANK PMI_ID PMIX_RANK PALS_RANKID ALPS_APP_PE FLUX_TASK_RANK \
                             MV2_COMM_WORLD_RANK MPIRUN_RANK JSM_NAMESPACE_RANK MP_CHILD";
/// These may also number processes that are meant to work apart.
const DOUBTFUL_RANKS: &str =
    "RANK LOCAL_RANK LSF_PM_TASKID JOB_COMPLETION_INDEX AWS_BATCH_JOB_NODE_INDEX";
/// A batch script has these too, as 0.
const TASK_NUMBERS: [&str; 2] = ["SLURM_PROCID", "PBS_VNODENUM"];

/// The environment, without the variables that are empty.
pub(super) struct Variables(HashMap<String, String>);

impl Variables {
    pub(super) fn new(all: impl Iterator<Item = (String, String)>) -> Self {
        let mut all = HashMap::from_iter(all.map(|(name, value)| (name, value.trim().to_owned())));
        all.retain(|_, value: &mut String| !value.is_empty());
        Self(all)
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub(super) fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let invalid = |value: &str| config(format!("{name}={value} is not a valid number"));
        self.text(name).map(|value| value.parse().map_err(|_| invalid(&value))).transpose()
    }

    /// Whether a variable has this value, if it is set.
    pub(super) fn equals(&self, name: &str, expected: usize) -> Result<Option<bool>> {
        Ok(self.number(name)?.map(|number: usize| number == expected))
    }

    /// A launcher that gives rank and size in these two variables, and nothing else so far.
    pub(super) fn launcher(&self, name: &'static str, rank: &str, size: &str) -> Result<Launcher> {
        let lone = |set, unset| config(format!("{set} is set, but {unset} is not"));
        let rank_value = self.number(rank)?.ok_or_else(|| lone(size, rank))?;
        let size_value = self.number(size)?.ok_or_else(|| lone(rank, size))?;
        Job::local(rank_value, size_value, "").map_err(|error| {
            config(format!("{rank}={rank_value} and {size}={size_value}: {error}"))
        })?;
        Ok(Launcher { name, rank: rank_value, size: size_value, ..Launcher::default() })
    }

    fn pmix(&self) -> Option<Protocol> {
        self.0.keys().any(|name| name.starts_with("PMIX_SERVER_URI")).then_some(Protocol::Pmix)
    }
}

#[derive(Default)]
pub(super) struct Launcher {
    pub name: &'static str,
    pub rank: usize,
    pub size: usize,
    /// Whether the job has one node, if the launcher says.
    pub one_node: Option<bool>,
    /// The job's id, the same on all nodes.
    pub id: Option<String>,
    /// What else tells this job from others on a node.
    pub local_id: String,
    /// Whether no other user's job on the node can have the same ids.
    pub has_unique_ids: bool,
    /// Where the ranks meet unless they are told better, and which of them listens there.
    pub host: Option<(String, Server)>,
    /// How to reach the launcher's own service.
    pub protocol: Option<Protocol>,
    /// Whether the launcher itself listens on `MASTER_PORT`.
    pub holds_master_port: bool,
    /// Whether all hosts were up before any rank started.
    pub has_all_hosts: bool,
}

/// Launchers nest, as in `srun torchrun`, so the ones that run innermost are tried first.
pub(super) fn recognise(variables: &Variables) -> Result<Option<Launcher>> {
    let has = |name| variables.has(name);
    let in_slurm_step = slurm::step(variables).is_some();
    let mut found = if has(RANK) || has(WORLD_SIZE) {
        let found = variables.launcher("ucc_run", RANK, WORLD_SIZE)?;
        Launcher { one_node: Some(!has(ADDRESS)), has_unique_ids: has(RUN_PID), ..found }
    } else if has("TORCHELASTIC_RUN_ID") {
        torchrun(variables)?
    } else if has("OMPI_COMM_WORLD_RANK") {
        open_mpi(variables)?
    } else if has("PMI_RANK") && has("MPI_LOCALNRANKS") {
        with_pmi(variables, variables.launcher("mpiexec", "PMI_RANK", "PMI_SIZE")?)?
    } else if has("RANK") && has("WORLD_SIZE") {
        let found = variables.launcher("RANK and WORLD_SIZE", "RANK", "WORLD_SIZE")?;
        Launcher { one_node: variables.equals("LOCAL_WORLD_SIZE", found.size)?, ..found }
    } else if has("FLUX_TASK_RANK") && has("FLUX_JOB_SIZE") {
        let found = variables.launcher("flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE")?;
        let one_node = variables.equals("FLUX_JOB_NNODES", 1)?;
        with_pmi(variables, Launcher { one_node, id: variables.text("FLUX_JOB_ID"), ..found })?
    } else if let (Some(address), Some(id)) =
        (variables.text("PMI_PORT"), variables.number("PMI_ID")?)
    {
        let (rank, size) = pmi::position(&address, id)?;
        let found = Launcher { name: "mpiexec", rank, size, ..Launcher::default() };
        let local_id = address.clone();
        let protocol = Some(Protocol::Pmi(pmi::Server::Port(address, id)));
        Launcher { local_id, protocol, ..with_pmi(variables, found)? }
    } else if in_slurm_step && !slurm::has_inner_launcher(variables) {
        return slurm::launcher(variables);
    } else if has("PMI_RANK") && has("PMI_SIZE") {
        with_pmi(variables, variables.launcher("PMI", "PMI_RANK", "PMI_SIZE")?)?
    } else if has("PMIX_RANK") && variables.pmix().is_some() {
        any_pmix(variables)?
    } else {
        return check_is_alone(variables).map(|()| None);
    };
    found.id = found.id.or(variables.text("SLURM_JOB_ID"));
    Ok(Some(found))
}

fn torchrun(variables: &Variables) -> Result<Launcher> {
    let mut found = variables.launcher("torchrun", "RANK", "WORLD_SIZE")?;
    found.one_node = variables.equals("LOCAL_WORLD_SIZE", found.size)?;
    found.id = variables.text("TORCHELASTIC_RUN_ID").filter(|id| id != "none");
    found.local_id = variables.text("TORCHELASTIC_RESTART_COUNT").unwrap_or_default();
    (found.holds_master_port, found.has_unique_ids) = (true, variables.has("MASTER_PORT"));
    let has_store = variables.text("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it == "True");
    let port = variables.number("MASTER_PORT").ok().flatten().filter(|_| has_store);
    let store = variables.text("MASTER_ADDR").zip(port);
    found.protocol = store.map(|(host, port)| Protocol::TorchStore(host, port));
    Ok(found)
}

fn open_mpi(variables: &Variables) -> Result<Launcher> {
    let mut found = variables.launcher("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
    found.one_node = variables.equals("OMPI_COMM_WORLD_LOCAL_SIZE", found.size)?;
    // The first is a random number where it exists, and so makes the better key.
    found.id = variables.text("OMPI_MCA_orte_precondition_transports");
    found.id = found.id.or(variables.text("PMIX_NAMESPACE"));
    let host = variables.text("OMPI_MCA_orte_hnp_uri").and_then(|uri| mpirun_host(&uri));
    found.host = host.map(|host| (host, Server::RankZero));
    let is_orte = variables.has("OMPI_MCA_orte_precondition_transports");
    found.protocol = variables.pmix().map(|pmix| if is_orte { Protocol::OrtePmix } else { pmix });
    (found.has_unique_ids, found.has_all_hosts) = (found.id.is_some(), true);
    Ok(found)
}

/// The first address in `1234.0;tcp://10.0.0.1,10.1.0.1:4000`: mpirun's node, and usually rank 0's.
fn mpirun_host(uri: &str) -> Option<String> {
    uri.split_once("tcp://")?.1.split([',', ':']).next().map(str::to_owned)
}

/// Adds what launchers that speak PMI have in common.
fn with_pmi(variables: &Variables, mut found: Launcher) -> Result<Launcher> {
    for local_size in ["MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"] {
        found.one_node = found.one_node.or(variables.equals(local_size, found.size)?);
    }
    let descriptor = variables.number("PMI_FD")?;
    // There is no id to be had, but a node's ranks all hold a socket to the same daemon.
    let daemon = descriptor.and_then(ucc_core::host::socket_peer).map(|peer| peer.pid as u32);
    found.local_id = daemon.unwrap_or_else(std::os::unix::process::parent_id).to_string();
    let pmi = descriptor.map(|descriptor| Protocol::Pmi(pmi::Server::Descriptor(descriptor)));
    found.protocol = pmi.or(variables.pmix());
    (found.has_unique_ids, found.has_all_hosts) = (daemon.is_some_and(|pid| pid != 0), true);
    Ok(found)
}

fn any_pmix(variables: &Variables) -> Result<Launcher> {
    let pmix::Position { rank, size, local_size } = pmix::position()
        .map_err(|error| config(format!("PMIX_RANK is set, but {error}; {}", how_to_say_it())))?;
    Ok(Launcher {
        name: "PMIx",
        rank,
        size,
        one_node: local_size.map(|local_size| local_size == size),
        id: variables.text("PMIX_NAMESPACE"),
        protocol: Some(Protocol::Pmix),
        has_unique_ids: true,
        has_all_hosts: true,
        ..Launcher::default()
    })
}

/// A rank that took itself for a job of one would get wrong results, and no error.
fn check_is_alone(variables: &Variables) -> Result<()> {
    let first_of = |names: &'static str| names.split_whitespace().find(|name| variables.has(name));
    if let Some(name) = first_of(FOREIGN_RANKS) {
        let problem = format!("{name} is set by a launcher that this library does not know");
        return Err(config(format!("{problem}; {}", how_to_say_it())));
    }
    let is_later = |name: &&str| matches!(variables.number(name), Ok(Some(1u64..)));
    let doubtful = first_of(DOUBTFUL_RANKS).or(TASK_NUMBERS.into_iter().find(is_later));
    if let Some(name) = doubtful.or_else(|| rank_with_size(variables)) {
        static WARNING: Once = Once::new();
        let problem = format!("{name} is set, but no launcher that this library knows has started");
        WARNING.call_once(|| {
            warn(&format!("{problem} this process, so it is a job of one; {}", how_to_say_it()));
        });
    }
    Ok(())
}

/// A variable such as `ACME_RANK`, if there is also one such as `ACME_WORLD_SIZE`.
fn rank_with_size(variables: &Variables) -> Option<&str> {
    let is_rank = |name: &&str| {
        let prefix = ["RANK", "RANKID", "PROCID"].iter().find_map(|end| name.strip_suffix(end));
        let sizes = ["SIZE", "WORLD_SIZE", "NRANKS", "NPROCS"];
        let counts_several = |name: String| matches!(variables.number(&name), Ok(Some(2u64..)));
        // A batch script has Slurm's, and is one process.
        prefix.filter(|&prefix| prefix != "SLURM_").is_some_and(|prefix| {
            sizes.iter().any(|size| counts_several(format!("{prefix}{size}")))
        })
    };
    variables.0.keys().map(String::as_str).filter(is_rank).min()
}

fn how_to_say_it() -> String {
    format!(
        "give each process {RANK} and {WORLD_SIZE} (0 and 1 to run alone), and across nodes also \
         {ADDRESS} and {JOB_KEY}"
    )
}
