//! Device memory between nodes, on the stand-in driver.

use std::cell::Cell;

use cudarc::driver::sys;
use ucc::cuda::{DeviceBuffer, Gpu, Stream};
use ucc::*;
use ucc_fake_cuda::FakeCuda;
use ucc_tests::{Case, Ranks, remote_get_transport};

use crate::{carried_by, on_nodes};

fn on_stand_in(job: Ranks) -> Ranks {
    let variables = FakeCuda::new().devices(2).log().env();
    variables.iter().fold(job, |job, (name, value)| job.env(name, value.display()))
}

fn select_gpu() -> Result<Gpu> {
    let gpu = Gpu::open(0)?;
    gpu.select().map(|()| gpu)
}

/// Checks a case on device memory, with a host-driven post unless there is a stream.
fn check(case: &Case, team: &Team, gpu: &Gpu, stream: Option<&Stream>) -> Result<ucc::Route> {
    let mut prepared = case.prepare(team);
    let src = DeviceBuffer::from_slice(gpu, &prepared.src.bytes)?;
    let dst = DeviceBuffer::from_slice(gpu, &prepared.dst.bytes)?;
    let call = prepared.call(src.as_ptr() as *mut u8, dst.as_ptr() as *mut u8, Memory::Unknown);
    // SAFETY: the buffers and the stream outlive the request.
    let request = unsafe {
        let mut request = team.raw().init(&call)?;
        match stream {
            Some(stream) => request.post_on(stream.raw()).and_then(|()| stream.synchronize())?,
            None => request.post()?,
        }
        request
    };
    request.wait()?;
    (prepared.src.bytes, prepared.dst.bytes) = (src.to_vec()?, dst.to_vec()?);
    prepared.verify();
    Ok(request.route())
}

#[test]
#[ignore = "needs UCX"]
fn device_memory_is_staged_for_host_driven_and_stream_ordered_posts() {
    on_stand_in(on_nodes(&[0, 0, 1])).env("UCC_TL_CUDA_HOST_STAGING_CHUNK", "128K").run(
        |context| {
            let gpu = select_gpu()?;
            let (world, stream) = (context.world(), Stream::new(&gpu)?);
            let large =
                [Collective::Alltoall, Collective::Allreduce].map(|it| Case::new(it, 100_000));
            for case in Case::all(&[300]).chain(large) {
                for stream in [None, Some(&stream)] {
                    let route = check(&case, world, &gpu, stream)?;
                    assert!(case.collective != Collective::Alltoall || route.staging.through_host);
                }
            }
            assert!(carried_by(context, "ucp").unwrap().bytes_received > 0);
            Ok(())
        },
    );
}

thread_local! {
    /// How often [`copy_by_driver`] has run on this thread.
    static COPIES: Cell<usize> = const { Cell::new(0) };
}

/// Calls the driver directly, as UCX does.
///
/// # Safety
/// Both ends are valid for `bytes`, and a GPU is selected.
unsafe fn copy_by_driver(to: *mut u8, from: *const u8, bytes: usize) {
    COPIES.set(COPIES.get() + 1);
    let stream = std::ptr::null_mut();
    // SAFETY: the caller's contract.
    let statuses = unsafe {
        [
            sys::cuMemcpyAsync(to as u64, from as u64, bytes, stream),
            sys::cuStreamSynchronize(stream),
        ]
    };
    assert_eq!(statuses, [sys::CUresult::CUDA_SUCCESS; 2]);
}

/// No UCX can use the stand-in driver, so a transport of the tests' plays the CUDA-aware one.
#[test]
fn a_transport_that_reaches_devices_needs_no_staging_unless_it_fails() {
    let job = on_stand_in(Ranks::new(1)).env("UCC_TL_CUDA_HOST_STAGING_CHUNK", "8K");
    job.env("UCC_TLS", "remote_get").run_bare(|_| {
        for fails_every in [0, 1, 5] {
            let builder =
                Context::builder().transport(remote_get_transport(copy_by_driver, fails_every));
            builder.run_threads(3, |context| {
                let (gpu, world) = (select_gpu()?, context.world());
                for case in Case::all(&[7001]) {
                    let staged = check(&case, world, &gpu, None)?.staging.through_host;
                    if case.collective == Collective::Alltoall && fails_every <= 1 {
                        assert_eq!(staged, fails_every != 0, "{case:?}");
                    }
                    // A rank with host memory keeps the pieces that came before a failure.
                    match world.rank() {
                        0 => case.check(world)?,
                        _ => check(&case, world, &gpu, None)?,
                    };
                }
                Ok(())
            })?;
        }
        Ok(())
    });
}

/// The transport's call of the driver could block behind a stream that waits for the proxy.
#[test]
fn a_transport_leaves_device_memory_alone_while_a_stream_may_wait() {
    on_stand_in(Ranks::new(1)).env("UCC_TLS", "remote_get").run_bare(|_| {
        let builder = Context::builder().transport(remote_get_transport(copy_by_driver, 0));
        builder.run_threads(2, |context| {
            // Threads that share a GPU cannot capture a call.
            let (gpu, world) = (Gpu::open(context.world().rank())?, context.world());
            gpu.select()?;
            let (side, stream) = (world.duplicate()?, Stream::new(&gpu)?);
            let case = Case::new(Collective::Alltoall, 200_000);
            let mut prepared = case.prepare(world);
            let src = DeviceBuffer::from_slice(&gpu, &prepared.src.bytes)?;
            let dst = DeviceBuffer::from_slice(&gpu, &prepared.dst.bytes)?;
            let call = prepared.call(src.as_ptr() as _, dst.as_ptr() as _, Memory::Unknown);
            let (handle, mut graph) = (stream.raw().0 as _, std::ptr::null_mut());
            // SAFETY: the buffers and the stream outlive the requests, and the graph never runs.
            let (earlier, copies) = unsafe {
                let mut earlier = world.raw().init(&call)?;
                earlier.post()?;
                // Each rank has a part of its message when the stream post comes.
                while COPIES.get() == 0 {
                    context.progress();
                }
                let copies = COPIES.get();
                let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
                sys::cuStreamBeginCapture_v2(handle, mode).result().unwrap();
                side.raw().init(&call)?.post_on(stream.raw())?;
                sys::cuStreamEndCapture(handle, &mut graph).result().unwrap();
                (earlier, copies)
            };
            earlier.wait()?;
            (prepared.src.bytes, prepared.dst.bytes) = (src.to_vec()?, dst.to_vec()?);
            prepared.verify();
            assert!(check(&case, world, &gpu, None)?.staging.through_host);
            assert_eq!(COPIES.get(), copies);

            // SAFETY: this is its last use.
            unsafe { sys::cuGraphDestroy(graph) }.result().unwrap();
            // The pause ends once both ranks have seen their graphs go.
            let mut is_staged = [1];
            while is_staged == [1] {
                is_staged = [u8::from(check(&case, world, &gpu, None)?.staging.through_host)];
                world.run(Allreduce::in_place(&mut is_staged, Op::Max))?;
            }
            Ok(())
        })?;
        Ok(())
    });
}
