//! Contexts made from MPI communicators, with MPI's own collectives as the oracle.

use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::topology::{Color, SimpleCommunicator};
use mpi::traits::*;
use ucc::*;
use ucc_tests::{Ranks, mix};

/// Runs both libraries on copies of `initial`, and compares the results.
#[track_caller]
fn agree(
    initial: &[i64],
    ours: impl FnOnce(&mut [i64]) -> Result<()>,
    theirs: impl FnOnce(&mut [i64]),
) {
    let (mut result, mut expected) = (initial.to_vec(), initial.to_vec());
    ours(&mut result).unwrap();
    theirs(&mut expected);
    assert!(result == expected);
}

/// Blocks as MPI takes them: counts, and displacements that pack them.
fn packed(counts: &[usize]) -> (Vec<i32>, Vec<i32>) {
    let start = |block| counts[..block].iter().sum::<usize>() as i32;
    (counts.iter().map(|&count| count as i32).collect(), (0..counts.len()).map(start).collect())
}

fn compare(mpi: &SimpleCommunicator, team: &Team, count: usize) {
    let (me, size) = (team.rank(), team.size());
    assert_eq!((me as i32, size as i32), (mpi.rank(), mpi.size()));
    let value = |index| i64::from(mix(&[me as u64, index as u64]) as i16);
    let (all, blank) = (&Vec::from_iter((0..size * count).map(value))[..], &vec![-1; size * count]);
    let (one, root) = (&all[..count], size - 1);
    let at_root = mpi.process_at_rank(root as i32);

    agree(blank, |dst| team.run(Allgather::new(one, dst)), |dst| mpi.all_gather_into(one, dst));
    agree(blank, |dst| team.run(Alltoall::new(all, dst)), |dst| mpi.all_to_all_into(all, dst));
    agree(all, |dst| team.run(Bcast::new(dst, root)), |dst| at_root.broadcast_into(dst));
    agree(
        blank,
        |dst| team.run(Gather::new(one, dst, root)),
        |dst| match me == root {
            true => at_root.gather_into_root(one, dst),
            false => at_root.gather_into(one),
        },
    );
    agree(
        one,
        |dst| team.run(Scatter::new(all, dst, root)),
        |dst| match me == root {
            true => at_root.scatter_into_root(all, dst),
            false => at_root.scatter_into(dst),
        },
    );
    for (op, theirs) in [
        (Op::Sum, SystemOperation::sum()),
        (Op::Max, SystemOperation::max()),
        (Op::Min, SystemOperation::min()),
        (Op::BitXor, SystemOperation::bitwise_xor()),
    ] {
        let op = &Reduction::from(op);
        agree(
            all,
            |dst| team.run(Allreduce::new(all, dst, op)),
            |dst| mpi.all_reduce_into(all, dst, theirs),
        );
        agree(
            one,
            |dst| team.run(ReduceScatter::new(all, dst, op)),
            |dst| mpi.reduce_scatter_block_into(all, dst, theirs),
        );
        agree(
            all,
            |dst| team.run(Reduce::new(all, dst, op, root)),
            |dst| match me == root {
                true => at_root.reduce_into_root(all, dst, theirs),
                false => at_root.reduce_into(all, theirs),
            },
        );
    }

    let length = |from: usize, to: usize| mix(&[from as u64, to as u64]) as usize % (count + 1);
    let lengths = |length: &dyn Fn(usize) -> usize| Vec::from_iter((0..size).map(length));
    let counts = &lengths(&|from| length(from, 0));
    let (own, (theirs, starts)) = (&all[..counts[me]], packed(counts));
    agree(
        blank,
        |dst| team.run(Allgatherv::new(own, Blocks::packed(dst, counts))),
        |dst| {
            mpi.all_gather_varcount_into(own, &mut PartitionMut::new(dst, &*theirs, &*starts));
        },
    );
    agree(
        blank,
        |dst| team.run(Gatherv::new(own, Blocks::packed(dst, counts), root)),
        |dst| match me == root {
            true => at_root
                .gather_varcount_into_root(own, &mut PartitionMut::new(dst, &*theirs, &*starts)),
            false => at_root.gather_varcount_into(own),
        },
    );
    agree(
        own,
        |dst| team.run(Scatterv::new(Blocks::packed(all, counts), dst, root)),
        |dst| match me == root {
            true => {
                at_root.scatter_varcount_into_root(&Partition::new(all, &*theirs, &*starts), dst)
            }
            false => at_root.scatter_varcount_into(dst),
        },
    );
    let (sent, received) = (&lengths(&|to| length(me, to)), &lengths(&|from| length(from, me)));
    agree(
        blank,
        |dst| team.run(Alltoallv::new(Blocks::packed(all, sent), Blocks::packed(dst, received))),
        |dst| {
            let (sent, received) = (packed(sent), packed(received));
            let src = Partition::new(all, sent.0, sent.1);
            mpi.all_to_all_varcount_into(&src, &mut PartitionMut::new(dst, received.0, received.1));
        },
    );
}

#[test]
#[ignore = "needs MPI"]
fn collectives_agree_with_mpi_on_the_world_and_on_a_split() {
    let mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "5"];
    Ranks::new(5).run_under(&mpirun, || {
        let universe = mpi::initialize().expect("MPI is not yet initialised");
        let world = universe.world();
        let color = Color::with_value(world.rank() % 2);
        let half = world.split_by_color_with_key(color, -world.rank()).expect("it has a colour");
        for communicator in [&world, &half] {
            let context = Context::from_mpi(communicator)?;
            for count in [1, 77, 30_001] {
                compare(communicator, context.world(), count);
            }
        }
        Ok(())
    });
}
