//! Calls with the shape of a training job, and the driver calls that they cost. Such a job goes
//! through hundreds of buffers, with its host far ahead of its GPU.

use std::time::{Duration, Instant};

use cudarc::driver::sys;
use ucc::cuda::{DeviceBuffer, Event, Stream};
use ucc::*;
use ucc_fake_cuda::{FakeCuda, Mode, count};
use ucc_tests::{Case, Ranks, die};

use crate::GpuRanks;
use crate::rig::{Allocator, Gate, POSTS, Post, Rig, alltoall, succeed};

const MIB: usize = 1 << 20;

/// A rank on each of so many GPUs, which start their work without delay.
fn node(gpus: usize) -> Ranks {
    Ranks::new(gpus).on(&FakeCuda::new().devices(gpus).delay_us(0))
}

/// By how much the counters rise during `work`.
fn counted<const N: usize>(
    names: [&str; N],
    work: impl FnOnce() -> Result<()>,
) -> Result<[u64; N]> {
    let before = names.map(count);
    work().map(|()| std::array::from_fn(|index| count(names[index]) - before[index]))
}

/// An allocation of 32-bit integers.
struct Tensor {
    start: u64,
    len: usize,
}

impl Tensor {
    /// Only its first element is set, so the stand-in takes little of the host's memory.
    fn new(len: usize, first: u32) -> Self {
        let mut start = 0;
        // SAFETY: a context is current, and the memory is new.
        unsafe {
            succeed(sys::cuMemAlloc_v2(&mut start, 4 * len));
            succeed(sys::cuMemsetD32_v2(start, first, 1));
            succeed(sys::cuStreamSynchronize(std::ptr::null_mut()));
        }
        Self { start, len }
    }

    fn first(&self) -> u32 {
        let mut value = 0_u32;
        // SAFETY: a context is current, and both ends have 4 bytes.
        succeed(unsafe { sys::cuMemcpyDtoH_v2((&raw mut value).cast(), self.start, 4) });
        value
    }

    /// Makes a new request, as PyTorch does for each call, and posts it.
    fn post(&self, rig: &Rig, collective: Collective, post: Post) -> Result<raw::Request> {
        let dst = raw::Buffer::new(self.start as _, self.len, Datatype::Uint32, Memory::Device);
        let mut call = raw::Call::new(collective, raw::Buffer::NONE, dst);
        call.in_place = true;
        // SAFETY: every test keeps the tensor and the stream until the request has ended.
        unsafe {
            let mut request = rig.team.raw().init(&call)?;
            match post {
                Post::HostDriven => request.post()?,
                Post::OnStream => request.post_on(rig.stream.raw())?,
            }
            Ok(request)
        }
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: it is freed once.
        succeed(unsafe { sys::cuMemFree_v2(self.start) });
    }
}

/// Sums each tensor. On a stream it waits only at the end.
fn step(rig: &Rig, tensors: &[Tensor], post: Post) -> Result<Vec<raw::Request>> {
    let sum = |tensor: &Tensor| {
        let request = tensor.post(rig, Collective::Allreduce, post)?;
        if post == Post::HostDriven { request.wait() } else { Ok(()) }.map(|()| request)
    };
    let requests: Vec<_> = tensors.iter().map(sum).collect::<Result<_>>()?;
    requests.iter().try_for_each(raw::Request::wait).map(|()| requests)
}

fn is_within_a_second(holds: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !holds() && start.elapsed() < Duration::from_secs(1) {
        std::thread::sleep(Duration::from_millis(10));
    }
    holds()
}

#[test]
fn stand_in_a_cycle_of_buffers_is_mapped_only_in_its_first_step() {
    for (buffers, posts) in [(300, &POSTS[..]), (2000, &POSTS[1..])] {
        // The 2,000 are more than an eighth of the GPU's memory.
        let job = Ranks::new(2).on(&FakeCuda::new().memory_mib(16).delay_us(0));
        // The ranks meet for each call, and the stand-in's threads need the cores too.
        job.env("UCC_OVERSUBSCRIBED", "y").watchdog(Duration::from_secs(300)).run(|context| {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            // SAFETY: both calls take one struct. The stand-in has a descriptor for each buffer.
            unsafe {
                libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
                libc::setrlimit(
                    libc::RLIMIT_NOFILE,
                    &libc::rlimit { rlim_cur: limit.rlim_max, ..limit },
                );
            }
            let rig = Rig::new(context)?;
            let tensors = Vec::from_iter((0..buffers).map(|index| Tensor::new(320, index)));
            step(&rig, &tensors, Post::OnStream)?;
            for &post in posts {
                let names = ["cuIpcOpenMemHandle", "cuIpcCloseMemHandle", "cuMemAlloc"];
                assert_eq!(counted(names, || step(&rig, &tensors, post).map(drop))?, [0; 3]);
            }
            assert!(count("live imports") >= buffers.into());
            let factor = 2 << posts.len();
            assert!((0..).zip(&tensors).all(|(index, tensor)| tensor.first() == factor * index));
            rig.team.barrier()
        });
    }
}

/// The requests are kept, as a cache of them would.
#[test]
fn stand_in_freed_buffers_come_back_within_a_second_with_no_further_call() {
    for post in POSTS {
        node(3).run(|context| {
            let rig = Rig::new(context)?;
            let kept = Tensor::new(MIB / 4, 1);
            let before = count("device bytes");
            let tensors = Vec::from_iter((0..6).map(|_| Tensor::new(MIB / 4, 1)));
            step(&rig, std::slice::from_ref(&kept), post)?;
            let mut requests = step(&rig, &tensors, post)?;
            rig.team.barrier()?;
            drop(tensors);
            assert!(is_within_a_second(
                || count("device bytes") == before && count("live imports") == 2
            ));
            if post == Post::OnStream {
                // SAFETY: the stream is live, and the post is refused.
                let error = unsafe { requests[0].post_on(rig.stream.raw()) }.unwrap_err();
                assert!(error.to_string().contains("has been freed"), "{error}");
            }
            rig.team.barrier()
        });
    }
}

/// As PyTorch does when an allocation has failed. The peers make no call meanwhile.
#[test]
fn stand_in_one_rank_gets_its_memory_back_at_once_on_request() {
    node(3).run(|context| {
        let rig = Rig::new(context)?;
        for turn in 0..3 {
            let tensors = [MIB / 4, 1].map(|len| Tensor::new(len, 1));
            step(&rig, &tensors, POSTS[turn % 2])?;
            rig.run(&mut rig.load_in(&alltoall(1000), [Allocator::Virtual; 2])?, POSTS[turn % 2])?;
            rig.team.barrier()?;
            if rig.team.rank() == turn {
                drop(tensors);
                cuda::empty_cache();
                assert_eq!(count("device bytes"), 0);
            }
            rig.team.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn stand_in_memory_that_a_peer_frees_or_dies_with_is_unmapped_and_the_next_post_says_which() {
    for dies in [true, false] {
        let job = if dies { node(2).expect_death(1) } else { node(2) };
        job.run(|context| {
            let rig = Rig::new(context)?;
            let tensors = [Tensor::new(1000, 1)];
            let mut requests = step(&rig, &tensors, Post::OnStream)?;
            assert_eq!(count("live imports"), 1);
            let _ = rig.team.barrier();
            if rig.team.rank() == 1 {
                if dies {
                    die();
                }
                drop(tensors);
                return rig.team.barrier();
            }
            while count("live imports") > 0 {
                std::thread::sleep(Duration::from_millis(10));
            }
            // SAFETY: the stream is live, and the post is refused.
            let error = unsafe { requests[0].post_on(rig.stream.raw()) }.unwrap_err();
            let cause = if dies { "rank 1 is gone" } else { "a buffer of rank 1 has been freed" };
            assert!(error.to_string().contains(cause), "{error}");
            assert_eq!(rig.team.barrier().is_err(), dies);
            Ok(())
        });
    }
}

/// As in a job that goes on without a lost rank.
#[test]
fn stand_in_memory_that_a_dead_peer_had_mapped_comes_back() {
    for closes_context in [false, true] {
        node(2).expect_death(1).run_bare(|rank| {
            let context = Context::from_env()?;
            let rig = Rig::new(&context)?;
            rig.run(&mut rig.load_in(&alltoall(1000), [Allocator::Virtual; 2])?, Post::OnStream)?;
            let _ = rig.team.barrier();
            if rank == 1 {
                die();
            }
            assert_eq!(rig.team.barrier().unwrap_err().kind(), ErrorKind::PeerLost);
            drop(rig);
            if closes_context {
                drop(context)
            } else {
                cuda::empty_cache()
            }
            assert!(is_within_a_second(|| count("device bytes") == 0));
            Ok(())
        });
    }
}

/// Rank 0 cannot close its mapping while its stream waits for rank 1, which waits for that close.
#[test]
fn stand_in_a_close_that_waits_for_the_gpu_only_delays_the_memory() {
    Ranks::new(2).on(&FakeCuda::new().mode(Mode::OneQueue).mode(Mode::DriverLock)).run(|context| {
        let rig = Rig::new(context)?;
        let (kept, freed) = ([Tensor::new(1, 1)], [Tensor::new(MIB, 1)]);
        let mut repeat = step(&rig, &kept, Post::OnStream)?.remove(0);
        step(&rig, &freed, Post::OnStream)?;
        // SAFETY: the tensor and the stream outlive the wait.
        let mut post = || unsafe { repeat.post_on(rig.stream.raw()) };
        if rig.team.rank() == 0 {
            post()?;
            rig.team.barrier()?;
        } else {
            rig.team.barrier()?;
            let before = count("device bytes");
            drop(freed);
            cuda::empty_cache();
            assert_eq!(count("device bytes"), before);
            post()?;
            assert!(is_within_a_second(|| count("device bytes") < before));
        }
        repeat.wait()?;
        assert_eq!(kept[0].first(), 4);
        rig.team.barrier()
    });
}

/// One more than the number of threads that the library and the test have started.
fn next_thread_number() -> u64 {
    let id = format!("{:?}", std::thread::spawn(|| ()).thread().id());
    id.trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap()
}

#[test]
fn stand_in_calls_behind_a_busy_stream_share_their_memory_and_start_no_thread() {
    node(2).run(|context| {
        let rig = Rig::new(context)?;
        let (gate, before) = (Gate::new(&rig)?, count("device bytes"));
        let tensors = Vec::from_iter((0..200).map(|index| Tensor::new(1, index)));
        step(&rig, &tensors[..1], Post::OnStream)?;
        let threads = next_thread_number();
        gate.hold(&rig.stream);
        let post = |tensor: &Tensor| tensor.post(&rig, Collective::Allreduce, Post::OnStream);
        let requests: Vec<_> = tensors.iter().map(post).collect::<Result<_>>()?;
        let [queries] = counted(["cuStreamQuery"], || {
            std::thread::sleep(Duration::from_millis(500));
            Ok(())
        })?;
        assert!(queries < 50, "{queries} looks at the GPU's health");
        assert_eq!(next_thread_number(), threads + 1);
        gate.open();
        requests.iter().try_for_each(raw::Request::wait)?;
        assert!(count("peak device bytes") - before < 8 << 20, "{}", count("peak device bytes"));
        assert!((0..).zip(&tensors).all(|(index, tensor)| tensor.first() == 2 * index));
        rig.team.barrier()
    });
}

/// The kernel keeps its float32 sums in registers.
#[test]
fn stand_in_long_16_bit_sums_take_no_scratch() {
    node(3).run(|context| {
        let rig = Rig::new(context)?;
        rig.check(&alltoall(1), Post::OnStream)?;
        let data = DeviceBuffer::from_slice(&rig.gpu, &vec![bf16::ONE; 3 * MIB / 4])?;
        let (before, mut result) = (count("device bytes"), [bf16::ZERO]);
        let sum = rig.team.post_on(Allreduce::in_place(data, Op::Sum), &rig.stream)?.wait()?;
        let scatter = ReduceScatter::in_place(sum.dst, Op::Avg);
        let mean = rig.team.post_on(scatter, &rig.stream)?.wait()?;
        assert_eq!(count("peak device bytes"), before);
        mean.dst.download(rig.team.rank() * MIB / 4, &mut result)?;
        assert_eq!(result, [bf16::from_f32(3.0)]);
        rig.team.barrier()
    });
}

#[test]
fn stand_in_queued_calls_share_their_staging_memory() {
    node(2).run(|context| {
        let rig = Rig::new(context)?;
        let case = |seed| Case { seed, ..alltoall(20_000) };
        let load = |seed| rig.load_in(&case(seed), [Allocator::Pool; 2]);
        let (mut calls, gate) = ((0..20).map(load).collect::<Result<Vec<_>>>()?, Gate::new(&rig)?);
        gate.hold(&rig.stream);
        let post_all = || calls.iter_mut().try_for_each(|call| rig.post(call, Post::OnStream));
        assert_eq!(counted(["cuMemAlloc", "cuIpcOpenMemHandle"], post_all)?, [1, 1]);
        gate.open();
        calls.iter_mut().try_for_each(|call| rig.verify(call, Post::OnStream).map(drop))
    });
}

/// Two requests share the scratch of the stream that they were first posted on.
#[test]
fn a_request_that_moves_to_another_stream_waits_there_for_its_scratch() {
    crate::ranks(2).run(|context| {
        let (first, second) = (Rig::new(context)?, Rig::new(context)?);
        let load = |seed| first.load(&Case { seed, in_place: true, ..alltoall(1000) });
        let ([mut stays, mut moves], gate) = ([load(1)?, load(2)?], Gate::new(&first)?);
        first.run(&mut stays, Post::OnStream)?;
        first.run(&mut moves, Post::OnStream)?;
        gate.hold(&first.stream);
        first.post(&mut stays, Post::OnStream)?;
        second.post(&mut moves, Post::OnStream)?;
        std::thread::sleep(Duration::from_millis(200));
        let has_overtaken = second.stream.is_idle()?;
        gate.open();
        assert!(!has_overtaken);
        first.verify(&mut stays, Post::OnStream)?;
        second.verify(&mut moves, Post::OnStream).map(drop)
    });
}

#[test]
fn stand_in_a_call_among_8_makes_at_most_four_flag_writes() {
    node(8).run(|context| {
        let rig = Rig::new(context)?;
        // Opening the GPU tries one write.
        rig.check(&alltoall(1), Post::HostDriven)?;
        let allreduce = |count| Case::new(Collective::Allreduce, count);
        for (case, expected) in [
            (alltoall(100), [3, 14]),
            (Case { in_place: true, ..alltoall(100) }, [4, 14]),
            (allreduce(1), [3, 14]),
            (allreduce(50_000), [4, 21]),
        ] {
            let mut call = rig.load(&case)?;
            for _ in 0..3 {
                let run = || rig.run(&mut call, Post::OnStream).map(drop);
                assert_eq!(counted(["stream writes", "stream waits"], run)?, expected, "{case:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn stand_in_no_link_carries_a_long_bcast_more_than_once() {
    const BYTES: usize = 64 * MIB;
    node(8).run(|context| {
        let (rig, team) = (Rig::new(context)?, context.world());
        let is_root = team.rank() == 3;
        let marks = (0..BYTES).step_by(MIB - 1).zip(1_u8..);
        let mut buffer = DeviceBuffer::<u8>::zeroed(&rig.gpu, BYTES)?;
        for (at, mark) in marks.clone().filter(|_| is_root) {
            buffer.upload(at, &[mark])?;
        }
        let buffer = team.post_on(Bcast::new(buffer, 3), &rig.stream)?.wait()?.buffer;
        for (at, mark) in marks {
            let mut found = [0];
            buffer.download(at, &mut found)?;
            assert_eq!(found, [mark]);
        }
        let mut sent = Vec::from_iter((0..8).map(|gpu| count(&format!("peer bytes from {gpu}"))));
        assert_eq!(sent.iter().sum::<u64>(), if is_root { 0 } else { BYTES as u64 });
        team.run(Allreduce::in_place(&mut sent, Op::Sum))?;
        assert!(sent.iter().all(|&bytes| bytes <= BYTES as u64), "{sent:?}");
        Ok(())
    });
}

/// The stream is held while the call is counted, and then faults, to spare the stand-in the sums.
#[test]
fn stand_in_an_allreduce_of_256_mib_is_one_two_shot() {
    node(8).run(|context| {
        let team = context.world().duplicate()?;
        let rig = Rig { team: &team, ..Rig::new(context)? };
        rig.check(&alltoall(1), Post::OnStream)?;
        let (tensor, gate) = (Tensor::new(64 * MIB, 1), Gate::new(&rig)?);
        gate.hold(&rig.stream);
        ucc_fake_cuda::fault_gpu();
        gate.hold(&rig.stream);
        let names =
            ["stream writes", "stream waits", "cuLaunchKernel", "cuMemcpyBatchAsync", "cuMemAlloc"];
        let mut request = None;
        let post = || {
            tensor.post(&rig, Collective::Allreduce, Post::OnStream).map(|it| request = Some(it))
        };
        assert_eq!(counted(names, post)?, [4, 21, 1, 1, 0]);
        let request = request.unwrap();
        assert_eq!(
            (request.route().algorithm, request.route().staging),
            ("two_shot", Staging::default())
        );
        context.world().barrier()?;
        gate.open();
        assert!(request.wait().is_err());
        // A faulted GPU frees nothing.
        std::mem::forget(tensor);
        context.world().barrier()
    });
}

/// Each branch of a graph may come first, and on each rank another.
#[test]
fn calls_that_are_captured_on_forked_streams_keep_one_order() {
    crate::ranks(3).watchdog(Duration::from_secs(40)).run(|context| {
        // As with two process groups, each of which has a context.
        let other = Context::from_env()?;
        let rigs = [Rig::new(context)?, Rig::new(context)?, Rig::new(&other)?];
        let case = |seed| Case { seed, in_place: true, ..alltoall(500) };
        let load = |(rig, seed): (&Rig, u64)| rig.load(&case(seed));
        let mut calls: Vec<_> = rigs.iter().zip(0..).map(load).collect::<Result<_>>()?;
        let (origin, event) = (Stream::new(&rigs[0].gpu)?, Event::new(&rigs[0].gpu)?);
        let graph = origin.capture(|| {
            origin.record(&event)?;
            rigs.iter().try_for_each(|rig| rig.stream.wait(&event))?;
            rigs.iter().zip(&mut calls).try_for_each(|(rig, call)| {
                rig.post(call, Post::OnStream)?;
                rig.stream.record(&event)?;
                origin.wait(&event)
            })
        })?;
        for _ in 0..20 {
            // SAFETY: the buffers and the contexts outlive the wait.
            unsafe { graph.launch(&origin) }?;
        }
        origin.synchronize()?;
        let verify = |(rig, call): (&Rig, _)| rig.verify(call, Post::OnStream).map(drop);
        rigs.iter().zip(&mut calls).try_for_each(verify)?;
        context.world().barrier()
    });
}

#[test]
fn stand_in_a_refused_mapping_warns_once_and_is_not_tried_again() {
    for (call, attempts, warning) in [
        ("cuIpcOpenMemHandle", 2, "cannot map the GPU memory of rank"),
        // For the source, and for the blocks that host-driven posts and the stream stage in.
        ("cuIpcGetMemHandle", 3, "other processes cannot map GPU memory"),
    ] {
        let outputs = Ranks::new(3).on(&FakeCuda::new().fail_always(call, 1)).run(|context| {
            let rig = Rig::new(context)?;
            let mut loaded = rig.load(&alltoall(100))?;
            for turn in 0..50 {
                assert!(rig.run(&mut loaded, POSTS[turn % 2])?.staging.through_host);
            }
            assert!(count(call) <= attempts, "{} attempts", count(call));
            Ok(())
        });
        outputs.inspect(|logs| {
            let expected = if call == "cuIpcOpenMemHandle" { 2 } else { 1 };
            assert!(logs.iter().all(|log| log.matches(warning).count() == expected), "{logs:?}");
        });
    }
}

#[test]
fn stand_in_a_mapping_that_fails_for_lack_of_memory_is_tried_again() {
    Ranks::new(2).on(&FakeCuda::new().fail("cuIpcOpenMemHandle", 1, 2)).run(|context| {
        let rig = Rig::new(context)?;
        for is_staged in [true, false] {
            assert_eq!(rig.check(&alltoall(100), Post::OnStream)?.staging.through_host, is_staged);
        }
        Ok(())
    });
}

#[test]
fn stand_in_without_stream_memory_operations_a_kernel_signals() {
    let machine = FakeCuda::new().mode(Mode::NoMemOps);
    let check = |context: &Context| Rig::new(context)?.check_all(&[100]);
    Ranks::new(2).on(&machine.clone().mode(Mode::OneQueue)).run_threads(check);
    for transports in ["all", "shm"] {
        let job = Ranks::new(3).on(&machine).env("UCC_TLS", transports).expect_death(2);
        let outputs = job.run(|context| {
            check(context)?;
            let rig = Rig::new(context)?;
            let mut call = rig.load(&alltoall(1000))?;
            let graph = rig.stream.capture(|| rig.post(&mut call, Post::OnStream))?;
            // SAFETY: the buffers and the context outlive the wait in `verify`.
            (0..3).try_for_each(|_| unsafe { graph.launch(&rig.stream) })?;
            rig.verify(&mut call, Post::OnStream)?;
            rig.run(&mut call, Post::OnStream)?;
            let met = rig.team.barrier();
            if rig.team.rank() == 2 {
                die();
            }
            let error = met.and_then(|()| rig.run(&mut call, Post::OnStream)).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(2)), "{error}");
            rig.stream.synchronize()
        });
        outputs.inspect(|logs| assert_eq!(logs[0].matches("wait in a kernel").count(), 1));
    }
}

/// Rank 0 raises the counter of the late rank 2 to release its own stream, which releases rank 1's.
#[test]
fn many_queued_runs_all_end_in_an_error_when_one_rank_never_comes() {
    crate::ranks(3).run(|context| {
        let team = context.world().duplicate()?;
        let rig = Rig { team: &team, ..Rig::new(context)? };
        let mut call = rig.load(&Case::new(Collective::Allreduce, 200_000))?;
        rig.run(&mut call, Post::OnStream)?;
        if team.rank() < 2 {
            (0..3).try_for_each(|_| rig.post(&mut call, Post::OnStream))?;
        }
        context.world().barrier()?;
        if team.rank() == 0 {
            team.abort("enough");
        }
        if team.rank() < 2 {
            rig.stream.synchronize()?;
            assert!(call.request.wait().unwrap_err().to_string().contains("enough"));
        }
        context.world().barrier()?;
        assert!(rig.run(&mut call, Post::OnStream).unwrap_err().to_string().contains("enough"));
        rig.stream.synchronize()
    });
}
