//! Bootstraps that panic, or whose answers change or are wrong.

use std::cell::Cell;

use ucc::bootstrap::ThreadOob;
use ucc::{Allreduce, Context, ErrorKind, Oob, Op, Result};

use super::{assert_says, unwinds, watched};

/// Knows its rank and size only the first time, and lets `tamper` at the result of one exchange.
struct Unreliable {
    oob: ThreadOob,
    asked: [Cell<usize>; 2],
    exchanges_left: usize,
    tamper: fn(&mut [u8]),
}

impl Oob for Unreliable {
    fn rank(&self) -> usize {
        self.oob.rank() + self.asked[0].replace(1)
    }

    fn size(&self) -> usize {
        self.oob.size() + self.asked[1].replace(1)
    }

    fn start(&mut self, mine: &[u8]) -> Result<()> {
        self.exchanges_left = self.exchanges_left.wrapping_sub(1);
        self.oob.start(mine)
    }

    fn poll(&mut self) -> Result<Option<Vec<u8>>> {
        let mut all = self.oob.poll()?;
        if let (Some(all), 0) = (&mut all, self.exchanges_left) {
            (self.tamper)(all);
        }
        Ok(all)
    }
}

/// Has two ranks connect, with `tamper` at rank 0's exchange of this number, counted from 1.
fn connect(exchange: usize, tamper: fn(&mut [u8]), each: impl Fn(usize, Unreliable) + Sync) {
    std::thread::scope(|scope| {
        for (rank, oob) in ThreadOob::group(2).into_iter().enumerate() {
            let (exchanges_left, each) = (if rank == 0 { exchange } else { 0 }, &each);
            let oob = Unreliable { oob, asked: Default::default(), exchanges_left, tamper };
            scope.spawn(move || each(rank, oob));
        }
    });
}

#[test]
fn rank_and_size_are_asked_for_once() {
    watched(|| {
        connect(
            0,
            |_| {},
            |rank, mut oob| {
                let context = Context::builder().build_with(&mut oob).unwrap();
                let (world, mut sum) = (context.world(), [1]);
                world.run(Allreduce::in_place(&mut sum, Op::Sum)).unwrap();
                assert_eq!((world.rank(), world.size(), sum), (rank, 2, [2]));
            },
        );
        Ok(())
    });
}

#[test]
fn changed_bytes_never_reach_a_transport() {
    let tampers: [fn(&mut [u8]); 3] = [
        |all| all[0] ^= 1,
        |all| all[all.len() * 3 / 4] ^= 1,
        |all| all.rotate_left(all.len() / 2),
    ];
    watched(|| {
        // The greetings, and the transport's addresses.
        for (exchange, tamper) in [2, 4].into_iter().flat_map(|at| tampers.map(|it| (at, it))) {
            connect(exchange, tamper, |rank, mut oob| {
                let error = Context::builder().build_with(&mut oob).unwrap_err();
                match rank {
                    0 => assert_says(&error, ErrorKind::InvalidArgument, "bootstrap allgather"),
                    _ => assert_eq!(error.kind(), ErrorKind::PeerLost),
                }
            });
        }
        Ok(())
    });
}

#[test]
fn a_panic_reaches_the_caller() {
    watched(|| {
        for exchange in 1..=4 {
            connect(
                exchange,
                |_| panic!("on purpose"),
                |rank, mut oob| {
                    let mut build = || Context::builder().build_with(&mut oob);
                    assert!(if rank == 0 { unwinds(build) } else { build().is_err() });
                },
            );
        }
        Ok(())
    });
}
