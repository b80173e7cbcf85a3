//! How long one rank takes to build its default plan in a team of 4,096.

use std::hint::black_box;
use std::time::Duration;

use criterion::Criterion;
use ucc_cl_hier::scale::Job;
use ucc_plan::{Collective, Params};

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .sample_size(20)
        .configure_from_args();
    for (nodes, ranks_per_node) in [(512, 8), (4096, 1)] {
        for block_bytes in [8, (1 << 20) + 8] {
            let mut group =
                criterion.benchmark_group(format!("{nodes}x{ranks_per_node}/{block_bytes}"));
            for collective in Collective::ALL {
                let job = Job::new(collective, block_bytes, nodes, ranks_per_node);
                let algorithm = job.default_algorithm();
                // Rank 0 is the root and a leader, so its plan is the largest.
                group.bench_function(format!("{collective}/{}", algorithm.name), |bencher| {
                    bencher.iter(|| job.plan(algorithm, &Params::default(), black_box(0)));
                });
            }
            group.finish();
        }
    }
    criterion.final_summary();
}
