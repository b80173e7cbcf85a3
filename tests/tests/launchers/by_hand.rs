//! Ranks that are started with variables, and launchers that the library does not know.

use ucc::Context;
use ucc_tests::Ranks;

use crate::{is_refused, launch, meet};

/// Starts rank 0 on this host and rank 1 on node-b, after `preparation`.
fn pair(preparation: &str, variables: &str) -> String {
    format!(
        r#"{preparation}
        job="UCC_WORLD_SIZE=2 UCC_MASTER_PORT=24000 UCC_JOB_KEY=key {variables}"
        ssh node-b $job UCC_RANK=1 "$@" &
        env $job UCC_RANK=0 "$@"
        wait $!"#
    )
}

#[test]
#[ignore = "needs root"]
fn as_root_rank_0_takes_ipv4_where_ipv6_sockets_do_not_by_default() {
    // The setting is the network namespace's own.
    let script = pair("echo 1 >/proc/sys/net/ipv6/bindv6only", "UCC_MASTER_ADDR=node-a");
    launch("node-a", &script, 2, || meet("ucc_run", "ab"));
}

#[test]
#[ignore = "needs root"]
fn as_root_the_address_may_be_one_that_is_forwarded_to_rank_0() {
    let forward = r#"on login python3 -c '
import socket, threading
def pump(source, target):
    while data := source.recv(65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)
listener = socket.create_server(("", 24000))
while True:
    with listener.accept()[0] as near, socket.socket() as far:
        if far.connect_ex(("node-a", 24000)) == 0:
            back = threading.Thread(target=pump, args=(far, near))
            back.start()
            pump(near, far)
            back.join()
' &"#;
    launch("node-a", &pair(forward, "UCC_MASTER_ADDR=10.9.0.3"), 2, || meet("ucc_run", "ab"));
}

#[test]
#[ignore = "needs root"]
fn as_root_an_address_that_looks_wrong_is_warned_of_long_before_the_timeout() {
    let script = pair("", "UCC_MASTER_ADDR=typo UCC_BOOTSTRAP_TIMEOUT=4s");
    launch("node-a", &script, 2, || is_refused("UCC_BOOTSTRAP_TIMEOUT")).inspect(|outputs| {
        for warning in ["WARN rank 1 is still trying", "WARN rank 0 is still waiting"] {
            assert!(outputs[0].contains(warning), "{outputs:?}");
        }
    });
}

#[test]
fn an_unknown_launcher_is_refused_or_warned_of() {
    let alone = || Ranks::new(1).env("UCC_RANK", "").env("UCC_WORLD_SIZE", "");
    alone().env("PALS_RANKID", 1).run_bare(|_| is_refused("PALS_RANKID"));
    for (name, warnings) in
        [("JOB_COMPLETION_INDEX", 1), ("SLURM_PROCID", 1), ("ACME_RANK", 1), ("LORA_RANK", 0)]
    {
        let job =
            alone().env(name, 1).env("ACME_WORLD_SIZE", 2).run(|_| Context::from_env().map(drop));
        job.inspect(|outputs| {
            assert_eq!(outputs[0].matches(name).count(), warnings, "{outputs:?}")
        });
    }
}
