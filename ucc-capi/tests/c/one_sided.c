/* Mapped memory, and the alltoallv whose senders say where their blocks land. */
#include "harness.h"

enum { LONGEST = 5000, ROOM = MAX_RANKS * LONGEST };

SCENARIO(memory_handles)
{
    int src[MAX_RANKS], dst[MAX_RANKS];
    ucc_mem_map_params_t params = {&(ucc_mem_map_t){dst, sizeof dst}, 1};
    ucc_mem_map_mem_h own, all[MAX_RANKS];
    size_t bytes, imported_bytes;
    OK(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, &params, &bytes, &own));
    CHECK(own && bytes > 0);

    char *copies = malloc(size * bytes);
    ucc_coll_args_t args = call_of(UCC_COLL_TYPE_ALLGATHER);
    args.src.info = (ucc_coll_buffer_info_t){own, bytes, UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    args.dst.info = (ucc_coll_buffer_info_t){copies, size * bytes, UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    OK(run(args, world));
    for (int peer = 0; peer < size; peer++) {
        all[peer] = copies + peer * bytes, src[peer] = 10 * rank + peer;
        OK(ucc_mem_map(context, UCC_MEM_MAP_MODE_IMPORT, &params, &imported_bytes, all + peer));
    }

    args = call_of(UCC_COLL_TYPE_ALLTOALL);
    set_flag(&args, UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS | UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL);
    args.mask |= UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH;
    args.src.info = ints(src, size), args.dst.info = ints(dst, size), args.dst_memh.global_memh = all;
    OK(run(args, world));
    for (int peer = 0; peer < size; peer++) {
        EXPECT(dst[peer], 10 * peer + rank);
        OK(ucc_mem_unmap(all + peer));
        CHECK(!all[peer]);
    }
    OK(ucc_mem_unmap(&own));
    INVALID(ucc_mem_unmap(&own));

    own = memset(copies, 0, bytes);
    INVALID(ucc_mem_map(context, UCC_MEM_MAP_MODE_IMPORT, &params, &bytes, &own));
    INVALID(ucc_mem_map(context, UCC_MEM_MAP_MODE_LAST, &params, &bytes, &own));
    params.n_segments = 2;
    INVALID(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, &params, &bytes, &own));
    free(copies);
}

/* Blocks land in the reverse order of their senders. One pair of ranks has none. */
struct exchange {
    int src[ROOM], dst[ROOM];
    uint32_t sent[MAX_RANKS], received[MAX_RANKS], from[MAX_RANKS], to[MAX_RANKS];
};

static int length(int from, int to)
{
    return from == 1 && to == 0 ? 0 : (from + to) % 2 ? LONGEST : 1 + from;
}

static void fill(struct exchange *exchange, int stamp)
{
    for (int index = 0; index < size * LONGEST; index++)
        exchange->src[index] = stamp + 8 * index + rank, exchange->dst[index] = -1;
}

static ucc_coll_args_t describe(struct exchange *exchange, bool is_one_sided, bool has_work_buffer)
{
    static long work_buffer;
    for (int peer = 0; peer < size; peer++) {
        exchange->sent[peer] = length(rank, peer), exchange->received[peer] = length(peer, rank);
        exchange->from[peer] = peer * LONGEST;
        exchange->to[peer] = (size - 1 - (is_one_sided ? rank : peer)) * LONGEST;
    }
    ucc_coll_args_t args = call_of(UCC_COLL_TYPE_ALLTOALLV);
    set_flag(&args, UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS);
    args.mask |= has_work_buffer ? UCC_COLL_ARGS_FIELD_GLOBAL_WORK_BUFFER : 0;
    args.global_work_buffer = &work_buffer;
    args.src.info_v = (ucc_coll_buffer_info_v_t){
        exchange->src, (void *)exchange->sent, (void *)exchange->from, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
    args.dst.info_v = (ucc_coll_buffer_info_v_t){
        exchange->dst, (void *)exchange->received, (void *)exchange->to, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
    return args;
}

static void verify(const struct exchange *exchange, int stamp)
{
    for (int index = 0; index < size * LONGEST; index++) {
        int peer = size - 1 - index / LONGEST, within = index % LONGEST;
        EXPECT(exchange->dst[index], within < length(peer, rank) ? stamp + 8 * (rank * LONGEST + within) + peer : -1);
    }
}

static struct exchange exchanges[2];

/* As in UCC, the displacements are the peers' only with both the rule and a work buffer. */
BARE_SCENARIO(one_sided_alltoallv)
{
    const char *rules[] = {"alltoall:@onesided", "alltoallv:0-inf:@onesided", "@onesided", "alltoallv:@2"};
    for (int rule = 0; rule < 4; rule++) {
        setenv("UCC_TL_UCP_TUNE", rules[rule], 1);
        open_world(NULL);
        for (int has_work_buffer = 0; has_work_buffer < 2; has_work_buffer++) {
            fill(exchanges, rule);
            OK(run(describe(exchanges, rule > 0 && has_work_buffer, has_work_buffer), world));
            verify(exchanges, rule);
        }
        close_world();
    }
    unsetenv("UCC_TL_UCP_TUNE");
}

BARE_SCENARIO(one_sided_calls_overlap_and_repeat)
{
    setenv("UCC_TL_UCP_TUNE", "alltoallv:@onesided", 1);
    open_world(NULL);
    unsetenv("UCC_TL_UCP_TUNE");
    ucc_coll_req_h requests[2];
    for (int index = 0; index < 2; index++) {
        ucc_coll_args_t args = describe(exchanges + index, true, true);
        OK(ucc_collective_init(&args, requests + index, world));
    }
    for (int round = 0; round < 3; round++) {
        for (int turn = 0; turn < 2; turn++) {
            int index = (turn + rank) % 2;
            fill(exchanges + index, 1000000 * (2 * round + index));
            OK(ucc_collective_post(requests[index]));
        }
        EXPECT(sum_over(world, 1), size);
        for (int index = 0; index < 2; index++) {
            OK(await(requests[index]));
            verify(exchanges + index, 1000000 * (2 * round + index));
        }
    }
    OK(ucc_collective_finalize(requests[0]));
    OK(ucc_collective_finalize(requests[1]));
    close_world();
}
