//! When UCX is loaded, how it is configured, and whom it connects to.

use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{BorrowedFd, OwnedFd};

use ucc::*;
use ucc_tests::{Case, Ranks, configured, mix};

use crate::{LARGE, carried_by, on_nodes, over_tcp};

/// Copies of this process's TCP sockets.
fn own_sockets() -> impl Iterator<Item = TcpStream> {
    let entries = Vec::from_iter(std::fs::read_dir("/proc/self/fd").unwrap().flatten());
    let copy = |entry: std::fs::DirEntry| {
        entry.path().read_link().ok()?.to_str()?.strip_prefix("socket:")?;
        // SAFETY: the descriptor was open just now, and is only duplicated.
        let descriptor =
            unsafe { BorrowedFd::borrow_raw(entry.file_name().to_str()?.parse().ok()?) };
        Some(TcpStream::from(descriptor.try_clone_to_owned().ok()?))
    };
    let sockets = Vec::from_iter(entries.into_iter().filter_map(copy));
    // Only TCP has that option.
    sockets.into_iter().filter(|socket| socket.nodelay().is_ok())
}

fn listening_addresses() -> Vec<SocketAddr> {
    let listeners = own_sockets().filter(|socket| socket.peer_addr().is_err());
    listeners.map(|socket| TcpListener::from(OwnedFd::from(socket)).local_addr().unwrap()).collect()
}

#[test]
fn a_job_on_one_node_neither_loads_ucx_nor_opens_a_port() {
    over_tcp(Ranks::new(2)).run(|context| {
        Case::new(Collective::Allreduce, 1000).check(context.world())?;
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libucp"));
        assert_eq!(own_sockets().count(), 0);
        Ok(())
    });
}

#[test]
fn an_absent_ucx_is_explained_to_every_rank() {
    on_nodes(&[0, 1]).env("UCC_TL_UCP_LIBRARY", "/nowhere/libucp.so.0").run_bare(|_| {
        let error = Context::from_env().unwrap_err().to_string();
        for part in ["the 2 nodes", "/nowhere/libucp.so.0", "UCC_TL_UCP_LIBRARY"] {
            assert!(error.contains(part), "{error}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs UCX"]
fn ucx_settings_and_net_devices_are_honoured() {
    on_nodes(&[0, 1]).rank_env(1, "UCX_NET_DEVICES", "no_such_device").run_bare(|_| {
        let error = Context::from_env().unwrap_err();
        assert!(error.rank() == Some(1) || error.to_string().contains("rank 1"), "{error}");
        assert!(error.to_string().contains("UCX_NET_DEVICES"), "{error}");
        let context = configured(&[("UCC_NET_DEVICES", "lo")])?.build()?;
        assert!(matches!(listening_addresses()[..], [address] if address.ip().is_loopback()));
        context.world().barrier()?;
        // This is for the library's own UCX context, whatever an MPI beside it is given.
        configured(&[("UCC_UCX_NET_DEVICES", "lo")])?.build()?.world().barrier()
    });
    // Small segments, and no rendezvous.
    let job = on_nodes(&[0, 1]).env("UCX_TCP_TX_SEG_SIZE", "4k").env("UCX_RNDV_THRESH", "inf");
    job.run(|context| Case::new(Collective::Allreduce, LARGE).check(context.world()).map(drop));
    let job = on_nodes(&[0, 1]).env("UCX_RNDV_THRESH", "0");
    job.run(|context| {
        Case::all(&[1, 9000]).try_for_each(|case| case.check(context.world()).map(drop))
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_rank_without_shared_memory_is_reached_by_ucx_with_one_warning() {
    let job = over_tcp(Ranks::new(3)).run_bare(|me| {
        if me == 1 {
            // The shared segment is a file, and cannot be given its size.
            let limit = libc::rlimit { rlim_cur: 16 << 10, rlim_max: 16 << 10 };
            // SAFETY: the call reads one structure.
            assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        }
        let context = Context::from_env()?;
        for (collective, count) in [(Collective::Alltoall, 2), (Collective::Allreduce, LARGE)] {
            Case::new(collective, count).check(context.world())?;
        }
        assert!(carried_by(&context, "ucp").unwrap().bytes_sent > 0);
        assert_eq!(carried_by(&context, "shm").is_some_and(|shm| shm.messages_sent > 0), me != 1);
        Ok(())
    });
    job.inspect(|outputs| assert_eq!(outputs.concat().matches("fall back to ucp").count(), 1));
}

#[test]
#[ignore = "needs UCX"]
fn connections_grow_only_with_the_peers_that_a_rank_talks_to() {
    on_nodes(&[0, 1, 2, 3, 4, 5]).run(|context| {
        let (world, peer) = (context.world(), context.world().rank() ^ 1);
        // No rank but its partner ever connects to this one.
        for count in [1, LARGE] {
            let (mine, mut theirs) = (vec![1u32; count], vec![0u32; count]);
            world.run((SendTo::new(&mine, peer, 0), RecvFrom::new(&mut theirs, peer, 0)))?;
        }
        assert_eq!(own_sockets().filter(|socket| socket.peer_addr().is_ok()).count(), 1);
        world.run((SendTo::new([0], peer, 0), RecvFrom::new([0], peer, 0)))
    });
}

#[test]
#[ignore = "needs UCX"]
fn ucx_is_told_the_size_of_the_job() {
    let job = on_nodes(&[0, 0, 1]).env("UCX_LOG_LEVEL", "debug");
    job.rank_env(2, "UCC_ESTIMATED_NUM_EPS", 4096).run(|_| Ok(())).inspect(|outputs| {
        for (output, ranks) in outputs.iter().zip([3, 3, 4096]) {
            assert!(output.contains(&format!("number of endpoints is {ranks}\n")), "{output}");
            assert!(output.contains("number of endpoints per node is 2\n"), "{output}");
        }
    });
}

#[test]
#[ignore = "needs UCX and process namespaces"]
fn as_root_containers_on_one_machine_talk_without_peer_failure_mode() {
    let job = crate::with_its_ucx(Ranks::new(2)).env("UCC_TL_UCP_PEER_FAILURE", "n");
    let container =
        ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"].map(String::from);
    job.rank_prefix(1, &container)
        .run(|context| Case::new(Collective::Allreduce, LARGE).check(context.world()).map(drop));
}

#[test]
#[ignore = "needs UCX"]
fn stray_connections_do_no_harm() {
    on_nodes(&[0, 1]).run(|context| {
        let [address] = listening_addresses()[..] else { panic!("UCX listens on loopback alone") };
        let garbage = Vec::from_iter((0..5000).map(|index| mix(&[index]) as u8));
        let mut strays = Vec::new();
        for bytes in [0, 3, 64, 5000] {
            let mut stray = TcpStream::connect(address).unwrap();
            stray.write_all(&garbage[..bytes]).unwrap();
            strays.push(stray);
            Case::new(Collective::Alltoall, 40_000).check(context.world())?;
        }
        drop(strays);
        Case::new(Collective::Allreduce, 100).check(context.world()).map(drop)
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_rank_without_a_network_device_fails_the_set_up_of_all() {
    // UCX itself starts, since it has shared memory.
    let job = || on_nodes(&[0, 1]).env("UCX_TLS", "tcp,sm,self");
    for (name, value) in
        [("UCC_NET_DEVICES", "nope"), ("UCX_NET_DEVICES", "nope"), ("UCX_TLS", "sm")]
    {
        job().rank_env(1, name, value).run_bare(|_| {
            let error = Context::from_env().unwrap_err().to_string();
            assert!(error.contains("rank 1: UCX has no network device"), "{error}");
            assert!(error.contains(&format!("{name}={value}")), "{error}");
            Ok(())
        });
    }
    job().run_bare(|_| {
        let error = configured(&[("UCC_NET_DEVICES", "lo\0")])?.build().unwrap_err().to_string();
        assert!(error.contains("UCX refuses NET_DEVICES=lo\\0"), "{error}");
        Ok(())
    });
}

#[test]
#[ignore = "needs MPI"]
fn the_systems_ucx_and_open_mpis_work_together_or_are_refused() {
    let prefix = std::env::var("UCC_TEST_OPENMPI_PREFIX").expect("UCC_TEST_OPENMPI_PREFIX is set");
    let job = on_nodes(&[0, 0, 1]).env("UCC_TL_UCP_LIBRARY", "");
    job.rank_env(2, "UCC_TL_UCP_LIBRARY", prefix).run_bare(|_| match Context::from_env() {
        Ok(context) => Case::new(Collective::Allreduce, LARGE).check(context.world()).map(drop),
        Err(error) if error.to_string().contains("different releases of UCX, 1.") => Ok(()),
        Err(error) => Err(error),
    });
}

#[test]
#[ignore = "needs UCX"]
fn the_basic_layers_list_chooses_the_transport_but_cuts_nobody_off() {
    for (list, nodes, used) in
        [("ucp", [0, 0], "ucp"), ("nccl", [0, 0], "shm"), ("shm", [0, 1], "ucp")]
    {
        let job = crate::on_nodes(&nodes).env("UCC_CL_BASIC_TLS", list).run(|context| {
            context.world().barrier()?;
            let is_open = |name| crate::carried_by(context, name).is_some();
            assert_eq!(["shm", "ucp"].map(is_open), ["shm", "ucp"].map(|name| name == used));
            Ok(())
        });
        job.inspect(|outputs| assert_eq!(outputs[0].contains("has no effect"), list == "nccl"));
    }
}
