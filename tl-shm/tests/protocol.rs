//! The message protocol over shared memory, with threads as ranks and the raw API.

mod common;

use std::sync::{Barrier, mpsc};
use std::time::Duration;

use ucc_core::config::Config;
use ucc_core::*;
use ucc_tl_shm::SharedMemory;

/// Runs `body` on each rank, with a barrier that is not the library's.
fn on_ranks(size: usize, settings: &[(&str, &str)], body: fn(Team, &Barrier)) {
    let board = common::board(size);
    let (finished, results) = mpsc::channel();
    for rank in 0..size {
        let mut config = Config::default();
        for (name, value) in settings {
            config.set(name, value);
        }
        let (board, finished) = (board.clone(), finished.clone());
        std::thread::spawn(move || {
            let team = common::join(rank, &board, config);
            body(team, &board.0);
            finished.send(()).unwrap();
        });
    }
    for _ in 0..size {
        results.recv_timeout(Duration::from_secs(60)).expect("a rank failed or hung");
    }
}

fn buffer(data: &mut [u32]) -> Buffer<'static> {
    Buffer::new(data.as_mut_ptr().cast(), data.len(), Datatype::Uint32, Memory::Host)
}

fn run(
    team: &Team,
    collective: Collective,
    src: &mut [u32],
    dst: &mut [u32],
    root: usize,
) -> Result<()> {
    let mut call = Call::new(collective, buffer(src), buffer(dst));
    call.root = root;
    // SAFETY: the slices outlive the call.
    unsafe { team.run(&call) }
}

fn post(team: &Team, direction: Direction, peer: usize, tag: u32, data: &mut [u32]) -> Request {
    let (bytes, data) = (size_of_val(data), data.as_mut_ptr().cast());
    let transfer = Transfer::new(direction, peer, tag, data, bytes, Memory::Host);
    // SAFETY: each test waits for its requests before it drops their slices.
    let mut request = unsafe { team.init_transfers(&[transfer], None) }.unwrap();
    request.post().unwrap();
    request
}

fn pattern(seed: usize, count: usize) -> Vec<u32> {
    (0..count).map(|index| (seed * 1_000_003 + index) as u32).collect()
}

/// On both sides of each protocol's limit.
const COUNTS: [usize; 11] = [0, 1, 116, 117, 1024, 1025, 8192, 8193, 30_000, 70_001, 300_000];

fn exchange_every_size(team: Team, _: &Barrier) {
    let (rank, size) = (team.rank(), team.size());
    for count in COUNTS {
        let mut src: Vec<u32> = (0..size).flat_map(|to| pattern(rank * size + to, count)).collect();
        let mut dst = vec![0; size * count];
        run(&team, Collective::Alltoall, &mut src, &mut dst, 0).unwrap();
        assert!(
            dst == Vec::from_iter((0..size).flat_map(|from| pattern(from * size + rank, count)))
        );

        run(&team, Collective::Allgather, &mut pattern(rank, count), &mut dst, 0).unwrap();
        assert!(dst == Vec::from_iter((0..size).flat_map(|from| pattern(from, count))));

        run(&team, Collective::Allreduce, &mut pattern(rank, count), &mut dst[..count], 0).unwrap();
        let sums =
            (0..count).map(|index| (size * (size - 1) / 2 * 1_000_003 + size * index) as u32);
        assert!(dst[..count] == Vec::from_iter(sums));
    }
}

#[test]
fn every_protocol_delivers_every_size() {
    for size in [1, 2, 3, 12] {
        on_ranks(size, &[], exchange_every_size);
    }
    on_ranks(
        3,
        &[("TL_SHM_SINGLE_COPY", "n"), ("TL_SHM_STREAMING_STORES", "y")],
        exchange_every_size,
    );
    on_ranks(3, &[("TL_SHM_EAGER_MAX", "0")], exchange_every_size);
    on_ranks(3, &[("TL_SHM_EAGER_MAX", "inf")], exchange_every_size);
}

#[test]
fn receives_match_in_any_order_of_tags() {
    on_ranks(2, &[], |team, _| {
        let make = |tag: usize| pattern(tag, COUNTS[tag % COUNTS.len()]);
        for peer in [1 - team.rank(), team.rank()] {
            let mut sent: Vec<_> = (0..40).map(make).collect();
            let sends = sent
                .iter_mut()
                .zip(0..)
                .map(|(data, tag)| post(&team, Direction::Send, peer, tag, data));
            let sends: Vec<_> = sends.collect();
            for tag in (0..40).rev() {
                let mut data = vec![0; make(tag).len()];
                post(&team, Direction::Recv, peer, tag as u32, &mut data).wait().unwrap();
                assert!(data == make(tag), "tag {tag}");
            }
            sends.iter().for_each(|send| send.wait().unwrap());
        }
    });
}

#[test]
fn idle_peers_that_hold_every_cell_do_not_block_another() {
    on_ranks(19, &[("TL_SHM_EAGER_MAX", "inf")], |team, barrier| {
        let mut small = pattern(1, 1024);
        let mut large = pattern(2, 65_536);
        let mut sends = Vec::new();
        if team.rank() == 0 {
            for peer in 2..team.size() {
                sends.push(post(&team, Direction::Send, peer, 1, &mut large));
                sends.extend((0..16).map(|_| post(&team, Direction::Send, peer, 0, &mut small)));
            }
            post(&team, Direction::Send, 1, 1, &mut large).wait().unwrap();
        } else if team.rank() > 1 {
            barrier.wait();
        }
        if team.rank() > 0 {
            let mut data = vec![0; large.len()];
            post(&team, Direction::Recv, 0, 1, &mut data).wait().unwrap();
            assert!(data == large);
        }
        if team.rank() <= 1 {
            barrier.wait();
        } else {
            (0..16).for_each(|_| post(&team, Direction::Recv, 0, 0, &mut small).wait().unwrap());
        }
        sends.iter().for_each(|send| send.wait().unwrap());
    });
}

#[test]
fn shared_buffers_mix_with_private_ones_and_may_be_replaced() {
    on_ranks(2, &[("TL_SHM_SINGLE_COPY", "n")], |team, _| {
        for round in 0..80 {
            let count = 5000 + round;
            let memory = SharedMemory::new(4 * (count + 3)).unwrap();
            let mut private = vec![0; count];
            // SAFETY: the memory is that long, and outlives the slice.
            let shared = unsafe {
                std::slice::from_raw_parts_mut(memory.as_ptr().cast::<u32>().add(3), count)
            };
            let src = if (team.rank() + round) % 3 == 0 { &mut private } else { shared };
            src.copy_from_slice(&pattern(round, count));
            let mut dst = vec![0; count];
            run(&team, Collective::Allreduce, src, &mut dst, 0).unwrap();
            assert!(dst.iter().zip(&*src).all(|(sum, one)| *sum == 2 * one));
        }
    });
}

#[test]
fn ranks_that_disagree_get_both_calls() {
    on_ranks(3, &[], |team, _| {
        let count = if team.rank() == 0 { 8 } else { 4 };
        let error = run(&team, Collective::Allreduce, &mut vec![1; count], &mut vec![0; count], 0)
            .unwrap_err();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{text}");
        assert!(
            text.contains("allreduce of 32 bytes") && text.contains("allreduce of 16 bytes"),
            "{text}"
        );
    });
    // Both only receive, so nothing but a probe can tell them.
    on_ranks(2, &[], |team, _| {
        let error = run(&team, Collective::Bcast, &mut [], &mut [0], 1 - team.rank()).unwrap_err();
        assert!(
            error.to_string().contains("root 0") && error.to_string().contains("root 1"),
            "{error}"
        );
    });
    // Both only send, and learn of it as they close.
    on_ranks(2, &[], |team, barrier| {
        run(&team, Collective::Bcast, &mut [], &mut [0], team.rank()).unwrap();
        barrier.wait();
        assert_eq!(team.close().unwrap_err().kind(), ErrorKind::Mismatch);
    });
}

#[test]
fn a_rank_that_leaves_is_named() {
    on_ranks(3, &[], |team, _| {
        if team.rank() != 2 {
            let error = run(&team, Collective::Barrier, &mut [], &mut [], 0).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(2)), "{error}");
            let survivors = team.subset(&[1, 0]).unwrap().unwrap();
            run(&survivors, Collective::Barrier, &mut [], &mut [], 0).unwrap();
        }
    });
}

#[test]
fn a_late_reader_of_a_timed_out_send_fails() {
    on_ranks(2, &[("TIMEOUT", "200ms")], |team, barrier| {
        let mut data = pattern(0, 300_000);
        if team.rank() == 0 {
            let error = post(&team, Direction::Send, 1, 0, &mut data).wait().unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::TimedOut, Some(1)), "{error}");
            barrier.wait();
        } else {
            barrier.wait();
            let error = post(&team, Direction::Recv, 0, 0, &mut data).wait().unwrap_err();
            assert!(error.to_string().contains("timed out"), "{error}");
        }
        barrier.wait();
    });
}
