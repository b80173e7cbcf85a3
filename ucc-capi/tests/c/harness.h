/* What the scenarios share. `client RANKS SCENARIO...` forks the ranks, and each runs them in turn. */
#pragma once
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <ucc/api/ucc.h>
#include <unistd.h>

enum { MAX_RANKS = 8 };

extern int rank, size;
extern ucc_lib_h lib;
extern ucc_context_h context;
extern ucc_team_h world;

void add_scenario(const char *name, void (*body)(void), bool is_bare);

#define ANY_SCENARIO(name, is_bare) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_scenario(#name, name, is_bare); } \
    static void name(void)
/* Runs between open_world and close_world. */
#define SCENARIO(name) ANY_SCENARIO(name, false)
/* Makes its own handles. */
#define BARE_SCENARIO(name) ANY_SCENARIO(name, true)

void expect_at(const char *file, int line, const char *text, long long actual, long long expected);

#define EXPECT(actual, expected) expect_at(__FILE__, __LINE__, #actual, actual, expected)
#define CHECK(condition) EXPECT(!!(condition), true)
#define OK(call) EXPECT(call, UCC_OK)
#define INVALID(call) EXPECT(call, UCC_ERR_INVALID_PARAM)
#define UNSUPPORTED(call) EXPECT(call, UCC_ERR_NOT_SUPPORTED)

/* A barrier of the harness's own. */
void meet(void);
/* An allgather among all ranks that, as Open MPI's, does all its work in req_test. */
ucc_oob_coll_t world_oob(void);

/* Makes lib, context and world as Open MPI does, with this prefix for variables. */
void open_world(const char *prefix);
void close_world(void);
ucc_team_h make_team(ucc_team_params_t params);

/* Fills memory with junk, which valgrind takes as uninitialised. */
void scramble(void *memory, size_t bytes);
/* Arguments in which everything else is junk. */
ucc_coll_args_t call_of(ucc_coll_type_t type);
void set_flag(ucc_coll_args_t *args, uint64_t flag);
ucc_coll_buffer_info_t ints(void *buffer, size_t count);
/* An in-place allreduce. */
ucc_coll_args_t sum_of(int *numbers, size_t count);

/* Makes progress until the request ends. */
ucc_status_t await(ucc_coll_req_h request);
/* Awaits and finalizes. */
ucc_status_t finish(ucc_coll_req_h request);
ucc_coll_req_h start(ucc_coll_args_t args, ucc_team_h team);
/* A call's whole life. It gives the first error. */
ucc_status_t run(ucc_coll_args_t args, ucc_team_h team);
int sum_over(ucc_team_h team, int number);
/* A send or a receive. */
ucc_coll_args_t message_of(int from, int to, ucc_coll_id_t tag, int *number);

ucc_coll_req_h trigger(ucc_ee_h engine, ucc_coll_args_t args);
/* Checks that the engine's only event is this request's post. */
void expect_post(ucc_ee_h engine, ucc_coll_req_h request);
