/* What the scenarios share. `collectives SCENARIO...` runs them in turn, and then says how many calls
 * the library must have served and passed on. With -DLARGE they make the large-count calls. */
#pragma once
#include <mpi.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_RANKS = 8, ROOM = 4 << 20 };

extern MPI_Comm comm;
extern int rank, size;
extern atomic_int served, passed;

#ifdef LARGE
typedef MPI_Count Count;
typedef MPI_Aint Start;
#define FORM(name) MPI_##name##_c
#else
typedef int Count, Start;
#define FORM(name) MPI_##name
#endif

void add_scenario(const char *name, void (*body)(void));
#define SCENARIO(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_scenario(#name, name); } \
    static void name(void)

void check_at(const char *file, int line, const char *text, bool holds);
#define CHECK(condition) check_at(__FILE__, __LINE__, #condition, condition)
#define SERVED(call) (CHECK((call) == MPI_SUCCESS), served++)
#define PASSED(call) (CHECK((call) == MPI_SUCCESS), passed++)
#define EACH(peer) for (int peer = 0; peer < size; peer++)

/* Names the case in the message of a failed check. */
void describe(const char *format, ...);
void use(MPI_Comm chosen);

/* A call's buffers, of ROOM bytes each. On odd ranks and rank 0 they may be a device's. */
extern char *src, *dst;
void use_device(void);
/* Copies between those and the host, in either direction. */
void copy(void *to, const void *from, size_t bytes);

void check_movement(int pairs);
void check_reductions(int count);
