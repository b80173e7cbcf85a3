//! Loads UCX and configures it. A `UCX_*` variable of the user's wins over each default here.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ucc_core::config::Config;
use ucc_core::{Error, ErrorKind, Result};
use ucc_ucx_sys::Library;

use crate::packet::MAX_PACKET_BYTES;
use crate::settings::{LIBRARY, NET_DEVICES, PEER_TIMEOUT};
use crate::ucx::Context;

/// Messages of this size and more go by rendezvous, the only protocol that can be stopped.
pub(crate) const RENDEZVOUS_BYTES: usize = MAX_PACKET_BYTES + 1;

type Options = Vec<(String, String)>;

pub(crate) fn open_context(config: &Config) -> Result<Context> {
    let library = load(config)?;
    let timeout = config.get(&PEER_TIMEOUT)?;
    let is_set = |name: &str| std::env::var_os(format!("UCX_{name}")).is_some();
    let mut options = general_options(timeout, is_set);
    let devices = config.get(&NET_DEVICES)?;
    if !devices.is_empty() && devices != "all" {
        options.push(("NET_DEVICES".into(), devices));
    }
    let with_tcp = [options.clone(), tcp_options(library.version, timeout, is_set)].concat();
    let context = Context::new(library, &with_tcp)?;
    if context.resources().iter().any(|resource| resource.starts_with("tcp/")) {
        return Ok(context);
    }
    // UCX would warn of options that none of its transports takes.
    drop(context);
    Context::new(library, &options)
}

fn load(config: &Config) -> Result<&'static Library> {
    let given = config.get(&LIBRARY)?;
    let path = (!given.is_empty()).then(|| library_at(Path::new(&given)));
    let library = ucc_ucx_sys::load(path.as_deref()).map_err(|cause| {
        let cure = "install it, or set UCC_TL_UCP_LIBRARY to the path of libucp.so.0";
        Error::new(ErrorKind::NotSupported, format!("cannot load UCX ({cause}): {cure}"))
    })?;
    if path.is_some_and(|path| path.canonicalize().ok() != library.path.canonicalize().ok()) {
        let used = library.path.display();
        log::warn!("UCC_TL_UCP_LIBRARY has no effect: this process has loaded {used} already");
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

/// The seconds between keepalives, and how many may go unanswered after one interval's silence.
fn keepalives(timeout: Duration) -> (u64, u64) {
    // The kernel takes no longer interval than 9 hours.
    let seconds = timeout.as_secs().clamp(2, 100_000);
    let interval = (seconds / 4).max(1);
    (interval, seconds / interval - 1)
}

fn general_options(timeout: Duration, is_set: impl Fn(&str) -> bool) -> Options {
    let options = [
        ("KEEPALIVE_INTERVAL", format!("{}s", keepalives(timeout).0)),
        ("RNDV_THRESH", RENDEZVOUS_BYTES.to_string()),
    ];
    let defaults = options.into_iter().filter(|(name, _)| !is_set(name));
    defaults.map(|(name, value)| (name.to_owned(), value)).collect()
}

fn tcp_options(version: [u32; 3], timeout: Duration, is_set: impl Fn(&str) -> bool) -> Options {
    let (interval, count) = keepalives(timeout);
    // The kernel gives up a connection attempt after 2^(retries + 1) - 1 seconds.
    let syn_retries = (interval * (count + 1) + 1).ilog2().max(2) - 1;
    let mut options = vec![
        ("KEEPIDLE", format!("{interval}s")),
        ("KEEPINTVL", format!("{interval}s")),
        ("KEEPCNT", count.to_string()),
        ("CONN_NB", "y".into()),
        ("MAX_CONN_RETRIES", "1".into()),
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
    fn keepalives_end_within_the_timeout() {
        for (seconds, expected) in [(0, (1, 1)), (4, (1, 3)), (7, (1, 6)), (60, (15, 3))] {
            assert_eq!(keepalives(Duration::from_secs(seconds)), expected);
        }
        assert_eq!(keepalives(Duration::MAX), (25_000, 3));
    }

    #[test]
    fn a_users_variables_are_left_alone() {
        let is_set = |name: &str| ["TCP_RX_SEG_SIZE", "KEEPCNT", "RNDV_THRESH"].contains(&name);
        let timeout = Duration::from_secs(4);
        let options = [general_options(timeout, is_set), tcp_options([1, 22, 0], timeout, is_set)];
        let names: Vec<_> = options.iter().flatten().map(|(name, _)| name.as_str()).collect();
        assert!(names.contains(&"TCP_KEEPIDLE") && names.contains(&"KEEPALIVE_INTERVAL"));
        for word in ["SEG_SIZE", "KEEPCNT", "RNDV"] {
            assert!(!names.iter().any(|name| name.contains(word)), "{word} in {names:?}");
        }
    }
}
