//! Asks the launcher's own service for what its variables leave open: where to meet, and the key.

pub(super) mod farewell;
pub(super) mod pmi;
pub(super) mod pmix;
mod torch_store;

use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::socket::{self, Listener};
use super::{Credentials, Job, Place, Server, config, server};
use crate::{Error, ErrorKind, Result};

/// The name under which rank 0 publishes.
const ENTRY: &str = "ucc-rs-meeting";
/// So many fit the 1,024 bytes that PMI allows a value.
const MAX_ADDRESSES: usize = 16;
/// What rank 0 publishes if it cannot listen, or the others would wait for it.
const NO_INVITATION: &str = "failed";
/// The launcher searches its entries one by one, so in a large job only some ranks add one.
const MAX_VISITS: usize = 256;
/// All ranks ask one process whether rank 0 has published, so they soon do so seldom.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Pmix,
    /// Open MPI 4's PMIx, whose session has to last until the process exits.
    OrtePmix,
    Pmi(pmi::Server),
    /// torchrun's store, at this host and port. It gives only the key.
    TorchStore(String, u16),
}

/// A service, and what the user has decided in its place.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Service {
    pub protocol: Protocol,
    /// The only host to try.
    pub host: Option<String>,
    /// A host to try before rank 0's own addresses.
    pub likely_host: Option<String>,
    pub port: Option<u16>,
    pub key: Option<String>,
}

/// A job with its place and key filled in.
pub(super) struct Meeting {
    pub job: Job,
    /// Rank 0's, if it listens already.
    pub listener: Option<Listener>,
    /// Whether rank 0 is known to listen, so that waiting for it to begin is of no use.
    pub is_open: bool,
}

impl Meeting {
    pub(super) fn at(job: Job) -> Self {
        Self { job, listener: None, is_open: false }
    }
}

/// What rank 0 has published. A process asks for it once.
static INVITATION: Mutex<Option<Result<String>>> = Mutex::new(None);

/// What a rank has of the first exchange.
struct Exchange {
    /// An error is the job's, and not the service's.
    invitation: Result<String>,
    listener: Option<Listener>,
    /// Whether rank 0 has published it just now, and not in an earlier program of the launch.
    is_new: bool,
}

impl Service {
    pub(super) fn ask(&self, job: &Job) -> Result<Meeting> {
        match &self.protocol {
            Protocol::Pmix | Protocol::OrtePmix => self.meet(job, || self.exchange_by_pmix(job)),
            Protocol::Pmi(server) => self.meet(job, || self.exchange_by_pmi(job, server)),
            Protocol::TorchStore(host, port) => {
                let key =
                    torch_store::agree(host, *port, ENTRY, &socket::random_key()?, job.timeout);
                let key = key.map_err(|error| {
                    config(format!(
                        "torchrun's store at {host} port {port} gave no key ({error}): \
                         use --rdzv-id, or give every rank the same UCC_JOB_KEY"
                    ))
                })?;
                Ok(Meeting::at(Job { key, ..job.clone() }))
            }
        }
    }

    fn meet(&self, job: &Job, exchange: impl FnOnce() -> Result<Exchange>) -> Result<Meeting> {
        let mut known = INVITATION.lock();
        let Exchange { invitation, listener, is_new } = match known.clone() {
            Some(invitation) => Exchange { invitation, listener: None, is_new: false },
            None => match exchange() {
                Ok(exchange) => exchange,
                Err(error) => return without_service(job, &error),
            },
        };
        let invitation = known.insert(invitation).clone()?;
        Ok(Meeting { job: self.accept(job, &invitation)?, listener, is_open: is_new })
    }

    fn exchange_by_pmix(&self, job: &Job) -> Result<Exchange> {
        if self.protocol == Protocol::OrtePmix {
            pmix::stay_connected()?;
        }
        let session = pmix::Session::open()?;
        // Only a rank that has not been here before knows the invitation to be new.
        let visit = format!("{ENTRY}-{}", job.rank);
        let keeps_track = job.rank > 0 && job.rank.is_multiple_of(job.size.div_ceil(MAX_VISITS));
        let is_new = keeps_track
            && session.look_up(&visit)?.is_none()
            && session.publish(&visit, "here").is_ok();
        let (start, mut pause) = (Instant::now(), Duration::from_millis(2));
        let invitation = loop {
            match session.look_up(ENTRY)? {
                Some(invitation) => break Ok(invitation),
                None if job.rank == 0 => {
                    let own = self.invite(job);
                    session.publish(ENTRY, own.invitation.as_deref().unwrap_or(NO_INVITATION))?;
                    return Ok(own);
                }
                None if start.elapsed() > job.timeout => {
                    let problem = format!(
                        "rank 0 did not start within {:?} (UCC_BOOTSTRAP_TIMEOUT)",
                        job.timeout
                    );
                    break Err(Error::at_rank(ErrorKind::TimedOut, 0, problem));
                }
                None => std::thread::sleep(pause),
            }
            pause = LONGEST_PAUSE.min(pause + pause / 2);
        };
        Ok(Exchange { invitation, listener: None, is_new })
    }

    fn exchange_by_pmi(&self, job: &Job, server: &pmi::Server) -> Result<Exchange> {
        let session = pmi::session(server)?;
        let own = (job.rank == 0).then(|| self.invite(job));
        let mine = own.as_ref().map(|own| own.invitation.as_deref().unwrap_or(NO_INVITATION));
        let invitation = session.broadcast(ENTRY, mine, job.timeout);
        Ok(match own {
            Some(own) => Exchange { invitation: own.invitation.and(invitation), ..own },
            None => Exchange { invitation, listener: None, is_new: true },
        })
    }

    /// Starts to listen, and writes the port, a key and the addresses with commas between them.
    fn invite(&self, job: &Job) -> Exchange {
        let write = || {
            let mut words = vec![socket::free_port()?.to_string(), socket::random_key()?];
            words.extend(own_addresses().iter().take(MAX_ADDRESSES).map(IpAddr::to_string));
            Ok(words.join(","))
        };
        let mut listener = None;
        let invitation = write().and_then(|text| {
            listener = Some(server::listen(&self.accept(job, &text)?)?);
            Ok(text)
        });
        Exchange { invitation, listener, is_new: true }
    }

    fn accept(&self, job: &Job, invitation: &str) -> Result<Job> {
        let mut words = invitation.split(',');
        let (Some(Ok(port)), Some(key)) = (words.next().map(str::parse), words.next()) else {
            return Err(Error::at_rank(ErrorKind::NoResource, 0, "rank 0 could not listen"));
        };
        let mut addresses = Vec::from_iter(words.filter_map(|word| word.parse().ok()));
        sort_nearest_first(&mut addresses, &own_addresses());
        let mut hosts = Vec::from_iter(self.host.clone());
        if hosts.is_empty() {
            hosts.extend(self.likely_host.clone());
            hosts.extend(addresses.iter().map(IpAddr::to_string));
            // Ranks that a launcher counts as apart may still share a machine without a network.
            hosts.push("localhost".into());
        }
        let key = format!("{key} {}", self.key.as_deref().unwrap_or_default());
        let place = Place::Network { hosts, port: self.port.unwrap_or(port) };
        Ok(Job {
            place,
            key,
            credentials: Credentials::Unused,
            server: Server::RankZero,
            ..job.clone()
        })
    }
}

/// Fails unless the job's variables are enough.
fn without_service(job: &Job, cause: &Error) -> Result<Meeting> {
    let has_host = matches!(&job.place, Place::Network { hosts, .. } if !hosts.is_empty());
    if has_host && !job.key.is_empty() {
        ucc_core::logging::emit!(Debug, "the ranks meet without their launcher's help: {cause}");
        return Ok(Meeting::at(job.clone()));
    }
    let key = if job.key.is_empty() { ", and give every rank the same UCC_JOB_KEY" } else { "" };
    Err(config(format!("{cause}: set UCC_MASTER_ADDR to rank 0's host{key}")))
}

/// This node's addresses, but for loopback and link-local ones, with IPv4 first.
fn own_addresses() -> Vec<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let usable = interfaces.filter(|it| !it.is_loopback() && !it.is_link_local());
    let mut addresses = Vec::from_iter(usable.map(|it| it.ip()));
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

/// An address that leads nowhere costs a timeout, so those that look like neighbours come first.
/// One that this node has too, such as a container bridge's, comes last.
fn sort_nearest_first(addresses: &mut [IpAddr], own: &[IpAddr]) {
    let distance = |theirs: &IpAddr, own: &IpAddr| match (theirs, own) {
        (IpAddr::V4(theirs), IpAddr::V4(own)) => u128::from(theirs.to_bits() ^ own.to_bits()),
        (IpAddr::V6(theirs), IpAddr::V6(own)) => theirs.to_bits() ^ own.to_bits(),
        _ => u128::MAX,
    };
    let nearest = |theirs: &IpAddr| own.iter().map(|own| distance(theirs, own)).min();
    addresses.sort_by_key(|theirs| (own.contains(theirs), nearest(theirs)));
}

#[test]
fn a_neighbours_address_is_tried_first_and_a_bridges_last() {
    let parse = |text: &str| Vec::from_iter(text.split(' ').map(|it| it.parse().unwrap()));
    let mut addresses = parse("172.17.0.1 fd00::1 192.168.7.1 10.0.3.1");
    sort_nearest_first(&mut addresses, &parse("10.0.3.9 172.17.0.1"));
    assert_eq!(addresses, parse("10.0.3.1 192.168.7.1 fd00::1 172.17.0.1"));
}
