//! Nodes in network namespaces of their own, on a switch that can count, cut, slow down and lose.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ucc::*;
use ucc_tests::{Case, Ranks, mix};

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

#[test]
#[ignore = "needs network namespaces"]
fn as_root_a_last_broadcast_over_a_slow_link_outlives_its_root() {
    let (job, namespaces) = on_switch(&[0, 1]);
    let shape = "tc qdisc add dev wire root tbf rate 2mbit burst 32k latency 200ms";
    namespaces.iter().take(2).for_each(|node| run_in(&node.id(), shape));
    // With such room in its socket, the root is done with each call long before its bytes have left.
    job.env("UCX_TCP_SNDBUF", "4M").env("UCC_TL_UCP_EAGER_MAX", "inf").run(|context| {
        context.world().barrier()?;
        let mut data = vec![u8::from(context.world().rank() == 0); 800_000];
        context.world().run(Bcast::new(&mut data, 0))?;
        assert!(data.iter().all(|&byte| byte == 1));
        Ok(())
    });
}

/// A new device in a namespace, whose Ethernet frames are read from and written to the file.
fn tap(namespace: &str, name: &str) -> File {
    let namespace = File::open(format!("/proc/{namespace}/ns/net")).unwrap();
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[16..18].copy_from_slice(&((libc::IFF_TAP | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: only the new thread changes its namespace, and the request is a whole `ifreq`.
    let make = move || unsafe {
        assert_eq!(libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET), 0);
        let tap = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
        assert_eq!(libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()), 0);
        tap
    };
    std::thread::spawn(make).join().unwrap()
}

/// Puts a relay between rank 1 and the switch, which drops the frames that `is_lost`. Not every
/// kernel has netem. The relay ends when its devices are deleted.
fn lose_frames(switch: &str, is_lost: fn(u64, &[u8]) -> bool) {
    let taps = ["near", "far"].map(|name| tap(switch, name));
    let wiring = "ip link add side up type bridge; ip link set port1 master side
        ip link set near up master switch; ip link set far up master side";
    run_in(switch, wiring);
    for side in 0..2 {
        let [mut from, mut to] = [side, 1 - side].map(|side| taps[side].try_clone().unwrap());
        std::thread::spawn(move || {
            let (mut frame, mut number) = ([0; 2048], side as u64);
            while let Ok(bytes) = from.read(&mut frame) {
                number += 2;
                if !is_lost(number, &frame[..bytes]) {
                    let _ = to.write(&frame[..bytes]);
                }
            }
        });
    }
}

/// Runs calls with pauses longer than the peer timeout between them, over a link that loses frames.
fn survive_losses(is_lost: fn(u64, &[u8]) -> bool, nodes: &[usize]) {
    let (job, namespaces) = on_switch(nodes);
    let switch = namespaces.last().map(Namespace::id);
    switch.iter().for_each(|switch| lose_frames(switch, is_lost));
    job.watchdog(Duration::from_secs(90)).run(|context| {
        for pause in [5, 0] {
            Case::new(Collective::Alltoall, 5_000).check(context.world())?;
            std::thread::sleep(Duration::from_secs(pause));
        }
        Ok(())
    });
    switch.iter().for_each(|switch| run_in(switch, "ip link del near; ip link del far"));
}

#[test]
#[ignore = "needs network namespaces"]
fn as_root_a_link_that_loses_5_percent_loses_no_rank() {
    survive_losses(|number, _| mix(&[number]).is_multiple_of(20), &[0, 0, 1, 1]);
}

/// What chance does now and then on a lossy link.
#[test]
#[ignore = "needs network namespaces"]
fn as_root_a_connection_that_loses_all_its_keepalives_is_kept_while_others_answer() {
    static UNLUCKY: std::sync::OnceLock<[u8; 2]> = std::sync::OnceLock::new();
    static LAST_DATA: std::sync::Mutex<Option<Instant>> = std::sync::Mutex::new(None);
    let is_lost = |_, frame: &[u8]| {
        // An IPv4 frame of TCP with timestamps and no payload, after half a second of quiet.
        let (is_tcp, is_empty) = (frame.len() >= 54 && frame[23] == 6, frame.len() == 66);
        let mut last_data = LAST_DATA.lock().unwrap();
        if is_tcp && !is_empty {
            *last_data = Some(Instant::now());
        }
        let is_idle = last_data.is_some_and(|time| time.elapsed() > Duration::from_millis(500));
        let ports = || [frame[34] ^ frame[36], frame[35] ^ frame[37]];
        is_tcp && is_empty && is_idle && *UNLUCKY.get_or_init(ports) == ports()
    };
    survive_losses(is_lost, &[0, 0, 1, 1]);
}
