//! Jobs that srun has started.
//!
//! Slurm sorts a step's list of nodes, and does not say which of them has rank 0. So the ranks meet
//! at the first task of the first node, whatever its rank.

use std::process::{Command, Stdio};
use std::sync::Once;

use rustix::process::{Pid, getpgrp, getsid};

use super::launcher::{Launcher, Variables};
use super::{Server, warn};
use crate::Result;

/// Slurm numbers its batch, interactive and other special steps from here.
const SPECIAL_STEPS: u64 = 0xffff_fff0;

/// The job and the step, such as `77.0`, if this process runs in a step of srun's.
pub(super) fn step(variables: &Variables) -> Option<String> {
    let step =
        variables.number("SLURM_STEP_ID").ok()?.filter(|&step: &u64| step < SPECIAL_STEPS)?;
    Some(format!("{}.{step}", variables.text("SLURM_JOB_ID")?))
}

/// Whether the step only holds the daemons of another launcher, whose ranks inherit its variables.
pub(super) fn has_inner_launcher(variables: &Variables) -> bool {
    let differs = |inner, own| variables.has(inner) && variables.text(inner) != variables.text(own);
    variables.text("PMIX_NAMESPACE").is_some_and(|name| !name.starts_with("slurm."))
        || differs("PMI_RANK", "SLURM_PROCID")
        || differs("PMI_SIZE", "SLURM_STEP_NUM_TASKS")
}

pub(super) fn launcher(variables: &Variables) -> Result<Option<Launcher>> {
    let mut found = variables.launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    if found.rank == 0 && is_typed_into_shell(variables) {
        static WARNING: Once = Once::new();
        if found.size > 1 {
            WARNING.call_once(|| warn("a program in the shell of srun --pty is a job of one"));
        }
        return Ok(None);
    }
    found.one_node = variables.equals("SLURM_STEP_NUM_NODES", 1)?;
    found.id = step(variables);
    if let Some(first) = variables.text("SLURM_STEP_NODELIST").map(|list| first_node(&list)) {
        let server = match (variables.text("SLURMD_NODENAME"), variables.text("SLURM_LOCALID")) {
            (Some(node), Some(task)) if node != first || task != "0" => Server::Another,
            (Some(_), Some(_)) => Server::This,
            _ => Server::RankZero,
        };
        found.host = Some((first, server));
    }
    // Slurm's PMI and PMIx are left to the program's MPI, which fails to start after another client.
    (found.has_unique_ids, found.has_all_hosts) = (true, true);
    Ok(Some(found))
}

/// After `srun -n 4 --pty bash`, the other three tasks are gone. Only such a task leads a session;
/// steps that are started from it inherit the variable. A shell that talks to a user puts each
/// command in a process group of its own, which a script does not.
fn is_typed_into_shell(variables: &Variables) -> bool {
    let task = variables.number("SLURM_TASK_PID").ok().flatten().filter(|&pid| pid > 0);
    let is_shell = |task| getsid(None) == Ok(task) && getpgrp() != task;
    variables.has("SLURM_PTY_PORT") && task.and_then(Pid::from_raw).is_some_and(is_shell)
}

/// The first name in a list such as `rack[1-2]n[03,07-09],login`.
fn first_node(list: &str) -> String {
    let (mut node, mut in_brackets, mut past_first) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' => in_brackets = true,
            ']' => (in_brackets, past_first) = (false, false),
            ',' | '-' if in_brackets => past_first = true,
            ',' => break,
            _ if past_first => {}
            _ => node.push(character),
        }
    }
    node
}

/// Where Slurm itself reaches a node whose name is only an alias.
pub(super) fn address_of(node: &str) -> Option<String> {
    std::env::var_os("SLURM_JOB_ID")?;
    let mut scontrol = Command::new("scontrol");
    let output = scontrol.args(["show", "node", node]).stdin(Stdio::null()).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    text.split_whitespace().find_map(|word| word.strip_prefix("NodeAddr=")).map(str::to_owned)
}

#[test]
fn the_first_node_of_a_list_is_spelt_out() {
    assert_eq!(first_node("rack[1-2]n[03,07-09],login"), "rack1n03");
}
