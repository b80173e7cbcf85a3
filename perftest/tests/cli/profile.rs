//! `UCC_PROFILE` writes a Chrome trace, which `replay` runs.

use serde_json::Value;
use ucc::*;

use crate::run::{Run, folder, perftest};

const RANKS: usize = 3;

/// Records every collective, a sub-team, tags in different orders, and sends.
fn record(path: &std::path::Path) {
    let mut config = Config::default();
    config.set("UCC_PROFILE", path.to_str().unwrap());
    let job = |context: &Context| {
        let (world, me) = (context.world(), context.world().rank());
        for collective in Collective::ALL {
            ucc_tests::Case::new(collective, 5).check(world)?;
        }
        if let Some(pair) = world.subset(&[2, 0])? {
            pair.run(Bcast::new([1u16; 9], 0))?;
        }
        let post = |tag: usize| {
            world.post(Allreduce::in_place(vec![1.0f32; 1 + tag % 3], Op::Sum).tag(tag as u16 % 3))
        };
        (me..me + 3)
            .map(post)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .try_for_each(|it| it.wait().map(drop))?;
        world.run(SendTo::new([1u8; 7], (me + 1) % RANKS, 4))?;
        world.run(RecvFrom::new([0u8; 7], (me + 2) % RANKS, 4))
    };
    Context::builder().config(config).run_threads(RANKS, job).unwrap();
}

#[test]
fn a_profile_is_whole_json_with_an_end_for_each_post_and_can_be_replayed() {
    let (file, files) = (folder("profile").join("calls.json"), folder("profiles"));
    std::fs::write(&file, "what an earlier job has left").unwrap();
    record(&file);
    record(&files.join("rank-%r.json"));
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let count =
        |phase| events.iter().filter(|event| event["ph"] == phase && event["ts"].is_f64()).count();
    let calls = RANKS * (Collective::ALL.len() + 5) + 2;
    assert_eq!([count("b"), count("e")], [calls; 2]);
    for path in [file, files] {
        let report = perftest("replay --np 3").arg(path).text();
        assert!(report.contains("UCC_PROFILE") && report.contains("reduce_scatterv"), "{report}");
    }
}

#[test]
fn a_file_that_cannot_be_written_fails_the_set_up() {
    let ended = perftest("-c barrier")
        .env("UCC_PROFILE", folder("no profile").join("missing/calls.json"))
        .end();
    assert!(
        ended.code != Some(0) && ended.stderr.contains("cannot write UCC_PROFILE="),
        "{ended:?}"
    );
}
