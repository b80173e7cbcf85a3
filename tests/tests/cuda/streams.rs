//! Stream-ordered post, against drivers that serialise as CUDA may.

use ucc::cuda::DeviceBuffer;
use ucc::raw::RawStream;
use ucc::*;
use ucc_fake_cuda::{FakeCuda, Mode};
use ucc_tests::{Case, Ranks};

use crate::rig::{Allocator, Post, Rig, alltoall};
use crate::{FLOWS, GpuRanks, ranks};

#[test]
fn calls_follow_each_other_with_no_wait_on_the_host() {
    let back_to_back = |context: &Context| {
        let rig = Rig::new(context)?;
        let bytes =
            [1, 2, 0, 1024].map(|count| Case { datatype: Datatype::Uint8, ..alltoall(count) });
        let cases = bytes
            .into_iter()
            .chain((0..4).map(|seed| Case { seed, ..Case::new(Collective::ReduceScatterv, 64) }));
        let mut calls: Vec<_> = cases.map(|case| rig.load(&case)).collect::<Result<_>>()?;
        for _ in 0..5 {
            calls.iter_mut().try_for_each(|call| rig.post(call, Post::OnStream))?;
        }
        calls.iter_mut().try_for_each(|call| rig.verify(call, Post::OnStream).map(drop))
    };
    for flow in FLOWS {
        let machine = FakeCuda::new().mode(Mode::OneQueue);
        Ranks::new(6).on(&machine).flow(flow).run(back_to_back);
        Ranks::new(4).on(&machine).flow(flow).run_threads(back_to_back);
    }
    ranks(3).env("UCC_TLS", "shm").run(back_to_back);
}

/// Rank 1 posts only after it has heard that rank 0's posts have returned.
#[test]
fn a_persistent_request_starts_again_without_its_peers() {
    for transports in ["all", "shm"] {
        ranks(2).env("UCC_TLS", transports).run(|context| {
            let rig = Rig::new(context)?;
            let mut call = rig.load(&alltoall(1000))?;
            rig.run(&mut call, Post::OnStream)?;
            for turn in 0..2 {
                if turn == rig.team.rank() {
                    (0..3).try_for_each(|_| rig.post(&mut call, Post::OnStream))?;
                    assert!(turn == 1 || !(call.request.test()? || rig.stream.is_idle()?));
                }
                rig.team.barrier()?;
            }
            rig.verify(&mut call, Post::OnStream).map(drop)
        });
    }
}

#[test]
fn a_halo_exchange_is_one_group_on_one_stream() {
    let exchange = |context: &Context| {
        let Rig { team, gpu, stream } = Rig::new(context)?;
        let neighbours = [1, team.size() - 1, 0].map(|step| (team.rank() + step) % team.size());
        let edge = |from: usize, to: usize| vec![(10 * from + to) as u32; 40_000];
        let sends = neighbours.iter().map(|&to| {
            Ok(SendTo::new(DeviceBuffer::from_slice(&gpu, &edge(team.rank(), to))?, to, 0))
        });
        let recvs = neighbours
            .iter()
            .map(|&from| Ok(RecvFrom::new(DeviceBuffer::<u32>::zeroed(&gpu, 40_000)?, from, 0)));
        let group: (Vec<_>, Vec<_>) =
            (sends.collect::<Result<_>>()?, recvs.collect::<Result<_>>()?);
        let mut halo = team.persistent(group)?;
        (0..3).try_for_each(|_| halo.start_on(&stream))?;
        stream.synchronize()?;
        for (recv, from) in halo.wait()?.1.iter().zip(neighbours) {
            assert!(recv.buffer.to_vec()? == edge(from, team.rank()));
        }
        Ok(())
    };
    ranks(3).run(exchange);
    ranks(2).env("UCC_TLS", "shm").env("UCC_TL_CUDA_HOST_STAGING_CHUNK", "32K").run(exchange);
    Ranks::new(3).on(&FakeCuda::new().mode(Mode::OneQueue)).run_threads(exchange);
}

#[test]
fn messages_with_one_tag_keep_their_order_whatever_their_memory() {
    use Allocator::*;
    ranks(2).run(|context| {
        let rig = Rig::new(context)?;
        let rank = rig.team.rank();
        let kinds = [
            [Pool, Pageable, Device, Pageable, Managed],
            [Device, Device, Pageable, Pageable, Pool],
        ][rank];
        let mut messages = Vec::new();
        for (index, allocator) in kinds.into_iter().enumerate() {
            let block = rig.upload(allocator, &[if rank == 0 { index as u8 } else { 99 }; 3000])?;
            messages.push(block);
        }
        let direction = [raw::Direction::Send, raw::Direction::Recv][rank];
        let post = |block: &crate::rig::Block| {
            let transfer =
                raw::Transfer::new(direction, 1 - rank, 7, block.start, 3000, Memory::Unknown);
            // SAFETY: the blocks outlive the waits.
            let mut request = unsafe { rig.team.raw().init_transfers(&[transfer], None) }?;
            request.post().map(|()| request)
        };
        messages
            .iter()
            .map(post)
            .collect::<Result<Vec<_>>>()?
            .iter()
            .try_for_each(raw::Request::wait)?;
        for (index, block) in messages.iter().enumerate() {
            assert!(rig.read(block)? == [index as u8; 3000], "message {index}");
        }
        Ok(())
    });
}

#[test]
fn the_default_streams_work_too() {
    ranks(2).run(|context| {
        let rig = Rig::new(context)?;
        let mut call = rig.load(&alltoall(100))?;
        // The null, the legacy and the per-thread stream.
        for handle in 0..3 {
            rig.reload(&mut call, &Case { seed: handle as u64, ..alltoall(100) })?;
            rig.write(&call.buffers[0], &call.prepared.src.bytes)?;
            rig.write(&call.buffers[1], &call.prepared.dst.bytes)?;
            // SAFETY: the default streams always live, and the buffers outlive the wait.
            unsafe { call.request.post_on(RawStream(handle)) }?;
            rig.verify(&mut call, Post::HostDriven)?;
        }
        Ok(())
    });
}

/// Its one handle names another stream on each thread, so the second run must wait for the first.
#[test]
fn a_request_moves_between_the_per_thread_streams_of_two_threads() {
    ranks(2).run(|context| {
        let rig = Rig::new(context)?;
        let mut call = rig.load(&alltoall(100))?;
        rig.run(&mut call, Post::OnStream)?;
        rig.team.barrier()?;
        std::thread::sleep(std::time::Duration::from_millis(200) * rig.team.rank() as u32);
        for _ in 0..2 {
            let (gpu, request) = (rig.gpu, &mut call.request);
            // SAFETY: the stream's work outlives its thread, and the buffers outlive the wait.
            let post = || gpu.select().and_then(|()| unsafe { request.post_on(RawStream(2)) });
            std::thread::scope(|scope| scope.spawn(post).join().unwrap())?;
        }
        rig.verify(&mut call, Post::HostDriven).map(drop)
    });
}

#[test]
fn ranks_that_post_in_different_ways_get_an_error() {
    ranks(2).run(|context| {
        let rig = Rig::new(context)?;
        let error = rig.check(&alltoall(100), crate::rig::POSTS[rig.team.rank()]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(
            ["on a stream", "without a stream"].iter().all(|way| error.to_string().contains(way)),
            "{error}"
        );
        rig.stream.synchronize()
    });
}

/// Whether the driver's own copies take SMs is for `ucc_perftest overlap` to say, on hardware.
#[test]
fn stand_in_a_copy_engine_call_launches_nothing_and_passes_a_held_stream() {
    for layers in ["basic", "basic,hier"] {
        Ranks::on_nodes(&[0, 0, 1]).on(&FakeCuda::new()).env("UCC_CLS", layers).run_bare(|rank| {
            let context = Context::builder().transport(ucc_tests::datagram_transport()).build()?;
            let (held, free) = (Rig::new(&context)?, Rig::new(&context)?);
            let mut barrier = held.load(&Case::new(Collective::Barrier, 0))?;
            held.run(&mut barrier, Post::OnStream)?;
            if rank > 0 {
                held.post(&mut barrier, Post::OnStream)?;
            }
            for post in crate::rig::POSTS {
                let route = free.check(&Case::new(Collective::Alltoallv, 10_000), post)?;
                assert_eq!(route.flow, Some(ucc::Flow::CopyEngine));
            }
            assert!(rank == 0 || !held.stream.is_idle()?);
            context.world().barrier()?;
            if rank == 0 {
                held.post(&mut barrier, Post::OnStream)?;
            }
            assert_eq!(ucc_fake_cuda::count("cuLaunchKernel"), 0);
            held.verify(&mut barrier, Post::OnStream).map(drop)
        });
    }
}

/// Ranks in one process need each other's flags, also when a user's transport joins them.
#[test]
fn a_descriptor_that_a_users_transport_has_changed_is_not_believed() {
    let claim_to_be_readable = |packet: &mut Vec<u8>| {
        // Only descriptors have such a size here.
        if (200..400).contains(&packet.len()) {
            packet[0] ^= 1;
        }
    };
    Ranks::new(1).on(&FakeCuda::new().mode(Mode::OneQueue)).env("UCC_TLS", "^shm").run_bare(|_| {
        let run = |transport| {
            let builder = Context::builder().transport(transport);
            builder.run_threads(2, |context| {
                let route = Rig::new(context)?.check(&alltoall(1000), Post::OnStream)?;
                Ok(route.staging.through_host)
            })
        };
        assert_eq!(run(ucc_tests::datagram_transport())?, [true; 2]);
        let error = run(ucc_tests::tampering_transport(claim_to_be_readable)).unwrap_err();
        assert!(error.to_string().contains("cannot map the flags"), "{error}");
        Ok(())
    });
}
