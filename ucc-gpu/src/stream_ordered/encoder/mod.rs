//! Writes the commands of a call whose paths are agreed.

mod rings;
mod staged;

use ucc_base::Result;

use super::commands::*;
use super::paths::{EMPTY, FULL, MessagePath, Paths, RECEIVER_FLAG, SENDER_FLAG};
use crate::batch::{Batch, Source};
use crate::chunks::Part;
use crate::hal::StreamMemOp;
use crate::resources::{Arena, CallResources};
use crate::round::ResolvedRound;
use staged::StagedRecv;

pub fn encode(
    rounds: &[ResolvedRound],
    mut paths: Paths,
    mut call: CallResources,
) -> Result<CommandList> {
    let staged = paths.recvs.iter().chain(&paths.sends).filter(|path| path.flag.is_none());
    let transfers = staged.map(|it| call.host_chunks(it.message.bytes).count());
    // Each round and each device chunk may reduce on the host.
    let chunks = paths.recvs.iter().map(|path| path.chunks(call.device_chunks()));
    let most_ops = transfers.chain(chunks).sum::<usize>() + rounds.len();
    let own = call.device.flags.take(FIRST_PROXY_OP + most_ops)?;
    let own_address = call.address_of(&own)?;
    let (commands, batches, proxy_ops, waits) = Default::default();
    let out = Encoded { commands, batches, proxy_ops, waits, own, own_address };
    let mut encoder = Encoder { out, call: &mut call };

    let (mut sends, mut recvs) = (&*paths.sends, &*paths.recvs);
    for (round, copies) in rounds.iter().zip(paths.copies.drain(..)) {
        let (outbound, inbound);
        (outbound, sends) = sends.split_at(round.sends.len());
        (inbound, recvs) = recvs.split_at(round.recvs.len());
        encoder.out.commands.extend((!copies.is_empty()).then_some(Command::Copies(copies)));
        encoder.round(round, [outbound, inbound])?;
    }
    Ok(CommandList::new(encoder.out, paths, call))
}

struct Encoder<'a> {
    out: Encoded,
    call: &'a mut CallResources,
}

impl Encoder<'_> {
    /// A round starts all its messages before it waits for any, as plans assume.
    fn round(&mut self, round: &ResolvedRound, [sends, recvs]: [&[MessagePath]; 2]) -> Result<()> {
        self.call.reset_arena(Arena::Round(0));
        let whole = |paths: &[MessagePath]| {
            Vec::from_iter(paths.iter().filter(|path| path.ring.is_none()).cloned())
        };
        let (mut whole_sends, whole_recvs) = (whole(sends), whole(recvs));
        self.reach_position(&whole_recvs, FULL);
        self.write_each(&whole_sends, FULL);
        self.fill_rings(sends);
        let staged = recvs.iter().map(|it| it.flag.is_none().then(|| self.receive(it)).transpose());
        let staged: Vec<Option<StagedRecv>> = staged.collect::<Result<_>>()?;
        let first_send = self.out.proxy_ops.len();
        self.download(sends)?;
        let send_ops = first_send..self.out.proxy_ops.len();

        self.sync_hosts(&whole_sends, &whole_recvs, SENDER_FLAG);
        self.await_each(&whole_recvs, FULL);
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

        self.release_buffers(&whole_sends, &whole_recvs);
        send_ops.for_each(|op| self.await_op(op));
        Ok(())
    }

    /// Says that the receives have been read, and waits until the sends have.
    fn release_buffers(&mut self, sends: &[MessagePath], recvs: &[MessagePath]) {
        self.reach_position(sends, EMPTY);
        self.write_each(recvs, EMPTY);
        self.sync_hosts(recvs, sends, RECEIVER_FLAG);
        self.await_each(sends, EMPTY);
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
        self.mem_op(StreamMemOp::Write { flag, value: REQUESTED });
        index
    }

    fn await_op(&mut self, index: usize) {
        let flag = self.out.own_flag(FIRST_PROXY_OP + index);
        self.mem_op(StreamMemOp::Wait { flag, bits: DONE });
    }

    /// Tells the host that the stream is about to wait for `bits` in the flags of these messages.
    fn reach_position(&mut self, paths: &[MessagePath], bits: u32) {
        let in_place = paths.iter().filter(|path| path.flag.is_some());
        self.out.waits.push(in_place.filter_map(|path| awaited(path, 0, bits)).collect());
        let (flag, value) = (self.out.own_flag(POSITION), self.out.waits.len() as u32);
        self.mem_op(StreamMemOp::Write { flag, value });
    }

    /// Signals to the hosts of some messages, and waits for those of others, if they are other ranks
    /// in this process. `offset` selects the sender's or the receiver's flag. A graph has neither,
    /// since no host code runs at its launch.
    fn sync_hosts(&mut self, signalled: &[MessagePath], waited: &[MessagePath], offset: usize) {
        let (members, is_captured) = (&self.call.job.members, self.call.is_captured);
        let host_flag = |path: &MessagePath| {
            let rank = path.message.rank;
            let is_in_process = rank != members.rank && members.shares_process(rank);
            (is_in_process && !is_captured).then(|| awaited(path, offset, 0))?
        };
        let signals = signalled.iter().filter_map(host_flag);
        self.out.commands.extend(signals.map(|it| Command::HostSignal(it.flags, it.index)));
        self.out.commands.extend(waited.iter().filter_map(host_flag).map(Command::HostWait));
    }

    fn write_each(&mut self, paths: &[MessagePath], value: u32) {
        let flags = paths.iter().filter_map(|path| path.flag);
        flags.for_each(|flag| self.mem_op(StreamMemOp::Write { flag, value }));
    }

    fn await_each(&mut self, paths: &[MessagePath], bits: u32) {
        let flags = paths.iter().filter_map(|path| path.flag);
        flags.for_each(|flag| self.mem_op(StreamMemOp::Wait { flag, bits }));
    }

    /// Memory operations that follow each other are one submission, also across rounds.
    fn mem_op(&mut self, op: StreamMemOp) {
        match self.out.commands.last_mut() {
            Some(Command::MemOps(ops)) => ops.push(op),
            _ => self.out.commands.push(Command::MemOps(vec![op])),
        }
    }
}

fn awaited(path: &MessagePath, offset: usize, bits: u32) -> Option<Awaited> {
    let (flags, first) = path.flags.clone()?;
    Some(Awaited { rank: path.message.rank, flags, index: first + offset, bits })
}
