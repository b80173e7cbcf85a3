//! The Chrome trace that `UCC_PROFILE` writes. One file may hold any of a job's ranks.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::entry::{Call, Dtype, Ending, Entry, Format, Group, Kind, Recording};
use super::json::{self, MAX_NUMBER, total};

const FORMAT_VERSION: u32 = 1;

#[derive(Deserialize)]
struct Event {
    ph: String,
    name: String,
    /// The world rank.
    pid: u32,
    #[serde(default)]
    id: String,
    #[serde(default)]
    args: Arguments,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    format_version: u32,
    team: String,
    ranks: Vec<usize>,
    tag: Option<u32>,
    root: usize,
    dtype: Option<String>,
    block_bytes: usize,
    src_bytes: Vec<usize>,
    dst_bytes: Vec<usize>,
    /// The peer or -1, the tag and the bytes of each.
    sends: Vec<(i64, u32, usize)>,
    recvs: Vec<(i64, u32, usize)>,
}

/// Whether a file starts as a profile does.
pub(super) fn is_profile(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(&bytes[..bytes.len().min(256)]).contains("\"ucc_profile\"")
}

/// The ranks of the files so far.
#[derive(Default)]
pub(super) struct Profiles {
    ranks: BTreeMap<u32, Recording>,
    teams: HashMap<String, Vec<usize>>,
}

impl Profiles {
    /// Adds a file, and returns its number of events.
    pub fn read(&mut self, file: &str, bytes: Vec<u8>) -> Result<usize> {
        let text = super::text::to_json(bytes)?;
        let (_, events) = json::outline(&text)?;
        for (entry, text) in (1..).zip(&events) {
            let event = serde_json::from_str(text.get()).map_err(Into::into);
            event
                .and_then(|it| self.add(file, entry, it))
                .with_context(|| format!("entry {entry}"))?;
        }
        Ok(events.len())
    }

    /// By rank. There are none if no file was a profile.
    pub fn into_recordings(self) -> Result<Vec<Recording>> {
        if let Some((missing, _)) = (0..).zip(self.ranks.keys()).find(|(at, rank)| at != *rank) {
            bail!("the profile has no events of rank {missing}: put all its files in one folder");
        }
        Ok(self.ranks.into_values().collect())
    }

    fn add(&mut self, file: &str, entry: usize, event: Event) -> Result<()> {
        let Event { ph, name, pid: rank, id, args } = event;
        if name == "ucc_profile" {
            let version = args.format_version;
            ensure!(version <= FORMAT_VERSION, "a later release wrote it, in format {version}");
            return Ok(());
        }
        let recording =
            self.ranks.entry(rank).or_insert_with(|| Recording::new(file, Format::Profile));
        match &*ph {
            "M" if name == "ucc_team" => drop(self.teams.insert(args.team, args.ranks)),
            "M" => {}
            "e" => recording.entries.push(Entry::Wait(Some(Ending::Request(id)))),
            "b" => {
                let ranks =
                    self.teams.get(&args.team).context("its team's ranks are not listed")?;
                // Ranks may post calls with different tags in different orders.
                let tag = args.tag.map(|tag| format!(" tag {tag}")).unwrap_or_default();
                let group = recording
                    .group(Group { name: args.team.clone() + &tag, ranks: ranks.clone() })?;
                let call = Call::new(entry, Kind::Barrier, group);
                let own = ranks
                    .iter()
                    .position(|&it| it == rank as usize)
                    .context("it is not in its team")?;
                let calls = match &*name {
                    "send" | "recv" | "sendrecv" => transfers(&call, &args)?,
                    _ => vec![collective(call, &name, &args, own, ranks)?],
                };
                for call in calls {
                    // A short send ends before its receive is posted.
                    let ending = if call.kind == Kind::Send {
                        Ending::Open
                    } else {
                        Ending::Request(id.clone())
                    };
                    recording.entries.push(Entry::Call { call, ending, owner: None });
                }
            }
            _ => bail!("{ph:?} is no kind of event that a profile has"),
        }
        Ok(())
    }
}

fn transfers(call: &Call, args: &Arguments) -> Result<Vec<Call>> {
    let sends = args.sends.iter().map(|it| (Kind::Send, it));
    let all = sends.chain(args.recvs.iter().map(|it| (Kind::Recv, it)));
    all.map(|(kind, &(peer, tag, bytes))| {
        let peer = peer
            .try_into()
            .ok()
            .context("a receive from any rank is recorded without its sender")?;
        Ok(Call { kind, peer, tag, input: total(&[bytes])?, output: bytes, ..call.clone() })
    })
    .collect()
}

/// Calls that cannot be replayed as they are become one that moves the same bytes.
fn collective(
    mut call: Call,
    name: &str,
    args: &Arguments,
    own: usize,
    ranks: &[usize],
) -> Result<Call> {
    // Only a reduction records its type, and one of the user's is summed as bytes.
    call.dtype =
        args.dtype.as_deref().and_then(|it| Dtype::from_name(it).ok()).unwrap_or(Dtype::Uint8);
    let (size, is_root) = (ranks.len(), ranks[own] == args.root);
    ensure!(args.block_bytes <= MAX_NUMBER / size, "its blocks add up to more than {MAX_NUMBER}");
    let (src, dst, block) = (total(&args.src_bytes)?, total(&args.dst_bytes)?, args.block_bytes);
    // A side has one block, or one for each rank, or none if the call is in place.
    let own_of = |blocks: &[usize]| blocks.get(own).or(blocks.first()).copied();
    let own_bytes = own_of(&args.src_bytes).or(own_of(&args.dst_bytes)).unwrap_or(0);
    let with_root =
        Vec::from_iter(ranks.iter().map(|&it| if it == args.root { own_bytes } else { 0 }));
    let at_root = |blocks: &[usize]| if is_root { blocks.to_vec() } else { vec![0; size] };
    (call.in_split, call.out_split) = match name {
        "alltoallv" if args.src_bytes.is_empty() => {
            (args.dst_bytes.clone(), args.dst_bytes.clone())
        }
        "alltoallv" => (args.src_bytes.clone(), args.dst_bytes.clone()),
        "gatherv" => (with_root, at_root(&args.dst_bytes)),
        "scatterv" => (at_root(&args.src_bytes), with_root),
        _ => Default::default(),
    };
    let (kind, input, output) = match name {
        "allgather" => (Kind::Allgather, block, block * size),
        "allgatherv" => (Kind::Allgather, own_bytes, dst),
        "allreduce" => (Kind::Allreduce, block, block),
        "alltoall" => (Kind::Alltoall, block * size, block * size),
        "alltoallv" | "gatherv" | "scatterv" => {
            (Kind::Alltoallv, total(&call.in_split)?, total(&call.out_split)?)
        }
        "barrier" => (Kind::Barrier, 0, 0),
        "bcast" => (Kind::Bcast, block, block),
        "fanin" => (Kind::Reduce, 1, 1),
        "fanout" => (Kind::Bcast, 1, 1),
        "gather" => (Kind::Gather, block, block * size),
        "reduce" => (Kind::Reduce, block, block),
        "reduce_scatter" => (Kind::ReduceScatter, block * size, block),
        "reduce_scatterv" => (Kind::ReduceScatter, src.max(dst), own_bytes),
        "scatter" => (Kind::Scatter, block * size, block),
        _ => bail!("{name:?} is no known operation"),
    };
    let element = call.dtype.bytes();
    Ok(Call { kind, peer: args.root, input: input / element, output: output / element, ..call })
}
