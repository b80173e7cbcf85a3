//! A small stream-ordered alltoall between processes, into which a fault can be planted. It shows
//! that the stand-in notices the mistakes that a GPU transport is prone to.

use crate::cu;
use crate::driver::{DRIVER_ERROR, IpcHandle, check};
use crate::gpu::{Batch, Gpu, export, import, wait, write};
use crate::process::{Segment, again, supervise};
use clap::ValueEnum;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

const RANKS: usize = 3;
const BLOCK: usize = 4096;
const ROW: usize = RANKS * BLOCK;
/// The source is allocated anew for each round of steps.
const ROUNDS: usize = 2;
const STEPS: usize = 40;
const WRONG_DATA: i32 = 3;

/// A mistake.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Fault {
    /// Read peers' buffers without waiting until they are ready.
    NoEntryWait,
    /// Overwrite the source without waiting until peers have read it.
    NoExitWait,
    /// Let the batch read its sources out of stream order.
    SourceOrderAny,
    /// Keep a mapping as long as the peer's address stays the same.
    CacheByAddress,
    /// Give the batch the NULL stream.
    NullStream,
    /// Open this process's own IPC handle.
    OwnHandle,
    /// Give stream memory operations the flags' host address.
    HostFlag,
    /// Read device memory on the host.
    HostDereference,
    /// Copy one byte too many.
    Overrun,
    /// Make 16-byte accesses at an odd address.
    Misaligned,
}

/// How to run it.
#[derive(clap::Args)]
pub struct Options {
    /// Copy with a kernel, not with a batch
    #[arg(long)]
    kernel: bool,
    /// The mistake to make. Meant for the stand-in
    #[arg(long)]
    plant: Option<Fault>,
    #[arg(long, hide = true, requires = "segment")]
    rank: Option<usize>,
    #[arg(long, hide = true)]
    segment: Option<i32>,
}

/// Runs all ranks and prints the outcome, or runs one of them. Returns whether the data was right.
pub fn run(device: usize, options: Options) -> bool {
    if let (Some(rank), Some(fd)) = (options.rank, options.segment) {
        let member = Member { gpu: Gpu::open(device), segment: Segment::open(fd), rank, options };
        std::process::exit(if member.run() { 0 } else { WRONG_DATA });
    }
    let segment = Segment::create();
    let start = |rank| {
        let own = [format!("--rank={rank}"), format!("--segment={}", segment.fd)];
        let mut command = again();
        command.args(std::env::args_os().skip(1)).args(own).env("RANK", format!("{rank}"));
        command.spawn().expect("a rank")
    };
    let status = supervise((0..RANKS).map(start).collect(), Duration::from_secs(30));
    let outcome = match status.map(|status| (status.code(), status.signal())) {
        None => "timed out",
        Some((Some(0), _)) => "correct",
        Some((Some(WRONG_DATA), _)) => "wrong data",
        Some((Some(DRIVER_ERROR), _)) => "driver error",
        Some((_, Some(libc::SIGSEGV))) => "segmentation fault",
        Some(_) => "crashed",
    };
    println!("{outcome}");
    outcome == "correct"
}

struct Member {
    gpu: Gpu,
    segment: Segment,
    rank: usize,
    options: Options,
}

fn byte(step: usize, from: usize, to: usize) -> u8 {
    ((step * RANKS + from) * RANKS + to) as u8
}

impl Member {
    fn has(&self, fault: Fault) -> bool {
        self.options.plant == Some(fault)
    }

    /// Every rank's address and handle, through the segment's words past the flags.
    fn allgather(&self, source: usize) -> Vec<(usize, IpcHandle)> {
        let slot = |rank: usize| self.segment.words[64 + 18 * rank..][..18].chunks(2);
        for (halves, word) in slot(self.rank).zip([source].into_iter().chain(export(source).0)) {
            halves[0].store(word as u32, SeqCst);
            halves[1].store((word >> 32) as u32, SeqCst);
        }
        self.segment.barrier(RANKS);
        let read = |rank| {
            let half = |word: &std::sync::atomic::AtomicU32| word.load(SeqCst) as usize;
            let words: Vec<_> =
                slot(rank).map(|pair| half(&pair[0]) | half(&pair[1]) << 32).collect();
            (words[0], IpcHandle(words[1..].try_into().expect("a handle")))
        };
        (0..RANKS).map(read).collect()
    }

    fn meet(&self, flags: usize, step: usize, skip_wait: bool) {
        let mut operations = vec![write(flags + 4 * self.rank, step + 1)];
        operations.extend((0..RANKS).filter(|_| !skip_wait).map(|p| wait(flags + 4 * p, step + 1)));
        self.gpu.signal(&operations);
    }

    fn pull(&self, target: usize, sources: &[usize]) {
        let copy = |(peer, source)| [target + peer * BLOCK, source + self.rank * BLOCK, BLOCK];
        let mut copies: Vec<[usize; 3]> = sources.iter().copied().enumerate().map(copy).collect();
        copies[RANKS - 1][2] += usize::from(self.has(Fault::Overrun));
        copies[0][0] += usize::from(self.has(Fault::Misaligned));
        if self.options.kernel {
            return copies.iter().for_each(|copy| self.gpu.launch(c"probe_copy", [2, 32], copy));
        }
        let stream = if self.has(Fault::NullStream) { 0 } else { self.gpu.stream };
        let order = if self.has(Fault::SourceOrderAny) { 3 } else { 1 };
        match Batch::available().first() {
            Some(&batch) => check(batch.name(), Batch { order, ..batch }.submit(&copies, stream)),
            None => copies.iter().for_each(|c| cu!(cuMemcpyAsync(c[0], c[1], c[2], stream))),
        }
    }

    fn run(&self) -> bool {
        let (gpu, registered) = (&self.gpu, self.segment.register());
        let flags = if self.has(Fault::HostFlag) { self.segment.host() } else { registered };
        let (target, results) = (gpu.filled(0, ROW), gpu.filled(0, ROUNDS * STEPS * ROW));
        // For each peer, its own address and ours.
        let mut mappings = [(0, 0); RANKS];
        for round in 0..ROUNDS {
            let source = gpu.filled(0, ROW);
            if self.has(Fault::HostDereference) {
                // SAFETY: it is not safe: this is the planted fault.
                unsafe { (source as *const u8).read_volatile() };
            }
            for (peer, (address, handle)) in self.allgather(source).into_iter().enumerate() {
                if peer == self.rank && !self.has(Fault::OwnHandle) {
                    mappings[peer] = (source, source);
                } else if mappings[peer].0 != address || !self.has(Fault::CacheByAddress) {
                    mappings[peer] = (address, import(handle));
                }
            }
            for step in round * STEPS..(round + 1) * STEPS {
                for to in 0..RANKS {
                    cu!(cuMemsetD8Async(
                        source + to * BLOCK,
                        byte(step, self.rank, to),
                        BLOCK,
                        gpu.stream
                    ));
                }
                self.meet(flags, step, self.has(Fault::NoEntryWait));
                self.pull(target, &mappings.map(|(_, ours)| ours));
                self.meet(flags + 4 * RANKS, step, self.has(Fault::NoExitWait));
                cu!(cuMemcpyAsync(results + step * ROW, target, ROW, gpu.stream));
            }
            gpu.synchronize();
            for (_, ours) in mappings {
                if ours != source && !self.has(Fault::CacheByAddress) {
                    cu!(cuIpcCloseMemHandle(ours));
                }
            }
            self.segment.barrier(RANKS);
            cu!(cuMemFree_v2(source));
        }
        let results = gpu.read::<u8>(results, ROUNDS * STEPS * ROW);
        let expected = |block: usize| [byte(block / RANKS, block % RANKS, self.rank); BLOCK];
        results.chunks(BLOCK).enumerate().all(|(block, found)| found == expected(block))
    }
}
