//! Device memory gives the bits of rank order, as host memory does.

use ucc::*;
use ucc_fake_cuda::FakeCuda;
use ucc_tests::sums::{FLOATS, Stretch, Sums, on_host};
use ucc_tests::{Ranks, configured, datagram_transport};

use crate::rig::{Allocator, POSTS, Post, Rig};
use crate::{GpuRanks, ranks};

fn on_device(
    rig: &Rig,
    post: Post,
    mut call: raw::Call,
    [src, dst]: [&mut [u8]; 2],
) -> Result<&'static str> {
    let sides = [rig.upload(Allocator::Device, src)?, rig.upload(Allocator::Device, dst)?];
    [call.src.base, call.dst.base] = [sides[0].start, sides[1].start];
    (call.src.memory, call.dst.memory) = (Memory::Device, Memory::Device);
    // SAFETY: the buffers are as the call describes them, and outlive the wait.
    let mut request = unsafe { rig.team.raw().init(&call) }?;
    match post {
        Post::HostDriven => request.post()?,
        // SAFETY: as above, and so does the stream.
        Post::OnStream => unsafe { request.post_on(rig.stream.raw()) }?,
    }
    request.wait()?;
    dst.copy_from_slice(&rig.read(&sides[1])?);
    Ok(request.route().algorithm)
}

/// Calls `check` for sums and averages of `types`, with the two posts in turn.
fn each_call(
    rig: &Rig,
    types: &[Datatype],
    check: impl Fn(&Sums, &Op, Stretch, Post) -> Result<()>,
) -> Result<()> {
    let pairs = types.iter().flat_map(|&datatype| [(datatype, Op::Sum), (datatype, Op::Avg)]);
    for (index, (datatype, op)) in pairs.enumerate() {
        let sums = Sums::new(rig.team, datatype, op.clone());
        let turn = index + index / 2 + rig.team.size();
        // The longer one takes two shots.
        for stretch in Stretch::all(&[[301, 70_001][usize::from(turn.is_multiple_of(4))]], turn) {
            check(&sums, &op, stretch, POSTS[(turn + stretch.variant / 2) % 2])?;
        }
    }
    Ok(())
}

fn check_exactly(context: &Context, types: &[Datatype]) -> Result<()> {
    let rig = &Rig::new(context)?;
    each_call(rig, types, |sums, _, stretch, post| {
        sums.check(stretch, &|call, sides| on_device(rig, post, call, sides)).map(drop)
    })
}

#[test]
fn sixteen_bit_sums_round_once_and_reproducible_ones_keep_the_order() {
    for size in 3..=9 {
        ranks(size).env("UCC_OVERSUBSCRIBED", ["y", "n"][size % 2]).run_bare(|_| {
            check_exactly(&Context::from_env()?, &FLOATS[..2])?;
            check_exactly(&Context::builder().reproducible(true).build()?, &FLOATS[2..])
        });
    }
}

#[test]
fn ranks_on_the_host_and_on_a_device_agree() {
    ranks(5).env("UCC_REPRODUCIBLE", "y").run(|context| {
        let rig = &Rig::new(context)?;
        each_call(rig, &FLOATS, |sums, _, stretch, _| {
            let algorithm = sums.check(stretch, &|call, sides| match rig.team.rank() % 2 {
                0 => on_device(rig, Post::HostDriven, call, sides),
                _ => on_host(rig.team, call, sides),
            });
            algorithm.map(drop)
        })
    });
}

#[test]
fn stand_in_nodes_keep_the_order_and_averages_finite() {
    Ranks::on_nodes(&[0, 1, 0, 0, 1]).on(&FakeCuda::new()).run_bare(|_| {
        let builder = configured(&[])?.transport(datagram_transport());
        check_exactly(&builder.clone().reproducible(true).build()?, &FLOATS)?;
        let context = builder.build()?;
        let rig = &Rig::new(&context)?;
        each_call(rig, &FLOATS, |sums, op, stretch, post| {
            if matches!(op, Op::Avg) {
                sums.check_roughly(stretch, &|call, sides| on_device(rig, post, call, sides))?;
            }
            Ok(())
        })
    });
}
