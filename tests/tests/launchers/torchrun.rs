//! torchrun on two nodes.

use crate::{assert_no_warning, launch, meet};

#[test]
#[ignore = "needs root and PyTorch"]
fn as_root_two_nodes_need_no_run_id() {
    let script = r#"
        run="$UCC_TEST_TOOLS/python/bin/torchrun --nnodes 2 --nproc-per-node 2 --master-addr node-a"
        ssh node-b $run --node-rank 1 --no-python "$@" &
        $run --node-rank 0 --no-python "$@"
        wait $!
    "#;
    launch("node-a", script, 4, || meet("torchrun", "aabb")).inspect(|outputs| {
        // It warns of how it sets OMP_NUM_THREADS.
        assert_no_warning(&[outputs.concat().replace("WARNING", "")]);
    });
}
