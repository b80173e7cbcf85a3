//! Runs the transport's own ring, cell pool, alerts and leases under loom, which tries the orders
//! that the C++ memory model allows. Those include Arm's.

#![allow(dead_code, reason = "the modules have more than the models use")]

#[path = "../src/cells.rs"]
mod cells;
#[path = "../src/ring.rs"]
mod ring;
#[path = "../src/signals.rs"]
mod signals;

/// Loom's counterpart of `src/sync.rs`.
mod sync {
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

    /// Loom fails the test if two threads ask for it with nothing to order them.
    pub struct Plain<T>(loom::cell::UnsafeCell<T>);

    impl<T> Plain<T> {
        pub fn new(value: T) -> Self {
            Self(loom::cell::UnsafeCell::new(value))
        }

        pub fn for_reading(&self) -> *const T {
            self.0.with(|value| value)
        }

        pub fn for_writing(&self) -> *mut T {
            self.0.with_mut(|value| value)
        }
    }
}

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use cells::{Cells, Origin};
use loom::thread::{spawn, yield_now};
use ring::{Payload, Ring, SLOTS};
use signals::{Alerts, Leases};
use sync::{AtomicU32, Plain};

fn explore(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    // Rings do not fit the stack of loom's first thread.
    let with_room = || loom::thread::Builder::new().stack_size(1 << 17);
    builder.check(move || with_room().spawn(model).unwrap().join().unwrap());
}

fn send(ring: &Ring, number: u32, payload: Payload) {
    // SAFETY: each model has one writer for a ring, which waits for room. Loom checks that.
    unsafe { ring.write(number, &[number.into(); 5], payload, 0) };
}

fn receive(ring: &Ring, number: u32, check: impl FnOnce(Payload)) {
    loop {
        // SAFETY: each model has one reader for a ring, and `check` keeps nothing.
        if let Some((header, payload)) = unsafe { ring.read(number) } {
            assert_eq!(*header, [number.into(); 5]);
            check(payload);
            return ring.release(number + 1);
        }
        yield_now();
    }
}

fn send_inline(ring: &Ring, number: u32) {
    send(ring, number, Payload::Inline(&[number as u8; 3]));
}

fn receive_inline(ring: &Ring, number: u32) {
    receive(ring, number, |payload| {
        assert!(matches!(payload, Payload::Inline(bytes) if bytes == [number as u8; 3]));
    });
}

#[test]
fn packets_arrive_whole_and_in_order() {
    explore(|| {
        let ring = Rc::new(Ring::default());
        let theirs = ring.clone();
        let reader = spawn(move || (0..3).for_each(|number| receive_inline(&theirs, number)));
        (0..3).for_each(|number| send_inline(&ring, number));
        reader.join().unwrap();
    });
}

#[test]
fn a_slot_is_written_again_only_after_it_has_been_read() {
    const FULL: u32 = SLOTS as u32;
    explore(|| {
        let ring = Rc::new(Ring::default());
        (0..FULL).for_each(|number| send_inline(&ring, number));
        let theirs = ring.clone();
        let reader = spawn(move || (0..=FULL).for_each(|number| receive_inline(&theirs, number)));
        while ring.released() == 0 {
            yield_now();
        }
        send_inline(&ring, FULL);
        reader.join().unwrap();
    });
}

#[test]
fn a_shared_cell_is_published_with_its_packets_and_reused_after_the_last_release() {
    explore(|| {
        let (rings, bytes) = ([(); 2].map(|()| Rc::new(Ring::default())), Rc::new(Plain::new(0)));
        let readers = rings.clone().map(|ring| {
            let bytes = bytes.clone();
            spawn(move || {
                // One look each: loom cannot explore two threads that spin.
                // SAFETY: this is the only reader, and it is done with the cell before it releases.
                unsafe {
                    if ring.read(0).is_some() {
                        assert_eq!(*bytes.for_reading(), 7);
                        ring.release(1);
                    }
                }
            })
        });
        let (mut pool, origin) =
            (Cells::new(), Origin { version: 1, address: 0, bytes: 4, is_streamed: false });
        let cell = pool.take(cells::all(false)).unwrap();
        // SAFETY: the cell is free.
        unsafe { *bytes.for_writing() = 7 };
        pool.note_origin(cells::Filled { cell, nanoseconds: 0 }, origin);
        send(&rings[0], 0, Payload::Cell { cell, bytes: 4, note: [0; 2] });
        send(
            &rings[1],
            0,
            Payload::Cell { cell: pool.share(origin).unwrap().cell, bytes: 4, note: [0; 2] },
        );

        let released = rings.iter().filter(|ring| ring.released() == 1);
        released.for_each(|_| pool.put_back(cell));
        if pool.take(cells::all(false)) == Some(cell) {
            // SAFETY: the pool says that the cell is free.
            unsafe { *bytes.for_writing() = 8 };
        }
        readers.into_iter().for_each(|reader| reader.join().unwrap());
    });
}

#[test]
fn no_alert_is_lost_and_each_shows_the_packets_before_it() {
    explore(|| {
        let alerts = Rc::new(Alerts::<2>::default());
        let rings = [(); 2].map(|()| Rc::new(Ring::default()));
        let peers = [0, 1].map(|word| {
            let (alerts, ring) = (alerts.clone(), rings[word].clone());
            spawn(move || {
                send_inline(&ring, 0);
                alerts.raise(64 * word + 5);
            })
        });
        let mut heard = Vec::new();
        let mut look = || {
            alerts.take(|peer| {
                // SAFETY: this is the only reader.
                assert!(unsafe { rings[peer / 64].read(0) }.is_some());
                heard.push(peer);
            })
        };
        look();
        peers.into_iter().for_each(|peer| peer.join().unwrap());
        look();
        heard.sort_unstable();
        assert_eq!(heard, [5, 69]);
    });
}

#[test]
fn a_reader_that_saw_a_later_write_sees_the_revocation() {
    explore(|| {
        let shared = Rc::new((Leases::<2>::default(), AtomicU32::new(7)));
        let (theirs, number) = (shared.clone(), shared.0.number(1));
        let reader = spawn(move || {
            let (leases, buffer) = &*theirs;
            let read = buffer.load(Relaxed);
            assert!(leases.is_revoked(1, number) || read == 7);
            assert!(!leases.is_revoked(0, 0) && leases.is_revoked(2, 0));
        });
        let (leases, buffer) = &*shared;
        leases.revoke(1);
        buffer.store(8, Relaxed);
        reader.join().unwrap();
    });
}

#[test]
fn a_lease_is_claimed_or_recalled_and_never_both() {
    explore(|| {
        let leases = Rc::new(Leases::<1>::default());
        let theirs = leases.clone();
        let reader = spawn(move || theirs.claim(0, 0) && !theirs.is_revoked(0, 0));
        let is_recalled = leases.recall(0);
        assert_ne!(reader.join().unwrap(), is_recalled);
        leases.unclaim(0);
        assert!(leases.recall(0));
    });
}
