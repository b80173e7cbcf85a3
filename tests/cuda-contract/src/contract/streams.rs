//! Contexts, streams, events, graphs and kernels.

use super::Answers;
use crate::driver::codes::*;
use crate::driver::{IpcHandle, ipc_open};
use crate::gpu::{self, Gpu, PTX, new_stream, wait, write};
use crate::peer::Peer;
use crate::process::Segment;
use crate::{code, cu};
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for work that is not held back to run.
fn pause() {
    thread::sleep(Duration::from_millis(20));
}

pub fn contexts(device: usize, answers: &mut Answers) {
    let out = &mut 0_usize;
    answers.must("a call before cuInit", code!(cuDeviceGetCount(&mut *out)), NOT_INITIALIZED);
    cu!(cuInit(0));
    let count = cu!(cuDeviceGetCount(_));
    answers.must("an ordinal past the last", code!(cuDeviceGet(&mut *out, count)), INVALID_DEVICE);
    let mut active = 1_u32;
    cu!(cuDevicePrimaryCtxGetState(device, &mut *out, &mut active));
    answers.must("cuInit makes a context", active != 0, false);
    let primary = cu!(cuDevicePrimaryCtxRetain(_, device));
    answers.must("retaining makes it current", cu!(cuCtxGetCurrent(_)) != 0, false);
    answers.must(
        "cuMemAlloc without a context",
        code!(cuMemAlloc_v2(&mut *out, 8)),
        INVALID_CONTEXT,
    );

    let gpu = Gpu::open(device);
    answers.must("retaining twice gives one context", gpu.context == primary, true);
    let elsewhere = thread::spawn(|| cu!(cuCtxGetCurrent(_))).join().expect("a thread");
    answers.must("a new thread inherits the context", elsewhere != 0, false);
    let (buffer, stream) = (gpu.filled(0, 8), gpu.stream);
    let submitted = thread::spawn(move || code!(cuMemsetD8Async(buffer, 1, 8, stream))).join();
    answers.guess("work from a thread without a context", submitted.ok(), Some(INVALID_CONTEXT));
    answers.must("cuMemAlloc of 0 bytes", code!(cuMemAlloc_v2(&mut *out, 0)), INVALID_VALUE);
    answers.must(
        "cuMemAlloc of 16 TiB",
        code!(cuMemAlloc_v2(&mut *out, 1_usize << 44)),
        OUT_OF_MEMORY,
    );

    let event = cu!(cuEventCreate(_, 0));
    let created = cu!(cuCtxCreate_v2(_, 0, device));
    answers.must("a created context is current", cu!(cuCtxGetCurrent(_)) == created, true);
    let recorded = code!(cuEventRecord(event, new_stream()));
    answers.must("recording another context's event", recorded, INVALID_HANDLE);
    let enabled = code!(cuCtxEnablePeerAccess(primary, 0));
    answers.guess("peer access within a device", enabled, PEER_ACCESS_UNSUPPORTED);
    cu!(cuCtxDestroy_v2(created));
    answers.must("destroying it restores the last", cu!(cuCtxGetCurrent(_)) == primary, true);
}

pub fn streams(device: usize, answers: &mut Answers) {
    let (gpu, segment) = (Gpu::open(device), Segment::create());
    let (flags, other) = (segment.register(), new_stream());
    let [start, end, untimed] = [0, 0, 2].map(|flags| cu!(cuEventCreate(_, flags)));
    answers.must("querying an event never recorded", code!(cuEventQuery(start)), SUCCESS);

    cu!(cuEventRecord(start, gpu.stream));
    gpu.signal(&[wait(flags, 1)]);
    cu!(cuEventRecord(end, gpu.stream));
    cu!(cuEventRecord(untimed, gpu.stream));
    cu!(cuStreamWaitEvent(other, untimed, 0));
    cu!(cuStreamWriteValue32_v2(other, flags + 4, 1, 0));
    cu!(cuEventRecord(untimed, new_stream()));
    pause();
    let mut elapsed = 0_f32;
    answers.must("querying a held stream", code!(cuStreamQuery(gpu.stream)), NOT_READY);
    answers.must(
        "timing a held event",
        code!(cuEventElapsedTime(&mut elapsed, start, end)),
        NOT_READY,
    );
    answers.must("recording again frees a waiter", segment.words[1].load(SeqCst) != 0, false);
    answers.must("the legacy stream ignores it", code!(cuStreamQuery(0)), SUCCESS);
    segment.words[0].store(1, SeqCst);
    cu!(cuCtxSynchronize());
    answers.must("a CPU store releases both streams", segment.words[1].load(SeqCst), 1);
    answers.must("timing", code!(cuEventElapsedTime(&mut elapsed, start, end)), SUCCESS);
    let timed = code!(cuEventElapsedTime(&mut elapsed, start, untimed));
    answers.must("timing with DISABLE_TIMING", timed, INVALID_HANDLE);

    let blocking = cu!(cuStreamCreate(_, 0));
    cu!(cuStreamWaitValue32_v2(blocking, flags, 2, 0));
    cu!(cuStreamWriteValue32_v2(0, flags + 4, 2, 0));
    pause();
    answers.must("the legacy stream waits for a blocking one", segment.words[1].load(SeqCst), 1);
    segment.words[0].store(2, SeqCst);

    extern "C" fn raise(word: &AtomicU32) {
        word.fetch_add(1, SeqCst);
    }
    cu!(cuLaunchHostFunc(0, raise as *const () as usize, &segment.words[1]));
    cu!(cuStreamSynchronize(0));
    answers.must("a host function runs in stream order", segment.words[1].load(SeqCst), 3);
}

pub fn memory_operations(device: usize, answers: &mut Answers) {
    const AND: u32 = 2;
    let (gpu, segment) = (Gpu::open(device), Segment::create());
    let (flags, stream) = (segment.register(), gpu.stream);
    let mut releases = |question, wanted: u32, kind: u32, holding: u32, releasing: u32| {
        segment.words[0].store(holding, SeqCst);
        cu!(cuStreamWaitValue32_v2(stream, flags, wanted, kind));
        pause();
        answers.must(question, code!(cuStreamQuery(stream)), NOT_READY);
        segment.words[0].store(releasing, SeqCst);
        gpu.synchronize();
    };
    releases("a wait for >= 5 at 4, released by 9", 5, 0, 4, 9);
    releases("a wait for >= 1 just before wrapping", 1, 0, u32::MAX, 1);
    releases("a wait for bit 4 at 3, released by 6", 4, AND, 3, 6);

    let word = gpu.filled(0, 8);
    gpu.signal(&[write(word, 7), wait(word, 7), write(flags + 4, 8)]);
    answers.must("a batch runs in order", gpu.read::<u32>(word, 2), vec![7, 0]);
    answers.must("a write reaches shared host memory", segment.words[1].load(SeqCst), 8);
    let many =
        |count: usize| code!(cuStreamBatchMemOp_v2(stream, count, &[write(word, 1); 256], 0));
    answers.must("a batch of 255", many(255), SUCCESS);
    answers.guess("a batch of 256", many(256), INVALID_VALUE);
    let write_to = |address: usize| code!(cuStreamWriteValue32_v2(stream, address, 1, 0));
    let unfenced = code!(cuStreamWriteValue32_v2(stream, word, 1, 1));
    answers.guess("a write with NO_MEMORY_BARRIER", unfenced, INVALID_VALUE);
    answers.guess("a misaligned word", write_to(word + 2), INVALID_VALUE);
    answers.guess("a managed word", write_to(cu!(cuMemAllocManaged(_, 8, 1))), INVALID_VALUE);
    answers.guess("a registered word by its host address", write_to(segment.host()), INVALID_VALUE);
    gpu.synchronize();
}

pub fn capture(device: usize, answers: &mut Answers) {
    let (gpu, segment) = (Gpu::open(device), Segment::create());
    let (flags, counter, stream, side) =
        (segment.register(), gpu.filled(0, 8), gpu.stream, new_stream());
    let [fork, join, outside] = [2; 3].map(|flags| cu!(cuEventCreate(_, flags)));
    let graph = gpu.capture(|| {
        gpu.launch(c"probe_increment", [1, 1], &[counter]);
        cu!(cuEventRecord(fork, stream));
        cu!(cuStreamWaitEvent(side, fork, 0));
        cu!(cuMemcpyAsync(counter + 4, counter, 4, side));
        cu!(cuEventRecord(join, side));
        cu!(cuStreamWaitEvent(stream, join, 0));
        gpu.signal(&[write(flags, 5), wait(flags, 5)]);
    });
    answers.must("capture runs nothing", gpu.read::<u32>(counter, 2), vec![0, 0]);
    (0..1000).for_each(|_| cu!(cuGraphLaunch(graph, stream)));
    answers.must("1000 replays, with a fork", gpu.read::<u32>(counter, 2), vec![1000, 1000]);
    answers.must("a captured stream write", segment.words[0].load(SeqCst), 5);
    answers.must(
        "capturing the legacy stream",
        code!(cuStreamBeginCapture_v2(0, 0)),
        CAPTURE_UNSUPPORTED,
    );

    // Each gives the call's code, and that of ending the capture.
    let during = |call: &dyn Fn() -> u32| {
        cu!(cuStreamBeginCapture_v2(stream, 0));
        (call(), code!(cuStreamEndCapture(stream, &mut 0_usize)))
    };
    let refused = (CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED);
    let allocate = || code!(cuMemAlloc_v2(&mut 0_usize, 8));
    answers.must(
        "synchronising in a capture",
        during(&|| code!(cuStreamSynchronize(stream))),
        refused,
    );
    answers.must("cuMemAlloc in a capture", during(&allocate), refused);
    cu!(cuEventRecord(outside, side));
    answers.guess("cuEventQuery in a capture", during(&|| code!(cuEventQuery(outside))), refused);
    let asked = during(&|| code!(cuStreamGetCtx(stream, &mut 0_usize)));
    answers.guess("cuStreamGetCtx in a capture", asked, refused);
    let waited = during(&|| code!(cuStreamWaitEvent(stream, outside, 0)));
    answers.guess("waiting for an outside event", waited, (CAPTURE_ISOLATION, CAPTURE_INVALIDATED));
    let unjoined = during(&|| {
        cu!(cuEventRecord(fork, stream));
        cu!(cuStreamWaitEvent(side, fork, 0));
        code!(cuMemsetD8Async(counter, 0, 4, side))
    });
    answers.must("a fork that never joins", unjoined, (SUCCESS, CAPTURE_UNJOINED));
    cu!(cuThreadExchangeStreamCaptureMode(&mut 2_u32));
    answers.must("cuMemAlloc by a relaxed thread", during(&allocate), (SUCCESS, SUCCESS));
    set_up_beside_a_capture(&gpu, answers, &during);
    user_objects(&gpu, answers);
}

type During<'a> = &'a dyn Fn(&dyn Fn() -> u32) -> (u32, u32);

/// What a first post does on a relaxed thread, which may be the one that captures.
fn set_up_beside_a_capture(gpu: &Gpu, answers: &mut Answers, during: During) {
    let (mut peer, segment, own) = (Peer::start(gpu), Segment::create(), gpu.filled(0, 8));
    let (handle, opened) = (peer.allocate(1, gpu::CHUNK).1, Cell::new(0));
    let open = || {
        let (code, address) = ipc_open(handle, 1);
        opened.set(address);
        code
    };
    let calls: [(&str, &dyn Fn() -> u32); 7] = [
        ("a pointer query", &|| code!(cuPointerGetAttributes(1, &2_u32, &&mut 0_usize, own))),
        ("cuIpcGetMemHandle", &|| code!(cuIpcGetMemHandle(&mut IpcHandle([0; 8]), own))),
        ("cuIpcOpenMemHandle", &open),
        ("cuIpcCloseMemHandle", &|| code!(cuIpcCloseMemHandle(opened.get()))),
        ("cuMemHostRegister", &|| code!(cuMemHostRegister_v2(segment.host(), 4096, 3))),
        ("loading a module", &|| gpu::load(PTX).0),
        ("cuStreamCreate", &|| code!(cuStreamCreate(&mut 0_usize, 1))),
    ];
    for (what, call) in calls {
        answers.must(&format!("{what} by a relaxed thread"), during(call), (SUCCESS, SUCCESS));
    }
    let mapping = gpu::import(peer.allocate(2, gpu::CHUNK).1);
    let close = move |context: usize| {
        cu!(cuCtxSetCurrent(context));
        cu!(cuThreadExchangeStreamCaptureMode(&mut 2_u32));
        code!(cuIpcCloseMemHandle(mapping))
    };
    let context = gpu.context;
    let elsewhere = during(&|| std::thread::spawn(move || close(context)).join().unwrap_or(1));
    answers.must("cuIpcCloseMemHandle by another relaxed thread", elsewhere, (SUCCESS, SUCCESS));
}

fn user_objects(gpu: &Gpu, answers: &mut Answers) {
    static DESTROYED: AtomicU32 = AtomicU32::new(0);
    extern "C" fn destroy(_: usize) {
        DESTROYED.fetch_add(1, SeqCst);
    }
    let counter = gpu.filled(0, 4);
    let executable = gpu.capture(|| {
        let mut graph = 0_usize;
        cu!(cuStreamGetCaptureInfo_v2(gpu.stream, &mut 0_u32, &mut 0_usize, &mut graph, 0, 0));
        let object = cu!(cuUserObjectCreate(_, counter, destroy as *const () as usize, 1, 1));
        cu!(cuGraphRetainUserObject(graph, object, 1, 1));
        gpu.launch(c"probe_increment", [1, 1], &[counter]);
    });
    pause();
    answers.must("an executable graph keeps a user object", DESTROYED.load(SeqCst), 0);
    cu!(cuGraphExecDestroy(executable));
    let started = Instant::now();
    while DESTROYED.load(SeqCst) == 0 && started.elapsed() < Duration::from_secs(3) {
        pause();
    }
    answers.must("destroying the graph destroys it", DESTROYED.load(SeqCst), 1);
}

pub fn modules(device: usize, answers: &mut Answers) {
    let gpu = Gpu::open(device);
    let missing = code!(cuModuleGetFunction(&mut 0_usize, gpu.module, c"missing"));
    answers.must("a kernel that is not there", missing, NOT_FOUND);
    let future = gpu::load(&PTX.replace(".version 8.0", ".version 9.9")).0;
    answers.guess("PTX newer than the driver", future, UNSUPPORTED_PTX_VERSION);
    let (to, from) = (gpu.filled(0, 4099), gpu.filled(3, 4099));
    let launch = |shape| gpu.try_launch(c"probe_copy", shape, &[to, from, 4099], gpu.stream);
    answers.must("an empty grid", launch([0, 32]), INVALID_VALUE);
    answers.must("a block of 2048", launch([1, 2048]), INVALID_VALUE);
    answers.must("a kernel copies", (launch([3, 32]), gpu.holds(to, 3, 4099)), (SUCCESS, true));
}

fn fault(gpu: &Gpu, answers: &mut Answers, from: usize, expected: u32) {
    let (to, segment) = (gpu.filled(0, 16), Segment::create());
    let flag = segment.register();
    gpu.signal(&[wait(flag, 1)]);
    gpu.launch(c"probe_copy", [1, 1], &[to, from, 16]);
    gpu.signal(&[write(flag, 2)]);
    segment.words[0].store(1, SeqCst);
    answers.must("synchronising after it", code!(cuStreamSynchronize(gpu.stream)), expected);
    answers.guess("a write queued behind it runs", segment.words[0].load(SeqCst) == 2, false);
    answers.must("querying the stream again", code!(cuStreamQuery(gpu.stream)), expected);
    let located = code!(cuPointerGetAttributes(1, &2_u32, &&mut 0_usize, to));
    answers.guess("a pointer query after it", located, expected);
    answers.must("cuMemAlloc after it", code!(cuMemAlloc_v2(&mut 0_usize, 8)), expected);
}

pub fn illegal_address(device: usize, answers: &mut Answers) {
    fault(&Gpu::open(device), answers, 16, ILLEGAL_ADDRESS);
}

pub fn misaligned_address(device: usize, answers: &mut Answers) {
    let gpu = Gpu::open(device);
    fault(&gpu, answers, gpu.filled(0, 32) + 4, MISALIGNED_ADDRESS);
}
