#include "harness.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define VALGRIND_MAKE_MEM_UNDEFINED(memory, bytes)
#endif

enum { MAX_SCENARIOS = 64, OOB_BYTES = 1 << 16, WATCHDOG_SECONDS = 120 };

int rank, size;
ucc_lib_h lib;
ucc_context_h context;
ucc_team_h world;

static struct scenario {
    const char *name;
    void (*body)(void);
    bool is_bare;
} scenarios[MAX_SCENARIOS];

static struct {
    atomic_int arrivals, exchanges[MAX_RANKS];
    /* A rank can be one exchange ahead of another. */
    char bytes[2][MAX_RANKS][OOB_BYTES];
} *shared;

static struct exchange {
    void *mine, *all;
    size_t bytes;
    int number;
    bool is_open;
} exchange;

void add_scenario(const char *name, void (*body)(void), bool is_bare)
{
    static int count;
    CHECK(count < MAX_SCENARIOS - 1);
    scenarios[count++] = (struct scenario){name, body, is_bare};
}

void expect_at(const char *file, int line, const char *text, long long actual, long long expected)
{
    if (actual != expected) {
        fprintf(stderr, "%s:%d: rank %d: %s is %lld, not %lld\n", file, line, rank, text, actual, expected);
        _exit(1);
    }
}

void meet(void)
{
    int everyone = (shared->arrivals++ / size + 1) * size;
    while (shared->arrivals < everyone)
        usleep(200);
}

static ucc_status_t oob_start(void *mine, void *all, size_t bytes, void *info, void **request)
{
    CHECK(!exchange.is_open && bytes <= OOB_BYTES && info == shared);
    exchange = (struct exchange){mine, all, bytes, exchange.number + 1, true};
    *request = &exchange;
    return UCC_OK;
}

static ucc_status_t oob_test(void *request)
{
    CHECK(request == &exchange && exchange.is_open);
    if (context)
        OK(ucc_context_progress(context));
    if (shared->exchanges[rank] < exchange.number) {
        memcpy(shared->bytes[exchange.number % 2][rank], exchange.mine, exchange.bytes);
        shared->exchanges[rank] = exchange.number;
        return UCC_INPROGRESS;
    }
    for (int peer = 0; peer < size; peer++) {
        if (shared->exchanges[peer] < exchange.number)
            return UCC_INPROGRESS;
        char *place = (char *)exchange.all + peer * exchange.bytes;
        memcpy(place, shared->bytes[exchange.number % 2][peer], exchange.bytes);
    }
    return UCC_OK;
}

/* A barrier, as PyTorch's is. */
static ucc_status_t oob_free(void *request)
{
    CHECK(request == &exchange && exchange.is_open);
    exchange.is_open = false;
    meet();
    return UCC_OK;
}

ucc_oob_coll_t world_oob(void)
{
    ucc_oob_coll_t oob = {oob_start, oob_test, oob_free, shared, size, rank};
    if (getenv("OOB_OF_MPI"))
        ((void (*)(void *))dlsym(dlopen(NULL, RTLD_NOW), "mock_take_over"))(&oob.allgather);
    return oob;
}

void open_world(const char *prefix)
{
    ucc_lib_params_t lib_params;
    scramble(&lib_params, sizeof lib_params);
    lib_params.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE;
    lib_params.thread_mode = UCC_THREAD_MULTIPLE;
    ucc_lib_config_h lib_config;
    OK(ucc_lib_config_read(prefix, NULL, &lib_config));
    OK(ucc_init(&lib_params, lib_config, &lib));
    ucc_lib_config_release(lib_config);

    ucc_context_params_t params;
    scramble(&params, sizeof params);
    ucc_mem_map_t segment = {&params, sizeof params};
    params.mask = UCC_CONTEXT_PARAM_FIELD_OOB | UCC_CONTEXT_PARAM_FIELD_MEM_PARAMS;
    params.oob = world_oob();
    params.mem_params = (ucc_mem_map_params_t){&segment, 1};
    ucc_context_config_h config;
    OK(ucc_context_config_read(lib, NULL, &config));
    OK(ucc_context_config_modify(config, NULL, "ESTIMATED_NUM_EPS", "4"));
    OK(ucc_context_config_modify(config, NULL, "ESTIMATED_NUM_PPN", "4"));
    OK(ucc_context_config_modify(config, NULL, "NODE_LOCAL_ID", "0"));
    OK(ucc_context_create(lib, &params, config, &context));
    ucc_context_config_release(config);

    ucc_team_params_t team_params;
    scramble(&team_params, sizeof team_params);
    team_params.mask = UCC_TEAM_PARAM_FIELD_EP_MAP;
    team_params.ep_map.type = UCC_EP_MAP_FULL;
    team_params.ep_map.ep_num = size;
    world = make_team(team_params);
}

void close_world(void)
{
    OK(ucc_team_destroy(world));
    OK(ucc_context_destroy(context));
    OK(ucc_finalize(lib));
    context = NULL;
}

ucc_team_h make_team(ucc_team_params_t params)
{
    ucc_team_h team;
    ucc_status_t status;
    OK(ucc_team_create_post(&context, 1, &params, &team));
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS) {}
    OK(status);
    return team;
}

void scramble(void *memory, size_t bytes)
{
    memset(memory, 0xa9, bytes);
    VALGRIND_MAKE_MEM_UNDEFINED(memory, bytes);
}

ucc_coll_args_t call_of(ucc_coll_type_t type)
{
    ucc_coll_args_t args;
    scramble(&args, sizeof args);
    args.mask = 0;
    args.coll_type = type;
    return args;
}

void set_flag(ucc_coll_args_t *args, uint64_t flag)
{
    args->flags = args->mask & UCC_COLL_ARGS_FIELD_FLAGS ? args->flags | flag : flag;
    args->mask |= UCC_COLL_ARGS_FIELD_FLAGS;
}

ucc_coll_buffer_info_t ints(void *buffer, size_t count)
{
    return (ucc_coll_buffer_info_t){buffer, count, UCC_DT_INT32, UCC_MEMORY_TYPE_UNKNOWN};
}

ucc_coll_args_t sum_of(int *numbers, size_t count)
{
    ucc_coll_args_t args = call_of(UCC_COLL_TYPE_ALLREDUCE);
    set_flag(&args, UCC_COLL_ARGS_FLAG_IN_PLACE);
    args.dst.info = ints(numbers, count);
    args.op = UCC_OP_SUM;
    return args;
}

ucc_status_t await(ucc_coll_req_h request)
{
    while (ucc_collective_test(request) == UCC_INPROGRESS)
        OK(ucc_context_progress(context));
    return ucc_collective_test(request);
}

ucc_status_t finish(ucc_coll_req_h request)
{
    ucc_status_t status = await(request);
    OK(ucc_collective_finalize(request));
    return status;
}

ucc_coll_req_h start(ucc_coll_args_t args, ucc_team_h team)
{
    ucc_coll_req_h request;
    OK(ucc_collective_init(&args, &request, team));
    EXPECT(ucc_collective_test(request), UCC_OPERATION_INITIALIZED);
    scramble(&args, sizeof args);
    OK(ucc_collective_post(request));
    return request;
}

ucc_status_t run(ucc_coll_args_t args, ucc_team_h team)
{
    ucc_coll_req_h request;
    ucc_status_t status = ucc_collective_init_and_post(&args, &request, team);
    return status == UCC_OK ? finish(request) : status;
}

int sum_over(ucc_team_h team, int number)
{
    OK(run(sum_of(&number, 1), team));
    return number;
}

static void run_scenario(const char *name)
{
    const struct scenario *scenario = scenarios;
    while (scenario->name && strcmp(scenario->name, name))
        scenario++;
    CHECK(scenario->name);
    context = NULL;
    if (!scenario->is_bare)
        open_world(getenv("CLIENT"));
    scenario->body();
    if (!scenario->is_bare)
        close_world();
    CHECK(!exchange.is_open);
}

static void run_rank(char **names)
{
    /* Ranks end with their parent, and those that abort on purpose leave no core file. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    alarm(WATCHDOG_SECONDS);
    while (*names)
        run_scenario(*names++);
}

int main(int argc, char **argv)
{
    CHECK(argc > 2 && (size = atoi(argv[1])) > 0 && size <= MAX_RANKS);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    for (rank = 0; rank < size; rank++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0) {
            run_rank(argv + 2);
            return 0;
        }
    }
    /* SIGUSR1 is how a scenario kills a rank on purpose. */
    for (int status; wait(&status) > 0;)
        if (status != 0 && WTERMSIG(status) != SIGUSR1) {
            fprintf(stderr, "a rank ended with code %d, signal %d\n", WEXITSTATUS(status), WTERMSIG(status));
            return 1;
        }
    return 0;
}
