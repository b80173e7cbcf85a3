//! Driver calls that wait for a stream, which itself waits for the library.

use std::time::Duration;

use ucc::internals::Module;
use ucc::*;
use ucc_fake_cuda::{FakeCuda, Mode};
use ucc_tests::{Case, Ranks, die};

use crate::GpuRanks;
use crate::rig::{Allocator, Loaded, Post, Rig, alltoall};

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
    let plain = rig.load(&Case { in_place: true, ..alltoall(1 << 20) })?;
    rig.run(&mut held, Post::OnStream)?;
    rig.team.barrier()?;
    if rig.team.rank() == 0 {
        rig.post(&mut held, Post::OnStream)?;
    } else {
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok([held, plain])
}

#[test]
fn a_plain_post_that_blocks_in_the_driver_leaves_the_streams_served() {
    // Either the post's own allocation waits, or its copies wait for another thread's free.
    for (mode, frees) in [(Mode::Draining, false), (Mode::DriverLock, true)] {
        Ranks::new(2).on(&FakeCuda::new().mode(mode)).env("UCC_TLS", "shm").run(|context| {
            let (rig, other) = (Rig::new(context)?, Rig::new(context)?);
            let mut warm = rig.load(&alltoall(1000))?;
            rig.run(&mut warm, Post::Plain)?;
            let unrelated = cuda::DeviceBuffer::<u8>::zeroed(&rig.gpu, 1)?;
            let [mut held, mut cold] = hold_a_stream(&rig)?;
            if rig.team.rank() == 1 {
                rig.post(&mut held, Post::OnStream)?;
            }
            if frees {
                let freeing = std::thread::spawn(move || drop(unrelated));
                std::thread::sleep(Duration::from_millis(50));
                warm.request.post()?;
                other.verify(&mut warm, Post::Plain)?;
                freeing.join().unwrap();
            } else {
                other.run(&mut cold, Post::Plain)?;
            }
            rig.verify(&mut held, Post::OnStream).map(drop)
        });
    }
}

#[test]
fn a_peer_that_dies_releases_a_plain_post_that_is_blocked_in_the_driver() {
    Ranks::new(2).on(&FakeCuda::new().mode(Mode::Draining)).expect_death(1).run(|context| {
        let rig = Rig::new(context)?;
        let [held, mut plain] = hold_a_stream(&rig)?;
        if rig.team.rank() == 1 {
            die();
        }
        let outcome = plain.request.post().and_then(|()| plain.request.wait());
        for error in [outcome.unwrap_err(), held.request.wait().unwrap_err()] {
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(1)), "{error}");
        }
        rig.stream.synchronize()
    });
}
