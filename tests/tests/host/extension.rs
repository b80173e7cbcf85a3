//! A user's own bootstrap and transport, and the choice of components.

use std::sync::{Barrier, Mutex};

use ucc::{Alltoall, Context, ErrorKind, Oob, Result};
use ucc_tests::{Case, Ranks, datagram_transport};

use crate::configured;

/// A blocking allgather among threads, as MPI's would be among processes.
struct Table<'a> {
    rank: usize,
    rows: &'a Mutex<Vec<Vec<u8>>>,
    barrier: &'a Barrier,
}

impl Oob for Table<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.rows.lock().unwrap().len()
    }

    fn start(&mut self, mine: &[u8]) -> Result<()> {
        self.barrier.wait();
        self.rows.lock().unwrap()[self.rank] = mine.to_vec();
        self.barrier.wait();
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(Some(self.rows.lock().unwrap().concat()))
    }
}

fn check_all(context: &Context, counts: &[usize]) -> Result<()> {
    Case::all(counts).try_for_each(|case| case.check(context.world()).map(drop))
}

/// The bytes that each transport has sent to other ranks.
fn bytes_sent(context: &Context) -> Vec<(&'static str, u64)> {
    let counters = context.counters().into_iter().filter(|(name, _)| *name != "self");
    counters.map(|(name, counters)| (name, counters.bytes_sent)).collect()
}

#[test]
fn a_users_own_bootstrap() {
    for size in [1, 3] {
        Ranks::new(1).run_bare(|_| {
            let (rows, barrier) = (&Mutex::new(vec![Vec::new(); size]), &Barrier::new(size));
            std::thread::scope(|scope| {
                for rank in 0..size {
                    scope.spawn(move || {
                        let context =
                            Context::builder().build_with(&mut Table { rank, rows, barrier });
                        check_all(&context.unwrap(), &[0, 1, 1000]).unwrap();
                    });
                }
            });
            Ok(())
        });
    }
}

#[test]
fn a_users_own_transport_runs_every_collective() {
    Ranks::new(3).env("UCC_TLS", "datagram").run_bare(|_| {
        let context = Context::builder().transport(datagram_transport()).build()?;
        check_all(&context, &[0, 3, 40_001])?;
        assert!(matches!(bytes_sent(&context)[..], [("datagram", 1..)]));
        Ok(())
    });
}

#[test]
fn one_round_uses_two_transports() {
    Ranks::on_nodes(&[0, 1, 0, 1]).env("UCC_CLS", "basic").run_bare(|me| {
        let builder = configured(&[("UCC_TUNE", "alltoall:inf:@pairwise")])?;
        let context = builder.transport(datagram_transport()).build()?;
        let received = context.world().post(Alltoall::new([me; 4], [9; 4]))?.wait()?.dst;
        assert_eq!((received, context.world().node_of(2)), ([0, 1, 2, 3], Some(0)));
        assert_eq!(bytes_sent(&context), [("shm", 8), ("datagram", 16)]);
        check_all(&context, &[3, 40_001])
    });
}

#[test]
fn ucc_tls_chooses_the_transports() {
    Ranks::new(2).run_bare(|_| {
        for list in ["shm", "cuda", "^ucp", "SHM,nccl"] {
            assert_eq!(bytes_sent(&configured(&[("UCC_TLS", list)])?.build()?), [("shm", 0)]);
        }
        let error = configured(&[("UCC_TLS", "nccl")])?.build().unwrap_err();
        assert!(error.kind() == ErrorKind::Transport && error.to_string().contains("UCC_TLS"));
        Ok(())
    });
}

#[test]
fn a_get_that_breaks_off_goes_on_as_packets() {
    // SAFETY: the caller's contract is that of `copy`.
    let copy = |to, from, bytes| unsafe { std::ptr::copy(from, to, bytes) };
    Ranks::new(1).env("UCC_TLS", "remote_get").run_bare(|_| {
        for fails_every in [0, 1, 5] {
            let builder =
                Context::builder().transport(ucc_tests::remote_get_transport(copy, fails_every));
            builder.run_threads(3, |context| check_all(context, &[1000, 9001]))?;
        }
        Ok(())
    });
}
