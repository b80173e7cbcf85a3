//! Measurements that only a real GPU can give, and on which the transport's defaults rest.

use crate::contract::{Answers, Case};
use crate::driver::check;
use crate::gpu::{self, Batch, CHUNK, Gpu, PTX, import, new_stream, wait, write};
use crate::peer::{Peer, TURNS, rally, timed};
use crate::process::Segment;
use crate::{code, cu};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// Every probe.
pub const PROBES: &[Case] = &[
    ("latency-floors", latency_floors),
    ("copies-beside-a-full-gpu", copies_beside_a_full_gpu),
    ("hand-offs-between-processes", hand_offs),
    ("calls-that-block", calls_that_block),
    ("reads-from-each-gpu", reads_from_each_gpu),
];

const BUSY: Duration = Duration::from_millis(200);

fn median(repeats: usize, mut action: impl FnMut()) -> Duration {
    let mut times: Vec<_> = (0..repeats).map(|_| timed(&mut action)).collect();
    times.sort();
    times[repeats / 2]
}

fn latency_floors(device: usize, answers: &mut Answers) {
    let (gpu, segment) = (Gpu::open(device), Segment::create());
    let (flag, buffer) = (segment.register(), gpu.filled(0, 2048));
    let mut measure = |what: &str, submit: &dyn Fn()| {
        let time = median(201, || {
            submit();
            gpu.synchronize();
        });
        answers.note(&format!("{what} and its synchronisation"), format!("{time:.1?}"));
    };
    measure("an empty kernel", &|| gpu.launch(c"probe_spin", [1, 1], &[0]));
    measure("a copy of 1 KiB", &|| cu!(cuMemcpyAsync(buffer + 1024, buffer, 1024, gpu.stream)));
    measure("a stream write to host memory", &|| gpu.signal(&[write(flag, 1)]));
    // An alltoall among 8 ranks has the longer chain in a graph. Every wait is met already.
    for (memory, flags) in [("host", flag), ("device", gpu.filled(0, 4096))] {
        for (writes, waits) in [(18, 14), (4, 14)] {
            let words =
                |count: usize, first: usize| (first..first + count).map(|word| flags + 64 * word);
            let chain = words(writes, 0).map(|word| write(word, 1));
            let chain = Vec::from_iter(chain.chain(words(waits, 32).map(|word| wait(word, 0))));
            let what = format!("a chain of {writes} writes and {waits} waits in {memory} memory");
            measure(&what, &|| gpu.signal(&chain));
        }
    }
    let graph = gpu.capture(|| gpu.launch(c"probe_spin", [1, 1], &[0]));
    measure("a graph of one kernel", &|| cu!(cuGraphLaunch(graph, gpu.stream)));
}

/// A copy that ends while a kernel holds every thread slot has used no SM.
fn copies_beside_a_full_gpu(device: usize, answers: &mut Answers) {
    let gpu = Gpu::open(device);
    let largest = (cu!(cuDeviceTotalMem_v2(_, device)) / 128).min(256 << 20);
    let mut peer = Peer::start(&gpu);
    let (to, stream) = (gpu.filled(0, largest), new_stream());
    let sources = [("local", gpu.filled(1, largest)), ("IPC", import(peer.allocate(1, largest).1))];

    // The first measurement is of a kernel. Unless that one waits, the GPU was not full.
    let mut gpu_was_full = None;
    let mut measure = |what: &str, len: usize, submit: &dyn Fn() -> u32| {
        let copy = || {
            check(what, submit());
            cu!(cuStreamSynchronize(stream));
        };
        let alone = median(5, copy);
        gpu.occupy(BUSY);
        let beside = timed(copy);
        let waited = beside > BUSY / 2;
        let verdict = match (*gpu_was_full.get_or_insert(waited), waited) {
            (false, _) => "cannot tell, as the control did not wait",
            (true, false) => "needs no SM",
            (true, true) => "waited for the SMs",
        };
        gpu.synchronize();
        let rate = len as f64 / alone.as_secs_f64() / 1e9;
        let answer = format!("{verdict} ({beside:.1?}; alone {alone:.1?}, {rate:.1} GB/s)");
        answers.note(&format!("{what}, {} KiB", len >> 10), answer);
    };
    let fields = [to, sources[0].1, 4096];
    measure("control: a kernel, which must wait", 4096, &|| {
        gpu.try_launch(c"probe_copy", [1, 256], &fields, stream)
    });
    for (source, from) in sources {
        for len in [4 << 10, 128 << 10, largest / 16, largest] {
            measure(&format!("{source} single"), len, &|| {
                code!(cuMemcpyAsync(to, from, len, stream))
            });
            let Some(&batch) = Batch::available().first() else { continue };
            let halves = [0, len / 2].map(|at| [to + at, from + at, len / 2]);
            for (flags, name) in [(0, "batch"), (1, "batch with PREFER_OVERLAP")] {
                measure(&format!("{source} {name}"), len, &|| {
                    Batch { flags, ..batch }.submit(&halves, stream)
                });
            }
        }
    }
}

/// One row of the matrix that `UCC_TL_CUDA_PEER_DISTANCE` is chosen from.
fn reads_from_each_gpu(device: usize, answers: &mut Answers) {
    let gpu = Gpu::open(device);
    let len = (cu!(cuDeviceTotalMem_v2(_, device)) / 512).min(64 << 20);
    let (to, pinned) = (gpu.filled(0, len), cu!(cuMemHostAlloc(_, len, 3)));
    let rate = |copies: &[[usize; 2]]| {
        let time = median(5, || {
            copies.iter().for_each(|&[to, from]| cu!(cuMemcpyAsync(to, from, len, gpu.stream)));
            gpu.synchronize();
        });
        format!("{:.1} GB/s", len as f64 / time.as_secs_f64() / 1e9)
    };
    answers.note("to the host and back", rate(&[[pinned, to], [to, pinned]]));
    for other in (0..cu!(cuDeviceGetCount(_))).filter(|&other| other != device) {
        let far = Gpu::open(other);
        let from = far.filled(1, len);
        cu!(cuCtxSetCurrent(gpu.context));
        let link = match code!(cuCtxEnablePeerAccess(far.context, 0)) {
            0 if cu!(cuDeviceGetP2PAttribute(_, 3, device, other)) != 0 => "NVLink",
            0 => "PCIe",
            _ => "no peer access",
        };
        answers.note(&format!("from GPU {other} ({link})"), rate(&[[to, from]]));
    }
}

fn hand_offs(device: usize, answers: &mut Answers) {
    let gpu = Gpu::open(device);
    let ways =
        [("stream write and wait", Segment::create()), ("spinning kernels", Segment::create())];
    let mut peer = Peer::start(&gpu);
    for (by_kernel, (way, segment)) in ways.iter().enumerate() {
        peer.tell("rally", &[segment.fd as usize, by_kernel]);
        let time = rally(&gpu, segment, 0, by_kernel != 0);
        peer.reply();
        let turns = segment.words[0].load(SeqCst);
        answers.note(way, format!("{:.1?} each, {turns} of {TURNS} done", time / turns.max(1)));
    }
}

fn calls_that_block(device: usize, answers: &mut Answers) {
    let gpu = Gpu::open(device);
    let mut peer = Peer::start(&gpu);
    let mut measure = |what: &str, call: &mut dyn FnMut(usize)| {
        let idle = timed(|| call(0));
        gpu.occupy(BUSY);
        let busy = timed(|| call(1));
        let verdict = if busy > BUSY / 2 { "waits for the GPU" } else { "does not wait" };
        gpu.synchronize();
        answers.note(what, format!("{verdict} ({busy:.1?}; idle {idle:.1?})"));
    };
    let handles = [0; 2].map(|byte| peer.allocate(byte, CHUNK).1);
    let (segments, mut made) = ([(); 2].map(|()| Segment::create()), [0; 2]);
    measure("cuIpcOpenMemHandle", &mut |i| made[i] = import(handles[i]));
    measure("cuIpcCloseMemHandle", &mut |i| cu!(cuIpcCloseMemHandle(made[i])));
    measure("cuMemAlloc", &mut |i| made[i] = cu!(cuMemAlloc_v2(_, CHUNK)));
    measure("cuMemFree", &mut |i| cu!(cuMemFree_v2(made[i])));
    measure("cuMemHostAlloc", &mut |i| made[i] = cu!(cuMemHostAlloc(_, CHUNK, 3)));
    measure("cuMemFreeHost", &mut |i| cu!(cuMemFreeHost(made[i])));
    measure("cuMemHostRegister", &mut |i| made[i] = segments[i].register());
    measure("cuMemHostUnregister", &mut |i| cu!(cuMemHostUnregister(segments[i].host())));
    measure("a pointer query", &mut |_| cu!(cuPointerGetAttributes(1, &2_u32, &&mut 0_usize, 8)));
    measure("loading a module", &mut |i| made[i] = gpu::load_all(PTX));
}
