//! What containers and stock kernels change within a node.

use std::os::unix::process::parent_id;
use std::time::Duration;

use ucc::{Allreduce, Context, Op, RecvFrom, Result, SharedBuffer, Transfers};
use ucc_tests::{Case, Ranks};

fn words(text: &str) -> Vec<String> {
    text.split(' ').map(String::from).collect()
}

fn shares_memory(context: &Context) -> Result<()> {
    let world = context.world();
    Case::all(&[33_000]).step_by(5).try_for_each(|case| case.check(world).map(drop))?;
    let mut shared = SharedBuffer::from_slice(&vec![1; 1 << 18])?;
    world.run(Allreduce::in_place(&mut shared, Op::Sum))?;
    assert!(shared.iter().all(|&sum| sum == world.size()));
    assert!(context.path_counters().iter().any(|(path, count)| path == "shm.mapped" && *count > 0));
    Ok(())
}

#[test]
#[ignore = "needs root, since other users may not be allowed a user namespace"]
fn as_root_ranks_in_user_namespaces_keep_shared_memory() {
    let same_number = words("unshare --user --map-current-user");
    let job = || Ranks::new(3).env("UCC_TLS", "shm");
    (0..3).fold(job(), |job, rank| job.rank_prefix(rank, &same_number)).run(shares_memory);
    let other_number = words("unshare --user --map-user 1234");
    job().env("UCC_RUN_PID", 1).rank_prefix(1, &other_number).run(shares_memory);
}

#[test]
#[ignore = "needs root, since other users may not be allowed a user namespace"]
fn as_root_a_timeout_says_what_a_rank_in_another_user_namespace_does() {
    let prefix = words("unshare --user --map-current-user");
    let job = (0..3).fold(Ranks::new(3), |job, rank| job.rank_prefix(rank, &prefix));
    job.expect_death(1).expect_death(2).run(|context| {
        let world = context.world();
        // A timeout fails its team, so each receive has its own.
        let teams = [world.split(Some(0), 0)?.unwrap(), world.split(Some(0), 0)?.unwrap()];
        world.barrier()?;
        // SAFETY: takes no pointer.
        (world.rank() == 2).then(|| unsafe { libc::raise(libc::SIGSTOP) });
        (world.rank() == 1).then(|| std::thread::sleep(Duration::from_secs(600)));
        let receives = [(1, "is outside the library"), (2, "is stopped")];
        for (team, (peer, state)) in teams.iter().zip(receives) {
            let receive = RecvFrom::new([0], peer, 0).timeout(Duration::from_secs(2));
            let error = team.run(receive).unwrap_err().to_string();
            assert!(error.contains(state), "{error}");
        }
        Ok(())
    });
}

#[test]
fn only_a_launcher_and_its_descendants_may_read_a_rank() {
    const LINE: &str = "and its descendants may read";
    let job = || Ranks::new(2).env("UCC_LOG_LEVEL", "debug");
    let launched = || job().env("UCC_RUN_PID", std::process::id());
    let script = ["sh", "-c", r#""$@"; exit $?"#, "script"].map(String::from);
    let is_wrapped = |context: &Context| {
        let is_childs = std::env::var("UCC_RUN_PID").unwrap() == parent_id().to_string();
        assert_eq!(is_childs, context.world().rank() == 0);
        Ok(())
    };
    launched().rank_prefix(1, &script).run(is_wrapped).inspect(|outputs| {
        let expected = format!("process {} {LINE}", std::process::id());
        assert!(outputs.iter().all(|output| output.contains(&expected)), "{outputs:?}");
    });
    for job in [job(), launched().env("UCC_TL_SHM_ALLOW_PTRACE", "n")] {
        job.run(|_| Ok(())).inspect(|outputs| assert!(!outputs.concat().contains(LINE)));
    }
}

#[test]
#[ignore = "needs root"]
fn as_root_a_cpu_quota_makes_ranks_outnumber_cores() {
    for (quota, is_scarce) in [("10000", true), ("200000", false), ("max", false)] {
        // The files are stand-ins, in a mount namespace: no real quota applies.
        let script = format!(
            r#"mount -t tmpfs tmpfs /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir cpu
            echo {quota} 100000 | tee cpu.max >cpu/cpu.max
            export UCC_WORLD_SIZE=2 UCC_JOB_KEY=$$ UCC_LOG_LEVEL=debug
            UCC_RANK=1 "$@" & UCC_RANK=0 "$@"; wait $!"#
        );
        let command = ["unshare", "--mount", "sh", "-ec", &script, "script"];
        let job = Ranks::new(2).run_under(&command, || Context::from_env()?.world().barrier());
        job.inspect(|outputs| {
            assert_eq!(
                outputs[0].contains("a CPU quota leaves one core"),
                is_scarce,
                "{outputs:?}"
            );
        });
    }
}
