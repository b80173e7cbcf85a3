//! What only the stand-in offers: hostile modes, injected failures, counters and leak checks.

use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{env, fs, thread};
use ucc_cuda_contract::driver::codes::*;
use ucc_cuda_contract::gpu::{CHUNK, Gpu, PTX, load_all, new_stream, wait};
use ucc_cuda_contract::process::{Segment, again, supervise};
use ucc_cuda_contract::{code, cu};
use ucc_fake_cuda::{FakeCuda, Mode, count, leaks, thread_count};

const CHILD: &str = "STAND_IN_TEST_CHILD";

/// Runs the calling test again on `driver`, where it runs `body`. Returns the exit code.
fn exit_code(driver: FakeCuda, variables: &[(&str, &str)], body: impl FnOnce()) -> Option<i32> {
    if env::var_os(CHILD).is_some() {
        assert!(ucc_fake_cuda::is_active());
        body();
        std::process::exit(0);
    }
    let mut command = again();
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    command.env(CHILD, "1").envs(driver.env()).envs(variables.iter().copied());
    let child = command.stdout(Stdio::null()).spawn().unwrap();
    supervise(vec![child], Duration::from_secs(30)).expect("the child hangs").code()
}

fn on(driver: FakeCuda, body: impl FnOnce(Gpu)) {
    assert_eq!(exit_code(driver, &[], || body(Gpu::open(0))), Some(0));
}

/// Whether `action` is held up by a stream wait, which the host releases after a while.
fn blocks(gpu: &Gpu, action: impl FnOnce() + Send) -> bool {
    let segment = Segment::create();
    gpu.signal(&[wait(segment.register(), 1)]);
    thread::scope(|scope| {
        let running = scope.spawn(|| {
            cu!(cuCtxSetCurrent(gpu.context));
            action();
        });
        thread::sleep(Duration::from_millis(100));
        let blocked = !running.is_finished();
        segment.words[0].store(1, SeqCst);
        blocked
    })
}

#[test]
fn one_queue_holds_other_streams_behind_a_wait() {
    on(FakeCuda::new().mode(Mode::OneQueue), |gpu| {
        let (buffer, other) = (gpu.filled(0, 8), new_stream());
        assert!(blocks(&gpu, || {
            cu!(cuMemsetD8Async(buffer, 1, 8, other));
            cu!(cuStreamSynchronize(other));
        }));
    });
}

#[test]
fn draining_holds_allocations_frees_and_module_loads() {
    on(FakeCuda::new().mode(Mode::Draining), |gpu| {
        let buffer = gpu.filled(0, 8);
        assert!(blocks(&gpu, || cu!(cuMemFree_v2(buffer))));
        assert!(blocks(&gpu, || _ = cu!(cuMemHostAlloc(_, 8, 3))));
        assert!(blocks(&gpu, || _ = load_all(PTX)));
        let mapped = gpu.map(&[gpu.chunk()]);
        assert!(blocks(&gpu, || cu!(cuMemSetAccess(mapped, CHUNK, &[1_u32, 0, 3], 1))));
    });
}

#[test]
fn the_driver_lock_holds_other_threads() {
    on(FakeCuda::new().mode(Mode::DriverLock), |gpu| {
        let (freed, buffer, other, segment) =
            (gpu.filled(0, 8), gpu.filled(0, 8), new_stream(), Segment::create());
        gpu.signal(&[wait(segment.register(), 1)]);
        let in_thread = |action: Box<dyn FnOnce() + Send>| {
            thread::spawn(move || {
                cu!(cuCtxSetCurrent(gpu.context));
                action();
            })
        };
        in_thread(Box::new(move || cu!(cuMemFree_v2(freed))));
        // Submissions get through only until the free has taken the lock.
        let submitter = in_thread(Box::new(move || {
            while count("live allocations") == 2 {
                cu!(cuMemsetD8Async(buffer, 1, 8, other));
                thread::sleep(Duration::from_millis(1));
            }
        }));
        let stalls = || {
            let before = count("submissions");
            thread::sleep(Duration::from_millis(100));
            count("submissions") == before
        };
        assert!((0..50).any(|_| stalls()));
        segment.words[0].store(1, SeqCst);
        submitter.join().unwrap();
    });
}

#[test]
fn work_on_freed_memory_faults() {
    on(FakeCuda::new(), |gpu| {
        let (to, from, segment) = (gpu.filled(0, 8), gpu.filled(0, 8), Segment::create());
        gpu.signal(&[wait(segment.register(), 1)]);
        cu!(cuMemcpyAsync(to, from, 8, gpu.stream));
        cu!(cuMemFree_v2(from));
        segment.words[0].store(1, SeqCst);
        assert_eq!(code!(cuStreamSynchronize(gpu.stream)), ILLEGAL_ADDRESS);
    });
}

#[test]
fn a_pointer_is_unknown_once_its_free_is_queued() {
    on(FakeCuda::new(), |gpu| {
        let (pooled, segment) = (cu!(cuMemAllocAsync(_, 8, gpu.stream)), Segment::create());
        let ask = || code!(cuPointerGetAttribute(&mut 0_usize, 2, pooled));
        gpu.signal(&[wait(segment.register(), 1)]);
        cu!(cuMemsetD8Async(pooled, 1, 8, gpu.stream));
        assert_eq!(ask(), SUCCESS);
        cu!(cuMemFreeAsync(pooled, gpu.stream));
        assert_eq!(ask(), INVALID_VALUE);
        segment.words[0].store(1, SeqCst);
        gpu.synchronize();
        assert_eq!(ask(), INVALID_VALUE);
    });
}

#[test]
fn read_only_access_is_refused() {
    on(FakeCuda::new(), |gpu| {
        let mapped = gpu.map(&[gpu.chunk()]);
        assert_eq!(code!(cuMemSetAccess(mapped, CHUNK, &[1_u32, 0, 1], 1)), NOT_SUPPORTED);
    });
}

#[test]
fn what_the_header_forbids_is_refused() {
    on(FakeCuda::new(), |gpu| {
        let (buffer, unmapped) = (gpu.filled(0, 4096), cu!(cuMemHostAlloc(_, 8, 1)));
        assert_eq!(code!(cuIpcGetMemHandle(&mut [0_usize; 8], buffer + 256)), INVALID_VALUE);
        assert_eq!(code!(cuMemHostGetDevicePointer_v2(&mut 0_usize, unmapped, 0)), INVALID_VALUE);
        assert_eq!(code!(cuCtxEnablePeerAccess(gpu.context, 0)), INVALID_CONTEXT);
        let (mapping_size, mut value) = ([18_u32], [0_usize]);
        let asked = code!(cuPointerGetAttributes(1, &mapping_size, &value.each_mut(), buffer));
        assert_eq!(asked, INVALID_VALUE);
        let other = new_stream();
        cu!(cuStreamBeginCapture_v2(gpu.stream, 0));
        assert_eq!(code!(cuStreamSynchronize(other)), CAPTURE_UNSUPPORTED);
    });
}

#[test]
fn a_kernel_needs_peer_access() {
    on(FakeCuda::new().devices(2), |far| {
        let remote = far.filled(0, 4);
        Gpu::open(1).launch(c"probe_increment", [1, 1], &[remote]);
        assert_eq!(code!(cuCtxSynchronize()), ILLEGAL_ADDRESS);
        cu!(cuCtxSetCurrent(far.context));
        assert!(far.holds(remote, 0, 4));
    });
}

#[test]
fn injected_failures_hit_the_chosen_call() {
    on(FakeCuda::new().fail("cuMemAlloc", 2, OUT_OF_MEMORY).mode(Mode::NoMemOps), |gpu| {
        let allocate = || code!(cuMemAlloc_v2(&mut 0_usize, 8));
        assert_eq!([(); 3].map(|()| allocate()), [SUCCESS, OUT_OF_MEMORY, SUCCESS]);
        ucc_fake_cuda::fail("cuMemAlloc", 1, 999);
        assert_eq!([allocate(), allocate()], [999, SUCCESS]);
        let buffer = gpu.filled(0, 8);
        assert_eq!(code!(cuStreamWriteValue32_v2(gpu.stream, buffer, 1, 0)), NOT_SUPPORTED);
        ucc_fake_cuda::fault_gpu();
        cu!(cuMemsetD8Async(buffer, 1, 8, gpu.stream));
        assert_eq!([code!(cuStreamSynchronize(gpu.stream)), allocate()], [ILLEGAL_ADDRESS; 2]);
    });
}

#[test]
fn memory_is_limited_and_not_zeroed() {
    on(FakeCuda::new().memory_mib(3), |gpu| {
        let first = cu!(cuMemAlloc_v2(_, 2 << 20));
        assert!(!gpu.holds(first, 0, 64));
        assert_eq!(code!(cuMemAlloc_v2(&mut 0_usize, 2 << 20)), OUT_OF_MEMORY);
        cu!(cuMemFree_v2(first));
        cu!(cuMemFreeAsync(cu!(cuMemAllocAsync(_, 3 << 20, gpu.stream)), gpu.stream));
        gpu.synchronize();
        assert_eq!((count("device bytes"), count("peak device bytes")), (0, 3 << 20));
    });
}

#[test]
fn calls_are_counted_by_process_and_by_thread() {
    on(FakeCuda::new(), |gpu| {
        let buffer = gpu.filled(0, 4);
        thread::scope(|scope| {
            scope.spawn(|| Gpu::open(0).launch(c"probe_increment", [1, 1], &[buffer]));
        });
        assert_eq!([count("cuLaunchKernel"), count("submissions"), count("contexts")], [1, 2, 1]);
        assert_eq!([thread_count("cuLaunchKernel"), thread_count("submissions")], [0, 1]);
        assert_eq!(leaks(), [("live allocations", 1), ("live streams", 2), ("live modules", 2)]);
        cu!(cuDevicePrimaryCtxRelease_v2(0));
        cu!(cuDevicePrimaryCtxRelease_v2(0));
        assert_eq!(leaks(), []);
    });
}

#[test]
fn a_leak_fails_the_process_and_shows_in_its_report() {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in-reports");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    let driver = FakeCuda::new().mode(Mode::LeakCheck).report_to(&folder);
    assert_eq!(exit_code(driver, &[], || _ = Gpu::open(0).filled(0, 8)), Some(70));
    let reports = ucc_fake_cuda::read_reports(&folder).unwrap();
    assert_eq!(
        (reports.len(), reports[0]["cuMemAlloc"], reports[0]["live allocations"]),
        (1, 1, 1)
    );
}

#[test]
fn visible_devices_are_renumbered_and_keep_their_uuids() {
    let visible = [("CUDA_VISIBLE_DEVICES", "3,GPU-01,9,2")];
    let code = exit_code(FakeCuda::new().devices(4), &visible, || {
        cu!(cuInit(0));
        let first_byte_of_uuid = |ordinal: usize| {
            let mut uuid = [0_u8; 16];
            cu!(cuDeviceGetUuid_v2(&mut uuid, ordinal));
            uuid[0]
        };
        assert_eq!(
            (0..cu!(cuDeviceGetCount(_))).map(first_byte_of_uuid).collect::<Vec<_>>(),
            [3, 1]
        );
    });
    assert_eq!(code, Some(0));
}

#[test]
fn a_mistyped_mode_is_refused() {
    let code = exit_code(FakeCuda::new(), &[("FAKE_CUDA_MODES", "one_queue")], || cu!(cuInit(0)));
    assert_eq!(code, Some(2));
}
