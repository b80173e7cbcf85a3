//! Writes the commands of a call whose paths are agreed.

mod rings;
mod staged;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use ucc_base::Result;

use super::commands::*;
use super::counters::{Awaited, COUNTER, Count, RoundSteps, STEPS, Until};
use super::paths::{EMPTY, FULL, MessagePath, Paths, RECEIVER_FLAG, SENDER_FLAG};
use super::sequence::Sequence;
use crate::batch::{Batch, Source};
use crate::chunks::Part;
use crate::flags::FLAG_BYTES;
use crate::resources::{Arena, CallResources};
use crate::round::ResolvedRound;
use staged::StagedRecv;

pub fn encode(
    rounds: &[ResolvedRound],
    paths: Paths,
    mut call: CallResources,
    sequence: Arc<Sequence>,
) -> Result<CommandList> {
    let staged = paths.recvs.iter().chain(&paths.sends).filter(|path| path.flag.is_none());
    let transfers = staged.map(|it| call.host_chunks(it.message.bytes).count());
    // Each round and each device chunk may reduce on the host.
    let chunks = paths.recvs.iter().map(|path| path.chunks(call.device_chunks()));
    let most_ops = transfers.chain(chunks).sum::<usize>() + rounds.len();
    let own = call.device.flags.take(FIRST_PROXY_OP + most_ops)?;
    let own_address = call.address_of(&own)?;
    let (commands, batches, proxy_ops, waits) = Default::default();
    let counter = call.address_of(&paths.sent)? + COUNTER * FLAG_BYTES;
    let out = Encoded { commands, batches, proxy_ops, waits, own, own_address, counter };

    let (mut sends, mut recvs) = (&*paths.sends, &*paths.recvs);
    let messages = rounds.iter().map(|round| {
        let (outbound, inbound);
        (outbound, sends) = sends.split_at(round.sends.len());
        (inbound, recvs) = recvs.split_at(round.recvs.len());
        [outbound, inbound]
    });
    let (messages, members) = (Vec::from_iter(messages), call.job.members.clone());
    // Such a round has no signal but the counter's, and stages nothing.
    let is_counted = |index: usize| {
        let is_counted = |path: &MessagePath| {
            let rank = path.message.rank;
            path.step.is_some() && (rank == members.rank || !members.shares_process(rank))
        };
        paths.copies.get(index).is_some_and(Vec::is_empty)
            && messages[index].into_iter().flatten().all(is_counted)
    };
    let steps = paths.sent.get(STEPS).load(SeqCst);
    let mut encoder = Encoder { out, call: &mut call, steps, position: 0, unawaited: Vec::new() };
    for (index, (round, copies)) in rounds.iter().zip(&paths.copies).enumerate() {
        encoder.out.commands.extend((!copies.is_empty()).then(|| Command::Copies(copies.clone())));
        let joins_next = is_counted(index) && is_counted(index + 1);
        encoder.round(round, messages[index], paths.steps[index], joins_next)?;
    }
    Ok(CommandList::new(encoder.out, paths, call, sequence))
}

struct Encoder<'a> {
    out: Encoded,
    call: &'a mut CallResources,
    /// Those of one run.
    steps: u32,
    /// The step that the counter has reached.
    position: u32,
    /// What the stream has yet to wait for at that step.
    unawaited: Vec<Awaited>,
}

impl Encoder<'_> {
    /// A round starts all its messages before it waits for any, as plans assume. If it
    /// `joins_next`, the next round's first write and its waits also stand for this one's last.
    fn round(
        &mut self,
        round: &ResolvedRound,
        [sends, recvs]: [&[MessagePath]; 2],
        steps: RoundSteps,
        joins_next: bool,
    ) -> Result<()> {
        self.call.reset_arena(Arena::Round(0));
        let whole = |paths: &[MessagePath]| {
            Vec::from_iter(paths.iter().filter(|path| path.ring.is_none()).cloned())
        };
        let (mut whole_sends, whole_recvs) = (whole(sends), whole(recvs));
        self.reach(steps.ready, &whole_recvs, FULL);
        self.write_each(&whole_sends, FULL);
        self.fill_rings(sends);
        let staged = recvs.iter().map(|it| it.flag.is_none().then(|| self.receive(it)).transpose());
        let staged: Vec<Option<StagedRecv>> = staged.collect::<Result<_>>()?;
        let first_send = self.out.proxy_ops.len();
        self.download(sends)?;
        let send_ops = first_send..self.out.proxy_ops.len();

        self.sync_hosts(&whole_sends, &whole_recvs, SENDER_FLAG);
        self.await_peers();
        let source = |step: usize| {
            let staged = staged[step].as_ref().map(|it| Source { start: it.at, ring_bytes: None });
            staged.or(recvs[step].source).expect("a message is staged or read in place")
        };
        let mut batch = Batch::default();
        batch.add_copies(round, Part::Whole, &source, self.call)?;
        // What is at hand is copied while the staged messages travel.
        if staged.iter().any(Option::is_some) {
            self.add_batch(std::mem::take(&mut batch));
        }
        staged.iter().flatten().for_each(|staged| self.upload(staged));
        batch.add_reductions(round, Part::Whole, &source, self.call)?;
        self.add_batch(batch);
        whole_sends.extend(self.pipeline(round, [sends, recvs], &source)?);

        if joins_next {
            self.expect(&whole_sends, EMPTY);
        } else {
            self.release_buffers(steps.done, &whole_sends, &whole_recvs);
        }
        send_ops.for_each(|op| self.await_op(op));
        Ok(())
    }

    /// Says that the receives have been read, and waits until the sends have.
    fn release_buffers(&mut self, step: u32, sends: &[MessagePath], recvs: &[MessagePath]) {
        self.reach(step, sends, EMPTY);
        self.write_each(recvs, EMPTY);
        self.sync_hosts(recvs, sends, RECEIVER_FLAG);
        self.await_peers();
    }

    fn add_batch(&mut self, batch: Batch) {
        let index = self.out.batches.len();
        if !batch.is_empty() {
            self.out.commands.push(Command::Batch(index));
        }
        if batch.needs_host() {
            let op = self.request(ProxyOp::Reduce { batch: index });
            self.await_op(op);
            self.out.commands.push(Command::Results(index));
        }
        self.out.batches.push(batch);
    }

    fn request(&mut self, op: ProxyOp) -> usize {
        let index = self.out.proxy_ops.len();
        self.out.proxy_ops.push(op);
        let flag = self.out.own_flag(FIRST_PROXY_OP + index);
        self.mem_op(MemOp::set(flag, REQUESTED));
        index
    }

    fn await_op(&mut self, index: usize) {
        let flag = self.out.own_flag(FIRST_PROXY_OP + index);
        self.mem_op(MemOp::Wait(flag, Until::Bits(DONE)));
    }

    /// Moves the counter on to `step`. That also tells the host that the stream is about to wait for
    /// the other ends of these messages.
    fn reach(&mut self, step: u32, paths: &[MessagePath], bits: u32) {
        self.expect(paths, bits);
        // Of several steps of one counter, only the last is waited for.
        let first =
            |it: &Awaited| if let Until::AtLeast(count) = it.until { count.first } else { 0 };
        self.unawaited.sort_by_key(|it| (it.address, std::cmp::Reverse(first(it))));
        self.unawaited.dedup_by_key(|it| it.address);
        self.out.waits.insert(step, self.unawaited.clone());
        self.position = step;
        self.mem_op(MemOp::Write(self.out.counter, Count { first: step, per_run: self.steps }));
    }

    /// Adds each message's step to the next waits, or else `bits` in its own flag.
    fn expect(&mut self, paths: &[MessagePath], bits: u32) {
        let own_flag = |path: &MessagePath| path.flag.and(awaited(path, 0, Until::Bits(bits)));
        self.unawaited
            .extend(paths.iter().filter_map(|it| it.step.clone().or_else(|| own_flag(it))));
    }

    fn await_peers(&mut self) {
        for Awaited { address, until, .. } in std::mem::take(&mut self.unawaited) {
            self.mem_op(MemOp::Wait(address, until));
        }
    }

    /// Signals to the hosts of some messages, and waits for those of others, if they are other ranks
    /// in this process. `offset` selects the sender's or the receiver's flag. A graph has neither,
    /// since no host code runs at its launch.
    fn sync_hosts(&mut self, signalled: &[MessagePath], waited: &[MessagePath], offset: usize) {
        let (members, is_captured) = (&self.call.job.members, self.call.is_captured);
        let host_flag = |path: &MessagePath| {
            let rank = path.message.rank;
            let is_in_process = rank != members.rank && members.shares_process(rank);
            (is_in_process && !is_captured)
                .then(|| awaited(path, offset, Until::AtLeast(Count::RUN)))?
        };
        let signals = signalled.iter().filter_map(host_flag);
        self.out.commands.extend(signals.map(|it| Command::HostSignal(it.flags, it.index)));
        self.out.commands.extend(waited.iter().filter_map(host_flag).map(Command::HostWait));
    }

    /// Signals the messages that the counter does not stand for.
    fn write_each(&mut self, paths: &[MessagePath], value: u32) {
        let flags = paths.iter().filter(|path| path.step.is_none()).filter_map(|path| path.flag);
        flags.for_each(|flag| self.mem_op(MemOp::set(flag, value)));
    }

    /// Memory operations that follow each other are one submission, also across rounds.
    fn mem_op(&mut self, op: MemOp) {
        match self.out.commands.last_mut() {
            Some(Command::MemOps(ops)) => ops.push(op),
            _ => self.out.commands.push(Command::MemOps(vec![op])),
        }
    }
}

fn awaited(path: &MessagePath, offset: usize, until: Until) -> Option<Awaited> {
    let (flags, first) = path.flags.clone()?;
    let (rank, address) = (path.message.rank, path.flag.unwrap_or(0));
    Some(Awaited { rank, flags, index: first + offset, address, until })
}
