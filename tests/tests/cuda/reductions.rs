//! Reductions on a device give the bits that the same plan gives on the host.

use ucc::cuda::DeviceBuffer;
use ucc::*;
use ucc_tests::mix;

use crate::ranks;
use crate::rig::{Allocator, POSTS, Post, Rig};

/// Random bits, with zeros for the logical operations. As floats they include subnormals,
/// infinities and NaNs, and in every other stretch they are close enough for sums to round.
fn input(rank: usize, datatype: Datatype, count: usize) -> Vec<u8> {
    let width = datatype.bytes();
    let byte = |index: usize| {
        let (element, is_top) = (index / width, index % width == width - 1);
        let random = mix(&[rank as u64, index as u64]) as u8;
        match mix(&[!(rank as u64), element as u64]) % 5 {
            0 => random & if is_top { 0x80 } else { 0 },
            _ if is_top && element / 16 % 2 == 0 => 0x3c | random & 0x83,
            _ => random,
        }
    };
    (0..count * width).map(byte).collect()
}

/// Compares an allreduce on buffers that start `skews` bytes into their allocations.
fn compare(
    rig: &Rig,
    datatype: Datatype,
    op: &Op,
    count: usize,
    skews: [usize; 2],
    post: Post,
) -> Result<()> {
    let call = |src: *mut u8, dst: *mut u8| {
        let side = |base| raw::Buffer::new(base, count, datatype, Memory::Unknown);
        let mut call = raw::Call::new(Collective::Allreduce, side(src), side(dst));
        call.op = op.clone();
        call
    };
    let mut mine = input(rig.team.rank(), datatype, count);
    let mut expected = vec![0; mine.len()];
    let src = rig.upload(Allocator::Device, &[&vec![0; skews[0]][..], &mine].concat())?;
    let dst = rig.allocate(Allocator::Device, skews[1] + mine.len())?;
    // SAFETY: the buffers are as the calls describe them, and outlive the waits.
    unsafe {
        rig.team.raw().run(&call(mine.as_mut_ptr(), expected.as_mut_ptr()))?;
        let mut request =
            rig.team.raw().init(&call(src.start.add(skews[0]), dst.start.add(skews[1])))?;
        if post == Post::HostDriven {
            request.post()?
        } else {
            request.post_on(rig.stream.raw())?
        }
        request.wait()?;
    }
    let result = rig.read(&dst)?.split_off(skews[1]);
    assert!(result == expected, "{op:?} of {datatype} at {skews:?}, {post:?}");
    Ok(())
}

#[test]
fn every_type_and_operation_gives_the_bits_of_the_host() {
    ranks(3).run(|context| {
        let rig = Rig::new(context)?;
        let pairs = Datatype::predefined()
            .flat_map(|datatype| Op::predefined().map(move |op| (datatype, op)));
        for (index, (datatype, op)) in pairs
            .filter(|(datatype, op)| ucc::internals::Reducer::new(*datatype, op).is_ok())
            .enumerate()
        {
            let width = datatype.bytes();
            let skews = [[0, 0], [width * rig.team.rank(), width], [1, 3]][index % 3];
            compare(&rig, datatype, &op, 333, skews, POSTS[index % 2])?;
        }
        Ok(())
    });
}

#[test]
fn half_precision_rounds_as_on_the_host() {
    ranks(2).env("UCC_TL_CUDA_MAX_SMS", 1).run(|context| {
        let rig = Rig::new(context)?;
        for datatype in [Datatype::Float16, Datatype::Bfloat16] {
            for op in [Op::Sum, Op::Prod, Op::Avg] {
                compare(&rig, datatype, &op, 100_003, [0, 0], Post::HostDriven)?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_reduction_of_the_users_runs_on_the_host() {
    ranks(3).run(|context| {
        let Rig { team, gpu, stream } = Rig::new(context)?;
        let widest = Reduction::from_fn(|a: [i32; 3], b: [i32; 3]| {
            [a[0].min(b[0]), a[1].max(b[1]), a[2] + b[2]]
        });
        let rank = team.rank() as i32;
        let call = || {
            Ok(Allreduce::in_place(
                DeviceBuffer::from_slice(&gpu, &[[rank, rank, 1]; 50])?,
                widest.clone(),
            ))
        };
        for request in [team.post(call()?)?, team.post_on(call()?, &stream)?] {
            assert_eq!(request.wait()?.dst.to_vec()?, [[0, 2, 3]; 50]);
        }
        Ok(())
    });
}

/// A launch takes 72 inputs, and the host takes more.
#[test]
fn stand_in_a_reduction_of_more_inputs_than_one_launch_takes() {
    ranks(74).env("UCC_TUNE", "reduce:@direct").run_threads(|context| {
        let Rig { team, gpu, .. } = Rig::new(context)?;
        let src = DeviceBuffer::from_slice(&gpu, &[team.rank() as f32; 9])?;
        let request = team.post(Reduce::new(src, DeviceBuffer::zeroed(&gpu, 9)?, Op::Avg, 0))?;
        assert_eq!(request.route().algorithm, "direct");
        let result = request.wait()?.dst.to_vec()?;
        assert!(team.rank() > 0 || result == [36.5; 9]);
        Ok(())
    });
}
