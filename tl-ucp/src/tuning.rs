//! Loads UCX and configures it. A `UCX_*` variable of the user's wins over each default here.

use std::path::{Path, PathBuf};

use ucc_base::config::{Config, core};
use ucc_base::{Error, ErrorKind, MAX_TEAM_SIZE, Result, descriptors, logging};
use ucc_proto::transport::SHORT_BYTES;
use ucc_ucx_sys::Library;

use crate::descriptor::SHORTEST_BYTES;
use crate::fabric::{Fabric, Policy, TCP_SEGMENT_BYTES};
use crate::settings::{CUDA_DIRECT, LIBRARY, NET_DEVICES, PEER_TIMEOUT};
use crate::tcp::{self, Keepalive};
use crate::ucx::{Context, JobSize, Worker};

/// A bound on the files that UCX's `posix` transport makes in shared memory.
const POSIX_FILE_BYTES: u64 = 64 << 20;

/// A short message then fits an element of UCX's queues in shared memory, with its headers. Only
/// such a one is written straight from the user's buffer.
const FIFO_ELEMENT_BYTES: usize = SHORT_BYTES + 128;

/// Each of UCX's settings has the prefix of its transport, if any, its name and its value.
type Options = Vec<(&'static str, &'static str, String)>;

/// Whether the user has given one of UCX's settings, to UCX or to this library alone.
fn users_settings(config: &Config) -> impl Fn(&str) -> bool + Copy {
    move |name| {
        let variable = format!("UCX_{name}");
        std::env::var_os(&variable).is_some() || config.entries().contains_key(&variable)
    }
}

pub(crate) fn keepalive(config: &Config) -> Result<Keepalive> {
    Ok(Keepalive::within(config.get(&PEER_TIMEOUT)?))
}

fn job_size(config: &Config) -> Result<JobSize> {
    let ranks = config.get(&core::ESTIMATED_NUM_EPS)?.max(1);
    Ok(JobSize { ranks, per_node: config.get(&core::ESTIMATED_NUM_PPN)?.max(1) })
}

pub(crate) fn open_context(config: &Config) -> Result<(Context, Policy)> {
    let (library, size) = (load(config)?, job_size(config)?);
    let (devices, is_set) = (config.get(&NET_DEVICES)?, users_settings(config));
    let options_for = |policy: &Policy| -> Result<_> {
        let uses_tags = policy.may_zero_copy() || config.get(&CUDA_DIRECT)? == Some(true);
        let defaults = defaults(policy, uses_tags, keepalive(config)?, is_set);
        // Older releases take a transport's options only without its prefix.
        let takes_prefix = library.version >= [1, 17, 0];
        let full_name = |(prefix, name, value): (&str, &str, _)| {
            (format!("{}{name}", if takes_prefix { prefix } else { "" }), value)
        };
        let mut options = Vec::from_iter(defaults.into_iter().map(full_name));
        options.extend(config.entries().iter().filter_map(|(name, entry)| {
            Some((name.strip_prefix("UCX_")?.to_owned(), entry.value.clone()))
        }));
        if !devices.is_empty() && devices != "all" {
            options.push(("NET_DEVICES".into(), devices.clone()));
        }
        Ok(options)
    };
    // The options depend on the fabric, which only a context can tell.
    let adapters = std::fs::read_dir("/sys/class/infiniband");
    let has_rdma = adapters.is_ok_and(|mut all| all.next().is_some());
    let guess = Fabric { has_tcp: true, has_rdma, ..Fabric::default() };
    let guessed = options_for(&Policy::new(config, guess, is_set)?)?;
    let context = Context::new(library, &guessed, size)?;
    let resources = context.resources();
    let policy = Policy::new(config, Fabric::of(&resources), is_set)?;
    if !(policy.shares_memory && (size.ranks <= size.per_node || is_set("MM_ERROR_HANDLING"))) {
        check_devices(&resources, &devices)?;
    }
    let options = options_for(&policy)?;
    Ok((if options == guessed { context } else { Context::new(library, &options, size)? }, policy))
}

/// UCX starts without a network device, and would fail only when a peer is first talked to.
fn check_devices(resources: &[String], devices: &str) -> Result<()> {
    let local = ["self", "posix", "sysv", "cma", "knem", "xpmem", "cuda_", "gdr_", "rocm_", "ze_"];
    let is_local = |resource: &String| local.iter().any(|start| resource.starts_with(start));
    if resources.is_empty() || !resources.iter().all(is_local) {
        return Ok(());
    }
    let theirs = |name| std::env::var(name).unwrap_or_else(|_| "all".into());
    let (theirs, tls) = (theirs("UCX_NET_DEVICES"), theirs("UCX_TLS"));
    let message = format!(
        "UCX has no network device with UCC_NET_DEVICES={devices}, UCX_NET_DEVICES={theirs} and \
         UCX_TLS={tls}"
    );
    Err(Error::new(ErrorKind::Transport, message))
}

/// Whether device memory is given to UCX.
pub(crate) fn takes_device_memory(
    config: &Config,
    context: &Context,
    policy: &Policy,
) -> Result<bool> {
    let wish = config.get(&CUDA_DIRECT)?;
    if wish == Some(true) && !context.is_cuda_aware() {
        logging::emit!(Warn, "UCC_TL_UCP_CUDA_DIRECT has no effect with {context}");
    }
    let is_direct = policy.fabric.has_rdma && policy.may_zero_copy();
    Ok(context.is_cuda_aware() && wish.unwrap_or(is_direct))
}

/// Makes a worker, and returns it with its address.
pub(crate) fn open_worker(
    config: &Config,
    context: Context,
    policy: &Policy,
) -> Result<(Worker, Vec<u8>)> {
    if policy.fabric.has_tcp {
        // Two ranks that connect at the same time have two sockets for a moment.
        descriptors::make_room_for(2 * job_size(config)?.ranks.min(MAX_TEAM_SIZE));
    }
    let (keepalive, others) = (keepalive(config)?, tcp::listeners());
    let (worker, address) = Worker::new(context, policy.has_peer_failure)?;
    if !has_own_keepalive(users_settings(config)) {
        keepalive.apply(&address, &others);
    }
    tcp::cover(&address, keepalive);
    Ok((worker, address))
}

fn load(config: &Config) -> Result<&'static Library> {
    let given = config.get(&LIBRARY)?;
    let path = (!given.is_empty()).then(|| library_at(Path::new(&given)));
    let chosen = path.clone().or_else(|| ucc_base::host::launchers_library("libucp.so.0"));
    let library = ucc_ucx_sys::load(chosen.as_deref()).map_err(|cause| {
        let cure = "install it, or set UCC_TL_UCP_LIBRARY to the path of libucp.so.0";
        Error::new(ErrorKind::NotSupported, format!("cannot load UCX ({cause}): {cure}"))
    })?;
    if path.is_some_and(|path| path.canonicalize().ok() != library.path.canonicalize().ok()) {
        let used = library.path.display();
        logging::emit!(
            Warn,
            "UCC_TL_UCP_LIBRARY has no effect: this process has loaded {used} already"
        );
    }
    Ok(library)
}

fn library_at(path: &Path) -> PathBuf {
    if !path.is_dir() {
        return path.to_owned();
    }
    let mut files = ["lib", "lib64"].iter().map(|folder| path.join(folder).join("libucp.so.0"));
    files.find(|file| file.exists()).unwrap_or_else(|| path.join("libucp.so.0"))
}

fn has_own_keepalive(is_set: impl Fn(&str) -> bool) -> bool {
    let names = ["KEEPIDLE", "KEEPINTVL", "KEEPCNT"];
    names.iter().any(|name| is_set(name) || is_set(&format!("TCP_{name}")))
}

/// Only those for transports that the fabric has: UCX warns of options that none takes.
fn defaults(
    policy: &Policy,
    uses_tags: bool,
    Keepalive { interval, count }: Keepalive,
    is_set: impl Fn(&str) -> bool,
) -> Options {
    let is_given = |prefix: &str, name: &str| is_set(name) || is_set(&format!("{prefix}{name}"));
    let mut options = Options::new();
    let mut add =
        |prefix, name, value: &dyn ToString| options.push((prefix, name, value.to_string()));
    // Only these find a dead rank whose adapter still answers, or is not being sent to.
    if !policy.fabric.has_rdma {
        add("", "KEEPALIVE_INTERVAL", &"inf");
    }
    if uses_tags {
        add("", "RNDV_THRESH", &SHORTEST_BYTES);
        // An endpoint is then wholly connected once it has been flushed.
        add("", "RESOLVE_REMOTE_EP_ID", &"on");
    } else {
        // Only below both does UCX write from the caller's buffer without keeping it.
        add("", "RNDV_THRESH", &"inf");
        add("", "ZCOPY_THRESH", &"inf");
    }
    if policy.fabric.has_shared_memory && !policy.shares_memory && !policy.has_peer_failure {
        // UCX would use it between containers too, where that fails.
        add("", "TLS", &"^sm");
    } else if ucc_base::host::max_file_bytes() < POSIX_FILE_BYTES {
        add("", "TLS", &"^posix");
    }
    if policy.shares_memory && policy.has_peer_failure {
        // UCX would pass over these in that mode. Leases do what they lack for it.
        add("", "MM_ERROR_HANDLING", &"y");
        if policy.fabric.has_cma {
            add("CMA_", "MEMORY_INVALIDATE", &"y");
        }
    }
    let sizes = ["MM_", "POSIX_", "SYSV_"].map(|it| [(it, "FIFO_ELEM_SIZE"), (it, "SEG_SIZE")]);
    if policy.shares_memory && !sizes.concat().iter().any(|(prefix, name)| is_given(prefix, name)) {
        add("", "MM_FIFO_ELEM_SIZE", &FIFO_ELEMENT_BYTES);
    }
    if policy.fabric.has_tcp {
        add("TCP_", "CONN_NB", &"y");
        add("TCP_", "MAX_CONN_RETRIES", &3);
        // A put writes to its buffer even after its endpoint is closed.
        add("TCP_", "PUT_ENABLE", &"n");
        if !has_own_keepalive(&is_set) {
            add("TCP_", "KEEPIDLE", &format!("{interval}s"));
            add("TCP_", "KEEPINTVL", &format!("{interval}s"));
            add("TCP_", "KEEPCNT", &count);
        }
        // Each segment costs a system call. The two sizes must fit each other.
        if !is_given("TCP_", "TX_SEG_SIZE") && !is_given("TCP_", "RX_SEG_SIZE") {
            add("TCP_", "TX_SEG_SIZE", &TCP_SEGMENT_BYTES);
            add("TCP_", "RX_SEG_SIZE", &TCP_SEGMENT_BYTES);
        }
    }
    options.retain(|(prefix, name, _)| !is_given(prefix, name));
    options
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_variables_are_left_alone() {
        let is_set = |name: &str| ["TCP_RX_SEG_SIZE", "KEEPCNT", "RNDV_THRESH"].contains(&name);
        let (config, fabric) = (Config::default(), Fabric { has_tcp: true, ..Fabric::default() });
        let policy = Policy::new(&config, fabric, is_set).unwrap();
        let options = defaults(&policy, false, keepalive(&config).unwrap(), is_set);
        let names: Vec<_> = options.iter().map(|(_, name, _)| *name).collect();
        assert!(names.contains(&"CONN_NB") && names.contains(&"KEEPALIVE_INTERVAL"));
        for word in ["SEG_SIZE", "KEEPCNT", "KEEPIDLE", "RNDV"] {
            assert!(!names.iter().any(|name| name.contains(word)), "{word} in {names:?}");
        }
    }
}
