//! Survivors on several nodes carry on.

use ucc::*;
use ucc_tests::{Case, die};

use crate::{LARGE, on_nodes};

#[test]
#[ignore = "needs UCX"]
fn survivors_agree_when_a_second_rank_dies_in_place_of_shrinking() {
    on_nodes(&[0, 0, 1, 1, 2]).expect_death(0).expect_death(4).run(|context| {
        let (world, me) = (context.world(), context.world().rank());
        if me == 4 {
            die();
        }
        assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::PeerLost);
        if me == 0 {
            die();
        }
        let (team, mut ranks) = (world.shrink()?, [0; 3]);
        team.run(Allgather::new([me], &mut ranks))?;
        assert_eq!(ranks, [1, 2, 3]);
        Case::new(Collective::Allreduce, LARGE).check(&team).map(drop)
    });
}
