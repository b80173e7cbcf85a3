//! Memory from every allocator, and the cache of mappings.

use ucc::cuda::Gpu;
use ucc::*;
use ucc_fake_cuda::{FakeCuda, Mode, count, is_active};
use ucc_tests::{Case, Ranks};

use crate::rig::Allocator::{self, *};
use crate::rig::{POSTS, Post, Rig, alltoall};
use crate::{FLOWS, GpuRanks, ranks};

/// Gives each rank and side each allocator in turn, beside each other one.
fn mix_allocators(context: &Context) -> Result<()> {
    const ALL: [Allocator; 6] = [Device, Managed, Pinned, Pool, Virtual, Pageable];
    let rig = Rig::new(context)?;
    let collectives = [Collective::Alltoallv, Collective::Allreduce, Collective::Allgather];
    for (post, kinds) in [(Post::HostDriven, &ALL[..]), (Post::OnStream, &ALL[..5])] {
        for turn in 0..kinds.len() * kinds.len() {
            let pick = |offset: usize| {
                kinds[(offset + turn / kinds.len() * rig.team.rank()) % kinds.len()]
            };
            let allocators = [pick(turn), pick(turn + turn / 2)];
            let case = Case {
                in_place: turn % 4 == 3,
                ..Case::new(collectives[turn % 3], [9, 5000, 30_000, 1][turn / 3 % 4])
            };
            rig.run(&mut rig.load_in(&case, allocators)?, post)?;
        }
    }
    Ok(())
}

#[test]
fn allocators_mix_across_ranks_and_sides() {
    for flow in FLOWS {
        let job = ranks(3).flow(flow).env("UCC_TL_CUDA_HOST_STAGING_CHUNK", "16K");
        job.env("UCC_TL_CUDA_DEVICE_STAGING_CHUNK", "24K").run(mix_allocators);
    }
    ranks(3).flow("n").run_threads(mix_allocators);
    Ranks::new(3).on(&FakeCuda::new().devices(2)).flow("n").run_threads(mix_allocators);
}

#[test]
fn what_cannot_be_shared_is_staged_and_the_trace_says_so() {
    let outputs = ranks(2).env("UCC_COLL_TRACE", "y").run(|context| {
        let rig = Rig::new(context)?;
        for (allocator, post) in [(Virtual, Post::HostDriven), (Pool, Post::OnStream)] {
            let allocator = if rig.team.rank() == 0 { allocator } else { Device };
            let route = rig.run(&mut rig.load_in(&alltoall(1 << 20), [allocator; 2])?, post)?;
            assert_eq!(
                (route.staging.on_device, route.staging.through_host),
                (allocator != Device, false)
            );
        }
        Ok(())
    });
    outputs.inspect(|logs| {
        assert_eq!(logs[0].matches("staged through device memory").count(), 2, "{}", logs[0]);
        assert!(logs[1].contains("over cuda, copy-engine flow") && !logs[1].contains("staged"));
    });
}

#[test]
fn stand_in_without_room_for_a_shareable_copy_the_data_goes_through_the_host() {
    ranks(2).run(|context| {
        let rig = Rig::new(context)?;
        for post in POSTS {
            let mut call = rig.load_in(&alltoall(100_000), [Pool; 2])?;
            ucc_fake_cuda::fail("cuMemAlloc", 1, 2);
            assert!(rig.run(&mut call, post)?.staging.through_host);
        }
        Ok(())
    });
}

#[test]
fn freeing_and_reallocating_gives_fresh_data_in_bounded_memory() {
    for machine in [FakeCuda::new(), FakeCuda::new().mode(Mode::Draining)] {
        let job =
            Ranks::new(2).on(&machine.memory_mib(64)).env("UCC_TL_CUDA_IPC_CACHE_SIZE", "128K");
        job.run(|context| {
            let rig = Rig::new(context)?;
            let mut kept = Vec::new();
            for round in 0..60 {
                let case = Case { seed: round as u64, ..alltoall([2000, 8000, 4000][round % 3]) };
                let mut call = rig.load(&case)?;
                let route = rig.run(&mut call, POSTS[round / 3 % 2])?;
                assert_eq!(route.staging, ucc::Staging::default(), "round {round}");
                // So that new allocations do not always take the old ones' addresses.
                kept.extend((round % 9 == 0).then_some(call.buffers));
            }
            assert!(!is_active() || count("live imports") <= 8, "{}", count("live imports"));
            Ok(())
        });
    }
}

/// Pool memory is staged, so peers map only the library's own blocks.
#[test]
fn stand_in_staging_memory_is_freed_only_after_peers_have_closed_it() {
    for post in POSTS {
        let job = Ranks::new(2).on(&FakeCuda::new().mode(Mode::StrictIpc));
        job.env("UCC_TL_CUDA_DEVICE_STAGING_CHUNK", "64M").run(|context| {
            let rig = Rig::new(context)?;
            rig.run(&mut rig.load_in(&alltoall(1000), [Pool; 2])?, post)?;
            let mut large = rig.load_in(&alltoall(1 << 20), [Pool; 2])?;
            let frees = count("cuMemFree");
            // A failed allocation makes the pool recall the small block.
            ucc_fake_cuda::fail("cuMemAlloc", 1, 2);
            rig.run(&mut large, post)?;
            // The peer closes it, and the library's thread then frees it.
            while count("cuMemFree") == frees {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            rig.team.barrier()?;
            rig.run(&mut large, Post::HostDriven)?;
            assert_eq!((count("cuMemFree"), count("live imports")), (frees + 1, 1));
            Ok(())
        });
    }
}

/// The peer's graph goes on with its mapping, so the memory stays until it has closed that.
#[test]
fn stand_in_a_closed_context_keeps_the_memory_that_a_peer_still_maps() {
    Ranks::new(2).on(&FakeCuda::new().mode(Mode::StrictIpc)).run_bare(|rank| {
        let (outer, inner) = (Context::from_env()?, Context::from_env()?);
        let gpu = Gpu::open(0)?;
        let stage = |context: &Context| {
            let rig = Rig::new(context)?;
            rig.run(&mut rig.load_in(&alltoall(1000), [Pool; 2])?, Post::HostDriven).map(drop)
        };
        let rig = Rig::new(&inner)?;
        let mut call = rig.load_in(&alltoall(1000), [Pool; 2])?;
        let graph = rig.stream.capture(|| rig.post(&mut call, Post::OnStream))?;
        drop((call, rig));
        let mut inner = Some((graph, inner));
        for turn in 0..2 {
            drop(inner.take_if(|_| turn == rank));
            assert!(turn == 1 || count("device bytes") >= 2 << 20);
            outer.world().barrier()?;
        }
        stage(&outer)?;
        outer.world().barrier()?;
        drop(outer);
        // The test's own buffers are freed in stream order.
        gpu.synchronize()?;
        assert_eq!(count("device bytes"), 0);
        Ok(())
    });
}

#[test]
fn a_request_on_a_stream_notices_that_its_buffer_was_freed() {
    ranks(2).run(|context| {
        let rig = Rig::new(context)?;
        let mut call = rig.load(&alltoall(100))?;
        rig.run(&mut call, Post::OnStream)?;
        call.buffers[0] = rig.allocate(Device, call.buffers[0].bytes)?;
        let error = rig.post(&mut call, Post::OnStream).unwrap_err();
        assert!(error.to_string().contains("has been freed"), "{error}");
        rig.stream.synchronize()
    });
}

#[test]
fn wrong_pointers_get_errors_that_name_them() {
    ranks(1).run(|context| {
        let rig = Rig::new(context)?;
        let error = rig
            .run(&mut rig.load_in(&alltoall(8), [Pageable, Device])?, Post::OnStream)
            .unwrap_err();
        assert!(error.to_string().contains("needs device or pinned memory"), "{error}");

        let (host, small, large) = (
            rig.allocate(Pageable, 64)?,
            rig.allocate(Device, 64)?,
            rig.allocate(Device, 4 << 20)?,
        );
        let copy = |from, bytes| {
            let ends = [(raw::Direction::Send, from), (raw::Direction::Recv, large.start)];
            let transfers = ends.map(|(direction, data)| {
                raw::Transfer::new(direction, 0, 0, data, bytes, Memory::Device)
            });
            // SAFETY: the library refuses both calls before it touches a buffer.
            unsafe { rig.team.raw().run_transfers(&transfers, None) }.unwrap_err().to_string()
        };
        assert!(copy(host.start, 64).contains("no GPU knows it"));
        rig.check(&alltoall(8), Post::HostDriven)?;
        assert!(copy(small.start, 4 << 20).contains("overrun their allocation"));
        rig.gpu.synchronize()
    });
}

#[test]
fn stand_in_a_host_program_never_loads_the_driver_or_makes_a_context() {
    ranks(2).run(|context| {
        let check = || {
            let mut prepared = alltoall(100).prepare(context.world());
            let (src, dst) = (prepared.src.bytes.as_mut_ptr(), prepared.dst.bytes.as_mut_ptr());
            // SAFETY: the buffers outlive the call.
            unsafe { context.world().raw().run(&prepared.call(src, dst, Memory::Unknown)) }
                .map(|()| prepared.verify())
        };
        check()?;
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
        assert_eq!(count("calls"), 0);
        check()?;
        assert_eq!((count("cuInit"), count("contexts")), (0, 0));
        // A GPU that is first used now is found all the same.
        Rig::new(context)?.check(&alltoall(100), Post::HostDriven).map(drop)
    });
}
