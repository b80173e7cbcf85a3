//! Nodes in network namespaces of their own, on a switch that can count and cut.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ucc::*;
use ucc_tests::{Case, Ranks};

use crate::{HUGE, on_nodes};

/// Tells the ranks which process holds the switch's namespace.
const SWITCH: &str = "UCC_TEST_SWITCH";

/// A namespace. Its process ends when its input closes, however the test ends.
struct Namespace(Child);

impl Namespace {
    fn new() -> Self {
        // UCX lists the devices in /sys, which shows those of the namespace that mounted it.
        let script = "mount -t sysfs sysfs /sys && ip link set lo up && echo ready && exec cat";
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount", "sh", "-c", script]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let namespace = Self(child);
        assert_eq!(line, "ready\n", "cannot make a network namespace");
        namespace
    }

    fn id(&self) -> String {
        self.0.id().to_string()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // This closes its input first.
        self.0.wait().unwrap();
    }
}

fn entering(namespace: &str) -> [String; 5] {
    ["nsenter", "--net", "--mount", "--target", namespace].map(String::from)
}

fn run_in(namespace: &str, script: &str) {
    let [program, arguments @ ..] = entering(namespace);
    let status = Command::new(program).args(arguments).args(["sh", "-ec", script]).status();
    assert!(status.unwrap().success(), "{script}");
}

/// A job whose nodes are joined by a switch, and the namespaces that it needs while it runs.
fn on_switch(nodes: &[usize]) -> (Ranks, Vec<Namespace>) {
    let mut job = on_nodes(nodes).watchdog(Duration::from_secs(30)).env("UCX_NET_DEVICES", "wire");
    if Ranks::is_rank() {
        return (job, Vec::new());
    }
    let switch = Namespace::new();
    run_in(&switch.id(), "ip link add switch up type bridge");
    let mut namespaces =
        Vec::from_iter((0..=*nodes.iter().max().unwrap()).map(|_| Namespace::new()));
    for (node, namespace) in namespaces.iter().enumerate() {
        let (id, host) = (namespace.id(), node + 1);
        let plug =
            format!("ip link add port{node} up master switch type veth peer name wire netns {id}");
        run_in(&switch.id(), &plug);
        run_in(&id, &format!("ip address add 10.0.0.{host}/24 dev wire; ip link set wire up"));
    }
    for namespace in &namespaces {
        // UCX passes over a device until the kernel has noticed its carrier.
        run_in(
            &namespace.id(),
            "timeout 9 sh -c 'until grep -qx up /sys/class/net/wire/operstate; do sleep 0.05; done'",
        );
    }
    for (rank, &node) in nodes.iter().enumerate() {
        job = job.rank_prefix(rank, &entering(&namespaces[node].id()));
    }
    job = job
        .env("UCC_MASTER_ADDR", "10.0.0.1")
        .env("UCC_MASTER_PORT", 24000)
        .env(SWITCH, switch.id());
    namespaces.push(switch);
    (job, namespaces)
}

#[test]
#[ignore = "needs network namespaces"]
fn as_root_a_hierarchical_allreduce_moves_the_vector_once_each_way() {
    let (job, _namespaces) = on_switch(&[0, 0, 0, 0, 1, 1, 1, 1]);
    job.run(|context| {
        let world = context.world();
        let sent = || {
            let text = std::fs::read_to_string("/sys/class/net/wire/statistics/tx_bytes").unwrap();
            text.trim().parse::<usize>().unwrap()
        };
        let mut vector = vec![world.rank() as u32; 1 << 20];
        world.barrier()?;
        let before = sent();
        world.barrier()?;
        world.run(Allreduce::in_place(&mut vector, Op::Sum))?;
        world.barrier()?;
        let times = (sent() - before) as f64 / size_of_val(&vector[..]) as f64;
        assert!((1.0..=1.1).contains(&times), "the node sent {times} times the vector");
        assert!(vector.iter().all(|&sum| sum == 28));
        Ok(())
    });
}

/// Cuts rank 1's link by `script`, in the switch, and expects both ranks to miss each other.
fn cut(script: &str, has_talked: bool, count: usize) {
    let (job, _namespaces) = on_switch(&[0, 1]);
    job.run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        if has_talked {
            Case::new(Collective::Alltoall, 40_000).check(world)?;
        }
        let mut data = vec![0u32; count];
        std::thread::sleep(Duration::from_millis(500));
        let script = script.to_owned();
        // Ranks that have talked go on doing so until the cut.
        let cutter = std::thread::spawn(move || run_in(&std::env::var(SWITCH).unwrap(), &script));
        while !has_talked && !cutter.is_finished() {
            std::thread::yield_now();
        }
        let (error, waited) = loop {
            let start = Instant::now();
            if let Err(error) = world.run(Allreduce::in_place(&mut data, Op::Max)) {
                break (error, start.elapsed());
            }
        };
        println!("after {waited:?}: {error}");
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(1 - me)), "{error}");
        // The keepalives take 4 s. The rest is for a loaded machine.
        assert!(waited < Duration::from_secs(7), "{waited:?}");
        Ok(())
    })
    .inspect(|outputs| println!("{}", outputs.concat()));
}

const PULL_THE_PLUG: &str = "ip link set port1 down";
const DROP_SILENTLY: &str = "ip link set port1 nomaster";

#[test]
#[ignore = "needs network namespaces"]
fn as_root_a_pulled_plug_is_an_error() {
    cut(PULL_THE_PLUG, true, 1);
}

#[test]
#[ignore = "needs network namespaces"]
fn as_root_a_link_that_goes_silent_in_a_transfer_is_an_error() {
    cut(DROP_SILENTLY, true, HUGE);
}

#[test]
#[ignore = "needs network namespaces"]
fn as_root_a_link_that_goes_silent_before_the_first_call_is_an_error() {
    cut(DROP_SILENTLY, false, 1);
}
