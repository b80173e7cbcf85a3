//! Holds the ranks' files against each other, so that every call is known to have its partners.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};

use super::entry::{Call, Entry, FIRST_MEMBER, Format, Group, Kind, Recording};
use super::json::total;

/// One rank's entries, with its own groups spelled out and in order.
pub struct Rank<'a> {
    pub recording: &'a Recording,
    pub groups: Vec<Group>,
    pub entries: Vec<Entry>,
}

pub struct Matched<'a> {
    pub ranks: Vec<Rank<'a>>,
    pub meetings: usize,
}

/// Where calls match in order: a group's collectives, or its transfers from one member to another
/// with one tag.
type Queue<'a> = (&'a Group, Option<[usize; 2]>, u32);

/// One rank's side of a queue.
struct Party<'a> {
    rank: usize,
    recording: &'a Recording,
    calls: Vec<&'a mut Call>,
}

/// Numbers the meetings and completes the calls' counts, or says where the files disagree.
pub fn match_ranks<'a>(recordings: &[&'a Recording], is_shared: bool) -> Result<Matched<'a>> {
    let resolve = |rank| resolve(recordings[rank], rank, recordings.len(), is_shared);
    let mut ranks = (0..recordings.len()).map(resolve).collect::<Result<Vec<_>>>()?;
    let mut queues: BTreeMap<Queue, Vec<Party>> = BTreeMap::new();
    for (rank, Rank { groups, entries, .. }) in ranks.iter_mut().enumerate() {
        let places: Vec<_> = groups.iter().map(|group| place_in(group, rank)).collect();
        for entry in entries {
            let Entry::Call { call, .. } = entry else { continue };
            let (group, own) = (&groups[call.group], places[call.group].context("not a member")?);
            let (ends, side) = match call.kind {
                Kind::Send => (Some([own, call.peer]), 0),
                Kind::Recv => (Some([call.peer, own]), 1),
                _ => (None, own),
            };
            let parties = queues.entry((group, ends, call.tag)).or_insert_with(|| {
                let members = ends.map_or_else(|| Vec::from_iter(0..group.ranks.len()), Vec::from);
                let party = |rank| Party { rank, recording: recordings[rank], calls: Vec::new() };
                members.into_iter().map(|member| party(group.ranks[member])).collect()
            });
            parties[side].calls.push(call);
        }
    }
    let mut meetings = 0;
    for mut parties in queues.into_values() {
        let longest = parties.iter().map(|party| party.calls.len()).max().unwrap_or(0);
        for turn in 0..longest {
            Meeting { parties: &mut parties, turn }.settle(meetings)?;
            meetings += 1;
        }
    }
    Ok(Matched { ranks, meetings })
}

fn place_in(group: &Group, rank: usize) -> Option<usize> {
    group.ranks.iter().position(|&member| member == rank)
}

/// Keeps the entries that concern `rank`, and checks what one file alone can show.
fn resolve(recording: &Recording, rank: usize, size: usize, is_shared: bool) -> Result<Rank<'_>> {
    if let Some((recorded, entry)) = recording.world_size.filter(|world| world.0 != size) {
        bail!("{}: it was recorded on {recorded} ranks, not {size}", recording.place(entry));
    }
    let spell_out = |group: &Group| match group.ranks[..] {
        [] => Group { name: group.name.clone(), ranks: Vec::from_iter(0..size) },
        _ => group.clone(),
    };
    let all: Vec<_> = recording.groups.iter().map(spell_out).collect();
    let own = all.iter().filter(|group| group.ranks.contains(&rank)).cloned();
    let groups = Vec::from_iter(own.collect::<BTreeSet<_>>());
    let indices: Vec<_> = all.iter().map(|group| groups.binary_search(group).ok()).collect();
    let strangers: Vec<_> = all.iter().map(|all| all.ranks.iter().find(|&&r| r >= size)).collect();
    let mut entries = Vec::new();
    for mut entry in recording.entries.iter().cloned() {
        if let Entry::Call { call, owner, .. } = &mut entry {
            let place = || recording.place(call.entry);
            if let Some(stranger) = strangers[call.group].copied().or(owner.filter(|&r| r >= size))
            {
                bail!("{}: it names rank {stranger}, but the job has {size} ranks", place());
            }
            match (indices[call.group], owner.is_none_or(|owner| owner == rank)) {
                (Some(index), true) => call.group = index,
                _ if is_shared => continue,
                _ => bail!("{}: rank {rank} has no part in this {}", place(), call.kind.name()),
            }
            let entry = call.entry;
            let completed = complete(call, &groups[call.group], recording.format);
            completed.with_context(|| recording.place(entry))?;
        }
        entries.push(entry);
    }
    Ok(Rank { recording, groups, entries })
}

/// Makes the root or peer a rank of the group, and the counts those of the library's call.
fn complete(call: &mut Call, group: &Group, format: Format) -> Result<()> {
    let (size, peer) = (group.ranks.len(), call.peer);
    if call.kind.has_root() || call.kind.is_transfer() {
        let member = match format {
            _ if peer == FIRST_MEMBER => Some(0),
            Format::Execution => (peer < size).then_some(peer),
            _ => place_in(group, peer),
        };
        call.peer = member.with_context(|| format!("rank {peer} is not in its group of {size}"))?;
    }
    match call.kind {
        Kind::Alltoall if call.in_split.is_empty() && call.out_split.is_empty() => {
            ensure!(call.input == call.output, "{call}: without splits the sizes must be equal");
            even_split(call.input, size)?;
        }
        Kind::Alltoall | Kind::Alltoallv => {
            call.kind = Kind::Alltoallv;
            complete_split("in_split", &mut call.in_split, call.input, size)?;
            complete_split("out_split", &mut call.out_split, call.output, size)?;
        }
        // Recorders leave out the side that a rank does not use.
        Kind::Allreduce | Kind::Bcast | Kind::Reduce | Kind::Send | Kind::Recv => {
            let count = call.input.max(call.output);
            ensure!([0, count].contains(&call.input.min(call.output)), "{call}: the sizes differ");
            (call.input, call.output) = (count, count);
        }
        _ => {}
    }
    Ok(())
}

fn even_split(count: usize, size: usize) -> Result<usize> {
    ensure!(count.is_multiple_of(size), "{count} elements do not divide among {size} ranks");
    Ok(count / size)
}

fn complete_split(name: &str, split: &mut Vec<usize>, count: usize, size: usize) -> Result<()> {
    if split.is_empty() {
        *split = vec![even_split(count, size)?; size];
    }
    let (counts, sum) = (split.len(), total(split)?);
    ensure!(counts == size, "{name} has {counts} counts, but its group has {size} ranks");
    ensure!(sum == count, "{name} adds up to {sum} elements, but the size is {count}");
    Ok(())
}

/// The calls that stand at one position of a queue.
struct Meeting<'a, 'b> {
    parties: &'b mut [Party<'a>],
    turn: usize,
}

impl Meeting<'_, '_> {
    fn settle(mut self, number: usize) -> Result<()> {
        self.check_presence()?;
        let kind = self.call(0).kind;
        self.agree("the operation", |a, b| a.kind == b.kind || kind.is_transfer())?;
        self.agree("the dtype", |a, b| a.dtype == b.dtype)?;
        if kind.has_root() {
            self.settle_root()?;
        }
        // A PyTorch program may receive into a larger tensor.
        if kind.is_transfer() && self.parties[1].recording.format == Format::Execution {
            let sent = self.call(0).input;
            self.each(|_, call| {
                (call.input, call.output) = (call.input.min(sent), call.output.min(sent));
            });
        }
        match kind {
            Kind::Alltoallv => self.check_splits()?,
            Kind::Allgather | Kind::Gather => self.settle_blocks(false)?,
            Kind::ReduceScatter | Kind::Scatter => self.settle_blocks(true)?,
            _ => self.agree("the size", |a, b| a.input == b.input)?,
        }
        self.each(|_, call| call.meeting = number);
        Ok(())
    }

    fn call(&self, side: usize) -> &Call {
        self.parties[side].calls[self.turn]
    }

    fn each(&mut self, mut change: impl FnMut(usize, &mut Call)) {
        for (side, party) in self.parties.iter_mut().enumerate() {
            change(side, party.calls[self.turn]);
        }
    }

    fn show(&self, side: usize) -> String {
        let (party, call) = (&self.parties[side], self.call(side));
        let root = call.kind.has_root().then(|| format!(" with root {}", call.peer));
        let (place, root) = (party.recording.place(call.entry), root.unwrap_or_default());
        format!("{place} (rank {}, {call}{root})", party.rank)
    }

    fn check_presence(&self) -> Result<()> {
        let has_call = |party: &Party| party.calls.len() > self.turn;
        let absent = self.parties.iter().find(|party| !has_call(party));
        if let (Some(absent), Some(present)) = (absent, self.parties.iter().position(has_call)) {
            let (rank, file) = (absent.rank, &absent.recording.file);
            bail!("{} has no partner on rank {rank}, in {file}", self.show(present));
        }
        Ok(())
    }

    fn agree(&self, what: &str, same: impl Fn(&Call, &Call) -> bool) -> Result<()> {
        match (1..self.parties.len()).find(|&side| !same(self.call(0), self.call(side))) {
            Some(side) => bail!("{} and {} disagree on {what}", self.show(0), self.show(side)),
            None => Ok(()),
        }
    }

    fn settle_root(&mut self) -> Result<()> {
        // Old versions of PyTorch record the caller's own rank where later ones have the root.
        let is_own = |side: usize| {
            self.parties[side].recording.format == Format::Execution && self.call(side).peer == side
        };
        if (0..self.parties.len()).all(is_own) {
            self.each(|_, call| call.peer = 0);
        }
        self.agree("the root", |a, b| a.peer == b.peer)
    }

    fn check_splits(&self) -> Result<()> {
        let sides = 0..self.parties.len();
        for (from, to) in sides.clone().flat_map(|from| sides.clone().map(move |to| (from, to))) {
            let (sent, expected) = (self.call(from).in_split[to], self.call(to).out_split[from]);
            if sent != expected {
                let (sender, receiver) = (self.show(from), self.show(to));
                bail!("{sender} sends {sent} elements to {receiver}, which expects {expected}");
            }
        }
        Ok(())
    }

    /// For collectives between a block on each rank and the whole. If `scatters`, the whole is the
    /// input. Uneven blocks make a vector collective.
    fn settle_blocks(&mut self, scatters: bool) -> Result<()> {
        let order = |a: usize, b: usize| if scatters { (b, a) } else { (a, b) };
        let sides = |call: &Call| order(call.input, call.output);
        let blocks: Vec<_> = (0..self.parties.len()).map(|side| sides(self.call(side)).0).collect();
        let whole = total(&blocks).with_context(|| self.show(0))?;
        let (kind, root) = (self.call(0).kind, self.call(0).peer);
        let has_whole = |side: usize| !kind.has_root() || side == root;
        let is_even = blocks.iter().all(|&block| block == blocks[0]);
        let is_wrong = |&side: &usize| has_whole(side) && sides(self.call(side)).1 != whole;
        let wrong = (0..blocks.len()).find(is_wrong);
        if kind.has_root() || wrong.is_some() {
            self.agree("the size", |a, b| sides(a).0 == sides(b).0)?;
        }
        if let Some(side) = wrong {
            bail!("{}: the blocks of all ranks add up to {whole} elements", self.show(side));
        }
        self.each(|side, call| {
            (call.input, call.output) =
                order(blocks[side], if has_whole(side) { whole } else { 0 });
            match (is_even, scatters) {
                (true, _) => {}
                (_, true) => (call.kind, call.in_split) = (Kind::ReduceScatterv, blocks.clone()),
                (_, false) => (call.kind, call.out_split) = (Kind::Allgatherv, blocks.clone()),
            }
        });
        Ok(())
    }
}
