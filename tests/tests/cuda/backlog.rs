//! Many calls in flight on device memory, with one tag or without credit.

use ucc::cuda::DeviceBuffer;
use ucc::*;
use ucc_tests::in_flight::{NO_UNEXPECTED, spend_credit};

use crate::ranks;
use crate::rig::Rig;

#[test]
fn calls_in_flight_with_one_tag_keep_their_own_data() {
    for transports in ["all", "shm"] {
        ranks(3).env("UCC_TLS", transports).run(|context| {
            let Rig { team, gpu, .. } = Rig::new(context)?;
            let make = |call: u32| {
                let buffer = DeviceBuffer::from_slice(&gpu, &[call; 50])?;
                team.persistent(Allreduce::in_place(buffer, Op::Sum).tag(7))
            };
            let mut requests = (0..150).map(make).collect::<Result<Vec<_>>>()?;
            for factor in [3, 9] {
                let (first, second) = requests.split_at_mut(10 * factor as usize);
                second.iter_mut().chain(first).try_for_each(|request| request.start())?;
                for (call, request) in (0..).zip(&mut requests) {
                    assert_eq!(request.wait()?.dst.to_vec()?, [factor * call; 50]);
                }
            }
            Ok(())
        });
    }
}

#[test]
fn short_host_messages_reach_the_device_receives_that_they_matched() {
    for limit in ["64M", NO_UNEXPECTED.1] {
        ranks(2).env(NO_UNEXPECTED.0, limit).run(|context| {
            let Rig { team, gpu, .. } = Rig::new(context)?;
            spend_credit(team)?;
            if team.rank() == 0 {
                let sends = (0..40).rev().map(|tag| SendTo::new([tag; 4], 1, tag));
                team.run(Vec::from_iter(sends))?;
                return team.barrier();
            }
            let post =
                |tag| team.post(RecvFrom::new(DeviceBuffer::<u32>::zeroed(&gpu, 4)?, 0, tag));
            for (tag, recv) in (0..).zip((0..40).map(post).collect::<Result<Vec<_>>>()?) {
                assert_eq!(recv.wait()?.buffer.to_vec()?, [tag; 4]);
            }
            team.barrier()
        });
    }
}

#[test]
fn staged_calls_with_no_eager_message_at_all() {
    ranks(2).env("UCC_TLS", "shm").env(NO_UNEXPECTED.0, NO_UNEXPECTED.1).run(|context| {
        spend_credit(context.world())?;
        Rig::new(context)?.check_all(&[0, 300])
    });
}
