/* The arguments of each collective, in the forms that clients give them. */
#include "harness.h"

enum { UNTOUCHED = -1, GAP = 3 };
enum {
    VECTORS = UCC_COLL_TYPE_ALLGATHERV | UCC_COLL_TYPE_ALLTOALLV | UCC_COLL_TYPE_GATHERV |
              UCC_COLL_TYPE_REDUCE_SCATTERV | UCC_COLL_TYPE_SCATTERV,
    GATHERS = UCC_COLL_TYPE_GATHER | UCC_COLL_TYPE_GATHERV,
    SCATTERS = UCC_COLL_TYPE_SCATTER | UCC_COLL_TYPE_SCATTERV,
    ALLGATHERS = UCC_COLL_TYPE_ALLGATHER | UCC_COLL_TYPE_ALLGATHERV,
    ALLTOALLS = UCC_COLL_TYPE_ALLTOALL | UCC_COLL_TYPE_ALLTOALLV,
    REDUCE_SCATTERS = UCC_COLL_TYPE_REDUCE_SCATTER | UCC_COLL_TYPE_REDUCE_SCATTERV,
    REDUCTIONS = REDUCE_SCATTERS | UCC_COLL_TYPE_ALLREDUCE | UCC_COLL_TYPE_REDUCE,
    ROOTED = GATHERS | SCATTERS | UCC_COLL_TYPE_BCAST | UCC_COLL_TYPE_REDUCE | UCC_COLL_TYPE_FANIN |
             UCC_COLL_TYPE_FANOUT,
};

/* A buffer, what it must hold afterwards, and its blocks. */
struct side {
    int *data, *expected, length, blocks, counts[MAX_RANKS], starts[MAX_RANKS];
    uint64_t wide_counts[MAX_RANKS], wide_starts[MAX_RANKS];
};

/* Block b has count + b * growth elements, and follows a gap. */
static struct side side_of(int blocks, int count, int growth, int gap)
{
    struct side side = {.blocks = blocks};
    for (int block = 0; block < blocks; block++) {
        side.wide_counts[block] = side.counts[block] = count + block * growth;
        side.wide_starts[block] = side.starts[block] = side.length + gap;
        side.length += gap + side.counts[block];
    }
    side.data = malloc((side.length + 1) * sizeof(int));
    side.expected = malloc((side.length + 1) * sizeof(int));
    for (int index = 0; index <= side.length; index++)
        side.data[index] = side.expected[index] = UNTOUCHED;
    return side;
}

/* Fills a block with what `from` has for `to`, or with the sum of that over all ranks. */
enum { SUM = -1 };
static void fill(int *memory, const struct side *side, int block, int from, int to)
{
    for (int index = 0; index < side->counts[block]; index++) {
        int sum = size * (size - 1) / 2 * 1000 + size * (to * 100 + index);
        memory[side->starts[block] + index] = from == SUM ? sum : from * 1000 + to * 100 + index;
    }
}

static void describe(ucc_coll_side_t *to, struct side *side, bool is_vector, uint64_t flags)
{
    if (!is_vector) {
        to->info = ints(side->length ? side->data : NULL, side->length);
        return;
    }
    void *counts = flags & UCC_COLL_ARGS_FLAG_COUNT_64BIT ? (void *)side->wide_counts : side->counts;
    void *starts =
        flags & UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT ? (void *)side->wide_starts : side->starts;
    to->info_v = (ucc_coll_buffer_info_v_t){side->data, counts, starts, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
}

/* Runs a call in which every field that this rank does not need is junk. */
static void check_call(ucc_coll_type_t type, int count, int root, uint64_t flags)
{
    bool is_root = rank == root, is_vector = type & VECTORS, is_bcast = type == UCC_COLL_TYPE_BCAST;
    bool in_place = flags & UCC_COLL_ARGS_FLAG_IN_PLACE && (is_root || !(type & ROOTED)) && !is_bcast;
    bool is_packed = type & REDUCE_SCATTERS;
    bool src_has_all = type & (ALLTOALLS | SCATTERS | REDUCE_SCATTERS);
    bool dst_has_all = type & (ALLTOALLS | GATHERS | ALLGATHERS) || (is_packed && in_place);
    int growth = is_vector && count, gap = is_vector && !is_packed ? GAP : 0, own = count + rank * growth;
    int first = type & ALLTOALLS ? own : count;
    struct side src = src_has_all ? side_of(size, first, growth, gap) : side_of(1, own, 0, 0);
    struct side dst = dst_has_all ? side_of(size, first, growth, gap) : side_of(1, own, 0, 0);

    struct side *input = is_bcast || (in_place && !(type & SCATTERS)) ? &dst : &src;
    if (input == &dst && type & (GATHERS | ALLGATHERS))
        fill(dst.data, &dst, rank, rank, 0);
    else
        for (int block = 0; block < input->blocks; block++)
            fill(input->data, input, block, rank, block);
    memcpy(src.expected, src.data, src.length * sizeof(int));

    bool uses_src = type & SCATTERS ? is_root : input == &src;
    bool uses_dst = type & SCATTERS ? !in_place : is_root || !(type & (GATHERS | UCC_COLL_TYPE_REDUCE));
    for (int block = 0; uses_dst && block < dst.blocks; block++) {
        int from = type & REDUCTIONS ? SUM : dst_has_all ? block : root;
        fill(dst.expected, &dst, block, from, src_has_all ? rank : 0);
    }

    ucc_coll_args_t args = call_of(type);
    if (flags)
        set_flag(&args, flags);
    if (type & ROOTED)
        args.root = root;
    if (type & REDUCTIONS)
        args.op = UCC_OP_SUM;
    if (uses_src)
        describe(&args.src, &src, gap && src_has_all, flags);
    if (uses_dst)
        describe(is_bcast ? &args.src : &args.dst, &dst, gap && dst_has_all, flags);
    if (type == UCC_COLL_TYPE_REDUCE_SCATTERV) {
        describe(&args.dst, &src, true, flags);
        args.dst.info_v.buffer = dst.data;
        scramble(&args.dst.info_v.displacements, sizeof(void *));
    }
    OK(run(args, world));

    /* In place, a reduce_scatter leaves the other ranks' blocks undefined. */
    int from = is_packed && in_place ? dst.starts[rank] : 0;
    int length = is_packed && in_place ? own : dst.length + 1;
    if (memcmp(dst.data + from, dst.expected + from, length * sizeof(int)) ||
        memcmp(src.data, src.expected, (src.length + 1) * sizeof(int))) {
        fprintf(stderr, "type %#x, count %d, root %d, flags %#lx\n", type, count, root, flags);
        CHECK(!"the result is right");
    }
    free(src.data), free(src.expected), free(dst.data), free(dst.expected);
}

SCENARIO(every_collective)
{
    const uint64_t unknown_hint = UCC_BIT(40), in_place = UCC_COLL_ARGS_FLAG_IN_PLACE;
    const uint64_t flags[] = {
        0, in_place, UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY,
        UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT | unknown_hint,
        UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT | in_place};
    const int counts[] = {0, 5, 20001};
    for (unsigned type = 1; type < UCC_COLL_TYPE_LAST; type *= 2) {
        if (type & (UCC_COLL_TYPE_BARRIER | UCC_COLL_TYPE_FANIN | UCC_COLL_TYPE_FANOUT)) {
            ucc_coll_args_t args = call_of(type);
            if (type & ROOTED)
                args.root = size - 1;
            OK(run(args, world));
            continue;
        }
        for (int form = 0; form < 5; form++)
            for (int count = 0; count < 3; count++)
                check_call(type, counts[count], form % size, flags[form]);
    }
}

/* PyTorch gathers into separate tensors this way. */
SCENARIO(absolute_addresses)
{
    int *tensors[MAX_RANKS], mine = 10 + rank;
    uint64_t counts[MAX_RANKS], addresses[MAX_RANKS];
    for (int peer = 0; peer < size; peer++) {
        addresses[peer] = (uintptr_t)(tensors[peer] = malloc(sizeof(int) << 8 * peer));
        counts[peer] = sizeof(int);
    }
    ucc_coll_args_t args = call_of(UCC_COLL_TYPE_ALLGATHERV);
    set_flag(&args, UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT);
    args.src.info = (ucc_coll_buffer_info_t){&mine, sizeof mine, UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    args.dst.info_v = (ucc_coll_buffer_info_v_t){NULL, counts, addresses, UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    OK(run(args, world));
    for (int peer = 0; peer < size; peer++) {
        EXPECT(*tensors[peer], 10 + peer);
        free(tensors[peer]);
    }
}

SCENARIO(datatypes_may_differ)
{
    int from[] = {rank, 10 + rank}, to[2];
    ucc_coll_args_t args = call_of(UCC_COLL_TYPE_ALLTOALL);
    args.src.info = ints(from, 2);
    args.dst.info = (ucc_coll_buffer_info_t){to, sizeof to, UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    OK(run(args, world));
    CHECK(to[0] == 10 * rank && to[1] == 10 * rank + 1);
}

static ucc_status_t reduce_one(void *number, ucc_datatype_t datatype, ucc_reduction_op_t op)
{
    ucc_coll_args_t args = sum_of(number, 1);
    args.dst.info.datatype = datatype;
    args.op = op;
    return run(args, world);
}

SCENARIO(unusual_reductions)
{
    uint16_t half_one = 0x3c00;
    OK(reduce_one(&half_one, UCC_DT_FLOAT16, UCC_OP_SUM));
    EXPECT(half_one, 0x4000);
    __int128 large = UINT64_MAX;
    OK(reduce_one(&large, UCC_DT_INT128, UCC_OP_SUM));
    CHECK(large == 2 * (__int128)UINT64_MAX);

    /* Of 6 and 3, in the order of ucc_reduction_op_t. */
    const int results[] = {9, 18, 6, 3, 1, 1, 0, 2, 7, 5, [UCC_OP_AVG] = 4};
    ucc_lib_attr_t attr = {.mask = UCC_LIB_ATTR_FIELD_REDUCTION_TYPES};
    OK(ucc_lib_get_attr(lib, &attr));
    for (int op = 0; op <= UCC_OP_LAST; op++) {
        int number = rank ? 3 : 6;
        bool is_offered = attr.reduction_types >> op & 1;
        EXPECT(reduce_one(&number, UCC_DT_INT32, op), is_offered ? UCC_OK : UCC_ERR_NOT_SUPPORTED);
        EXPECT(number, is_offered ? results[op] : rank ? 3 : 6);
    }
    float real = 1;
    UNSUPPORTED(reduce_one(&real, UCC_DT_FLOAT32, UCC_OP_BAND));
    EXPECT(sum_over(world, 1), size);
}

struct triple {
    int least, most, sum;
};

static ucc_status_t merge_triples(const ucc_reduce_cb_params_t *params)
{
    const struct triple *left = params->src1, *right = params->src2;
    CHECK(params->n_vectors == 1 && params->cb_ctx == &size);
    for (size_t i = 0; i < params->count; i++)
        ((struct triple *)params->dst)[i] = (struct triple){
            left[i].least < right[i].least ? left[i].least : right[i].least,
            left[i].most > right[i].most ? left[i].most : right[i].most, left[i].sum + right[i].sum};
    return UCC_OK;
}

static ucc_datatype_t triple_type(uint64_t flags)
{
    ucc_generic_dt_ops_t ops;
    scramble(&ops, sizeof ops);
    ops.mask = UCC_GENERIC_DT_OPS_FIELD_FLAGS;
    ops.flags = flags;
    if (flags & UCC_GENERIC_DT_OPS_FLAG_CONTIG)
        ops.contig_size = sizeof(struct triple);
    if (flags & UCC_GENERIC_DT_OPS_FLAG_REDUCE)
        ops.reduce = (ucc_generic_dt_reduce_t){merge_triples, &size};
    ucc_datatype_t datatype;
    OK(ucc_dt_create_generic(&ops, NULL, &datatype));
    return datatype;
}

SCENARIO(generic_datatypes)
{
    enum { COUNT = 10001 };
    static struct triple triples[COUNT];
    for (int i = 0; i < COUNT; i++)
        triples[i] = (struct triple){i + rank, i + rank, i};
    ucc_datatype_t reducible = triple_type(UCC_GENERIC_DT_OPS_FLAG_CONTIG | UCC_GENERIC_DT_OPS_FLAG_REDUCE);
    ucc_coll_args_t args = sum_of(&triples->least, COUNT);
    args.dst.info.datatype = reducible;
    scramble(&args.op, sizeof args.op);
    ucc_coll_req_h request = start(args, world);
    ucc_dt_destroy(reducible);
    OK(finish(request));
    for (int i = 0; i < COUNT; i++)
        CHECK(triples[i].least == i && triples[i].most == i + size - 1 && triples[i].sum == i * size);

    ucc_datatype_t plain = triple_type(UCC_GENERIC_DT_OPS_FLAG_CONTIG), packed = triple_type(0);
    UNSUPPORTED(reduce_one(triples, plain, UCC_OP_SUM));
    triples[1].sum = triples[2].least = rank;
    args = call_of(UCC_COLL_TYPE_BCAST);
    args.root = 1;
    args.src.info = (ucc_coll_buffer_info_t){triples, 2, packed, UCC_MEMORY_TYPE_HOST};
    UNSUPPORTED(run(args, world));
    args.src.info.datatype = plain;
    OK(run(args, world));
    CHECK(triples[1].sum == 1 && triples[2].least == rank);
    ucc_dt_destroy(plain);

    /* Elements of no size, as MPI has them. */
    ucc_generic_dt_ops_t ops = {.mask = UCC_GENERIC_DT_OPS_FIELD_FLAGS, .flags = UCC_GENERIC_DT_OPS_FLAG_CONTIG};
    OK(ucc_dt_create_generic(&ops, NULL, &args.src.info.datatype));
    OK(run(args, world));
    CHECK(triples[2].least == rank);
    ucc_dt_destroy(args.src.info.datatype);
    ucc_dt_destroy(packed);
}

SCENARIO(bad_arguments)
{
    int numbers[2] = {0};
    ucc_coll_args_t args = call_of(UCC_COLL_TYPE_BCAST);
    args.src.info = ints(numbers, 1);
    args.root = 7;
    INVALID(run(args, world));
    INVALID(run(call_of(0), world));
    INVALID(run(call_of(UCC_COLL_TYPE_LAST), world));
    INVALID(run(sum_of(NULL, 1), world));
    INVALID(run(sum_of(numbers, SIZE_MAX / 2), world));
    UNSUPPORTED(reduce_one(numbers, UCC_PREDEFINED_DT(UCC_DT_PREDEFINED_LAST), UCC_OP_SUM));
    UNSUPPORTED(reduce_one(numbers, UCC_DT_INT32 | UCC_DATATYPE_GENERIC, UCC_OP_SUM));

    args = sum_of(numbers, 1);
    args.dst.info.mem_type = UCC_MEMORY_TYPE_ROCM;
    UNSUPPORTED(run(args, world));
    args.dst.info.mem_type = 99;
    INVALID(run(args, world));

    args = sum_of(numbers, 1);
    set_flag(&args, UCC_COLL_ARGS_FLAG_TIMEOUT);
    args.timeout = -1;
    INVALID(run(args, world));
    args.timeout = __builtin_nan("");
    INVALID(run(args, world));
    args.timeout = __builtin_inf();
    OK(run(args, world));

    args = call_of(UCC_COLL_TYPE_ALLGATHERV);
    args.src.info = ints(&rank, 1);
    args.dst.info_v = (ucc_coll_buffer_info_v_t){numbers, NULL, NULL, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
    INVALID(run(args, world));
    EXPECT(sum_over(world, 1), size);
}

static ucc_coll_args_t among(ucc_active_set_t set, int root, int *number)
{
    ucc_coll_args_t args = call_of(UCC_COLL_TYPE_BCAST);
    args.mask = UCC_COLL_ARGS_FIELD_ACTIVE_SET;
    args.active_set = set;
    args.root = root;
    args.src.info = ints(number, 1);
    return args;
}

ucc_coll_args_t message_of(int from, int to, ucc_coll_id_t tag, int *number)
{
    ucc_coll_args_t args = among((ucc_active_set_t){from, to - from, 2}, from, number);
    args.mask |= UCC_COLL_ARGS_FIELD_TAG;
    args.tag = tag;
    return args;
}

SCENARIO(active_sets)
{
    /* Equal tags match in order, and others in any. Only two ranks make these calls. */
    int last = size - 1, sent[] = {1, 2, 3}, got[3];
    if (rank == last || rank == 0) {
        ucc_coll_req_h requests[3];
        for (int i = 0; i < 3; i++)
            requests[i] = rank == last ? start(message_of(last, 0, i < 2 ? 7 : 65535, &sent[i]), world)
                                       : start(message_of(last, 0, i > 0 ? 7 : 65535, &got[i]), world);
        for (int i = 0; i < 3; i++)
            OK(finish(requests[i]));
        CHECK(rank == last || (got[0] == 3 && got[1] == 1 && got[2] == 2));
    }
    EXPECT(sum_over(world, 1), size);

    int number = 10 + rank;
    ucc_coll_args_t all_but_0 = among((ucc_active_set_t){last, -1, size - 1}, size / 2, &number);
    EXPECT(run(all_but_0, world), rank ? UCC_OK : UCC_ERR_INVALID_PARAM);
    EXPECT(number, rank ? 10 + size / 2 : 10);
    INVALID(run(among((ucc_active_set_t){rank, 0, 2}, rank, &number), world));
    INVALID(run(among((ucc_active_set_t){rank, INT64_MIN, 2}, rank, &number), world));
    INVALID(run(among((ucc_active_set_t){rank, 1, 0}, rank, &number), world));
    all_but_0.coll_type = UCC_COLL_TYPE_BARRIER;
    UNSUPPORTED(run(all_but_0, world));
    EXPECT(sum_over(world, 1), size);
}
