//! Buffers and lists of counts that panic, or answer differently each time.

use std::cell::Cell;
use std::sync::Barrier;

use ucc::*;

use super::{assert_says, unwinds, watched};

/// Gives its lists in turn, and the last one from then on. Without any it panics.
struct Fickle(Vec<Vec<usize>>, Cell<usize>);

impl Fickle {
    fn new(lists: &[&[usize]]) -> Self {
        Self(lists.iter().map(|list| list.to_vec()).collect(), Cell::new(0))
    }
}

impl AsRef<[usize]> for Fickle {
    fn as_ref(&self) -> &[usize] {
        let turn = self.1.replace(self.1.get() + 1);
        self.0.get(turn).or(self.0.last()).expect("on purpose")
    }
}

/// Panics when it is asked for its elements, or else when it is dropped.
struct Faulty {
    values: Vec<u32>,
    panics_when_asked: bool,
}

// SAFETY: the elements are the vector's.
unsafe impl Buffer for Faulty {
    type Element = u32;

    fn elements(&self) -> *const [u32] {
        assert!(!self.panics_when_asked, "on purpose");
        &self.values[..]
    }
}

impl Drop for Faulty {
    fn drop(&mut self) {
        assert!(self.panics_when_asked, "on purpose");
    }
}

#[test]
fn a_call_whose_arguments_panic_keeps_its_place_in_the_order() {
    watched(|| {
        run_threads(2, |context| {
            for is_vector in [false, true] {
                let team = context.world().duplicate()?;
                let gather = |src| match is_vector {
                    true => team.run(Allgatherv::new(src, Blocks::packed([0; 2], [1, 1]))),
                    false => team.run(Allgather::new(src, [0; 2])),
                };
                if team.rank() == 0 {
                    let faulty = Faulty { values: vec![1], panics_when_asked: true };
                    let blocks = Blocks::packed([0; 2], Fickle::new(&[]));
                    assert!(unwinds(|| match is_vector {
                        true => team.post(Allgatherv::new([1u32], blocks)).map(drop),
                        false => team.run(Allgather::new(faulty, [0; 2])),
                    }));
                }
                // Rank 0's second call must not be taken for rank 1's first.
                assert_eq!(gather([2u32]).unwrap_err().kind(), ErrorKind::Mismatch);
            }
            context.world().barrier()
        })
        .map(drop)
    });
}

#[test]
fn a_start_whose_arguments_panic_counts_as_a_run() {
    watched(|| {
        run_threads(2, |context| {
            let blocks = Blocks::packed([0; 2], Fickle::new(&[&[1, 1][..]; 8]));
            let mut gather = context.world().persistent(Allgatherv::new([1], blocks))?;
            if context.world().rank() == 0 {
                let faulty = Blocks::packed([0; 2], Fickle::new(&[]));
                let good = std::mem::replace(&mut gather.get_mut()?.dst, faulty);
                assert!(unwinds(|| gather.start()));
                gather.get_mut()?.dst = good;
            }
            assert_eq!(gather.run().map(drop).unwrap_err().kind(), ErrorKind::Mismatch);
            Ok(())
        })
        .map(drop)
    });
}

#[test]
fn the_counts_that_are_checked_are_the_counts_that_are_used() {
    watched(|| {
        run_threads(2, |context| {
            let (world, mut dst) = (context.world(), vec![0u8; 2]);
            let growing = || Fickle::new(&[&[1, 1], &[4096, 4096]]);
            let src = Blocks::packed(vec![7u8; 2], growing());
            world.run(Alltoallv::new(src, Blocks::packed(&mut dst, growing())))?;
            assert_eq!(dst, [7, 7]);
            world.run(ReduceScatterv::new(vec![7u8; 2], &mut dst[..1], growing(), Op::Sum))?;
            assert_eq!(dst, [14, 7]);

            // The request is made for long blocks, and the buffer then cut to the short ones.
            let shrinking = Fickle::new(&[&[4096, 4096], &[1, 1]]);
            let blocks = Blocks::packed(vec![0u8; 8192], shrinking);
            let mut gather = world.persistent(Allgatherv::in_place(blocks))?;
            gather.get_mut()?.dst.buffer.truncate(2);
            gather.get_mut()?.dst.buffer.shrink_to_fit();
            assert_says(&gather.start().unwrap_err(), ErrorKind::InvalidArgument, "counts");
            world.barrier()
        })
        .map(drop)
    });
}

#[test]
fn a_buffer_that_panics_when_it_is_dropped_leaves_no_other_buffer_posted() {
    watched(|| {
        let step = Barrier::new(2);
        run_threads(2, |context| {
            let (world, other) = (context.world(), context.world().duplicate()?);
            if world.rank() == 1 {
                step.wait();
                world.run(RecvFrom::new(vec![0u32; 400_000], 0, 0))?;
                // Rank 0 may have failed the team.
                let _ = other.run(SendTo::new([7u8; 64], 0, 0));
                step.wait();
                return world.barrier();
            }
            let faulty = Faulty { values: vec![1; 400_000], panics_when_asked: false };
            drop(world.post(SendTo::new(faulty, 1, 0))?);
            step.wait();
            // The send ends inside this call, which drops its buffer.
            let mut buffer = vec![0u8; 64];
            unwinds(|| other.run(RecvFrom::new(&mut buffer, 1, 0)));
            buffer.fill(0xaa);
            step.wait();
            world.barrier()?;
            assert_eq!(buffer, [0xaa; 64]);
            Ok(())
        })
        .map(drop)
    });
}
