//! Collectives that a rank enqueues again without waiting for its peers.
//!
//! A rank that does not wait cannot know whether its peers have passed the same tensors again. So a
//! kept call runs in a buffer of the group's, between copies, and repeats whenever its shape does.
//! Ranks keep and drop calls only where all have read the same announcement, so they hold the same.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ucc::internals::Cuda;
use ucc::internals::hal::{
    Allocation, Device, DeviceDriver, Flow, KeepAlive, RawStream, Space, StreamInfo,
};
use ucc::raw::{self, Call, Direction, Transfer};
use ucc::{Error, ErrorKind, Memory, Result};

use super::announcement::{Announcement, Intent};
use super::layout::{self, Layout};
use super::{DATA, Teams};

/// Past either limit, the older half of the kept calls goes.
const MOST_CALLS: usize = 256;
/// A call that is staged through the host holds pinned memory of about its size.
const MOST_STAGED_BYTES: usize = 256 << 20;
/// Smaller allocations share a block, which peers would map whole.
const SMALLEST_BUFFER: usize = 2 << 20;
/// The tag of an alltoallv's blocks between ranks that do not repeat. Sends count up from 0.
const BLOCKS_TAG: u32 = u32::MAX;

struct Kept {
    request: raw::Request,
    /// The start of its buffer, and the size of its larger side.
    start: usize,
    bytes: usize,
    is_staged: bool,
    timeout: Option<Duration>,
    last_use: u64,
}

pub struct Repeats {
    most_bytes: usize,
    /// By their shapes' digests.
    kept: HashMap<u64, Kept>,
    uses: u64,
    /// Calls on one stream cannot overlap, so they share these.
    buffers: Vec<(Allocation, KeepAlive)>,
    gpu: Option<(Cuda, Arc<dyn Device>)>,
}

impl Repeats {
    pub fn new(most_bytes: usize) -> Self {
        Self { most_bytes, kept: HashMap::new(), uses: 0, buffers: Vec::new(), gpu: None }
    }

    /// Enqueues `call` as a kept one, and says whether it could. All ranks get the same answer.
    /// Unless it `may_lead`, it first waits until all have called.
    ///
    /// # Safety
    /// The stream is live and always the same, and the call's buffers are valid in its order.
    pub unsafe fn post(
        &mut self,
        teams: &Arc<Teams>,
        call: &Call,
        stream: RawStream,
        may_lead: bool,
    ) -> Result<bool> {
        if self.most_bytes == 0 {
            return Ok(false);
        }
        let team = teams.main();
        // SAFETY: the caller's contract.
        let on = unsafe { self.open(team, stream) }.map_err(|error| teams.fail(error))?;
        if on.capturing {
            return Ok(false);
        }
        let layout = Layout::of(call, team.rank(), team.size());
        let layout = layout.filter(|layout| layout.bytes <= self.most_bytes);
        let bytes = layout::total(&layout::blocks(&call.dst));
        if let Some(layout) = layout.as_ref().filter(|it| self.kept.contains_key(&it.digest)) {
            let intent = Intent::new(call.collective, bytes, layout.digest, true, false);
            if may_lead {
                Announcement::send(teams, intent, call.timeout)?;
            } else {
                Announcement::exchange(teams, intent, call.timeout)?;
            }
            // SAFETY: the caller's contract.
            return unsafe { self.run(teams, layout, call, &on) }.map(|()| true);
        }

        let room = layout.and_then(|layout| Some((self.buffer(layout.buffer_bytes())?, layout)));
        let digest = room.as_ref().map_or(0, |(_, layout)| layout.digest);
        let intent = Intent::new(call.collective, bytes, digest, false, self.is_full());
        let announcement = Announcement::exchange(teams, intent, call.timeout)?;
        let intents = announcement.intents();
        if intents.iter().any(Intent::repeats) {
            // SAFETY: the caller's contract.
            return unsafe { self.follow(teams, intents, call, &on) }.map(|()| true);
        }
        let is_common = intents.iter().all(|intent| intent.digest == digest);
        let Some((start, layout)) = room.filter(|_| is_common) else { return Ok(false) };
        if intents.iter().any(Intent::is_full) {
            self.drop_older_half();
        }
        // SAFETY: the buffer lasts until the group has closed, which waits for its stream.
        let request = layout.in_buffer(call, start, |call| unsafe { team.init(call) })?;
        let (bytes, timeout) = (layout.bytes, call.timeout);
        let kept = Kept { request, start, bytes, is_staged: false, timeout, last_use: 0 };
        self.kept.insert(digest, kept);
        // SAFETY: the caller's contract.
        unsafe { self.run(teams, &layout, call, &on) }?;
        self.kept
            .entry(digest)
            .and_modify(|it| it.is_staged = it.request.route().staging.through_host);
        Ok(true)
    }

    /// # Safety
    /// The stream is live.
    unsafe fn open(&mut self, team: &raw::Team, stream: RawStream) -> Result<StreamInfo> {
        // SAFETY: the caller's contract, and the driver names the device.
        unsafe {
            if let Some((driver, _)) = &self.gpu {
                return driver.stream_info(stream);
            }
            let driver = Cuda::new(team.context().config())?;
            let on = driver.stream_info(stream)?;
            self.gpu = Some((driver, driver.open(on.device)?));
            Ok(on)
        }
    }

    fn device(&self) -> Arc<dyn Device> {
        Arc::clone(&self.gpu.as_ref().expect("a post opens the device first").1)
    }

    /// The start of a buffer of so many bytes, unless the GPU is full.
    fn buffer(&mut self, bytes: usize) -> Option<usize> {
        if self.buffers.last().is_none_or(|(largest, _)| largest.bytes < bytes) {
            let bytes = bytes.next_power_of_two().max(SMALLEST_BUFFER);
            self.buffers.push(self.device().allocate(Space::Device, bytes).ok()?);
        }
        self.buffers.last().map(|(buffer, _)| buffer.start)
    }

    fn is_full(&self) -> bool {
        let staged = self.kept.values().filter(|kept| kept.is_staged).map(|kept| kept.bytes);
        self.kept.len() >= MOST_CALLS || staged.sum::<usize>() >= MOST_STAGED_BYTES
    }

    fn drop_older_half(&mut self) {
        let mut uses = Vec::from_iter(self.kept.values().map(|kept| kept.last_use));
        uses.sort_unstable();
        self.kept.retain(|_, kept| kept.last_use > uses[(uses.len() - 1) / 2]);
    }

    /// Enqueues a kept call between its copies. Peers count on it, so an error fails the group.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn run(
        &mut self,
        teams: &Teams,
        layout: &Layout,
        call: &Call,
        on: &StreamInfo,
    ) -> Result<()> {
        let device = self.device();
        let kept = self.kept.get_mut(&layout.digest).expect("all ranks keep the same calls");
        self.uses += 1;
        kept.last_use = self.uses;
        let [before, after] = layout.copies(kept.start);
        // SAFETY: the caller's contract. The request is rebound only between runs.
        let mut enqueue = || unsafe {
            if kept.timeout != call.timeout && kept.request.outcome().is_some() {
                kept.request.rebind(None, call.timeout, false)?;
                kept.timeout = call.timeout;
            }
            device.copy(on, &before, Flow::CopyEngine)?;
            kept.request.post_on(on.stream)?;
            device.copy(on, &after, Flow::CopyEngine)
        };
        enqueue().map_err(|error| teams.fail(error))
    }

    /// An alltoallv that repeats for some ranks only. This one joins their kept call, and then
    /// exchanges its other blocks with the rest.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    unsafe fn follow(
        &mut self,
        teams: &Teams,
        intents: &[Intent],
        call: &Call,
        on: &StreamInfo,
    ) -> Result<()> {
        let (rank, repeats) = (teams.main().rank(), |peer: usize| intents[peer].repeats());
        let digest = intents.iter().find(|it| it.repeats()).map_or(0, |it| it.digest);
        let block_bytes = self.kept[&digest].bytes / intents.len();
        let (sent, received) = (layout::blocks(&call.src), layout::blocks(&call.dst));
        let layout = Layout::of_some_peers(call, rank, (digest, block_bytes), repeats);
        let layout = layout.map_err(|peer| {
            let (sent, received) = (sent[peer].1, received[peer].1);
            let ours =
                format!("rank {rank} sends {sent} bytes to rank {peer} and expects {received}");
            let message = format!("in alltoallv, {ours}, but others' blocks have {block_bytes}");
            teams.fail(Error::at_rank(ErrorKind::Mismatch, peer, message))
        })?;
        // SAFETY: the caller's contract.
        unsafe { self.run(teams, &layout, call, on) }?;

        let others = (0..intents.len()).filter(|&peer| peer != rank && !repeats(peer));
        let transfers = Vec::from_iter(others.flat_map(|peer| {
            [(Direction::Send, sent[peer]), (Direction::Recv, received[peer])].map(
                |(way, block)| {
                    let data = std::ptr::with_exposed_provenance_mut(block.0);
                    Transfer::new(way, peer, BLOCKS_TAG, data, block.1, Memory::Device)
                },
            )
        }));
        if transfers.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's contract.
        let post = || unsafe {
            teams.side[DATA].init_transfers(&transfers, call.timeout)?.post_on(on.stream)
        };
        post().map_err(|error| teams.fail(error))
    }
}
