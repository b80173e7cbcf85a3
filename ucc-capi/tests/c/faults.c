/* Errors at run time. */
#include "harness.h"

#include <signal.h>

enum { LARGE = 1 << 18, MARKER = 0x5a5a5a5a };

static ucc_team_h fresh_team(void)
{
    return make_team((ucc_team_params_t){.mask = 0});
}

static void note_status(void *place, ucc_status_t status)
{
    *(ucc_status_t *)place = status;
}

/* Rank 1 comes only after rank 0 has given up and reused its buffer. */
SCENARIO(timeouts)
{
    static int numbers[LARGE];
    for (int is_large = 0; is_large < 2; is_large++) {
        int count = is_large ? LARGE : 1;
        ucc_team_h team = fresh_team();
        ucc_coll_args_t args = sum_of(numbers, count);
        if (rank == 0) {
            ucc_status_t told = UCC_OK;
            set_flag(&args, UCC_COLL_ARGS_FLAG_TIMEOUT);
            args.timeout = 0.05;
            args.mask |= UCC_COLL_ARGS_FIELD_CB;
            args.cb = (ucc_coll_callback_t){note_status, &told};
            EXPECT(run(args, team), UCC_ERR_TIMED_OUT);
            EXPECT(told, UCC_ERR_TIMED_OUT);
            memset(numbers, MARKER & 0xff, sizeof numbers);
        }
        meet();
        if (rank == 1) {
            /* The one small message was sent whole, so this call may succeed, and the next fails. */
            memset(numbers, 0, sizeof numbers);
            ucc_status_t status = run(args, team);
            CHECK(status == UCC_ERR_TIMED_OUT || (count == 1 && status == UCC_OK && *numbers == 0));
        }
        EXPECT(run(call_of(UCC_COLL_TYPE_BARRIER), team), UCC_ERR_TIMED_OUT);
        EXPECT(sum_over(world, 1), size);
        for (int i = 0; rank == 0 && i < count; i++)
            EXPECT(numbers[i], MARKER);
        OK(ucc_team_destroy(team));
    }
}

static void expect_mismatch(ucc_coll_args_t of_rank_0, ucc_coll_args_t of_rank_1)
{
    ucc_team_h team = fresh_team();
    INVALID(run(rank == 0 ? of_rank_0 : of_rank_1, team));
    OK(ucc_team_destroy(team));
    EXPECT(sum_over(world, 1), size);
}

static ucc_coll_args_t bcast_of(int *numbers, int count, int root)
{
    ucc_coll_args_t args = call_of(UCC_COLL_TYPE_BCAST);
    args.src.info = ints(numbers, count);
    args.root = root;
    return args;
}

SCENARIO(mismatched_calls)
{
    static int numbers[LARGE];
    ucc_coll_args_t sum = sum_of(numbers, 4), max = sum;
    max.op = UCC_OP_MAX;
    expect_mismatch(sum, sum_of(numbers, 8));
    expect_mismatch(sum, sum_of(numbers, LARGE));
    expect_mismatch(sum, max);
    expect_mismatch(sum, bcast_of(numbers, 4, 0));
    expect_mismatch(bcast_of(numbers, 4, 1), bcast_of(numbers, 4, 0));
}

/* Rank 1's next call must not stand in for the one that it was refused. */
SCENARIO(refusal_on_one_rank)
{
    int number = 1;
    if (rank == 1) {
        ucc_coll_args_t args = sum_of(&number, 1);
        OK(ucc_dt_create_generic(&(ucc_generic_dt_ops_t){.mask = 0}, NULL, &args.dst.info.datatype));
        UNSUPPORTED(run(args, world));
        ucc_dt_destroy(args.dst.info.datatype);
    }
    INVALID(run(sum_of(&number, 1), world));
}

/* Each rank takes itself for the root, and so only sends. */
SCENARIO(mismatch_is_found_at_teardown)
{
    int number = 0;
    ucc_team_h team = fresh_team();
    if (rank == 1)
        meet();
    ucc_status_t status = run(bcast_of(&number, 1, rank), team);
    if (rank == 0) {
        OK(status);
        meet();
    }
    meet();
    EXPECT(ucc_team_destroy(team), status == UCC_OK ? UCC_ERR_INVALID_PARAM : UCC_OK);
}

SCENARIO(killed_peer)
{
    EXPECT(sum_over(world, 1), size);
    meet();
    if (rank == 2)
        raise(SIGUSR1);
    int number = 1;
    EXPECT(run(sum_of(&number, 1), world), UCC_ERR_IO_ERROR);

    ucc_team_h survivors = make_team((ucc_team_params_t){UCC_TEAM_PARAM_FIELD_TEAM_SIZE, .team_size = 2});
    EXPECT(sum_over(survivors, 1), 2);
    OK(ucc_team_destroy(survivors));
}

/* What cannot be served is Open MPI's cue to fall back, and no reason to abort or complain. */
BARE_SCENARIO(open_mpi_gets_refusals_back)
{
    open_world("OMPI");
    int number = 1;
    ucc_coll_args_t args = sum_of(&number, 1);
    args.op = UCC_OP_MAXLOC;
    UNSUPPORTED(run(args, world));
    EXPECT(sum_over(world, 1), size);
    close_world();
}

/* Only rank 0 brings these calls, as when the others pass a derived datatype. */
BARE_SCENARIO(calls_left_to_open_mpi_take_no_place_in_the_order)
{
    setenv("UCC_TUNE", "bcast:0", 1);
    open_world("OMPI");
    unsetenv("UCC_TUNE");
    ucc_lib_attr_t attr = {.mask = UCC_LIB_ATTR_FIELD_COLL_TYPES};
    OK(ucc_lib_get_attr(lib, &attr));
    EXPECT(attr.coll_types, 0xffff & ~UCC_COLL_TYPE_SCATTER);
    const ucc_coll_type_t types[] = {UCC_COLL_TYPE_SCATTER, UCC_COLL_TYPE_ALLTOALL,
                                     UCC_COLL_TYPE_ALLTOALLV, UCC_COLL_TYPE_BCAST};
    for (int index = 0; index < 4; index++) {
        ucc_coll_args_t args = call_of(types[index]);
        args.root = 0;
        args.src.info = ints(&index, 1);
        set_flag(&args, UCC_COLL_ARGS_FLAG_IN_PLACE);
        if (rank == 0)
            UNSUPPORTED(run(args, world));
        EXPECT(sum_over(world, index), index * size);
    }
    close_world();
}

SCENARIO(a_shorter_source_at_the_destination_is_not_in_place)
{
    int numbers[] = {1, 1};
    for (int count = 2; count >= 0; count--) {
        ucc_coll_args_t args = call_of(UCC_COLL_TYPE_ALLREDUCE);
        args.src.info = ints(numbers, count);
        args.dst.info = ints(numbers, 2);
        args.op = UCC_OP_SUM;
        EXPECT(run(args, world), count == 2 ? UCC_OK : UCC_ERR_INVALID_PARAM);
        EXPECT(numbers[1], size);
    }
}

SCENARIO(one_error)
{
    int numbers[2] = {0};
    INVALID(run(sum_of(numbers, 1 + rank), world));
}
