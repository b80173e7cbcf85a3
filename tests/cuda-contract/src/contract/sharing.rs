//! Memory of other processes and other devices.

use super::Answers;
use crate::driver::codes::*;
use crate::driver::ipc_open;
use crate::gpu::{self, CHUNK, Gpu, export, import};
use crate::peer::Peer;
use crate::{code, cu};

fn free_memory() -> usize {
    cu!(cuMemGetInfo_v2(_, &mut 0_usize))
}

pub fn ipc(device: usize, answers: &mut Answers) {
    let gpu = Gpu::open(device);
    let mut peer = Peer::start(&gpu);
    let own = gpu.filled(0, CHUNK);
    answers.guess("opening our own handle", ipc_open(export(own), 1).0, INVALID_CONTEXT);

    let (base, handle) = peer.allocate(1, CHUNK);
    answers.guess("opening without LAZY_ENABLE_PEER_ACCESS", ipc_open(handle, 0).0, INVALID_VALUE);
    let opened = import(handle);
    answers.must("a copy reads the peer's memory", gpu.holds(opened, 1, CHUNK), true);
    gpu.launch(c"probe_copy", [1, 32], &[own, opened, 4096]);
    answers.must("a kernel reads it", gpu.holds(own, 1, 4096), true);
    gpu.fill(opened, 2, 1);
    answers.must("the peer sees a write", peer.ask("read", &[base]), vec![2]);
    answers.must("opening twice gives one address", import(handle) == opened, true);
    cu!(cuIpcCloseMemHandle(opened));
    answers.must("it stays open after one close", gpu.holds(opened, 2, 1), true);
    // CUDA asks for the base. Drivers are known to take more, and the stand-in does not.
    answers.note("exporting an interior pointer", peer.ask("export", &[base + 4096])[0]);

    peer.ask("free", &[base]);
    let (reused, fresh) = peer.allocate(3, CHUNK);
    answers.guess("the peer's address comes back", reused == base, true);
    answers.must("its handle comes back", fresh == handle, false);
    answers.guess("the stale mapping has the old bytes", gpu.holds(opened, 2, 1), true);
    let (code, early) = ipc_open(fresh, 1);
    answers.guess("opening over the stale mapping", code, ALREADY_MAPPED);
    if code == SUCCESS {
        cu!(cuIpcCloseMemHandle(early));
    }
    cu!(cuIpcCloseMemHandle(opened));
    answers.must("opening after closing it", gpu.holds(import(fresh), 3, CHUNK), true);

    let small = [4, 5].map(|byte| peer.allocate(byte, 256).1).map(import);
    let firsts = small.map(|address| gpu.read::<u8>(address, 1)[0]);
    answers.must("two small allocations open apart", firsts, [4, 5]);

    let large = gpu.filled(0, 32 * CHUNK);
    peer.ask("open", &export(large).0);
    cu!(cuMemFree_v2(large));
    let while_open = free_memory();
    peer.ask("close", &[]);
    answers.guess(
        "an import keeps freed memory alive",
        free_memory() >= while_open + 16 * CHUNK,
        true,
    );

    let orphan = peer.allocate(6, CHUNK).1;
    drop(peer);
    answers.guess("opening a dead process's handle", ipc_open(orphan, 1).0, INVALID_VALUE);
}

pub fn peer_access(device: usize, answers: &mut Answers) {
    cu!(cuInit(0));
    let next = (device + 1) % cu!(cuDeviceGetCount(_));
    if next == device {
        return answers.note("not asked", "only one GPU is visible");
    }
    let far = Gpu::open(next);
    let remote = far.filled(6, 4096);
    let mut peer = Peer::start(&far);
    let (gpu, handle) = (Gpu::open(device), peer.allocate(7, CHUNK).1);
    let local = gpu.filled(0, 4096);
    cu!(cuMemcpyAsync(local, remote, 4096, gpu.stream));
    answers.must("a copy between GPUs needs no peer access", gpu.holds(local, 6, 4096), true);

    let are_peers = cu!(cuDeviceCanAccessPeer(_, device, next)) != 0;
    answers.note(&format!("it can access GPU {next}"), are_peers);
    let enable = || code!(cuCtxEnablePeerAccess(far.context, 0));
    if !are_peers {
        answers.must("enabling peer access works", enable() == SUCCESS, false);
        return answers.guess(
            "opening its IPC handle",
            ipc_open(handle, 1).0,
            PEER_ACCESS_UNSUPPORTED,
        );
    }
    answers.must("enabling it twice", [enable(), enable()], [SUCCESS, PEER_ACCESS_ALREADY_ENABLED]);
    for (question, from, byte) in [("by IPC", import(handle), 7), ("by address", remote, 6)] {
        gpu.launch(c"probe_copy", [1, 32], &[local, from, 4096]);
        answers.must(
            &format!("a kernel reads that GPU {question}"),
            gpu.holds(local, byte, 4096),
            true,
        );
    }
    let expected = if gpu::version() >= 13010 { NOT_SUPPORTED } else { SUCCESS };
    let written = code!(cuStreamWriteValue32_v2(gpu.stream, remote, 1, 0));
    answers.guess("a stream write to that GPU", written, expected);
    gpu.synchronize();
}
