//! Connects the ranks of an [`Oob`]: who they are, whether they agree, and how they reach each other.
//!
//! Every decision here is made from what all ranks have exchanged, so they all make the same one.
//! It is `async` only so that it can be polled: no executor is involved.

use std::collections::HashMap;

use ucc_plan::Topology;
use ucc_status::{Card, system};

use crate::accelerator::Presence;
use crate::host::{self, CoreSet};
use crate::members::{Routes, TeamMembers};
use crate::oob::CheckedOob;
use crate::progress::Shared;
use crate::{Error, ErrorKind, Oob, Result, config, logging};
use ucc_proto::endpoint::SELF;
use ucc_proto::transport::{PeerId, Reach, TransportEntry};

/// What a rank first tells the others. The digests of its agreed settings follow it.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Hello {
    version: u64,
    rank: u64,
    token: u64,
    /// Rank 0's becomes the team's id.
    nonce: u64,
    machine: u64,
    node: u64,
    process: u64,
    /// Equal for ranks that can open each other's records, and that share a loopback device.
    access: u64,
    network: u64,
    cache_bytes: u64,
    /// Whether the rank may read device memory in place, and whether it seems to have a device.
    shares_device: u32,
    has_device: u32,
    /// A digest of the names of the rank's transports.
    transports: u64,
    cores: CoreSet,
}

/// Returns an id for a team of these ranks, and its members.
pub(crate) async fn wire_up(shared: &Shared, oob: &mut dyn Oob) -> Result<(u64, TeamMembers)> {
    let oob = &mut CheckedOob::new(oob)?;
    let (rank, size) = (oob.rank, oob.size);
    let hellos = greet(shared, oob).await?;
    let mut topology = Topology::new(hellos.iter().map(|hello| hello.node));
    let ranks_per_core = match shared.config.get(&config::core::OVERSUBSCRIBED)? {
        None => ranks_per_core(&hellos),
        Some(true) => ranks_per_core(&hellos).max(2),
        Some(false) => 1,
    };
    topology.oversubscribed = ranks_per_core > 1;
    topology.accelerated = hellos.iter().any(|hello| hello.has_device != 0);
    topology.cache_bytes = hellos.iter().map(|hello| hello.cache_bytes).min().unwrap_or(0) as usize;
    shared.backoff.note_ranks_per_core(ranks_per_core);
    (ranks_per_core > 1).then(|| shared.lock().expect_yields());

    let peers = Vec::from_iter(hellos.iter().map(|hello| shared.lock().peer(hello.token)));
    let processes = hellos.iter().map(|hello| hello.process).collect();
    let mut members = TeamMembers { rank, peers, processes, topology, routes: Routes::default() };
    let all_share = hellos.iter().all(|hello| hello.shares_device != 0);
    let accelerator = shared.components.accelerator.as_ref().filter(|_| all_share);
    members.routes.device = accelerator.and_then(|it| it.transport_name());
    route(shared, oob, &mut members).await?;
    swap_cards(shared, oob, &hellos, &members).await?;
    if rank == 0 {
        logging::emit!(
            Info,
            "{size} ranks on {} node(s) talk over {}",
            members.topology.nodes().len(),
            members.transports().join("+")
        );
    }
    Ok((hellos[0].nonce, members))
}

async fn greet(shared: &Shared, oob: &mut CheckedOob<'_>) -> Result<Vec<Hello>> {
    let components = &shared.components;
    let accelerator = components.accelerator.as_ref();
    let mine = Hello {
        version: host::digest(env!("CARGO_PKG_VERSION")),
        rank: oob.rank as u64,
        token: shared.token,
        nonce: host::unique_token(),
        machine: host::machine_id(),
        node: shared.node,
        process: host::digest((host::node_id(), std::process::id())),
        access: system::access_id(shared.node),
        network: system::network_id(),
        cache_bytes: host::private_cache_bytes() as u64,
        shares_device: accelerator.is_some_and(|it| it.transport_name().is_some()).into(),
        has_device: accelerator.is_some_and(|it| it.presence() == Presence::Visible).into(),
        transports: host::digest(
            components.transports.iter().map(|entry| entry.name()).collect::<Vec<_>>(),
        ),
        cores: host::allowed_cores(),
    };
    logging::emit!(Debug, "rank {} has node id {:016x}", oob.rank, shared.node);
    let settings = shared.config.agreement(&components.settings);
    let mut message = bytemuck::bytes_of(&mine).to_vec();
    message.extend(settings.iter().flat_map(|(_, digest)| digest.to_le_bytes()));
    let all = oob.share(Ok(message)).await??;

    let differs = |rank, what: &str| {
        Error::at_rank(
            ErrorKind::Mismatch,
            rank,
            format!("{what} differs between rank 0 and rank {rank}"),
        )
    };
    let mut hellos: Vec<Hello> = Vec::with_capacity(all.len());
    let mut ranks_by_token = HashMap::new();
    for (rank, message) in all.iter().enumerate() {
        let parts =
            message.split_at_checked(size_of::<Hello>()).filter(|_| message.len() == all[0].len());
        let (hello, digests) = parts.ok_or_else(|| differs(rank, "the library's version"))?;
        let hello: Hello = bytemuck::pod_read_unaligned(hello);
        let first = hellos.first().unwrap_or(&hello);
        if hello.version != first.version {
            return Err(differs(rank, "the library's version"));
        }
        let mut pairs =
            digests.chunks(8).zip(all[0][size_of::<Hello>()..].chunks(8)).zip(&settings);
        if let Some((_, (name, _))) = pairs.find(|((theirs, first), _)| theirs != first) {
            return Err(differs(rank, &format!("the setting UCC_{}", name)));
        }
        if hello.transports != first.transports {
            return Err(differs(rank, "the list of transports"));
        }
        if hello.rank != rank as u64 || ranks_by_token.insert(hello.token, rank).is_some() {
            let message = format!(
                "the bootstrap allgather has rank {}'s data in place {rank}, or one context twice",
                hello.rank
            );
            return Err(Error::invalid(message));
        }
        hellos.push(hello);
    }
    Ok(hellos)
}

/// Tells the ranks how to learn what the others are doing. It comes last, so that the transports
/// have had the first pick of the descriptors.
async fn swap_cards(
    shared: &Shared,
    oob: &mut CheckedOob<'_>,
    hellos: &[Hello],
    members: &TeamMembers,
) -> Result<()> {
    let all_share = |id: fn(&Hello) -> u64| hellos.iter().all(|hello| id(hello) == id(&hellos[0]));
    let reach = if all_share(|it| it.access) || !shared.config.get(&config::core::STATUS_NETWORK)? {
        ucc_status::Reach::Memory
    } else if all_share(|it| it.network) {
        ucc_status::Reach::Loopback
    } else {
        ucc_status::Reach::Network
    };
    let card = shared.lock().recorder.join(oob.rank, oob.size, reach);
    let opened = match shared.config.get(&config::core::PROFILE)? {
        path if path.is_empty() => Ok(()),
        path => shared.lock().start_profile(&path, hellos[0].nonce, &card),
    };
    let cards = oob.share(opened.map(|()| bytemuck::bytes_of(&card).to_vec())).await??;
    let cards = cards.iter().map(|it| bytemuck::try_pod_read_unaligned::<Card>(it).unwrap_or(card));
    shared.lock().recorder.add_peers(members.peers.iter().copied().zip(cards));
    Ok(())
}

/// The most ranks that any machine has for each core that they may use, rounded up.
fn ranks_per_core(hellos: &[Hello]) -> u32 {
    let mut machines: HashMap<u64, (u32, CoreSet)> = HashMap::new();
    for hello in hellos {
        let (ranks, cores) = machines.entry(hello.machine).or_default();
        *ranks += 1;
        cores.iter_mut().zip(hello.cores).for_each(|(all, own)| *all |= own);
    }
    let count = |cores: &CoreSet| cores.iter().map(|word| word.count_ones()).sum::<u32>().max(1);
    machines.values().map(|(ranks, cores)| ranks.div_ceil(count(cores))).max().unwrap_or(1)
}

/// Tries the transports in order until every pair of ranks has one. A transport that fails on any
/// rank is dropped by all, and one that no pair needs is never opened.
async fn route(shared: &Shared, oob: &mut CheckedOob<'_>, members: &mut TeamMembers) -> Result<()> {
    let nodes = members.topology.nodes().len();
    let (mut lacks_near, mut lacks_far) = (nodes < members.peers.len(), nodes > 1);
    let mut failures = Vec::new();
    for entry in &shared.components.transports {
        let (near, far) = (lacks_near, lacks_far && entry.reach() == Reach::Network);
        if !near && !far {
            continue;
        }
        let own_node = members.topology.node_of(members.rank);
        let is_served = |&(rank, &peer): &(usize, &PeerId)| {
            peer != SELF && if members.topology.node_of(rank) == own_node { near } else { far }
        };
        let served: Vec<_> =
            members.peers.iter().enumerate().filter(is_served).map(|(r, &p)| (r, p)).collect();
        match connect(shared, oob, entry, &served).await? {
            Ok(()) => {
                members.routes.within_node =
                    members.routes.within_node.or(near.then_some(entry.name()));
                members.routes.between_nodes =
                    members.routes.between_nodes.or(far.then_some(entry.name()));
                // Ranks that share device memory send each other addresses, which a transport of
                // the user's could change.
                members.routes.device =
                    members.routes.device.filter(|_| !near || entry.is_built_in());
                members.topology.oversubscribed |= near && entry.reach() == Reach::Network;
                (lacks_near, lacks_far) = (false, lacks_far && !far);
            }
            Err(error) => failures.push(format!("{} failed: {error}", entry.name())),
        }
    }
    let failures = failures.join("; ");
    if lacks_near || lacks_far {
        let between =
            if lacks_far { format!("the {nodes} nodes") } else { "ranks on one node".to_owned() };
        let cause = if failures.is_empty() { "UCC_TLS allows none that can" } else { &failures };
        return Err(Error::new(
            ErrorKind::Transport,
            format!("no transport connects {between}: {cause}"),
        ));
    }
    if members.rank == 0 && !failures.is_empty() {
        logging::emit!(
            Warn,
            "all ranks fall back to {}: {failures}",
            members.packet_transports().join(", ")
        );
    }
    Ok(())
}

/// The outer error is the bootstrap's. The inner one is the transport's, and the same on all ranks.
async fn connect(
    shared: &Shared,
    oob: &mut CheckedOob<'_>,
    entry: &TransportEntry,
    served: &[(usize, PeerId)],
) -> Result<Result<()>> {
    let link = open(shared, entry);
    let address = link.clone().map(|link| shared.lock().endpoint.link(link).address());
    let (addresses, link) = match (oob.share(address).await?, link) {
        (Ok(addresses), Ok(link)) => (addresses, link),
        (Err(error), _) | (_, Err(error)) => return Ok(Err(error)),
    };
    let connected = served.iter().try_for_each(|&(rank, peer)| {
        let endpoint = &mut shared.lock().endpoint;
        if endpoint.route(peer).is_some() {
            return Ok(());
        }
        let outcome = endpoint.link(link).connect(peer, &addresses[rank]);
        outcome
            .map_err(|error| Error::new(error.kind(), format!("cannot reach rank {rank}: {error}")))
    });
    let warning = shared.lock().endpoint.link(link).take_warning().unwrap_or_default();
    let verdict = oob.share(connected.map(|()| warning.into_bytes())).await?;
    if let Ok(warnings) = &verdict {
        if let (0, Some(warning)) = (oob.rank, warnings.iter().find(|text| !text.is_empty())) {
            logging::emit!(Warn, "{}: {}", entry.name(), String::from_utf8_lossy(warning));
        }
        let endpoint = &mut shared.lock().endpoint;
        for &(_, peer) in served {
            endpoint.set_route(peer, endpoint.route(peer).unwrap_or(link));
        }
    }
    Ok(verdict.map(drop))
}

/// The index of the transport's link, which is opened if it is not yet.
fn open(shared: &Shared, entry: &TransportEntry) -> Result<usize> {
    if let Some(index) = shared.lock().endpoint.find_link(entry.name()) {
        return Ok(index);
    }
    // Opening may take long, so other teams are left to run meanwhile.
    let link = entry.open(&shared.config)?;
    let endpoint = &mut shared.lock().endpoint;
    Ok(endpoint.find_link(entry.name()).unwrap_or_else(|| {
        if let Some(doorbell) = link.doorbell() {
            shared.backoff.set_doorbell(doorbell);
        }
        endpoint.add_link(entry, link)
    }))
}
