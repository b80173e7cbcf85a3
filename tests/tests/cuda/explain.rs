//! What `ucc_info --explain` counts from the plans is what the driver is given.

use ucc::internals::scale::Job;
use ucc::internals::select::{Query, Selector};
use ucc::internals::{self, DeviceCost};
use ucc::*;
use ucc_fake_cuda::{FakeCuda, count};
use ucc_tests::{Case, Ranks};

use crate::GpuRanks;
use crate::rig::{Post, Rig};

fn explained(context: &Context, case: &Case) -> Result<DeviceCost> {
    let team = context.world().raw();
    let mut job = Job::new(case.collective, case.count, 1, team.size());
    job.topology = team.topology().clone();
    let (shape, topology, transports) = (&job.shape, &job.topology, &["shm", "cuda"]);
    let query =
        Query { shape, bytes: job.collective_bytes(), on_device: true, topology, transports };
    let choice = Selector::new(team.context().config(), &internals::layers())?.select(&query)?;
    let plans = (0..team.size()).map(|rank| job.plan(choice.algorithm, &choice.params, rank));
    Ok(DeviceCost::of(plans, job.block_bytes))
}

#[test]
fn stand_in_explain_counts_the_signals_and_the_bytes_of_a_call() {
    use Collective::*;
    const SIZE: usize = 4;
    for tune in ["", "@ring#alltoall:@bruck#reduce:@dbt#gather,scatter:@knomial"] {
        let job = Ranks::new(SIZE).on(&FakeCuda::new().devices(SIZE)).env("UCC_TUNE", tune);
        job.env("UCC_TL_CUDA_ALLREDUCE_RING_PIPELINE", "fragsize=200K").run(|context| {
            let rig = Rig::new(context)?;
            // Opening the GPU tries one write.
            rig.check(&Case::new(Alltoall, 1), Post::HostDriven)?;
            let collectives =
                [Alltoall, Allgather, Bcast, Gather, Scatter, Allreduce, Reduce, ReduceScatter];
            for (collective, bytes) in
                collectives.into_iter().flat_map(|it| [(it, 8), (it, 600_000)])
            {
                let case = Case { datatype: Datatype::Uint8, ..Case::new(collective, bytes) };
                let read = || {
                    let from = (0..SIZE).map(|gpu| count(&format!("peer bytes from {gpu}")));
                    Vec::from_iter(
                        ["stream writes", "stream waits"].map(count).into_iter().chain(from),
                    )
                };
                let before = read();
                rig.check(&case, Post::OnStream)?;
                let mine = Vec::from_iter(read().iter().zip(before).map(|(now, then)| now - then));
                let mut all = vec![0; SIZE * mine.len()];
                rig.team.run(ucc::Allgather::new(&mine, &mut all))?;

                let column = |at: usize| all.chunks(mine.len()).map(move |rank| rank[at] as usize);
                let cost = explained(context, &case)?;
                let signals = [0, 1].map(|at| column(at).max());
                assert_eq!(signals, [cost.writes, cost.waits].map(Some), "{collective} of {bytes}");
                // The stand-in counts the bytes of copies, and not those that a reduction reads.
                let leaving = (0..SIZE).map(|gpu| column(2 + gpu).sum::<usize>());
                let entering =
                    all.chunks(mine.len()).map(|it| it[2..].iter().sum::<u64>() as usize);
                let busiest = leaving.chain(entering).max();
                assert!(
                    collective.reduces() || busiest == Some(cost.busiest_link_bytes),
                    "{collective}"
                );
            }
            Ok(())
        });
    }
}
