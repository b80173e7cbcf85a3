//! Large sends that cannot be shared go in chunks, through two slots where that is safe.

use ucc::cuda::DeviceBuffer;
use ucc::*;
use ucc_fake_cuda::{FakeCuda, Mode, count, is_active};
use ucc_tests::{Case, Ranks, algorithms, die, forcing};

use crate::rig::Allocator::*;
use crate::rig::{Loaded, POSTS, Post, Rig, alltoall};
use crate::{FLOWS, GpuRanks, ranks};

const CHUNK: &str = "UCC_TL_CUDA_DEVICE_STAGING_CHUNK";

/// Blocks of up to five chunks of 4K, or ten in vector collectives.
fn case(collective: Collective) -> Case {
    Case { datatype: Datatype::Int64, root: 1, ..Case::new(collective, 2201) }
}

fn replay(rig: &Rig, call: &mut Loaded) -> Result<()> {
    let graph = rig.stream.capture(|| rig.post(call, Post::OnStream))?;
    // SAFETY: the buffers and the context outlive the wait in `verify`.
    (0..2).try_for_each(|_| unsafe { graph.launch(&rig.stream) })?;
    rig.verify(call, Post::OnStream).map(drop)
}

/// Rank 2's memory is read in place.
fn every_collective(context: &Context, captures: bool) -> Result<()> {
    let rig = Rig::new(context)?;
    let allocator = [Virtual, Pool, Device, Managed][rig.team.rank()];
    // Until all its GPUs are open, a process of threads exposes any device memory in place.
    rig.check(&alltoall(1), Post::HostDriven)?;
    // A graph lets go of its mappings some time after it is destroyed. Until then a new buffer at
    // the same address cannot be mapped and goes through the host, so no address is reused here.
    let mut finished = Vec::new();
    for Case { collective, in_place, .. } in Case::all(&[1]) {
        let mut call = rig.load_in(&Case { in_place, ..case(collective) }, [allocator; 2])?;
        for post in POSTS {
            let route = rig.run(&mut call, post)?;
            assert!(!is_active() || !route.staging.through_host);
        }
        if captures {
            replay(&rig, &mut call)?;
        }
        finished.push(call);
    }
    Ok(())
}

#[test]
fn every_collective_is_right_in_tiny_chunks() {
    for flow in FLOWS {
        ranks(3).flow(flow).env(CHUNK, "4K").run(|context| every_collective(context, flow == "y"));
    }
}

#[test]
fn stand_in_threads_on_gpus_with_one_queue_take_chunks() {
    let machine = FakeCuda::new().devices(2).mode(Mode::OneQueue);
    Ranks::new(4).on(&machine).env(CHUNK, "4K").run_threads(|it| every_collective(it, false));
}

/// Trees and chains are not in step, so they would deadlock if their streams waited for slots.
#[test]
fn stand_in_every_algorithm_is_right_in_tiny_chunks() {
    for index in 0.. {
        let nth = |&collective: &Collective| {
            algorithms("basic").iter().filter(|it| it.collective == collective).nth(index)
        };
        let rules = Vec::from_iter(Collective::ALL.iter().filter_map(nth).map(forcing));
        if rules.is_empty() {
            break;
        }
        let job = ranks(4).env(CHUNK, "4K").env("UCC_TUNE", rules.join("#"));
        job.run(|context| every_collective(context, false));
    }
}

/// Rank 0 sends the same bytes to both others, but rank 2 receives only when rank 1 has all of them.
#[test]
fn a_late_receiver_does_not_hold_up_another() {
    ranks(3).env(CHUNK, "4K").run(|context| {
        let rig = Rig::new(context)?;
        let rank = rig.team.rank();
        let sent: Vec<u8> = (0..30_000).map(|index| (index % 251) as u8).collect();
        let (send, recv) = (raw::Direction::Send, raw::Direction::Recv);
        let groups = match rank {
            0 => vec![vec![(send, 2), (send, 1)]],
            1 => vec![vec![(recv, 0)], vec![(send, 2)]],
            _ => vec![vec![(recv, 1)], vec![(recv, 0)]],
        };
        for group in groups {
            let before = if group[0].0 == send { sent.clone() } else { vec![0; sent.len()] };
            let block = rig.upload(Pool, &before)?;
            let transfer = |(direction, peer)| {
                let (data, bytes, memory) = (block.start, block.bytes, Memory::Device);
                raw::Transfer::new(direction, peer, 0, data, bytes, memory)
            };
            let transfers: Vec<_> = group.into_iter().map(transfer).collect();
            // SAFETY: the block outlives the call.
            unsafe { rig.team.raw().run_transfers(&transfers, None) }?;
            assert!(rig.read(&block)? == sent);
        }
        Ok(())
    });
}

#[test]
fn sends_on_a_stream_go_in_chunks_alone_and_in_groups() {
    ranks(2).env(CHUNK, "4K").run(|context| {
        let Rig { team, gpu, stream } = Rig::new(context)?;
        let (rank, peer) = (team.rank(), 1 - team.rank());
        let data = |from: usize| Vec::from_iter((0..9000).map(|index| index * 2 + from as u32));
        let send = || {
            let buffer = DeviceBuffer::from_slice_in(&gpu, cuda::MemoryKind::Managed, &data(rank))?;
            Ok::<_, Error>(SendTo::new(buffer, peer, 0))
        };
        let recv = || DeviceBuffer::<u32>::zeroed(&gpu, 9000).map(|to| RecvFrom::new(to, peer, 0));
        assert!(
            team.post_on((send()?, recv()?), &stream)?.wait()?.1.buffer.to_vec()? == data(peer)
        );
        if rank == 0 {
            team.post_on(send()?, &stream)?.wait()?;
        } else {
            assert!(team.post_on(recv()?, &stream)?.wait()?.buffer.to_vec()? == data(peer));
        }
        Ok(())
    });
}

/// With two GPUs, managed memory is not shared between threads. 4K is no multiple of the element.
#[test]
fn stand_in_a_reduction_on_the_host_takes_whole_elements() {
    Ranks::new(2).on(&FakeCuda::new().devices(2)).env(CHUNK, "4K").run_threads(|context| {
        let Rig { team, gpu, stream } = Rig::new(context)?;
        let sum = Reduction::from_fn(|a: [i32; 3], b: [i32; 3]| [a[0] + b[0], a[1], a[2] + b[2]]);
        let elements = |times| Vec::from_iter((0..4000).map(|index| [index * times, 7, times]));
        let call = || {
            let buffer =
                DeviceBuffer::from_slice_in(&gpu, cuda::MemoryKind::Managed, &elements(1))?;
            Ok(Allreduce::in_place(buffer, sum.clone()))
        };
        assert!(team.post(call()?)?.wait()?.dst.to_vec()? == elements(2));
        assert!(team.post_on(call()?, &stream)?.wait()?.dst.to_vec()? == elements(2));
        Ok(())
    });
}

/// 4 MiB pass through one smallest block, so each chunk is read before a later one is staged.
#[test]
fn stand_in_chunks_reuse_their_slots() {
    const BLOCK: u64 = 2 << 20;
    for (chunk, chunks) in [("256K", 16), ("inf", 1)] {
        ranks(2).env(CHUNK, chunk).run(|context| {
            let rig = Rig::new(context)?;
            let case = Case { datatype: Datatype::Int64, ..alltoall(1 << 19) };
            let mut call = rig.load_in(&case, [Virtual; 2])?;
            let before = count("device bytes");
            let growth = || count("peak device bytes") - before;
            for post in POSTS {
                let batches = count("cuMemcpyBatchAsync");
                rig.run(&mut call, post)?;
                // One for the rank's own block, and one to stage and one to read each chunk.
                let expected = if chunks > 1 { 1 + 2 * chunks } else { 2 };
                assert_eq!(count("cuMemcpyBatchAsync") - batches, expected, "{post:?}");
                assert_eq!(growth() <= BLOCK, chunks > 1, "{post:?} took {}", growth());
            }
            // The graph has its own.
            replay(&rig, &mut call)?;
            assert_eq!(growth() <= 2 * BLOCK, chunks > 1, "a graph took {}", growth());
            Ok(())
        });
    }
}

#[test]
fn a_peer_that_dies_ends_the_wait_for_chunks_and_slots() {
    for post in POSTS {
        ranks(2).env(CHUNK, "4K").expect_death(1).run(|context| {
            let rig = Rig::new(context)?;
            let mut call = rig.load_in(&case(Collective::Alltoall), [Pool; 2])?;
            rig.run(&mut call, post)?;
            let met = rig.team.barrier();
            if rig.team.rank() == 1 {
                die();
            }
            let error = met.and_then(|()| rig.run(&mut call, post)).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(1)), "{error}");
            rig.stream.synchronize()
        });
    }
}
