//! Meetings over real sockets on this machine, with threads as ranks. Their timeouts bound them.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread::{scope, sleep};
use std::time::Duration;

use super::*;
use crate::Oob;

const TIMEOUT: Duration = Duration::from_secs(20);

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

fn tcp(rank: usize, size: usize, port: u16, key: &str) -> Job {
    Job::at(rank, size, "127.0.0.1", port, Some(key)).unwrap().with_timeout(TIMEOUT)
}

/// Runs `body` as `ranks` of a job of `size`, over a Unix socket and then over TCP.
fn on_both_sockets(size: usize, ranks: &[usize], body: impl Fn(Job) + Sync) {
    let (name, port) = (random_key().unwrap(), free_port());
    let local = |rank| Job::local(rank, size, &name).unwrap().with_timeout(TIMEOUT);
    for job in [&local as &dyn Fn(usize) -> Job, &|rank| tcp(rank, size, port, &name)] {
        scope(|threads| {
            for job in ranks.iter().map(|&rank| job(rank)) {
                threads.spawn(|| body(job));
                sleep(Duration::from_millis(10));
            }
        });
    }
}

fn exchange(job: &Job, length: usize) {
    let all = job.connect().unwrap().allgather(&vec![job.rank as u8; length]).unwrap();
    assert!(all.into_iter().eq((0..job.size * length).map(|index| (index / length) as u8)));
}

#[test]
fn ranks_meet_in_any_order_and_again() {
    for order in [[0, 1, 2, 3], [3, 1, 2, 0], [2, 0, 3, 1]] {
        on_both_sockets(4, &order, |job| {
            [0, 1, 300_000, 7].into_iter().for_each(|length| exchange(&job, length));
        });
    }
}

#[test]
fn a_missing_rank_is_named_on_every_rank() {
    for (present, missing) in [([1, 3, 0], 2), ([1, 2, 3], 0)] {
        on_both_sockets(4, &present, |job| {
            let error = job.with_timeout(Duration::from_secs(1)).connect().err().unwrap();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::TimedOut, Some(missing)));
            assert!(error.to_string().starts_with(&format!("rank {missing} ")), "{error}");
        });
    }
}

#[test]
fn a_rank_that_leaves_is_named_without_a_timeout() {
    for leaver in [0, 2] {
        on_both_sockets(3, &[0, 1, 2], |job| {
            let mut meeting = job.connect().unwrap();
            if job.rank != leaver {
                let error = meeting.allgather(b"x").unwrap_err();
                assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(leaver)));
            }
        });
    }
}

#[test]
fn unequal_contributions_fail_everywhere() {
    on_both_sockets(3, &[0, 1, 2], |job| {
        let error = job.connect().unwrap().allgather(&vec![0; 1 + job.rank / 2]).unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Mismatch, Some(2)));
    });
}

#[test]
fn strays_and_wrong_ranks_do_not_disturb_a_job() {
    let port = free_port();
    let refusal = |job: Job| job.connect().err().unwrap().to_string();
    scope(|threads| {
        threads.spawn(|| exchange(&tcp(0, 3, port, "key"), 4));
        assert!(refusal(tcp(1, 3, port, "other key")).contains("job key"));
        assert!(refusal(tcp(1, 4, port, "key")).contains("expects 4 ranks"));
        let strays: Vec<_> =
            (0..100).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
        let garbage: [&[u8]; 4] = [b"GET / HTTP/1.1\r\n", &[4, 255, 255, 255, 255], &[2, 56], b""];
        for (mut stray, bytes) in strays.iter().zip(garbage.iter().cycle()) {
            // Rank 0 has already dropped the oldest.
            let _ = stray.write_all(bytes);
        }
        let (report, outcomes) = std::sync::mpsc::channel();
        for report in [report.clone(), report] {
            threads.spawn(move || {
                let met = tcp(1, 3, port, "key").connect();
                report.send(met.and_then(|mut meeting| meeting.allgather(&[1; 4]))).unwrap();
            });
        }
        assert!(outcomes.recv().unwrap().unwrap_err().to_string().contains("already has"));
        exchange(&tcp(2, 3, port, "key"), 4);
        assert_eq!(outcomes.recv().unwrap().unwrap().len(), 12);
    });
}

#[test]
fn any_rank_can_be_the_server_and_is_named_when_it_leaves() {
    on_both_sockets(3, &[0, 2, 1], |job| {
        let job = Job { server: if job.rank == 2 { Server::This } else { Server::Another }, ..job };
        exchange(&job, 5);
        let mut meeting = job.connect().unwrap();
        if job.rank != 2 {
            assert_eq!(meeting.allgather(b"x").unwrap_err().rank(), Some(2));
        }
    });
}

#[test]
fn a_port_in_use_is_reported_by_both_sides() {
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = other.local_addr().unwrap().port();
    for (rank, expected) in [(0, "UCC_MASTER_PORT"), (1, "not this job's rank 0")] {
        let job = tcp(rank, 2, port, "key").with_timeout(Duration::from_millis(100));
        assert!(job.connect().err().unwrap().to_string().contains(expected));
    }
}

#[test]
fn threads_exchange_without_blocking_and_notice_a_leaver() {
    let [mut first, mut second] = ThreadOob::group(2).try_into().ok().unwrap();
    second.start(b"b").unwrap();
    assert_eq!(second.poll().unwrap(), None);
    first.start(b"a").unwrap();
    assert_eq!(first.poll().unwrap().unwrap(), b"ab");
    drop(first);
    assert_eq!(second.poll().unwrap().unwrap(), b"ab");
    second.start(b"c").unwrap();
    assert_eq!(second.poll().unwrap_err().rank(), Some(0));
}
