//! Batched copies, and the kinds of memory.

use super::Answers;
use crate::driver::codes::*;
use crate::driver::{IpcHandle, symbol};
use crate::gpu::{self, Batch, CHUNK, Gpu};
use crate::process::Segment;
use crate::{code, cu};

pub fn batches(device: usize, answers: &mut Answers) {
    let gpu = Gpu::open(device);
    for (name, since) in [("cuMemcpyBatchAsync", 12080), ("cuMemcpyBatchAsync_v2", 13000)] {
        answers.must(&format!("{name} exists"), symbol(name).is_some(), gpu::version() >= since);
    }
    for batch in Batch::available() {
        let (to, from, stream) = (gpu.filled(0, 4096), gpu.filled(1, 4096), gpu.stream);
        let copies = [[to, from + 1, 1001], [to + 1001, from, 3095]];
        let about = |what| format!("{} {what}", batch.name());
        cu!(cuMemsetD8Async(from, 2, 4096, stream));
        let copied = (batch.submit(&copies, stream), gpu.holds(to, 2, 4096));
        answers.must(&about("in stream order"), copied, (SUCCESS, true));
        let overlapped = Batch { flags: 1, ..batch }.submit(&copies, stream);
        answers.must(&about("with PREFER_OVERLAP_WITH_COMPUTE"), overlapped, SUCCESS);
        let zeroed = Batch { order: 0, ..batch }.submit(&copies, stream);
        answers.must(&about("with a zeroed attribute"), zeroed, INVALID_VALUE);
        answers.must(&about("on the per-thread stream"), batch.submit(&copies, 2), SUCCESS);
        answers.guess(&about("on the NULL stream"), batch.submit(&copies, 0), INVALID_VALUE);
        answers.guess(&about("on the legacy stream"), batch.submit(&copies, 1), INVALID_VALUE);
        answers.guess(&about("of no copies"), batch.submit(&[], stream), INVALID_VALUE);
        answers.guess(&about("of 0 bytes"), batch.submit(&[[to, from, 0]], stream), INVALID_VALUE);
        cu!(cuCtxSynchronize());

        cu!(cuStreamBeginCapture_v2(stream, 0));
        answers.guess(&about("in a capture"), batch.submit(&copies, stream), CAPTURE_UNSUPPORTED);
        answers.guess(
            "ending that capture",
            code!(cuStreamEndCapture(stream, &mut 0_usize)),
            SUCCESS,
        );
    }
}

/// The attributes that the product asks for, in one call.
#[derive(Debug, PartialEq)]
struct Pointer {
    memory_type: usize,
    managed: bool,
    legacy_ipc: bool,
}

/// Also the buffer id, the device, and the range's start and size.
fn query(address: usize) -> (Pointer, [usize; 4]) {
    let attributes: [u32; 7] = [2, 8, 10, 7, 9, 11, 12];
    let mut values = [0_usize; 7];
    cu!(cuPointerGetAttributes(7, &attributes, &values.each_mut(), address));
    let [memory_type, managed, ipc, rest @ ..] = values;
    (Pointer { memory_type, managed: managed != 0, legacy_ipc: ipc != 0 }, rest)
}

pub fn pointers(device: usize, answers: &mut Answers) {
    let gpu = Gpu::open(device);
    let plain = gpu.filled(0, 5000);
    let pooled = cu!(cuMemAllocAsync(_, 5000, gpu.stream));
    let granularity = cu!(cuMemGetAllocationGranularity(_, &gpu.properties(), 0));
    answers.guess("the granularity of mapped memory", granularity, CHUNK);
    let mapped = gpu.map(&[gpu.chunk(), gpu.chunk()]);
    let (managed, pinned) = (cu!(cuMemAllocManaged(_, 5000, 1)), cu!(cuMemHostAlloc(_, 5000, 3)));
    let on_heap = vec![0_u8; 5000];
    let pageable = on_heap.as_ptr() as usize;
    gpu.synchronize();

    let kinds = [
        ("cuMemAlloc", plain, 2),
        ("pool", pooled, 2),
        ("mapped", mapped, 2),
        ("managed", managed, 2),
        ("pinned", pinned, 1),
        ("pageable", pageable, 0),
    ];
    for (kind, address, memory_type) in kinds {
        let expected =
            Pointer { memory_type, managed: address == managed, legacy_ipc: address == plain };
        answers.must(&format!("{kind} memory"), query(address + 100).0, expected);
        let exports = code!(cuIpcGetMemHandle(&mut IpcHandle([0; 8]), address)) == SUCCESS;
        answers.must(&format!("{kind} memory has an IPC handle"), exports, address == plain);
    }
    let singular = code!(cuPointerGetAttribute(&mut 0_usize, 2, pageable));
    answers.must("cuPointerGetAttribute on pageable memory", singular, INVALID_VALUE);

    let [id, ordinal, start, size] = query(plain + 100).1;
    answers.must("the device", ordinal, device);
    answers.must("the range starts at the allocation", start == plain, true);
    answers.guess("the range's size, of 5000 bytes", size, 5000);
    let [_, _, start, size] = query(mapped + CHUNK).1;
    answers.guess(
        "a mapping's range is its reservation",
        (start, size) == (mapped, 3 * CHUNK),
        true,
    );
    answers.guess(
        "chunks share a buffer id",
        query(mapped).1[0] == query(mapped + CHUNK).1[0],
        false,
    );
    gpu.fill(mapped, 9, 2 * CHUNK);
    gpu.launch(c"probe_copy", [1, 32], &[plain, mapped + CHUNK - 2048, 4096]);
    answers.must("a kernel reads across chunks", gpu.holds(plain, 9, 4096), true);
    answers.must("a copy reads across chunks", gpu.holds(mapped + CHUNK - 8, 9, 16), true);
    let overrun = code!(cuMemcpyAsync(plain, mapped, 5001, gpu.stream));
    answers.guess("a copy one byte too long", overrun, INVALID_VALUE);

    cu!(cuMemFree_v2(plain));
    let again = gpu.filled(0, 5000);
    answers.guess("a freed address comes back", again == plain, true);
    answers.must("its buffer id comes back", query(again).1[0] == id, false);
}

pub fn registration(device: usize, answers: &mut Answers) {
    let (gpu, segment) = (Gpu::open(device), Segment::create());
    answers.must("HOST_REGISTER_SUPPORTED", gpu.attribute(99), 1);
    let (host, alias) = (segment.host(), segment.register());
    answers.guess("the device pointer is the host's", alias == host, false);
    answers.must("its memory type", query(host).0.memory_type, 1);
    let twice = code!(cuMemHostRegister_v2(host, Segment::BYTES, 3));
    answers.must("registering twice", twice, ALREADY_REGISTERED);
    gpu.launch(c"probe_increment", [1, 1], &[alias + 8]);
    answers.must("a kernel writes it", gpu.read::<u32>(host + 8, 1), vec![1]);
    cu!(cuMemHostUnregister(host));
    answers.guess("unregistering twice", code!(cuMemHostUnregister(host)), NOT_REGISTERED);
}
