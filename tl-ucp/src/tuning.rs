//! Loads UCX and configures it. A `UCX_*` variable of the user's wins over each default here.

use std::path::{Path, PathBuf};

use ucc_base::config::Config;
use ucc_base::{Error, ErrorKind, Result, logging};
use ucc_ucx_sys::Library;

use crate::keepalive::Keepalive;
use crate::packet::MAX_PACKET_BYTES;
use crate::settings::{CUDA_DIRECT, LIBRARY, NET_DEVICES, PEER_TIMEOUT};
use crate::sockets;
use crate::ucx::{Context, Worker};

/// Messages of this size and more go by rendezvous, the only protocol that can be stopped.
pub(crate) const RENDEZVOUS_BYTES: usize = MAX_PACKET_BYTES + 1;

/// A bound on the files that UCX's `posix` transport makes in shared memory.
const POSIX_FILE_BYTES: u64 = 64 << 20;

type Options = Vec<(String, String)>;

/// The kinds of transport that a context has, on which its options depend.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Fabric {
    has_tcp: bool,
    has_rdma: bool,
}

impl Fabric {
    fn guess() -> Self {
        let adapters = std::fs::read_dir("/sys/class/infiniband");
        Self { has_tcp: true, has_rdma: adapters.is_ok_and(|mut all| all.next().is_some()) }
    }

    fn of(context: &Context) -> Self {
        let resources = context.resources();
        let has = |start: &str| resources.iter().any(|resource| resource.starts_with(start));
        Self { has_tcp: has("tcp/"), has_rdma: ["rc_", "dc_", "ud_", "srd/"].into_iter().any(has) }
    }
}

fn is_set(name: &str) -> bool {
    std::env::var_os(format!("UCX_{name}")).is_some()
}

pub(crate) fn keepalive(config: &Config) -> Result<Keepalive> {
    Ok(Keepalive::within(config.get(&PEER_TIMEOUT)?))
}

pub(crate) fn open_context(config: &Config) -> Result<Context> {
    let library = load(config)?;
    let keepalive = keepalive(config)?;
    let devices = config.get(&NET_DEVICES)?;
    let open = |fabric: Fabric| {
        let mut options = general_options(fabric, keepalive, is_set);
        // UCX warns of options that none of its transports takes.
        if fabric.has_tcp {
            options.extend(tcp_options(library.version, keepalive, is_set));
        }
        if !devices.is_empty() && devices != "all" {
            options.push(("NET_DEVICES".into(), devices.clone()));
        }
        if !is_set("TLS") && ucc_base::host::max_file_bytes() < POSIX_FILE_BYTES {
            options.push(("TLS".into(), "^posix".into()));
        }
        Context::new(library, &options)
    };
    let guess = Fabric::guess();
    let context = open(guess)?;
    check_devices(&context, &devices)?;
    let fabric = Fabric::of(&context);
    if fabric == guess { Ok(context) } else { open(fabric) }
}

/// UCX starts without a network device, and would fail only when a peer is first talked to. Its
/// shared memory is no way out: unless the user says so, that cannot report a failed peer.
fn check_devices(context: &Context, devices: &str) -> Result<()> {
    let local = ["self", "posix", "sysv", "cma", "knem", "xpmem", "cuda_", "gdr_", "rocm_", "ze_"];
    let is_local = |resource: &String| local.iter().any(|start| resource.starts_with(start));
    let resources = context.resources();
    if resources.is_empty() || !resources.iter().all(is_local) || is_set("MM_ERROR_HANDLING") {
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
pub(crate) fn takes_device_memory(config: &Config, context: &Context) -> Result<bool> {
    let wish = config.get(&CUDA_DIRECT)?;
    if wish == Some(true) && !context.is_cuda_aware() {
        logging::emit!(Warn, "UCC_TL_UCP_CUDA_DIRECT has no effect with {context}");
    }
    Ok(context.is_cuda_aware() && wish.unwrap_or_else(|| Fabric::of(context).has_rdma))
}

/// Makes a worker, and returns it with its address.
pub(crate) fn open_worker(context: Context, keepalive: Keepalive) -> Result<(Worker, Vec<u8>)> {
    let others = sockets::listeners();
    let (worker, address) = Worker::new(context)?;
    if !["KEEPIDLE", "KEEPINTVL", "KEEPCNT"].iter().any(|name| is_set(&format!("TCP_{name}"))) {
        keepalive.apply(&address, &others);
    }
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

fn general_options(fabric: Fabric, keepalive: Keepalive, is_set: impl Fn(&str) -> bool) -> Options {
    // UCP's own probes are data, and TCP sends no keepalive while data is unacknowledged.
    let needs_probes = fabric.has_rdma || !fabric.has_tcp || is_set("MM_ERROR_HANDLING");
    let interval = if needs_probes { format!("{}s", keepalive.interval) } else { "inf".into() };
    let options = [("KEEPALIVE_INTERVAL", interval), ("RNDV_THRESH", RENDEZVOUS_BYTES.to_string())];
    let defaults = options.into_iter().filter(|(name, _)| !is_set(name));
    defaults.map(|(name, value)| (name.to_owned(), value)).collect()
}

fn tcp_options(version: [u32; 3], keepalive: Keepalive, is_set: impl Fn(&str) -> bool) -> Options {
    let Keepalive { interval, count } = keepalive;
    // The kernel gives up a connection attempt after 2^(retries + 1) - 1 seconds.
    let syn_retries = (keepalive.seconds() + 1).ilog2().max(2) - 1;
    let mut options = vec![
        ("KEEPIDLE", format!("{interval}s")),
        ("KEEPINTVL", format!("{interval}s")),
        ("KEEPCNT", count.to_string()),
        ("CONN_NB", "y".into()),
        ("MAX_CONN_RETRIES", "3".into()),
    ];
    let is_set = |name: &str| is_set(name) || is_set(&format!("TCP_{name}"));
    // Setting the first overwrites the second in UCX 1.13.
    if !is_set("SYN_CNT") && !is_set("TX_MAX_BUFS") {
        options.extend([("SYN_CNT", syn_retries.to_string()), ("TX_MAX_BUFS", "-1".into())]);
    }
    // Each segment costs a system call. The two sizes must fit each other.
    if !is_set("TX_SEG_SIZE") && !is_set("RX_SEG_SIZE") {
        options.extend([("TX_SEG_SIZE", "256K".into()), ("RX_SEG_SIZE", "256K".into())]);
    }
    // Older releases take a transport's options only without its prefix.
    let prefix = if version >= [1, 17, 0] { "TCP_" } else { "" };
    let defaults = options.into_iter().filter(|(name, _)| !is_set(name));
    defaults.map(|(name, value)| (format!("{prefix}{name}"), value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_variables_are_left_alone() {
        let is_set = |name: &str| ["TCP_RX_SEG_SIZE", "KEEPCNT", "RNDV_THRESH"].contains(&name);
        let keepalive = Keepalive { interval: 1, count: 3 };
        let mut options = general_options(Fabric::guess(), keepalive, is_set);
        options.extend(tcp_options([1, 22, 0], keepalive, is_set));
        let names: Vec<_> = options.iter().map(|(name, _)| name.as_str()).collect();
        assert!(names.contains(&"TCP_KEEPIDLE") && names.contains(&"KEEPALIVE_INTERVAL"));
        for word in ["SEG_SIZE", "KEEPCNT", "RNDV"] {
            assert!(!names.iter().any(|name| name.contains(word)), "{word} in {names:?}");
        }
    }
}
