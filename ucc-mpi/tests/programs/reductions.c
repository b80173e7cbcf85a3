/* The collectives that reduce. MPI_Reduce_local gives the expected values. */
#include "harness.h"

#include <complex.h>
#include <stddef.h>

struct element {
    MPI_Datatype type;
    size_t bytes;
    void (*set)(void *element, int number, int owner);
    bool (*equals)(const void *a, const void *b);
};

#define NUMBER(name, type, value) \
    static void set_##name(void *element, int number, int owner) { *(type *)element = value, (void)owner; } \
    static bool equal_##name(const void *a, const void *b) { return *(const type *)a == *(const type *)b; } \
    typedef type name##_element;
NUMBER(tiny, signed char, number - 2)
NUMBER(word, unsigned short, number - 2)
NUMBER(whole, int, number - 2)
NUMBER(wide, long, (number - 2) * (1L << 4))
NUMBER(single, float, number - 2)
NUMBER(real, double, number - 2.5)
NUMBER(extended, long double, number - 2.5)
NUMBER(plane, double complex, number + owner * I)
NUMBER(truth, bool, number > 1)

#define PAIR(name, type) \
    typedef struct { type value; int place; } name##_element; \
    static void set_##name(void *element, int number, int owner) \
    { \
        name##_element *pair = element; \
        pair->value = number - 2, pair->place = -owner; \
    } \
    static bool equal_##name(const void *a, const void *b) \
    { \
        const name##_element *left = a, *right = b; \
        return left->value == right->value && left->place == right->place; \
    }
PAIR(short_pair, short)
PAIR(int_pair, int)
PAIR(long_pair, long)
PAIR(float_pair, float)
PAIR(double_pair, double)

#define ELEMENT(type, name) {type, sizeof(name##_element), set_##name, equal_##name}

static _Alignas(16) char input[ROOM], wanted[ROOM], got[ROOM];

static void fill(const struct element *element, int count, int owner)
{
    memset(input, 0, count * element->bytes);
    for (int index = 0; index < count; index++)
        element->set(input + index * element->bytes, (index * 7 + owner * (index % 3)) % 5, owner);
}

enum kind { ALLREDUCE, REDUCE, SCATTER_BLOCK, SCATTER, SCAN, EXSCAN };

static void check(enum kind kind, const struct element *element, MPI_Op op, int count, bool is_in_place)
{
    const int root = (count + element->bytes / 4) % size, ranks = kind == SCAN ? rank + 1 : kind == EXSCAN ? rank : size;
    MPI_Datatype type = element->type;
    Count counts[MAX_RANKS];
    int total = count, first = 0, own = ranks == 0 || (kind == REDUCE && rank != root) ? 0 : count;
    if (kind == SCATTER_BLOCK || kind == SCATTER) {
        total = 0;
        EACH(peer) {
            counts[peer] = kind == SCATTER ? count * (peer % 3) : count;
            first += peer < rank ? counts[peer] : 0, total += counts[peer];
        }
        own = counts[rank];
    }
    const size_t bytes = total * element->bytes;
    for (int owner = 0; owner < ranks; owner++) {
        fill(element, total, owner);
        owner ? (void)MPI_Reduce_local(input, wanted, total, type, op) : (void)memcpy(wanted, input, bytes);
    }
    is_in_place &= kind != REDUCE || rank == root;
    memset(got, 0, bytes);
    fill(element, total, rank);
    copy(src, input, bytes);
    copy(dst, is_in_place ? input : got, bytes);
    const void *send = is_in_place ? MPI_IN_PLACE : src;
    switch (kind) {
    case ALLREDUCE: SERVED(FORM(Allreduce)(send, dst, count, type, op, comm)); break;
    case REDUCE: SERVED(FORM(Reduce)(send, rank == root ? dst : NULL, count, type, op, root, comm)); break;
    case SCATTER_BLOCK: SERVED(FORM(Reduce_scatter_block)(send, dst, count, type, op, comm)); break;
    case SCATTER: SERVED(FORM(Reduce_scatter)(send, dst, counts, type, op, comm)); break;
    case SCAN: SERVED(FORM(Scan)(send, dst, count, type, op, comm)); break;
    case EXSCAN: SERVED(FORM(Exscan)(send, dst, count, type, op, comm)); break;
    }
    copy(got, dst, bytes);
    for (int index = 0; index < own; index++)
        CHECK(element->equals(got + index * element->bytes, wanted + (first + index) * element->bytes));
}

static void add_pairs(void *from, void *to, int *count, MPI_Datatype *type)
{
    double_pair_element *left = from, *right = to;
    for (int index = 0; index < *count; index++)
        right[index].value += left[index].value, right[index].place ^= left[index].place;
    (void)type;
}

void check_reductions(int count)
{
    MPI_Op own;
    MPI_Datatype fields, padded;
    MPI_Op_create(add_pairs, true, &own);
    MPI_Aint places[] = {offsetof(double_pair_element, place), offsetof(double_pair_element, value)};
    MPI_Type_create_struct(2, (int[]){1, 1}, places, (MPI_Datatype[]){MPI_INT, MPI_DOUBLE}, &fields);
    MPI_Type_create_resized(fields, 0, sizeof(double_pair_element), &padded);
    MPI_Type_commit(&padded);
    const struct {
        struct element element;
        MPI_Op ops[3];
    } cases[] = {
        {ELEMENT(MPI_SIGNED_CHAR, tiny), {MPI_MIN, MPI_BXOR, MPI_LOR}},
        {ELEMENT(MPI_UNSIGNED_SHORT, word), {MPI_MAX, MPI_BAND, MPI_BOR}},
        {ELEMENT(MPI_INT, whole), {MPI_SUM, MPI_LAND, MPI_LXOR}},
        {ELEMENT(MPI_LONG, wide), {MPI_SUM, MPI_PROD, MPI_MAX}},
        {ELEMENT(MPI_FLOAT, single), {MPI_SUM, MPI_PROD, MPI_MIN}},
        {ELEMENT(MPI_DOUBLE, real), {MPI_SUM, MPI_MAX}},
        {ELEMENT(MPI_LONG_DOUBLE, extended), {MPI_SUM, MPI_MIN}},
        {ELEMENT(MPI_C_DOUBLE_COMPLEX, plane), {MPI_SUM, MPI_PROD}},
        {ELEMENT(MPI_C_BOOL, truth), {MPI_LAND, MPI_LXOR}},
        {ELEMENT(MPI_SHORT_INT, short_pair), {MPI_MINLOC}},
        {ELEMENT(MPI_2INT, int_pair), {MPI_MINLOC, MPI_MAXLOC}},
        {ELEMENT(MPI_LONG_INT, long_pair), {MPI_MAXLOC}},
        {ELEMENT(MPI_FLOAT_INT, float_pair), {MPI_MINLOC}},
        {ELEMENT(MPI_DOUBLE_INT, double_pair), {MPI_MINLOC, MPI_MAXLOC}},
        {ELEMENT(padded, double_pair), {own}},
    };
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++)
        for (int op = 0; op < 3 && cases[index].ops[op]; op++)
            for (enum kind kind = ALLREDUCE; kind <= EXSCAN; kind++) {
                describe("reduction %d, case %zu, operation %d, %d elements", kind, index, op, count);
                check(kind, &cases[index].element, cases[index].ops[op], count, (index + op + count) % 2);
            }
    MPI_Type_free(&fields), MPI_Type_free(&padded), MPI_Op_free(&own);
}

SCENARIO(reductions)
{
    check_reductions(0), check_reductions(1), check_reductions(2), check_reductions(7001);
}
