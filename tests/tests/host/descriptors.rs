//! Each descriptor of the safe API, with values that can be checked by eye.

use ucc::*;
use ucc_tests::Ranks;

#[test]
fn uniform_collectives() {
    Ranks::new(3).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let (mine, three) = ([10 * me], [10 * me, 10 * me + 1, 10 * me + 2]);
        let own_only = [0, 1, 2].map(|rank| if rank == me { 10 * me } else { 99 });
        let at_root = |root: [usize; 3], other: [usize; 3]| if me == 2 { root } else { other };

        assert_eq!(world.post(Allgather::new(mine, [0; 3]))?.wait()?.dst, [0, 10, 20]);
        assert_eq!(world.post(Allgather::in_place(own_only))?.wait()?.dst, [0, 10, 20]);
        assert_eq!(world.post(Allreduce::new(three, [0; 3], Op::Max))?.wait()?.dst, [20, 21, 22]);
        assert_eq!(world.post(Allreduce::in_place(three, Op::Sum))?.wait()?.dst, [30, 33, 36]);
        assert_eq!(world.post(Alltoall::new(three, [0; 3]))?.wait()?.dst, [me, 10 + me, 20 + me]);
        assert_eq!(world.post(Alltoall::in_place(three))?.wait()?.dst, [me, 10 + me, 20 + me]);
        assert_eq!(world.post(Bcast::new(three, 1))?.wait()?.buffer, [10, 11, 12]);

        let gathered = world.post(Gather::new(mine, [7; 3], 2))?.wait()?.dst;
        assert_eq!(gathered, at_root([0, 10, 20], [7; 3]));
        let mut buffer = if me == 2 { own_only.to_vec() } else { mine.to_vec() };
        world.run(Gather::in_place(&mut buffer, 2))?;
        assert_eq!(buffer, if me == 2 { &[0, 10, 20][..] } else { &mine });

        let reduced = world.post(Reduce::new(three, [7; 3], Op::Min, 2))?.wait()?.dst;
        assert_eq!(reduced, at_root([0, 1, 2], [7; 3]));
        let reduced = world.post(Reduce::in_place(three, Op::Sum, 2))?.wait()?.dst;
        assert_eq!(reduced, at_root([30, 33, 36], three));

        assert_eq!(world.post(ReduceScatter::new(three, [0], Op::Sum))?.wait()?.dst, [30 + 3 * me]);
        let mut expected = three;
        expected[me] = 30 + 3 * me;
        assert_eq!(world.post(ReduceScatter::in_place(three, Op::Sum))?.wait()?.dst, expected);

        let source = if me == 2 { &three[..] } else { &[] };
        let mut block = [0];
        world.run(Scatter::new(source, &mut block, 2))?;
        assert_eq!(block, [20 + me]);
        let mut buffer = if me == 2 { three.to_vec() } else { vec![0] };
        world.run(Scatter::in_place(&mut buffer, 2))?;
        assert_eq!(buffer, if me == 2 { &three[..] } else { &block });
        Ok(())
    });
}

#[test]
fn vector_collectives() {
    Ranks::new(3).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let (counts, starts) = ([2, 0, 1], [3, 99, 0]);
        let mine = vec![me + 1; counts[me]];
        let gapped = |buffer: &[usize]| Blocks::at(buffer.to_vec(), counts, starts);
        let all = [3, 7, 7, 1, 1];
        let own_only = all.map(|value| if value == me + 1 { value } else { 7 });

        let done = world.post(Allgatherv::new(mine.clone(), gapped(&[7; 5])))?.wait()?;
        assert_eq!(done.dst.buffer, all);
        assert_eq!(world.post(Allgatherv::in_place(gapped(&own_only)))?.wait()?.dst.buffer, all);

        let room = if me == 0 { &[7; 5][..] } else { &[] };
        let done = world.post(Gatherv::new(mine.clone(), gapped(room), 0))?.wait()?;
        assert_eq!(done.dst.buffer, if me == 0 { &all[..] } else { &[] });
        let input = if me == 0 { &own_only[..] } else { &mine };
        let done = world.post(Gatherv::in_place(gapped(input), 0))?.wait()?;
        assert_eq!(done.dst.buffer, if me == 0 { &all[..] } else { &mine });

        let (source, blank) = (if me == 0 { &all[..] } else { &[] }, vec![0; counts[me]]);
        assert_eq!(world.post(Scatterv::new(gapped(source), blank.clone(), 0))?.wait()?.dst, mine);
        let done =
            world.post(Scatterv::in_place(gapped(if me == 0 { &all } else { &blank }), 0))?;
        assert_eq!(done.wait()?.src.buffer, if me == 0 { &all[..] } else { &mine });

        let done = world.post(ReduceScatterv::new([1, 2, 3], blank, counts, Op::Sum))?.wait()?;
        assert_eq!(done.dst, [&[3, 6][..], &[], &[9]][me]);
        let done = world.post(ReduceScatterv::in_place([1, 2, 3], counts, Op::Sum))?.wait()?;
        assert_eq!(done.dst, [[3, 6, 3], [1, 2, 3], [1, 2, 9]][me]);

        // Rank `i` sends `j` elements to rank `j`.
        let mut received = vec![7; 3 * me];
        let (src, dst) =
            (Blocks::packed([me; 3], [0, 1, 2]), Blocks::packed(&mut received, [me; 3]));
        world.run(Alltoallv::new(src, dst))?;
        assert_eq!(received, [&[][..], &[0, 1, 2], &[0, 0, 1, 1, 2, 2]][me]);
        let swapped = world.post(Alltoallv::in_place(Blocks::at([me; 4], [1; 3], [3, 2, 0])))?;
        assert_eq!(swapped.wait()?.dst.buffer, [2, me, 1, 0]);
        Ok(())
    });
}

#[test]
fn synchronising_collectives_wait_for_whom_they_must() {
    /// `waiter` must not get through before `latecomer`, which is told to start only afterwards.
    fn holds_back(
        world: &Team,
        call: impl Operation + Send + 'static,
        [waiter, latecomer]: [usize; 2],
    ) -> Result<()> {
        if world.rank() == latecomer {
            world.run(RecvFrom::new([0u8], waiter, 0))?;
        }
        let mut request = world.post(call)?;
        if world.rank() == waiter {
            assert!((0..100).all(|_| !request.test()));
            world.run(SendTo::new([0u8], latecomer, 0))?;
        }
        request.wait().map(drop)
    }
    Ranks::new(4).run(|context| {
        holds_back(context.world(), Barrier::new(), [0, 3])?;
        holds_back(context.world(), Fanin::new(2), [2, 1])?;
        holds_back(context.world(), Fanout::new(2), [1, 2])
    });
}

#[test]
fn buffers_that_do_not_fit_are_refused_and_the_team_goes_on() {
    Ranks::new(2).run(|context| {
        let world = context.world();
        let at = |counts, starts| Blocks::at([0u8; 4], counts, starts);
        let packed = |counts: &'static [usize]| Blocks::packed([0u8; 4], counts);
        for (outcome, expected) in [
            (world.run(Allreduce::new([0; 2], [0; 3], Op::Sum)), "does not fit"),
            (world.run(Allgather::new([0; 2], [0; 3])), "does not fit"),
            (world.run(Alltoall::in_place([0; 3])), "multiple"),
            (world.run(Bcast::new([0], 2)), "root 2"),
            (world.run(Allgatherv::in_place(packed(&[2, 3]))), "the buffer has 4"),
            (world.run(Allgatherv::in_place(packed(&[2]))), "1 counts"),
            (world.run(Allgatherv::in_place(packed(&[1, usize::MAX]))), "the buffer has 4"),
            (world.run(Allgatherv::in_place(at([1, 1], [0, usize::MAX]))), "the buffer has 4"),
            (world.run(Alltoallv::in_place(at([2, 2], [1, 0]))), "overlap"),
            (world.run(Alltoallv::new(at([1, 1], [4, 0]), packed(&[1, 1]))), "source block 0"),
            (world.run(ReduceScatterv::new([0; 4], [0; 1], [2, 2], Op::Sum)), "call for 2"),
            (world.run(ReduceScatterv::in_place([0; 3], [2, 2], Op::Sum)), "call for 4"),
            (world.run(SendTo::new([0], 2, 0)), "rank 2"),
        ] {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
            assert!(error.to_string().contains(expected), "{error}");
        }
        world.barrier()
    });
}

#[test]
fn a_call_refused_on_one_rank_never_matches_its_next() {
    Ranks::new(2).run(|context| {
        let world = context.world();
        let gather =
            |length| world.run(Allgatherv::in_place(Blocks::packed(vec![0; length], [1, 1])));
        if world.rank() == 0 {
            assert_eq!(gather(1).unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
        assert!(gather(2).is_err());
        Ok(())
    });
}

#[test]
fn sends_match_by_tag_and_then_by_order() {
    Ranks::new(2).run(|context| {
        let (world, other) = (context.world(), 1 - context.world().rank());
        for length in [0, 1, 5000, 1 << 20] {
            let send = |(value, tag)| world.post(SendTo::new(vec![value; length], other, tag));
            let sends = [(1, u32::MAX), (2, 7), (3, u32::MAX)].map(send);
            for (value, tag) in [(2, 7), (1, u32::MAX), (3, u32::MAX)] {
                let received = world.post(RecvFrom::new(vec![0; length], other, tag))?.wait()?;
                assert!(received.buffer == vec![value; length]);
            }
            sends.into_iter().try_for_each(|send| send?.wait().map(drop))?;
        }
        Ok(())
    });
}

#[test]
fn a_group_reaches_every_rank_and_this_one() {
    Ranks::new(3).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        let (mine, mut all) = (vec![me; 100_000], vec![9; 300_000]);
        let receive = |(peer, block)| RecvFrom::new(block, peer, 0);
        let receives = Vec::from_iter(all.chunks_mut(mine.len()).enumerate().map(receive));
        world.run(([0, 1, 2].map(|peer| SendTo::new(&mine, peer, 0)), receives))?;
        assert!(all.iter().enumerate().all(|(index, &rank)| rank == index / mine.len()));
        Ok(())
    });
}

#[test]
fn a_source_is_in_place_only_if_it_is_the_whole_destination() {
    Ranks::new(2).run(|context| {
        let (world, mut values) = (context.world(), [1u32; 8]);
        let (empty, rest) = values.split_at_mut(0);
        let root = world.rank();
        let mut outcomes = vec![
            world.run(Allreduce::new(&*empty, &mut *rest, Op::Sum)),
            world.run(Allreduce::new(&*rest, &mut *empty, Op::Sum)),
            world.run(Reduce::new(&*empty, &mut *rest, Op::Sum, root)),
            world.run(Reduce::new(&*rest, &mut *empty, Op::Sum, root)),
            world.run(ReduceScatter::new(&*empty, &mut *rest, Op::Sum)),
            world.run(ReduceScatterv::new(&*empty, &mut *rest, [8, 8], Op::Sum)),
            world.run(Allgather::new(&*empty, &mut *rest)),
            world.run(Allgatherv::new(&*empty, Blocks::packed(&mut *rest, [4, 4]))),
            world.run(Alltoall::new(&*empty, &mut *rest)),
            world.run(Gather::new(&*empty, &mut *rest, root)),
            world.run(Gatherv::new(&*empty, Blocks::packed(&mut *rest, [4, 4]), root)),
            world.run(Scatter::new(&*empty, &mut *rest, root)),
            world.run(Scatter::new(&*rest, &mut *empty, root)),
        ];
        let base = values.as_mut_ptr().cast();
        let on_one_address = |collective, count, datatype| {
            let side = |count, datatype| raw::Buffer::new(base, count, datatype, Memory::Host);
            let (src, dst) = (side(count, datatype), side(8, Datatype::Uint32));
            let mut call = raw::Call::new(collective, src, dst);
            call.root = root;
            // SAFETY: both sides lie within `values`.
            unsafe { world.raw().run(&call) }
        };
        for collective in [Collective::Allreduce, Collective::Reduce] {
            outcomes.push(on_one_address(collective, 4, Datatype::Uint32));
            outcomes.push(on_one_address(collective, 8, Datatype::Float32));
        }
        for (case, outcome) in outcomes.into_iter().enumerate() {
            assert_eq!(outcome.map_err(|it| it.kind()), Err(ErrorKind::InvalidArgument), "{case}");
        }
        on_one_address(Collective::Allreduce, 8, Datatype::Uint32)?;
        assert_eq!(values, [2; 8]);
        Ok(())
    });
}
