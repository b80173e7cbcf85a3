//! Driver calls that wait for a stream, which itself waits for the library.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use ucc::internals::Module;
use ucc::*;
use ucc_fake_cuda::{FakeCuda, Mode, count, thread_count};
use ucc_tests::{Case, Ranks, die};

use crate::GpuRanks;
use crate::rig::{Allocator, Gate, Loaded, POSTS, Post, Rig, alltoall};

/// Loading a module and freeing wait for the stream, so its end must need no further driver call.
#[test]
fn a_call_ends_while_its_caller_is_blocked_in_the_driver() {
    for (transports, connections) in [("all", 1), ("shm", 1), ("shm", 8)] {
        let machine = FakeCuda::new().mode(Mode::DriverLock);
        let machine = if connections == 1 { machine.mode(Mode::OneQueue) } else { machine };
        let job = Ranks::new(2).on(&machine).env("UCC_TLS", transports);
        job.env("CUDA_MODULE_LOADING", "LAZY")
            .env("CUDA_DEVICE_MAX_CONNECTIONS", connections)
            .run_bare(|rank| {
                let context = Context::builder().progress_thread(connections == 8).build()?;
                let rig = Rig::new(&context)?;
                let mut call = rig.load(&alltoall(1 << 19))?;
                for _ in 0..2 {
                    let unrelated = rig.allocate(Allocator::Device, 1 << 20)?;
                    std::thread::sleep(Duration::from_millis(200) * rank as u32);
                    rig.post(&mut call, Post::OnStream)?;
                    Module::from_ptx(
                        &rig.gpu,
                        include_str!("../../cuda-contract/kernels/probes.ptx"),
                    )?
                    .kernel("probe_increment")?;
                    drop(unrelated);
                    rig.verify(&mut call, Post::OnStream)?;
                }
                Ok(())
            });
    }
}

/// Makes two calls, and has rank 0 post the first on its stream well before the others do.
fn hold_a_stream(rig: &Rig) -> Result<[Loaded; 2]> {
    let mut held = rig.load(&alltoall(1000))?;
    // It needs memory that the pools do not have yet.
    let cold = rig.load(&Case { in_place: true, ..alltoall(1 << 20) })?;
    rig.run(&mut held, Post::OnStream)?;
    rig.team.barrier()?;
    if rig.team.rank() == 0 {
        rig.post(&mut held, Post::OnStream)?;
    } else {
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok([held, cold])
}

#[test]
fn a_host_driven_post_that_blocks_in_the_driver_leaves_the_streams_served() {
    // Either the post's own allocation waits, or its copies wait for another thread's free.
    for (mode, frees) in [(Mode::Draining, false), (Mode::DriverLock, true)] {
        Ranks::new(2).on(&FakeCuda::new().mode(mode)).env("UCC_TLS", "shm").run(|context| {
            let (rig, other) = (Rig::new(context)?, Rig::new(context)?);
            let mut warm = rig.load(&alltoall(1000))?;
            rig.run(&mut warm, Post::HostDriven)?;
            let unrelated = cuda::DeviceBuffer::<u8>::zeroed(&rig.gpu, 1)?;
            let [mut held, mut cold] = hold_a_stream(&rig)?;
            if rig.team.rank() == 1 {
                rig.post(&mut held, Post::OnStream)?;
            }
            if frees {
                let freeing = std::thread::spawn(move || drop(unrelated));
                std::thread::sleep(Duration::from_millis(50));
                warm.request.post()?;
                other.verify(&mut warm, Post::HostDriven)?;
                freeing.join().unwrap();
            } else {
                other.run(&mut cold, Post::HostDriven)?;
            }
            rig.verify(&mut held, Post::OnStream).map(drop)
        });
    }
}

#[test]
fn a_peer_that_dies_releases_a_host_driven_post_that_is_blocked_in_the_driver() {
    Ranks::new(2).on(&FakeCuda::new().mode(Mode::Draining)).expect_death(1).run(|context| {
        let rig = Rig::new(context)?;
        let [held, mut cold] = hold_a_stream(&rig)?;
        if rig.team.rank() == 1 {
            die();
        }
        let outcome = cold.request.post().and_then(|()| cold.request.wait());
        for error in [outcome.unwrap_err(), held.request.wait().unwrap_err()] {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(1)), "{error}");
        }
        rig.stream.synchronize()
    });
}

/// The reader has checked the sender's lease, and then blocks in the driver with its copy.
#[test]
fn stand_in_a_failed_send_outlasts_a_reader_in_its_process_that_has_yet_to_enqueue() {
    static IS_RELEASED: AtomicU32 = AtomicU32::new(0);
    let wait_for_call = |name, before| {
        while count(name) == before {
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    let machine = FakeCuda::new().devices(2).mode(Mode::DriverLock);
    Ranks::new(2).on(&machine).run_threads(|context| {
        let team = context.world().duplicate()?;
        let (rig, rank) = (Rig { team: &team, ..Rig::new(context)? }, team.rank());
        let (block, gate) = (rig.allocate(Allocator::Device, 64)?, Gate::new(&rig)?);
        let direction = [raw::Direction::Send, raw::Direction::Recv][rank];
        let transfer = raw::Transfer::new(direction, 1 - rank, 0, block.start, 64, Memory::Device);
        // SAFETY: the block outlives the waits.
        let mut request = unsafe { team.raw().init_transfers(&[transfer], None) }?;
        request.post().and_then(|()| request.wait())?;
        let unrelated = cuda::DeviceBuffer::<u8>::zeroed(&rig.gpu, 1)?;
        context.world().barrier()?;
        let (copies, frees) = (count("cuMemcpyBatchAsync"), count("cuMemFree"));
        context.world().barrier()?;
        if rank == 0 {
            request.post()?;
            wait_for_call("cuMemcpyBatchAsync", copies);
            team.abort("enough");
            assert_eq!(request.wait().unwrap_err().kind(), ErrorKind::Aborted);
            assert_eq!(IS_RELEASED.load(SeqCst), 1, "the buffer could be freed under its reader");
            // Freeing on this GPU would not wait for the copy on the other.
            return context.world().barrier();
        }
        gate.hold(&rig.stream);
        std::thread::scope(|scope| {
            scope.spawn(move || drop(unrelated));
            scope.spawn(|| {
                wait_for_call("cuMemcpyBatchAsync", copies);
                std::thread::sleep(Duration::from_millis(500));
                IS_RELEASED.store(1, SeqCst);
                gate.open();
            });
            wait_for_call("cuMemFree", frees);
            std::thread::sleep(Duration::from_millis(200));
            let outcome = request.post().and_then(|()| request.wait());
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Aborted);
            context.world().barrier()
        })
    });
}

/// The reader's copy is enqueued, and its GPU is held. Its thread does not poll meanwhile.
#[test]
fn stand_in_a_failed_send_outlasts_a_read_that_another_gpu_of_its_process_has_enqueued() {
    static IS_RELEASED: AtomicU32 = AtomicU32::new(0);
    static MEETING: Barrier = Barrier::new(2);
    for post in POSTS {
        let machine = FakeCuda::new().devices(2).mode(Mode::OneQueue);
        Ranks::new(2).on(&machine).run_threads(|context| {
            let team = context.world().duplicate()?;
            let (rig, rank) = (Rig { team: &team, ..Rig::new(context)? }, team.rank());
            rig.check(&alltoall(1), post)?;
            let (block, gate) = (rig.allocate(Allocator::Device, 64)?, Gate::new(&rig)?);
            let direction = [raw::Direction::Send, raw::Direction::Recv][rank];
            let transfer =
                raw::Transfer::new(direction, 1 - rank, 0, block.start, 64, Memory::Device);
            // SAFETY: the block outlives the waits.
            let mut request = unsafe { team.raw().init_transfers(&[transfer], None) }?;
            if rank == 1 {
                gate.hold(&rig.stream);
            }
            let copies = thread_count("cuMemcpyBatchAsync");
            match post {
                Post::HostDriven => request.post()?,
                // SAFETY: the stream and the block outlive the waits.
                Post::OnStream => unsafe { request.post_on(rig.stream.raw()) }?,
            }
            while rank == 1 && thread_count("cuMemcpyBatchAsync") == copies {
                request.test()?;
            }
            MEETING.wait();
            if rank == 0 {
                team.abort("enough");
                assert_eq!(request.wait().unwrap_err().kind(), ErrorKind::Aborted);
                assert_eq!(
                    IS_RELEASED.load(SeqCst),
                    1,
                    "the buffer could be freed under its reader"
                );
                drop(block);
            } else {
                std::thread::sleep(Duration::from_millis(300));
                IS_RELEASED.store(1, SeqCst);
                gate.open();
            }
            MEETING.wait();
            assert_eq!(request.wait().unwrap_err().kind(), ErrorKind::Aborted);
            rig.gpu.synchronize()
        });
    }
}
