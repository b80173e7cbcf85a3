//! Machines where ranks cannot read each other's GPUs, and several nodes.

use ucc::*;
use ucc_fake_cuda::{FakeCuda, Mode};
use ucc_tests::{Case, Ranks, datagram_transport};

use crate::rig::{POSTS, Rig, alltoall};
use crate::{GpuRanks, ranks};

/// Runs every collective with messages of several chunks, and expects the host on the way.
fn check_staged(context: &Context) -> Result<()> {
    let rig = Rig::new(context)?;
    rig.check_all(&[0, 3, 5000])?;
    for post in POSTS {
        assert!(rig.check(&alltoall(100_000), post)?.staging.through_host);
    }
    Ok(())
}

fn chunked(job: Ranks) -> Ranks {
    job.env("UCC_TL_CUDA_HOST_STAGING_CHUNK", "8K")
}

#[test]
fn without_cuda_in_tls_all_is_staged_through_pinned_memory() {
    let job = chunked(Ranks::new(3)).env("UCC_TLS", "shm");
    job.clone().on(&FakeCuda::new()).run(|context| {
        check_staged(context)?;
        assert!(context.counters().iter().all(|(name, _)| *name != "cuda"));
        Ok(())
    });
    job.on(&FakeCuda::new().mode(Mode::OneQueue)).run_threads(check_staged);
}

#[test]
fn nodes_use_their_gpus_within_and_the_host_between() {
    for (layers, flow) in [("basic", "y"), ("basic,hier", "n")] {
        let job = chunked(Ranks::on_nodes(&[0, 0, 1, 1]))
            .on(&FakeCuda::new())
            .env("UCC_CLS", layers)
            .flow(flow);
        job.run_bare(|_| {
            let context = Context::builder().transport(datagram_transport()).build()?;
            check_staged(&context)?;
            let counters = context.counters();
            let received =
                |name| counters.iter().find(|it| it.0 == name).map_or(0, |it| it.1.bytes_received);
            assert!(
                received("cuda") > 0 && received("datagram") > 0 && received("shm") == 0,
                "{counters:?}"
            );
            Ok(())
        });
    }
}

#[test]
fn stand_in_gpus_without_peer_access() {
    let job = chunked(Ranks::new(3)).on(&FakeCuda::new().devices(3).peer_group(1)).flow("n");
    job.clone().run(check_staged);
    job.run_threads(check_staged);
}

#[test]
fn stand_in_ranks_that_see_different_gpus() {
    for (visible, peer_group, is_staged) in [
        (["0,1", "0,1"], 2, false),
        (["1,0", "1,0"], 1, true),
        (["0,1", "1,0"], 1, false),
        (["0", "1"], 1, true),
    ] {
        let job = Ranks::new(2).on(&FakeCuda::new().devices(2).peer_group(peer_group));
        job.rank_env(0, "CUDA_VISIBLE_DEVICES", visible[0])
            .rank_env(1, "CUDA_VISIBLE_DEVICES", visible[1])
            .run(|context| {
                let rig = Rig::new(context)?;
                for post in POSTS {
                    assert_eq!(rig.check(&alltoall(1000), post)?.staging.through_host, is_staged);
                }
                Ok(())
            });
    }
}

#[test]
fn stand_in_a_rank_changes_its_gpu_and_uses_two_in_one_call() {
    Ranks::new(2).on(&FakeCuda::new().devices(2).peer_group(1)).flow("n").run(|context| {
        let rigs = [Rig::on_gpu(context.world(), 0)?, Rig::on_gpu(context.world(), 1)?];
        for (turn, post) in (0..4).flat_map(|turn| POSTS.map(|post| (turn, post))) {
            let rig = &rigs[turn >> context.world().rank() & 1];
            rig.check(&Case::new(Collective::Allreduce, 1000), post)?;
        }
        let src =
            cuda::DeviceBuffer::from_slice(&rigs[0].gpu, &[1 + context.world().rank() as u8; 100])?;
        let mut dst = cuda::DeviceBuffer::zeroed(&rigs[1].gpu, 100)?;
        context.world().run(Allreduce::new(&src, &mut dst, Op::Sum))?;
        assert_eq!(dst.to_vec()?, [3; 100]);
        Ok(())
    });
}

#[test]
fn stand_in_a_driver_that_refuses_to_share_to_batch_or_to_load_kernels() {
    for (call, code) in [
        ("cuIpcGetMemHandle", 801),
        ("cuIpcOpenMemHandle", 1),
        ("cuMemcpyBatchAsync", 801),
        ("cuMemcpyBatchAsync", 36),
    ] {
        let refusal = FakeCuda::new().fail_always(call, code).env();
        let (name, value) = refusal.iter().find(|(name, _)| name == "FAKE_CUDA_FAIL").unwrap();
        chunked(ranks(2))
            .rank_env(1, name, value.display())
            .run(|context| Rig::new(context)?.check_all(&[5000]));
    }
    let job = Ranks::new(2).on(&FakeCuda::new().fail_always("cuModuleLoadData", 222)).flow("n");
    job.run(|context| Rig::new(context)?.check_all(&[100]));
}

#[test]
#[ignore = "needs UCX"]
fn stand_in_nodes_joined_by_ucx() {
    let job = Ranks::on_nodes(&[0, 0, 1]).on(&FakeCuda::new());
    let job = job.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo");
    let prefix = std::env::var("UCC_TEST_UCX_PREFIX").ok().filter(|prefix| !prefix.is_empty());
    prefix.into_iter().fold(job, |job, prefix| job.env("UCC_TL_UCP_LIBRARY", prefix)).run(
        |context| {
            check_staged(context)?;
            let rig = Rig::new(context)?;
            POSTS.iter().try_for_each(|&post| rig.check(&alltoall(700_000), post).map(drop))
        },
    );
}
