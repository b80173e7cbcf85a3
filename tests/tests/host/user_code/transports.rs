//! Transports that panic or break their contract.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use ucc::internals::transport::Link;
use ucc::transport::*;
use ucc::{Allreduce, Context, Error, ErrorKind, Op, RecvFrom, Result, SendTo};

use super::{Bomb, assert_says, unwinds, watched};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// In this method, after so many more calls of it.
    Panic(&'static str, u32),
    /// What `send` claims to have taken.
    Takes(usize),
    /// Events about a peer that does not exist.
    Invents,
}

thread_local!(static FAULT: Cell<Option<Fault>> = const { Cell::new(None) });

fn enter(method: &'static str) {
    match FAULT.get() {
        Some(Fault::Panic(faulty, 0)) if faulty == method => {
            FAULT.set(None);
            if method == "release" {
                std::panic::panic_any(Bomb);
            }
            panic!("a bug in {method}");
        }
        Some(Fault::Panic(faulty, calls)) if faulty == method => {
            FAULT.set(Some(Fault::Panic(faulty, calls - 1)))
        }
        _ => {}
    }
}

type Queues = Arc<Mutex<HashMap<u8, VecDeque<(Header, Vec<u8>)>>>>;

/// Joins two threads. It cannot tell that its peer has gone.
struct Pipe {
    me: u8,
    peer: u8,
    queues: Queues,
    front: Option<(Header, Vec<u8>)>,
}

fn open_pipes() -> impl Fn(&ucc::Config) -> Result<Box<dyn Transport>> {
    let open = open_links();
    move |config| Ok(open(config)?)
}

fn open_links() -> impl Fn(&ucc::Config) -> Result<Box<dyn Link>> {
    let (queues, next) = (Queues::default(), AtomicU8::new(0));
    move |_| {
        enter("open");
        let (me, queues) = (next.fetch_add(1, SeqCst), queues.clone());
        Ok(Box::new(Pipe { me, peer: 0, queues, front: None }))
    }
}

fn on_pipes(body: impl Fn(&Context) -> Result<()> + Sync) -> Result<()> {
    let entry = TransportEntry::new("pipe", Reach::Node, open_pipes());
    Context::builder().transport(entry).run_threads(2, body).map(drop)
}

impl Transport for Pipe {
    fn address(&self) -> Vec<u8> {
        enter("address");
        vec![self.me]
    }

    fn connect(&mut self, _: PeerId, address: &[u8]) -> Result<()> {
        enter("connect");
        self.peer = address[0];
        Ok(())
    }

    fn send(&mut self, _: PeerId, header: &Header, payload: &[u8], _: u64) -> Result<Sent> {
        enter("send");
        if let Some(Fault::Takes(bytes)) = FAULT.get() {
            FAULT.set(None);
            return Ok(Sent::Taken(bytes));
        }
        let mut queues = self.queues.lock().unwrap();
        queues.entry(self.peer).or_default().push_back((*header, payload.to_vec()));
        Ok(Sent::Queued(payload.len()))
    }

    fn receive(&mut self, _: PeerId) -> Option<Packet<'_>> {
        enter("receive");
        if self.front.is_none() {
            self.front = self.queues.lock().unwrap().entry(self.me).or_default().pop_front();
        }
        self.front.as_ref().map(|(header, payload)| Packet::new(header, payload))
    }

    fn release(&mut self, _: PeerId) {
        enter("release");
        self.front = None;
    }

    fn progress(&mut self, events: &mut Vec<Event>) -> bool {
        enter("progress");
        if FAULT.get() == Some(Fault::Invents) {
            let gone = || Error::new(ErrorKind::PeerLost, "invented");
            events.extend([0, 99].map(|peer| Event::Lost(PeerId(peer), gone())));
            events.push(Event::Alerted(PeerId(99)));
        }
        false
    }

    fn is_flushed(&mut self, _: PeerId) -> bool {
        enter("is_flushed");
        true
    }

    fn alert(&mut self, _: PeerId) {
        enter("alert");
    }

    fn check(&mut self, _: PeerId) -> Result<()> {
        enter("check");
        Ok(())
    }

    fn doorbell(&self) -> Option<Arc<dyn Doorbell>> {
        enter("doorbell");
        Some(Arc::new(Bell))
    }
}

// SAFETY: it copies packets, and is used as a link only with faults that are panics.
unsafe impl Link for Pipe {}

impl Drop for Pipe {
    fn drop(&mut self) {
        enter("drop");
    }
}

struct Bell;

impl Doorbell for Bell {
    fn sleep(&self, timeout: Duration) {
        enter("sleep");
        std::thread::sleep(timeout);
    }
}

/// Has rank 0's transport panic while its receive is posted, and then sends the message. `ended`
/// gets the receive's outcome, or `None` if it has unwound.
fn send_after_a_panic(
    entry: impl Fn() -> TransportEntry,
    ended: fn(Option<Result<()>>),
) -> Result<()> {
    // Valgrind sees a write to the freed buffer. Without it, the one that is kept shows the write.
    for is_freed in [true, false] {
        let step = Barrier::new(2);
        Context::builder().transport(entry()).run_threads(2, |context| {
            let world = context.world();
            if world.rank() == 1 {
                step.wait();
                // It may have heard of the failure.
                let _ = world.run(SendTo::new([7u8; 64], 0, 0));
                step.wait();
                return Ok(());
            }
            let (mut buffer, mut outcome) = (vec![0xaa_u8; 64], None);
            FAULT.set(Some(Fault::Panic("receive", 1)));
            unwinds(|| outcome = Some(world.run(RecvFrom::new(&mut buffer, 1, 0))));
            let kept = Some(buffer).filter(|_| !is_freed);
            step.wait();
            step.wait();
            (0..10).for_each(|_| context.progress());
            assert!(kept.is_none_or(|buffer| buffer == [0xaa; 64]));
            ended(outcome);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn nothing_writes_a_buffer_after_its_transport_has_panicked() {
    watched(|| {
        let entry = || TransportEntry::new("pipe", Reach::Node, open_pipes());
        send_after_a_panic(entry, |outcome| {
            let error = outcome.expect("it has not unwound").unwrap_err();
            assert_says(&error, ErrorKind::Transport, "pipe panicked: a bug in receive");
        })
    });
}

#[test]
fn a_call_that_unwinds_takes_its_buffers_back() {
    watched(|| {
        let entry = || TransportEntry::built_in("pipe", Reach::Node, open_links());
        send_after_a_panic(entry, |outcome| assert!(outcome.is_none()))
    });
}

/// Sums on both ranks until rank 0's fault has ended that, and checks what each was told.
fn assert_fails_both_ranks(fault: Fault, cause: &str) -> Result<()> {
    let step = Barrier::new(2);
    on_pipes(|context| {
        let world = context.world();
        if world.rank() == 0 {
            FAULT.set(Some(fault));
        } else if let Fault::Panic("check" | "alert", _) = fault {
            // These are called only in a wait that has stalled.
            step.wait();
        }
        let error = loop {
            let mut sum = vec![1u32; 1000];
            match world.run(Allreduce::in_place(&mut sum, Op::Sum)) {
                Ok(()) => assert!(sum == [2; 1000], "{fault:?}"),
                Err(error) => break error,
            }
        };
        if let (0, Fault::Panic("check" | "alert", _)) = (world.rank(), fault) {
            step.wait();
        }
        assert_says(&error, ErrorKind::Transport, cause);
        Ok(())
    })
}

#[test]
fn a_panic_in_any_method_fails_the_call_on_both_ranks() {
    watched(|| {
        for method in ["send", "receive", "release", "progress", "is_flushed"] {
            for calls in [0, 3] {
                assert_fails_both_ranks(
                    Fault::Panic(method, calls),
                    "the transport pipe panicked",
                )?;
            }
        }
        assert_fails_both_ranks(Fault::Panic("check", 0), "a bug in check")?;
        assert_fails_both_ranks(Fault::Panic("alert", 0), "a bug in alert")
    });
}

#[test]
fn a_send_that_takes_an_impossible_amount_fails_the_call_on_both_ranks() {
    watched(|| {
        [0, CHUNK_MULTIPLE, MIN_PACKET_BYTES + 1, 4096, usize::MAX].into_iter().try_for_each(
            |bytes| assert_fails_both_ranks(Fault::Takes(bytes), &format!("pipe took {bytes} of")),
        )
    });
}

#[test]
fn invented_peers_and_panics_that_lose_no_packet_are_ignored() {
    watched(|| {
        for fault in [Fault::Invents, Fault::Panic("sleep", 0), Fault::Panic("drop", 0)] {
            on_pipes(|context| {
                let (world, mut sum) = (context.world(), vec![1u32; 50_000]);
                FAULT.set(Some(fault));
                std::thread::sleep(Duration::from_millis(50) * world.rank() as u32);
                world.run(Allreduce::in_place(&mut sum, Op::Sum))?;
                assert!(sum == [2; 50_000]);
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_panic_during_set_up_gives_way_to_shared_memory() {
    watched(|| {
        for method in ["open", "address", "doorbell", "connect"] {
            let open = open_pipes();
            let entry = TransportEntry::new("pipe", Reach::Node, move |config| {
                let is_faulty = std::thread::current().name() == Some("rank 1");
                FAULT.set(is_faulty.then_some(Fault::Panic(method, 0)));
                open(config)
            });
            Context::builder().transport(entry).run_threads(2, |context| {
                let sum = context.world().post(Allreduce::in_place([1], Op::Sum))?;
                assert_eq!(sum.route().transports, ["shm"]);
                assert_eq!(sum.wait()?.dst, [2]);
                Ok(())
            })?;
        }
        Ok(())
    });
}
