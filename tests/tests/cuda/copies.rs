//! How the copies of a round are made: the hint to the driver, the kernel's order, and how far away.

use ucc::cuda::{DeviceBuffer, Gpu};
use ucc::internals::Cuda;
use ucc::internals::hal::{CopyOp, DeviceDriver};
use ucc::*;
use ucc_fake_cuda::{FakeCuda, count};
use ucc_tests::Ranks;

use crate::rig::{POSTS, Rig, alltoall};
use crate::{GpuRanks, ranks};

#[test]
fn stand_in_only_copies_that_gain_by_it_ask_for_a_copy_engine() {
    // The hinted copies of an alltoall among three, with small blocks and with large ones.
    for (setting, gpus, hinted) in
        [("auto", 3, [3, 2]), ("auto", 1, [3, 0]), ("y", 3, [2, 2]), ("n", 1, [3, 3])]
    {
        let job = Ranks::new(3).on(&FakeCuda::new().devices(gpus));
        job.env("UCC_TL_CUDA_LOCAL_COPY_USE_SMS", setting).run(|context| {
            let rig = Rig::new(context)?;
            for (elements, hinted) in [1000, 140_000].into_iter().zip(hinted) {
                for post in POSTS {
                    let before = count("hinted copies");
                    rig.check(&alltoall(elements), post)?;
                    assert_eq!(count("hinted copies") - before, hinted, "{elements} {post:?}");
                }
            }
            Ok(())
        });
    }
}

#[test]
fn stand_in_gpus_beyond_the_distance_are_not_read() {
    // Pairs of GPUs have NVLink, and all have peer access.
    for (distance, gpus, is_staged) in
        [("nv", [0, 0], false), ("nv", [0, 1], false), ("nv", [1, 2], true), ("sys", [1, 2], false)]
    {
        let job = Ranks::new(2).on(&FakeCuda::new().devices(3)).env("FAKE_CUDA_NVLINK_GROUP", 2);
        job.env("UCC_TL_CUDA_PEER_DISTANCE", distance).run(|context| {
            let rig = Rig::on_gpu(context.world(), gpus[context.world().rank()])?;
            for post in POSTS {
                assert_eq!(rig.check(&alltoall(1000), post)?.staging.through_host, is_staged);
            }
            Ok(())
        });
    }
}

/// Whatever the GPUs' places, and on hardware through its own sysfs.
#[test]
fn every_distance_gives_the_right_result() {
    for distance in ["nv", "pix", "node"] {
        let job = Ranks::new(2).on(&FakeCuda::new().devices(2));
        job.env("UCC_TL_CUDA_PEER_DISTANCE", distance).run(|context| {
            POSTS
                .iter()
                .try_for_each(|&post| Rig::new(context)?.check(&alltoall(99), post).map(drop))
        });
    }
}

/// Runs the copy kernel once on a buffer. Each copy is a destination, a source and a size in it.
fn launch(config: &Config, bytes: &[u8], copies: &[[usize; 3]]) -> Result<Vec<u8>> {
    let (gpu, driver) = (Gpu::open(0)?, Cuda::new(config)?);
    let buffer = DeviceBuffer::from_slice(&gpu, bytes)?;
    let (stream, base) = (cuda::Stream::new(&gpu)?, buffer.as_ptr().addr());
    let copy = |&[to, from, bytes]: &[usize; 3]| CopyOp {
        to: base + to,
        from: base + from,
        bytes,
        local: true,
    };
    // SAFETY: the stream is live, and the buffer holds the copies until it is idle.
    unsafe {
        let on = driver.stream_info(stream.raw())?;
        let device = driver.open(on.device)?;
        device.copy(&on, &Vec::from_iter(copies.iter().map(copy)), Flow::Executor)?;
        stream.synchronize()?;
    }
    buffer.to_vec()
}

#[test]
fn the_kernel_copies_uneven_segments_in_many_waves() {
    ranks(1).run(|_| {
        const HALF: usize = 3 << 20;
        let bytes = Vec::from_iter((0..2 * HALF).map(|index| (index % 251) as u8));
        let copies = [[HALF, 3, 1], [HALF + 16, 32, 2_000_001], [HALF + 2_000_100, 7, 700_003]];
        let mut expected = bytes.clone();
        copies.iter().for_each(|&[to, from, len]| expected.copy_within(from..from + len, to));
        for sms in ["inf", "1", "2"] {
            assert!(
                launch(Config::default().set("TL_CUDA_MAX_SMS", sms), &bytes, &copies)? == expected
            );
        }
        Ok(())
    });
}

/// One block does the workers in their order. The first copy's end reads what the second's start
/// writes, which it sees only if the second has begun by then.
#[test]
fn stand_in_the_kernel_takes_its_segments_in_turns() {
    ranks(1).run(|_| {
        const PART: usize = 256 << 10;
        let bytes = [0, 0, 0, 0, 0, 7, 7].map(|byte| vec![byte; PART]).concat();
        let copies = [[0, 2 * PART, 2 * PART], [3 * PART, 5 * PART, 2 * PART]];
        let result = launch(Config::default().set("TL_CUDA_MAX_SMS", "1"), &bytes, &copies)?;
        assert!(result[PART..2 * PART].iter().all(|&byte| byte == 7));
        Ok(())
    });
}
