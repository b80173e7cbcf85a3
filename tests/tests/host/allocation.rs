//! After warm-up, blocking and persistent calls allocate nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ucc::*;
use ucc_tests::Ranks;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    // Forwarded so that untouched zeroes take no memory.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn calls_allocate_nothing_after_warm_up() {
    const STEPS: usize = 50;
    Ranks::new(3).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let larger = Reduction::from_fn(u32::max);
        for count in [1, 2000, 100_000] {
            let (src, mut dst) = (vec![1; 3 * count], vec![0; 3 * count]);
            let mut kept = world.persistent(Allreduce::in_place(dst.clone(), Op::Sum))?;
            let mut step = |number: usize| {
                world.run(Allreduce::new(&src, &mut dst, Op::Sum))?;
                world.run(Allreduce::in_place(&mut dst, &larger))?;
                world.run(Alltoall::new(&src, &mut dst))?;
                world.run(Bcast::new(&mut dst, 1))?;
                let (counts, starts) = ([count - number % 2; 3], [2 * count, 0, count]);
                world.run(Alltoallv::new(
                    Blocks::packed(&src, counts),
                    Blocks::at(&mut dst, counts, starts),
                ))?;
                world.run((
                    SendTo::new(&src, (me + 1) % 3, 0),
                    RecvFrom::new(&mut dst, (me + 2) % 3, 0),
                ))?;
                kept.get_mut()?.dst[0] = 1;
                kept.run()?;
                world.barrier()
            };
            // A pool grows when a rank first gets some way ahead, which may take any time. An
            // allocation in every call would spoil every stretch.
            let mut is_clean = [0u8];
            for _ in 0..20 {
                let before = ALLOCATIONS.get();
                (0..STEPS).try_for_each(&mut step)?;
                world.run(Allreduce::new(
                    [u8::from(ALLOCATIONS.get() == before)],
                    &mut is_clean,
                    Op::Min,
                ))?;
                if is_clean == [1] {
                    break;
                }
            }
            assert_eq!(is_clean, [1], "count {count}");
        }
        Ok(())
    });
}
