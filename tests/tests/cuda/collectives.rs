//! Every collective and algorithm on device memory, and what a call costs in steady state.

use ucc::cuda::DeviceBuffer;
use ucc::*;
use ucc_fake_cuda::{FakeCuda, Mode, Version, count, leaks};
use ucc_tests::{Case, Ranks};

use crate::rig::{POSTS, Post, Rig};
use crate::{FLOWS, GpuRanks, ranks};

#[test]
fn every_collective_between_processes() {
    for (size, flow) in [(1, "y"), (2, "y"), (3, "n"), (4, "y")] {
        ranks(size).flow(flow).run(|context| Rig::new(context)?.check_all(&[0, 1, 1027]));
    }
}

#[test]
fn every_collective_between_threads() {
    for flow in FLOWS {
        ranks(3).flow(flow).run_threads(|context| Rig::new(context)?.check_all(&[0, 5, 1027]));
    }
}

#[test]
fn every_collective_with_long_messages() {
    ranks(3).flow("n").run(|context| Rig::new(context)?.check_all(&[70_001]));
}

#[test]
fn every_flat_algorithm() {
    ranks(5).run_bare(|_| {
        let algorithms = internals::layers()[0].algorithms;
        let of = |collective| algorithms.iter().filter(move |it| it.collective == collective);
        let batch =
            |index| Vec::from_iter(Collective::ALL.iter().filter_map(|&it| of(it).nth(index)));
        for batch in (0..).map(batch).take_while(|batch| !batch.is_empty()) {
            let rules = batch.iter().map(|it| format!("{}:inf:@{}", it.collective, it.name));
            let mut config = Config::from_env()?;
            config.set("UCC_CL_BASIC_TUNE", &Vec::from_iter(rules).join("#"));
            config.set(
                "UCC_TL_CUDA_ALLREDUCE_SRA_KN_PIPELINE",
                "thresh=0:fragsize=2K:nfrags=2:pdepth=2",
            );
            let context = Context::builder().config(config).build()?;
            let rig = Rig::new(&context)?;
            for algorithm in batch {
                let cases =
                    Case::all(&[1500]).filter(|case| case.collective == algorithm.collective);
                let mut was_selected = false;
                for (case, post) in cases.flat_map(|case| POSTS.map(|post| (case, post))) {
                    was_selected |= rig.check(&case, post)?.algorithm == algorithm.name;
                }
                assert!(was_selected, "{} {}", algorithm.collective, algorithm.name);
            }
        }
        Ok(())
    });
}

#[test]
fn the_executor_copies_at_every_mutual_alignment() {
    for cap in ["inf", "1"] {
        ranks(1).flow("n").env("UCC_TL_CUDA_MAX_SMS", cap).run(|context| {
            let rig = Rig::new(context)?;
            let pattern = Vec::from_iter((0..200_000).map(|index| (index % 251) as u8));
            let src = DeviceBuffer::from_slice(&rig.gpu, &pattern)?;
            // More messages than one launch takes, and then a few long ones.
            let short =
                (0..256).flat_map(|skews| [1, 31, 47, 48, 63, 100].map(|bytes| (skews, bytes)));
            for messages in
                [Vec::from_iter(short), vec![(0x00, 150_001), (0x93, 70_000), (0x08, 17)]]
            {
                let mut expected = vec![0; messages.iter().map(|it| it.1 + 48).sum()];
                let mut dst = DeviceBuffer::from_slice(&rig.gpu, &expected)?;
                let (mut transfers, mut end) = (Vec::new(), 0_usize);
                for (skews, bytes) in messages {
                    let (from, to) = (skews % 16, end.next_multiple_of(16) + 16 + skews / 16);
                    expected[to..to + bytes].copy_from_slice(&pattern[from..from + bytes]);
                    end = to + bytes;
                    let (from, to) = (
                        src.as_ptr().cast_mut().wrapping_add(from),
                        dst.as_mut_ptr().wrapping_add(to),
                    );
                    for (direction, data) in
                        [(raw::Direction::Send, from), (raw::Direction::Recv, to)]
                    {
                        transfers.push(raw::Transfer::new(
                            direction,
                            0,
                            0,
                            data,
                            bytes,
                            Memory::Device,
                        ));
                    }
                }
                // SAFETY: the messages lie inside the buffers, which outlive the call.
                unsafe { rig.team.raw().run_transfers(&transfers, None) }?;
                assert!(dst.to_vec()? == expected);
            }
            Ok(())
        });
    }
}

#[test]
fn the_safe_tiers_take_device_buffers() {
    ranks(3).run(|context| {
        let Rig { team, gpu, stream } = Rig::new(context)?;
        let (rank, next, previous) = (team.rank(), (team.rank() + 1) % 3, (team.rank() + 2) % 3);
        let mine = || DeviceBuffer::from_slice(&gpu, &[rank as i32, 10]);
        let blank = || DeviceBuffer::<i32>::zeroed(&gpu, 2);

        let mut sum = blank()?;
        team.run(Allreduce::new(&mine()?, &mut sum, Op::Sum))?;
        assert_eq!(sum.to_vec()?, [3, 30]);

        let ring = (SendTo::new(mine()?, next, 0), RecvFrom::new(blank()?, previous, 0));
        assert_eq!(team.post_on(ring, &stream)?.wait()?.1.buffer.to_vec()?, [previous as i32, 10]);

        let mut doubling = team.persistent(Allreduce::in_place(mine()?, Op::Sum))?;
        (0..3).try_for_each(|_| doubling.start_on(&stream))?;
        assert_eq!(doubling.wait()?.dst.to_vec()?, [27, 270]);
        Ok(())
    });
}

/// A fast rank starts the next call while a slow one still finishes the last.
#[test]
fn ranks_out_of_step_rotate_over_buffers_and_keep_many_calls_in_flight() {
    for flow in FLOWS {
        ranks(4).flow(flow).run(|context| {
            let rig = Rig::new(context)?;
            let case = |seed| Case { seed, ..Case::new(Collective::Alltoallv, 500) };
            let mut calls: Vec<_> =
                (0..20).map(|seed| rig.load(&case(seed))).collect::<Result<_>>()?;
            for round in 0..100 {
                rig.run(&mut calls[round % 3], Post::HostDriven)?;
                if rig.team.rank() == 3 && round % 7 == 0 {
                    std::thread::sleep(std::time::Duration::from_millis(2));
                }
            }
            calls.rotate_left(rig.team.rank() * 5);
            calls.iter_mut().try_for_each(|call| rig.post(call, Post::HostDriven))?;
            calls.iter_mut().try_for_each(|call| rig.verify(call, Post::HostDriven).map(drop))
        });
    }
}

#[test]
fn stand_in_steady_state_is_three_submissions_and_no_handle_at_any_team_size() {
    let machines = [
        (Version::V13_0, "y"),
        (Version::V12_8, "y"),
        (Version::V13_1, "y"),
        (Version::V12_4, "n"),
    ];
    for (size, (version, flow)) in [10, 2, 3, 10].into_iter().zip(machines) {
        Ranks::new(size).on(&FakeCuda::new().version(version).devices(2)).flow(flow).run(
            |context| {
                let rig = Rig::new(context)?;
                for collective in [Collective::Alltoall, Collective::Alltoallv] {
                    let mut call = rig.load(&Case::new(collective, 300))?;
                    POSTS.iter().try_for_each(|&post| rig.run(&mut call, post).map(drop))?;
                    for post in POSTS {
                        let names = [
                            "submissions",
                            "cuLaunchKernel",
                            "cuIpcOpenMemHandle",
                            "cuIpcGetMemHandle",
                            "cuMemAlloc",
                        ];
                        let before = names.map(count);
                        match post {
                            Post::HostDriven => call.request.post()?,
                            // SAFETY: the stream and the buffers outlive the wait.
                            Post::OnStream => unsafe { call.request.post_on(rig.stream.raw()) }?,
                        }
                        call.request.wait()?;
                        let made: [u64; 5] =
                            std::array::from_fn(|index| count(names[index]) - before[index]);
                        assert!(
                            made[0] <= if post == Post::HostDriven { 2 } else { 3 },
                            "{post:?}: {made:?}"
                        );
                        assert!(
                            made[1] <= u64::from(flow == "n") && made[2..] == [0; 3],
                            "{post:?}: {made:?}"
                        );
                    }
                    let route = call.request.route();
                    let expected = if flow == "y" { Flow::CopyEngine } else { Flow::Executor };
                    assert_eq!((route.flow, route.transports), (Some(expected), vec!["cuda"]));
                    assert_eq!(route.staging, ucc::Staging::default());
                    rig.team.barrier()?;
                }
                let batches = count("cuMemcpyBatchAsync");
                assert_eq!((batches > 0, count("cuLaunchKernel") > 0), (flow == "y", flow == "n"));
                Ok(())
            },
        );
    }
}

#[test]
fn stand_in_old_drivers_copy_singly_and_need_no_stream_signals() {
    let machine = FakeCuda::new().version(Version::V12_4).mode(Mode::NoMemOps);
    Ranks::new(3).on(&machine).run(|context| {
        let rig = Rig::new(context)?;
        Case::all(&[100]).try_for_each(|case| rig.check(&case, Post::HostDriven).map(drop))?;
        assert_eq!((count("cuMemcpyBatchAsync"), count("cuModuleLoadData")), (0, 1));
        Ok(())
    });
}

#[test]
fn stand_in_a_closed_context_leaves_nothing_in_the_driver() {
    ranks(2).run_bare(|_| {
        let context = Context::from_env()?;
        Rig::new(&context)?.check_all(&[100])?;
        context.world().barrier()?;
        drop(context);
        assert_eq!(
            Vec::from_iter(leaks().into_iter().filter(|leak| !leak.0.contains("context"))),
            []
        );
        Ok(())
    });
}
