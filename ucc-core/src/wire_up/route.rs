//! Gives each pair of ranks the first transport that connects it.

use std::collections::HashSet;

use ucc_base::config::{AnySetting, Config, core};
use ucc_proto::endpoint::SELF;
use ucc_proto::transport::{PeerId, Reach, TransportEntry};

use crate::members::TeamMembers;
use crate::oob::CheckedOob;
use crate::progress::Shared;
use crate::{Error, ErrorKind, Result, logging};

/// A peer's rank, and its context.
type Peer = (usize, PeerId);

/// Tries the transports in order until every pair of ranks has one. One that no pair needs is never
/// opened. One for a node serves the pairs that it can, and one for a network all or none.
pub(super) async fn route(
    shared: &Shared,
    oob: &mut CheckedOob<'_>,
    members: &mut TeamMembers,
) -> Result<()> {
    let TeamMembers { rank, peers, topology, routes, .. } = members;
    let (rank, nodes) = (*rank, topology.nodes().len());
    let others = peers.iter().copied().enumerate().filter(|&(_, peer)| peer != SELF);
    let (mut near_peers, far_peers): (Vec<Peer>, Vec<Peer>) =
        others.partition(|&(other, _)| topology.node_of(other) == topology.node_of(rank));
    let mut sizes = vec![0; nodes];
    (0..peers.len()).for_each(|rank| sizes[topology.node_of(rank)] += 1);
    // Of the whole job, so that all ranks take the same steps.
    let mut near_pairs: usize = sizes.iter().map(|size| size * (size - 1) / 2).sum();
    let mut lacks_far = nodes > 1;
    let config = with_job_size(&shared.config, &sizes)?;
    let mut failures = Vec::new();
    for entry in &shared.components.transports {
        let is_network = entry.reach() == Reach::Network;
        let far = lacks_far && is_network;
        if near_pairs == 0 && !far {
            continue;
        }
        let served = [&near_peers[..], if far { &far_peers } else { &[] }].concat();
        let mut outcome = connect(shared, oob, entry, &config, &served).await?;
        if outcome.cause.is_some() && !is_network && entry.is_built_in() {
            outcome.link.inspect(|&link| shared.lock().endpoint.link(link).prepare_second_try());
            outcome = connect(shared, oob, entry, &config, &served).await?;
        }
        if let Some(cause) = &outcome.cause {
            failures.push(format!("{} failed: {cause}", entry.name()));
            if is_network || outcome.failed.len() == near_pairs {
                continue;
            }
        }
        if let (0, Some(warning)) = (rank, &outcome.warning) {
            logging::emit!(Warn, "{}: {warning}", entry.name());
        }
        let has_failed = |&(other, _): &Peer| outcome.failed.contains(&pair(rank, other));
        if let Some(link) = outcome.link {
            let endpoint = &mut shared.lock().endpoint;
            for &(_, peer) in served.iter().filter(|peer| !has_failed(peer)) {
                endpoint.set_route(peer, endpoint.route(peer).unwrap_or(link));
            }
        }
        if near_pairs > 0 {
            topology.oversubscribed |= is_network && routes.within_node.is_none();
            routes.within_node_otherwise = routes.within_node.and(Some(entry.name()));
            routes.within_node.get_or_insert(entry.name());
            // Ranks that share device memory send each other addresses, which a transport of the
            // user's could change.
            routes.device = routes.device.filter(|_| entry.is_built_in());
        }
        routes.between_nodes = routes.between_nodes.or(far.then_some(entry.name()));
        near_peers.retain(has_failed);
        (near_pairs, lacks_far) = (outcome.failed.len(), lacks_far && !far);
    }
    let failures = failures.join("; ");
    if near_pairs > 0 || lacks_far {
        let between =
            if lacks_far { format!("the {nodes} nodes") } else { "ranks on one node".to_owned() };
        let cause = if failures.is_empty() { "UCC_TLS allows none that can" } else { &failures };
        let problem = format!("no transport connects {between}: {cause}");
        return Err(Error::new(ErrorKind::Transport, problem));
    }
    if rank == 0 && !failures.is_empty() {
        let outcome = match routes.within_node.zip(routes.within_node_otherwise) {
            Some((kept, other)) => {
                format!("some ranks fall back to {other}, and the rest keep {kept}")
            }
            None => format!("all ranks fall back to {}", members.packet_transports().join(", ")),
        };
        logging::emit!(Warn, "{outcome}: {failures}");
    }
    Ok(())
}

/// The settings for a transport: a size that the user has not given is this team's.
fn with_job_size(config: &Config, node_sizes: &[usize]) -> Result<Config> {
    let (mut config, largest) = (config.clone(), node_sizes.iter().copied().max().unwrap_or(1));
    for (setting, ranks) in
        [(&core::ESTIMATED_NUM_EPS, node_sizes.iter().sum()), (&core::ESTIMATED_NUM_PPN, largest)]
    {
        if config.get(setting)? == 0 {
            config.set(setting.name(), &ranks.to_string());
        }
    }
    Ok(config)
}

fn pair(one: usize, other: usize) -> (usize, usize) {
    (one.min(other), one.max(other))
}

/// How one transport has fared. All but `link` is the same on every rank.
#[derive(Default)]
struct Outcome {
    /// This rank's, if it could be opened.
    link: Option<usize>,
    /// The pairs in which either side has failed to reach the other.
    failed: HashSet<(usize, usize)>,
    /// The first rank's reason for that.
    cause: Option<String>,
    warning: Option<String>,
}

/// Has each rank connect to the peers that it has been given. An error is the bootstrap's.
async fn connect(
    shared: &Shared,
    oob: &mut CheckedOob<'_>,
    entry: &TransportEntry,
    config: &Config,
    served: &[Peer],
) -> Result<Outcome> {
    let link = open(shared, entry, config);
    let address = link.clone().map(|link| shared.lock().endpoint.link(link).address());
    let addresses = oob.share_each(address).await?;
    let mut outcome = Outcome { link: link.ok(), ..Outcome::default() };
    outcome.cause = addresses.iter().find_map(|it| it.as_ref().err().map(Error::to_string));
    let is_network = entry.reach() == Reach::Network;
    if is_network && outcome.cause.is_some() {
        return Ok(outcome);
    }

    let (mut unreached, mut cause) = (Vec::new(), None);
    for &(rank, peer) in served {
        let endpoint = &mut shared.lock().endpoint;
        match (outcome.link, &addresses[rank]) {
            (Some(_), Ok(_)) if endpoint.route(peer).is_some() => {}
            (Some(link), Ok(address)) => {
                let Err(error) = endpoint.link(link).connect(peer, address) else { continue };
                cause.get_or_insert_with(|| format!("cannot reach rank {rank}: {error}"));
                unreached.push(rank as u32);
                if is_network {
                    break;
                }
            }
            _ => unreached.push(rank as u32),
        }
    }
    let warning = outcome.link.and_then(|link| shared.lock().endpoint.link(link).take_warning());
    let report = Report {
        unreached,
        cause: cause.unwrap_or_default(),
        warning: warning.unwrap_or_default(),
    };
    for (rank, bytes) in oob.share(Ok(report.encode())).await??.into_iter().enumerate() {
        let Report { unreached, cause, warning } = Report::decode(&bytes);
        outcome.failed.extend(unreached.iter().map(|&other| pair(rank, other as usize)));
        if !cause.is_empty() {
            outcome.cause.get_or_insert_with(|| format!("rank {rank}: {cause}"));
        }
        if !warning.is_empty() {
            outcome.warning.get_or_insert(warning);
        }
    }
    // A rank that is alone on its node needs no transport for it.
    outcome.cause = outcome.cause.filter(|_| !outcome.failed.is_empty());
    Ok(outcome)
}

/// What a rank tells the others once it has tried to connect.
struct Report {
    unreached: Vec<u32>,
    cause: String,
    warning: String,
}

impl Report {
    /// Three texts with zero bytes between them. Good news is empty, which saves an exchange.
    fn encode(&self) -> Vec<u8> {
        let ranks = Vec::from_iter(self.unreached.iter().map(u32::to_string)).join(" ");
        [&*ranks, &self.cause, &self.warning].join("\0").trim_end_matches('\0').into()
    }

    fn decode(bytes: &[u8]) -> Self {
        let mut texts = bytes.splitn(3, |&byte| byte == 0).map(String::from_utf8_lossy);
        let [ranks, cause, warning] =
            [(); 3].map(|()| texts.next().unwrap_or_default().into_owned());
        let unreached = ranks.split(' ').filter_map(|rank| rank.parse().ok()).collect();
        Self { unreached, cause, warning }
    }
}

/// The index of the transport's link, which is opened if it is not yet.
fn open(shared: &Shared, entry: &TransportEntry, config: &Config) -> Result<usize> {
    if let Some(index) = shared.lock().endpoint.find_link(entry.name()) {
        return Ok(index);
    }
    // Opening may take long, so other teams are left to run meanwhile.
    let link = ucc_base::ptracer::narrow_after(|| entry.open(config))?;
    let endpoint = &mut shared.lock().endpoint;
    Ok(endpoint.find_link(entry.name()).unwrap_or_else(|| {
        if let Some(doorbell) = link.doorbell() {
            shared.backoff.set_doorbell(doorbell);
        }
        endpoint.add_link(entry, link)
    }))
}
