//! Collectives in CUDA graphs.

use std::time::Duration;

use ucc::*;
use ucc_fake_cuda::{FakeCuda, count};
use ucc_tests::{Case, Ranks, die, mix};

use crate::rig::{Allocator, POSTS, Post, Rig, alltoall};
use crate::{GpuRanks, ranks};

fn replay_with_eager_calls_between(context: &Context) -> Result<()> {
    let rig = Rig::new(context)?;
    let allocator = [Allocator::Device, Allocator::Virtual][rig.team.rank() % 2];
    for collective in [Collective::Alltoall, Collective::Allreduce] {
        let case = |seed| Case { seed, ..Case::new(collective, 5000) };
        let mut call = rig.load_in(&case(0), [allocator; 2])?;
        let graph = rig.stream.capture(|| rig.post(&mut call, Post::OnStream))?;
        for replay in 0..30 {
            rig.reload(&mut call, &case(replay))?;
            std::thread::sleep(Duration::from_micros(
                mix(&[replay, rig.team.rank() as u64]) % 2000,
            ));
            // SAFETY: the buffers and the context outlive the wait in `verify`.
            (0..1 + replay % 3).try_for_each(|_| unsafe { graph.launch(&rig.stream) })?;
            rig.verify(&mut call, Post::OnStream)?;
            if replay % 4 == 0 {
                rig.reload(&mut call, &case(!replay))?;
                rig.run(&mut call, POSTS[replay as usize / 4 % 2])?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_captured_collective_replays_with_eager_calls_in_between() {
    for (transports, flow) in [("all", "y"), ("all", "n"), ("shm", "y")] {
        let job = ranks(3).env("UCC_TLS", transports).env("UCC_TL_CUDA_HOST_STAGING_CHUNK", "8K");
        job.flow(flow).run(replay_with_eager_calls_between);
    }
}

#[test]
fn a_request_is_captured_after_a_run_whose_end_only_one_rank_has_seen() {
    ranks(2).env("UCC_TIMEOUT", "30s").run(|context| {
        let (rig, team) = (Rig::new(context)?, context.world());
        let data = cuda::DeviceBuffer::from_slice(&rig.gpu, &[1f32; 64])?;
        let dst = raw::Buffer::new(data.as_ptr() as *mut u8, 64, Datatype::Float32, Memory::Device);
        let mut call = raw::Call::new(Collective::Allreduce, raw::Buffer::NONE, dst);
        call.in_place = true;
        // SAFETY: the buffer outlives the last wait.
        unsafe {
            let mut request = team.raw().init(&call)?;
            request.post_on(rig.stream.raw())?;
            if team.rank() == 1 {
                request.wait()?;
            }
            let graph = rig.stream.capture(|| request.post_on(rig.stream.raw()))?;
            graph.launch(&rig.stream)?;
            rig.stream.synchronize()?;
            request.wait()?;
        }
        assert_eq!(data.to_vec()?, [4.0; 64]);
        team.barrier()
    });
}

#[test]
fn stand_in_threads_with_a_gpu_each_can_capture() {
    Ranks::new(2).on(&FakeCuda::new().devices(2)).run_threads(replay_with_eager_calls_between);
}

#[test]
fn ranks_in_one_context_all_refuse_and_the_capture_stays_valid() {
    ranks(3).run_threads(|context| {
        let rig = Rig::on_gpu(context.world(), 0)?;
        let mut call = rig.load(&Case::new(Collective::Bcast, 100))?;
        rig.team.barrier()?;
        rig.stream.capture(|| {
            assert_eq!(
                rig.post(&mut call, Post::OnStream).unwrap_err().kind(),
                ErrorKind::NotSupported
            );
            Ok(())
        })?;
        rig.team.barrier()?;
        rig.run(&mut call, Post::OnStream).map(drop)
    });
}

#[test]
fn stand_in_a_graph_outlives_its_request_and_gives_its_memory_back() {
    ranks(2).run(|context| {
        let rig = Rig::new(context)?;
        let case = Case { in_place: true, ..alltoall(1000) };
        let mut call = rig.load(&case)?;
        let mut bytes = Vec::new();
        for _ in 0..20 {
            let graph = rig.stream.capture(|| rig.post(&mut call, Post::OnStream))?;
            let [src, dst] = &call.buffers;
            // SAFETY: the buffers and the context outlive the waits.
            unsafe {
                call.request = rig.team.raw().init(&call.prepared.call(
                    src.start,
                    dst.start,
                    Memory::Device,
                ))?;
                graph.launch(&rig.stream)?;
            }
            rig.verify(&mut call, Post::OnStream)?;
            drop(graph);
            rig.team.barrier()?;
            bytes.push(count("device bytes"));
        }
        assert!(bytes[19] <= bytes[0] * 3, "{bytes:?}");
        Ok(())
    });
}

#[test]
fn a_replay_whose_peer_has_died_ends_and_fails_the_team() {
    ranks(2).expect_death(1).run(|context| {
        let rig = Rig::new(context)?;
        let mut call = rig.load(&alltoall(100))?;
        let graph = rig.stream.capture(|| rig.post(&mut call, Post::OnStream))?;
        if rig.team.rank() == 1 {
            die();
        }
        // SAFETY: the buffers and the context outlive the wait.
        (0..3).try_for_each(|_| unsafe { graph.launch(&rig.stream) })?;
        rig.stream.synchronize()?;
        let error = rig.team.barrier().unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(1)));
        Ok(())
    });
}
