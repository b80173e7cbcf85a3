//! Connects the ranks of an [`Oob`]: who they are, whether they agree, and how they reach each other.
//!
//! Every decision here is made from what all ranks have exchanged, so they all make the same one.
//! It is `async` only so that it can be polled: no executor is involved.

mod route;

use std::collections::HashMap;

use ucc_plan::Topology;
use ucc_status::{Card, system};

use crate::accelerator::Presence;
use crate::host::{self, CoreSet, CpuQuotas};
use crate::members::{Routes, TeamMembers};
use crate::oob::CheckedOob;
use crate::progress::Shared;
use crate::{Error, ErrorKind, Oob, Result, config, logging};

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
    quotas: CpuQuotas,
}

/// Returns an id for a team of these ranks, and its members.
pub(crate) async fn wire_up(shared: &Shared, oob: &mut dyn Oob) -> Result<(u64, TeamMembers)> {
    let oob = &mut CheckedOob::new(oob)?;
    let (rank, size) = (oob.rank, oob.size);
    let hellos = greet(shared, oob).await?;
    let mut topology = Topology::new(hellos.iter().map(|hello| hello.node));
    let (per_core, per_quota) = (ranks_per_core(&hellos), ranks_per_quota(&hellos));
    let ranks_per_core = match shared.config.get(&config::core::OVERSUBSCRIBED)? {
        None => per_core.max(per_quota),
        Some(true) => per_core.max(per_quota).max(2),
        Some(false) => 1,
    };
    topology.oversubscribed = ranks_per_core > 1;
    topology.accelerated = hellos.iter().any(|hello| hello.has_device != 0);
    topology.cache_bytes = hellos.iter().map(|hello| hello.cache_bytes).min().unwrap_or(0) as usize;
    shared.backoff.note_ranks_per_core(ranks_per_core);
    (ranks_per_core > 1).then(|| shared.lock().expect_yields());
    if ranks_per_core > 1 && per_quota > per_core {
        shared.backoff.note_quota();
        logging::emit!(Debug, "a CPU quota leaves one core for {per_quota} ranks");
    }

    let peers = Vec::from_iter(hellos.iter().map(|hello| shared.lock().peer(hello.token)));
    let processes = hellos.iter().map(|hello| hello.process).collect();
    let mut members = TeamMembers { rank, peers, processes, topology, routes: Routes::default() };
    members.routes.may_spin = !members.topology.oversubscribed;
    let all_share = hellos.iter().all(|hello| hello.shares_device != 0);
    let accelerator = shared.components.accelerator.as_ref().filter(|_| all_share);
    members.routes.device = accelerator.and_then(|it| it.transport_name());
    route::route(shared, oob, &mut members).await?;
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
        quotas: host::cpu_quotas(),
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

/// The most ranks that any CPU quota has for each core's worth of time, rounded up.
fn ranks_per_quota(hellos: &[Hello]) -> u32 {
    let mut groups: HashMap<(u64, u64, u64), u64> = HashMap::new();
    for hello in hellos {
        for quota in hello.quotas.iter().filter(|quota| quota.millicores > 0) {
            *groups.entry((hello.machine, quota.group, quota.millicores)).or_default() += 1000;
        }
    }
    let ratios = groups.iter().map(|(&(.., granted), wanted)| wanted.div_ceil(granted) as u32);
    ratios.max().unwrap_or(1)
}

#[test]
fn ranks_share_a_quota_only_within_one_group_of_one_machine() {
    let rank = |machine, own, shared| {
        let quota = |group, millicores| host::CpuQuota { group, millicores };
        let quotas = [quota(own, 1000), quota(0, shared), quota(0, 0)];
        Hello { machine, quotas, ..bytemuck::Zeroable::zeroed() }
    };
    assert_eq!(ranks_per_quota(&[rank(0, 1, 0), rank(0, 2, 0), rank(1, 1, 0)]), 1);
    assert_eq!(ranks_per_quota(&[rank(0, 1, 2000), rank(0, 2, 2000)]), 1);
    assert_eq!(ranks_per_quota(&[rank(0, 1, 2500), rank(0, 2, 2500), rank(0, 3, 2500)]), 2);
    assert_eq!(ranks_per_quota(&[rank(0, 1, 0); 3]), 3);
}
