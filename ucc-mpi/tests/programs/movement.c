/* The collectives that only move data, between ranks whose datatypes differ. */
#include "harness.h"

/* A way to lay out pairs of ints. */
struct form {
    MPI_Datatype type;
    int per_pair, stride, places[2];
};
enum { FORMS = 5 };
static struct form forms[FORMS];

static void make_forms(void)
{
    MPI_Datatype spread, swapped;
    forms[0] = (struct form){MPI_INT, 2, 2, {0, 1}};
    forms[1] = (struct form){.per_pair = 1, 2, {0, 1}};
    FORM(Type_contiguous)(2, MPI_INT, &forms[1].type);
    forms[2] = (struct form){.per_pair = 1, 4, {0, 2}};
    FORM(Type_vector)(2, 1, 2, MPI_INT, &spread);
    MPI_Type_create_resized(spread, 0, 4 * sizeof(int), &forms[2].type);
    /* It has no gap, but is not in order. */
    forms[3] = (struct form){.per_pair = 1, 2, {1, 0}};
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &swapped);
    MPI_Type_dup(swapped, &forms[3].type);
    /* Each pair is one run, but not at its own address. */
    forms[4] = (struct form){.per_pair = 1, 3, {1, 2}};
    MPI_Type_create_subarray(1, (int[]){3}, (int[]){2}, (int[]){1}, MPI_ORDER_C, MPI_INT, &forms[4].type);
    for (int form = 1; form < FORMS; form++)
        MPI_Type_commit(&forms[form].type);
    MPI_Type_free(&spread), MPI_Type_free(&swapped);
}

enum kind { BCAST, GATHER, GATHERV, SCATTER, SCATTERV, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, ALLTOALLW };

static int input[ROOM / sizeof(int)], before[ROOM / sizeof(int)], wanted[ROOM / sizeof(int)];

static void put(int *block, const struct form *form, int pairs, int from, int to)
{
    for (int index = 0; index < 2 * pairs; index++)
        block[index / 2 * form->stride + form->places[index % 2]] = index << 8 | from << 4 | to;
}

static void check(enum kind kind, int pairs, bool is_in_place, int variant)
{
    describe("collective %d, %d pairs, in place %d, variant %d", kind, pairs, is_in_place, variant);
    const int root = variant % size, longest = pairs + 2 * size, room = 4 * longest * (size + 1);
    const bool to_root = kind == GATHER || kind == GATHERV, from_root = !to_root && kind <= SCATTERV;
    const bool splits = kind == SCATTER || kind == SCATTERV || kind >= ALLTOALL, joins = !from_root;
    const bool varies = kind == GATHERV || kind == SCATTERV || kind == ALLGATHERV || kind > ALLTOALL;
    is_in_place &= kind >= ALLGATHER || rank == root;
    for (int index = 0; index < room; index++)
        input[index] = before[index] = wanted[index] = -1;

    /* Uneven blocks lie backwards from the middle of the buffer, so some displacements are negative. */
    const int middle = varies ? (size - 1 - size / 2) * 4 * longest : 0;
    Count counts[2][MAX_RANKS];
    Start starts[2][MAX_RANKS];
    MPI_Datatype types[2][MAX_RANKS];
    EACH(peer) for (int side = 0; side < 2; side++) {
        const int from = side ? peer : rank, to = side ? rank : peer;
        const int length = varies ? pairs + splits * to + joins * from : pairs;
        const bool is_apart = side && !is_in_place && kind != BCAST;
        const struct form *form = &forms[(variant + rank + 2 * is_apart + (kind == ALLTOALLW) * peer) % FORMS];
        const int place = !(side ? joins : splits) ? 0 : varies ? (size / 2 - peer) * longest : peer * pairs;
        const int offset = place * (kind == ALLTOALLW ? 4 : form->stride) + middle;
        counts[side][peer] = length * form->per_pair, types[side][peer] = form->type;
        starts[side][peer] = kind == ALLTOALLW ? (offset - middle) * (int)sizeof(int) : place * form->per_pair;
        if ((to_root && to != root) || (from_root && from != root))
            continue;
        if (!side)
            put(input + offset, form, length, from, splits * to);
        else if (!(is_in_place && from_root && kind != BCAST))
            put(wanted + offset, form, length, from, splits * to);
        if (side && (kind == BCAST ? rank == root : is_in_place && joins && (splits || peer == rank)))
            put(before + offset, form, length, rank, splits * peer);
    }
    copy(src, input, room * sizeof(int));
    copy(dst, before, room * sizeof(int));

    void *send = is_in_place && joins ? MPI_IN_PLACE : (int *)src + middle;
    void *recv = is_in_place && from_root && kind != BCAST ? MPI_IN_PLACE : (int *)dst + middle;
    const Count n = counts[0][root], m = counts[1][root];
    MPI_Datatype s = send == MPI_IN_PLACE ? MPI_DATATYPE_NULL : types[0][0], r = types[1][0];
    if (rank != root && to_root)
        recv = NULL, r = MPI_DATATYPE_NULL;
    if (rank != root && from_root)
        send = NULL, s = MPI_DATATYPE_NULL;
#define BLOCKS(side) counts[side], starts[side]
    switch (kind) {
    case BCAST: SERVED(FORM(Bcast)(recv, m, r, root, comm)); break;
    case GATHER: SERVED(FORM(Gather)(send, n, s, recv, m, r, root, comm)); break;
    case GATHERV: SERVED(FORM(Gatherv)(send, n, s, recv, BLOCKS(1), r, root, comm)); break;
    case SCATTER: SERVED(FORM(Scatter)(send, n, s, recv, m, r, root, comm)); break;
    case SCATTERV: SERVED(FORM(Scatterv)(send, BLOCKS(0), s, recv, m, r, root, comm)); break;
    case ALLGATHER: SERVED(FORM(Allgather)(send, n, s, recv, m, r, comm)); break;
    case ALLGATHERV: SERVED(FORM(Allgatherv)(send, n, s, recv, BLOCKS(1), r, comm)); break;
    case ALLTOALL: SERVED(FORM(Alltoall)(send, n, s, recv, m, r, comm)); break;
    case ALLTOALLV: SERVED(FORM(Alltoallv)(send, BLOCKS(0), s, recv, BLOCKS(1), r, comm)); break;
    case ALLTOALLW: SERVED(FORM(Alltoallw)(send, BLOCKS(0), types[0], recv, BLOCKS(1), types[1], comm)); break;
    }
    copy(before, dst, room * sizeof(int));
    CHECK(!memcmp(before, wanted, room * sizeof(int)));
}

void check_movement(int pairs)
{
    make_forms();
    for (enum kind kind = BCAST; kind <= ALLTOALLW; kind++)
        for (int variant = 0; variant < 2 * FORMS; variant++)
            check(kind, pairs, variant >= FORMS, variant);
    for (int form = 1; form < FORMS; form++)
        MPI_Type_free(&forms[form].type);
}

SCENARIO(movement)
{
    check_movement(0), check_movement(1), check_movement(9001);
}

SCENARIO(absolute_addresses)
{
    static int whole;
    double real = rank;
    MPI_Aint places[2];
    MPI_Datatype both;
    whole = rank;
    MPI_Get_address(&real, places), MPI_Get_address(&whole, places + 1);
    MPI_Type_create_struct(2, (int[]){1, 1}, places, (MPI_Datatype[]){MPI_DOUBLE, MPI_INT}, &both);
    MPI_Type_commit(&both);
    SERVED(MPI_Bcast(MPI_BOTTOM, 1, both, size - 1, comm));
    CHECK(whole == size - 1 && real == size - 1);
    MPI_Type_free(&both);
}

/* The standard forbids these, but MPIs run them. */
SCENARIO(longer_receives)
{
    enum { LONG = 40000 };
    int *from = (int *)src, *to = (int *)dst, sent[MAX_RANKS], room[MAX_RANKS], starts[MAX_RANKS];
    for (int length = 0; length < LONG; length = 30 * length + 1) {
        EACH(peer) sent[peer] = length, room[peer] = LONG, starts[peer] = peer * LONG;
        for (int index = 0; index < size * LONG; index++)
            from[index] = rank + index, to[index] = -1;
        SERVED(MPI_Gatherv(from, length, MPI_INT, to, room, starts, MPI_INT, 0, comm));
        for (int index = 0; index < size * LONG; index++) {
            CHECK(to[index] == (rank == 0 && index % LONG < length ? index / LONG + index % LONG : -1));
            to[index] = -1;
        }
        SERVED(MPI_Scatterv(from, sent, starts, MPI_INT, to, LONG, MPI_INT, 0, comm));
        for (int index = 0; index < LONG; index++)
            CHECK(to[index] == (index < length ? rank * LONG + index : -1));
    }
}
