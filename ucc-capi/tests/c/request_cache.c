/* Short calls reuse the request of an earlier one that was like them. Nothing else may carry over. */
#include "harness.h"

enum { ROUNDS = 4, SHAPES = 200 };

static ucc_coll_args_t reduction_of(int *src, int *dst, size_t count, ucc_reduction_op_t op)
{
    ucc_coll_args_t args = call_of(UCC_COLL_TYPE_ALLREDUCE);
    args.src.info = ints(src, count), args.dst.info = ints(dst, count), args.op = op;
    return args;
}

SCENARIO(like_calls_have_their_own_buffers_and_arguments)
{
    int src[ROUNDS][SHAPES + 1], dst[ROUNDS][SHAPES + 1];
    for (int round = 0; round < ROUNDS; round++)
        for (int count = 1; count < SHAPES; count++) {
            src[round][count - 1] = round + count + rank, dst[round][count] = -1;
            for (int i = 0; i < count - 1; i++)
                src[round][i] = 0;
            OK(run(reduction_of(src[round], dst[round], count, UCC_OP_SUM), world));
            EXPECT(dst[round][count - 1], 2 * (round + count) + 1);
            OK(run(reduction_of(src[round], dst[round], count, UCC_OP_MIN), world));
            CHECK(dst[round][count - 1] == round + count && dst[round][count] == -1);

            float real = rank + round + 0.5f, sum;
            ucc_coll_args_t args = reduction_of((int *)&real, (int *)&sum, 1, UCC_OP_SUM);
            args.src.info.datatype = args.dst.info.datatype = UCC_DT_FLOAT32;
            OK(run(args, world));
            CHECK(sum == 2 * round + 2);

            int number = 10 * count + rank;
            args = call_of(UCC_COLL_TYPE_BCAST);
            args.src.info = ints(&number, 1), args.root = count % size;
            OK(run(args, world));
            EXPECT(number, 10 * count + count % size);
        }
}

SCENARIO(like_calls_have_their_pointers_checked)
{
    for (int round = 0; round < ROUNDS; round++) {
        int numbers[4] = {1, 2, 0, 0};
        OK(run(reduction_of(numbers, numbers + 2, 2, UCC_OP_SUM), world));
        INVALID(run(reduction_of(numbers, NULL, 2, UCC_OP_SUM), world));
        OK(run(reduction_of(numbers, numbers + 2, 2, UCC_OP_SUM), world));
        INVALID(run(reduction_of(numbers, numbers + 1, 2, UCC_OP_SUM), world));
        OK(run(reduction_of(numbers, numbers + 2, 2, UCC_OP_SUM), world));
        OK(run(reduction_of(numbers, numbers, 2, UCC_OP_SUM), world));
        CHECK(numbers[0] == 2 && numbers[1] == 4 && numbers[2] == 2 && numbers[3] == 4);
        OK(run(rank ? reduction_of(numbers, numbers + round, 0, UCC_OP_SUM) : sum_of(NULL, 0), world));
    }
}

SCENARIO(like_calls_have_their_own_blocks)
{
    enum { MOST = 70000 };
    static int src[2 * MOST], dst[2 * MOST + 1];
    const uint32_t lengths[] = {3, 1, 0, 2000, MOST, 3};
    for (int call = 0; call < 6; call++) {
        uint32_t length = lengths[call], counts[] = {length, length}, starts[] = {length, 0};
        for (uint32_t i = 0; i < 2 * length; i++)
            src[i] = call + 10 * rank + 100 * (i / length);
        dst[2 * length] = -1;
        ucc_coll_args_t args = call_of(UCC_COLL_TYPE_ALLTOALLV);
        args.src.info_v = args.dst.info_v = (ucc_coll_buffer_info_v_t){
            src, (ucc_count_t *)counts, (ucc_aint_t *)starts, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
        args.dst.info_v.buffer = dst;
        OK(run(args, world));
        for (uint32_t i = 0; i < 2 * length; i++)
            EXPECT(dst[i], call + 10 * (1 - i / length) + 100 * (1 - rank));
        EXPECT(dst[2 * length], -1);
        args.dst.info_v.counts = NULL;
        INVALID(run(args, world));
        OK(run((args.dst.info_v.counts = args.src.info_v.counts, args), world));
    }
}

static void count_end(void *ends, ucc_status_t status)
{
    OK(status);
    ++*(int *)ends;
}

SCENARIO(like_calls_have_their_own_callback_and_may_overlap)
{
    int ends = 0, numbers[3];
    for (int round = 0; round < ROUNDS; round++) {
        ucc_coll_req_h requests[3];
        for (int i = 0; i < 3; i++) {
            numbers[i] = round + i;
            ucc_coll_args_t args = sum_of(&numbers[i], 1);
            if (round % 2 == 0)
                args.mask |= UCC_COLL_ARGS_FIELD_CB, args.cb = (ucc_coll_callback_t){count_end, &ends};
            requests[i] = start(args, world);
        }
        for (int i = 0; i < 3; i++) {
            OK(finish(requests[i]));
            EXPECT(numbers[i], 2 * (round + i));
        }
        INVALID(ucc_collective_post(requests[2]));
    }
    EXPECT(ends, 3 * ROUNDS / 2);
}

/* If a kept request held the team open, rank 0 would wait for ever. */
SCENARIO(kept_requests_go_with_their_team)
{
    for (int is_finalized_late = 0; is_finalized_late < 2; is_finalized_late++) {
        ucc_team_h team = make_team((ucc_team_params_t){0});
        int number = 1;
        ucc_coll_req_h request = start(sum_of(&number, 1), team);
        OK(await(request));
        if (rank == 1 && is_finalized_late)
            OK(ucc_team_destroy(team));
        OK(ucc_collective_finalize(request));
        if (rank == 1 && !is_finalized_late)
            OK(ucc_team_destroy(team));
        if (rank == 0) {
            EXPECT(run(sum_of(&number, 1), team), UCC_ERR_IO_ERROR);
            OK(ucc_team_destroy(team));
        }
        INVALID(ucc_collective_finalize(request));
        EXPECT(sum_over(world, 1), 2);
    }
}
