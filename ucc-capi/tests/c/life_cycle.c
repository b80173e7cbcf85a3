/* Libraries, settings and contexts, and handles that are missing or stale. */
#include "harness.h"

#include <dirent.h>

static const ucc_lib_params_t NO_PARAMS;

SCENARIO(attributes)
{
    unsigned major, minor, release;
    ucc_get_version(&major, &minor, &release);
    CHECK(major == 1 && minor == 8 && release == 0 && !strcmp(ucc_get_version_string(), "1.8.0"));
    for (int status = UCC_ERR_IO_ERROR; status <= UCC_OPERATION_INITIALIZED; status++)
        CHECK(strcmp(ucc_status_string(status), ucc_status_string(77)));

    ucc_lib_attr_t of_lib = {.mask = UCC_LIB_ATTR_FIELD_THREAD_MODE | UCC_LIB_ATTR_FIELD_COLL_TYPES};
    OK(ucc_lib_get_attr(lib, &of_lib));
    EXPECT(of_lib.thread_mode, UCC_THREAD_MULTIPLE);
    EXPECT(of_lib.coll_types, 0xffff);
    EXPECT(of_lib.reduction_types, 0);

    ucc_context_attr_t of_context = {.mask = UCC_MASK(5)};
    OK(ucc_context_get_attr(context, &of_context));
    CHECK(of_context.global_work_buffer_size > 0 && of_context.ctx_addr && of_context.ctx_addr_len);

    ucc_team_attr_t of_team = {.mask = UCC_MASK(8)};
    OK(ucc_team_get_attr(world, &of_team));
    EXPECT(of_team.ep, rank);
    EXPECT(of_team.size, size);
    EXPECT(of_team.eps[size - 1], size - 1);
}

BARE_SCENARIO(settings)
{
    setenv("UCC_STALL_TIME", "7s", true);
    setenv("APP_UCC_STALL_TIME", "8s", true);
    ucc_lib_config_h of_lib;
    INVALID(ucc_lib_config_read(NULL, "/", &of_lib));
    OK(ucc_lib_config_read("APP", "/no/such/ucc.conf", &of_lib));
    OK(ucc_lib_config_modify(of_lib, "CLS", "basic"));
    EXPECT(ucc_lib_config_modify(of_lib, "TUEN", ""), UCC_ERR_NOT_FOUND);
    INVALID(ucc_lib_config_modify(of_lib, "TIMEOUT", "soon"));
    UNSUPPORTED(ucc_init_version(2, 0, &NO_PARAMS, of_lib, &lib));
    OK(ucc_init_version(1, 2, &NO_PARAMS, of_lib, &lib));

    char path[] = "/tmp/ucc-conf-XXXXXX", *text;
    int file = mkstemp(path);
    dprintf(file, "UCC_CLS=hier\nUCC_TIMEOUT=9s\n");
    close(file);
    ucc_context_config_h of_context;
    OK(ucc_context_config_read(lib, path, &of_context));
    unlink(path);
    OK(ucc_context_config_modify(of_context, "tl/ucp", "TUNE", "allreduce:@ring"));

    size_t bytes;
    FILE *stream = open_memstream(&text, &bytes);
    ucc_lib_config_print(of_lib, stream, "A title", UCC_CONFIG_PRINT_HEADER);
    ucc_context_config_print(of_context, stream, NULL, UCC_CONFIG_PRINT_CONFIG | UCC_CONFIG_PRINT_DOC);
    fclose(stream);
    CHECK(strstr(text, "# A title\n") && strstr(text, "\nUCC_TL_UCP_TUNE=allreduce:@ring\n"));
    CHECK(strstr(text, "\nUCC_STALL_TIME=8s\n") && strstr(text, "\nUCC_CLS=basic\n"));
    CHECK(strstr(text, "\nUCC_TIMEOUT=9s\n"));
    free(text);
    ucc_context_config_release(of_context);
    ucc_lib_config_release(of_lib);
    OK(ucc_finalize(lib));
    unsetenv("UCC_STALL_TIME");
    unsetenv("APP_UCC_STALL_TIME");
}

/* The environment may change between the two, and the library's file applies to its contexts. */
BARE_SCENARIO(contexts_read_the_settings_again)
{
    char path[] = "/tmp/ucc-conf-XXXXXX", *text;
    int file = mkstemp(path);
    dprintf(file, "UCC_TIMEOUT=9s\n");
    close(file);
    ucc_lib_config_h of_lib;
    EXPECT(chdir("/tmp"), 0);
    OK(ucc_lib_config_read("APP", path + strlen("/tmp/"), &of_lib));
    OK(ucc_init_version(1, 9, &NO_PARAMS, of_lib, &lib));
    ucc_lib_config_release(of_lib);

    EXPECT(chdir("/"), 0);
    setenv("APP_UCC_STALL_TIME", "8s", true);
    ucc_context_config_h of_context;
    OK(ucc_context_config_read(lib, "/no/such/ucc.conf", &of_context));
    unlink(path);
    size_t bytes;
    FILE *stream = open_memstream(&text, &bytes);
    ucc_context_config_print(of_context, stream, NULL, UCC_CONFIG_PRINT_CONFIG);
    fclose(stream);
    CHECK(strstr(text, "\nUCC_STALL_TIME=8s\n") && strstr(text, "\nUCC_TIMEOUT=9s\n"));
    free(text);
    ucc_context_config_release(of_context);
    OK(ucc_finalize(lib));
    unsetenv("APP_UCC_STALL_TIME");
}

BARE_SCENARIO(a_bad_setting_on_one_rank_fails_all)
{
    const char *names[] = {"UCC_TLS", "UCC_ABORT_ON_ERROR", "UCC_TIMEOUT"};
    for (int index = 0; index < 3; index++) {
        if (rank == 1)
            setenv(names[index], "shm,^what?", true);
        OK(ucc_init(&NO_PARAMS, NULL, &lib));
        ucc_context_params_t params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = world_oob()};
        INVALID(ucc_context_create(lib, &params, NULL, &context));
        OK(ucc_finalize(lib));
        unsetenv(names[index]);
    }
}

BARE_SCENARIO(synchronous_collectives_are_not_promised)
{
    const ucc_coll_sync_type_t wish = UCC_SYNC_COLLECTIVES;
    OK(ucc_init(&(ucc_lib_params_t){UCC_LIB_PARAM_FIELD_SYNC_TYPE, .sync_type = wish}, NULL, &lib));
    ucc_context_params_t params = {UCC_CONTEXT_PARAM_FIELD_SYNC_TYPE, .sync_type = wish};
    OK(ucc_context_create(lib, &params, NULL, &context));
    world = make_team((ucc_team_params_t){UCC_TEAM_PARAM_FIELD_SYNC_TYPE, .sync_type = wish});

    ucc_lib_attr_t of_lib = {UCC_LIB_ATTR_FIELD_SYNC_TYPE, .sync_type = wish};
    ucc_context_attr_t of_context = {UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE, .sync_type = wish};
    ucc_team_attr_t of_team = {UCC_TEAM_ATTR_FIELD_SYNC_TYPE, .sync_type = wish};
    OK(ucc_lib_get_attr(lib, &of_lib));
    OK(ucc_context_get_attr(context, &of_context));
    OK(ucc_team_get_attr(world, &of_team));
    CHECK(of_lib.sync_type != wish && of_context.sync_type != wish && of_team.sync_type != wish);
    close_world();
}

SCENARIO(null_handles)
{
    ucc_coll_args_t barrier = call_of(UCC_COLL_TYPE_BARRIER);
    ucc_ev_t event = {.ev_type = UCC_EVENT_COMPUTE_COMPLETE};
    ucc_context_h no_context = NULL;
    void *out = &(char[256]){0};

    ucc_get_version(NULL, NULL, NULL);
    ucc_lib_config_release(NULL);
    ucc_context_config_release(NULL);
    ucc_lib_config_print(NULL, stdout, NULL, UCC_CONFIG_PRINT_CONFIG);
    ucc_context_config_print(NULL, NULL, NULL, UCC_CONFIG_PRINT_CONFIG);
    ucc_dt_destroy(0);
    INVALID(ucc_lib_config_read(NULL, NULL, NULL));
    INVALID(ucc_lib_config_modify(NULL, "CLS", "basic"));
    INVALID(ucc_init(NULL, NULL, out));
    INVALID(ucc_init(&NO_PARAMS, NULL, NULL));
    INVALID(ucc_lib_get_attr(NULL, out));
    INVALID(ucc_lib_get_attr(lib, NULL));
    INVALID(ucc_finalize(NULL));
    INVALID(ucc_context_config_read(NULL, NULL, out));
    INVALID(ucc_context_config_modify(NULL, NULL, "CLS", "basic"));
    INVALID(ucc_context_create(NULL, out, NULL, out));
    INVALID(ucc_context_create(lib, NULL, NULL, out));
    INVALID(ucc_context_progress(NULL));
    INVALID(ucc_context_get_attr(NULL, out));
    INVALID(ucc_context_destroy(NULL));
    INVALID(ucc_team_create_post(NULL, 1, out, out));
    INVALID(ucc_team_create_post(&no_context, 1, out, out));
    INVALID(ucc_team_create_post(&context, 1, NULL, out));
    INVALID(ucc_team_create_from_parent(0, 1, NULL, out));
    INVALID(ucc_team_create_test(NULL));
    INVALID(ucc_team_get_attr(NULL, out));
    INVALID(ucc_team_destroy(NULL));
    INVALID(ucc_dt_create_generic(NULL, NULL, out));
    INVALID(ucc_collective_init(NULL, out, world));
    INVALID(ucc_collective_init(&barrier, NULL, world));
    INVALID(ucc_collective_init(&barrier, out, NULL));
    INVALID(ucc_collective_init_and_post(&barrier, out, NULL));
    INVALID(ucc_collective_post(NULL));
    INVALID(ucc_collective_test(NULL));
    INVALID(ucc_collective_finalize(NULL));
    INVALID(ucc_ee_create(NULL, out, out));
    INVALID(ucc_ee_get_event(NULL, out));
    INVALID(ucc_ee_ack_event(NULL, &event));
    INVALID(ucc_ee_set_event(NULL, &event));
    INVALID(ucc_ee_wait(NULL, &event));
    INVALID(ucc_ee_destroy(NULL));
    INVALID(ucc_collective_triggered_post(NULL, &event));
}

BARE_SCENARIO(team_outlives_context)
{
    open_world(NULL);
    ucc_coll_args_t barrier = call_of(UCC_COLL_TYPE_BARRIER);
    ucc_coll_req_h early, late;
    OK(ucc_collective_init(&barrier, &early, world));
    OK(ucc_context_destroy(context));
    INVALID(ucc_collective_init(&barrier, &late, world));
    OK(ucc_finalize(lib));
    INVALID(ucc_collective_init(&barrier, &late, world));
    INVALID(ucc_team_create_test(world));
    INVALID(ucc_context_progress(context));
    INVALID(ucc_context_destroy(context));
    OK(ucc_team_destroy(world));
    INVALID(ucc_collective_post(early));
    INVALID(ucc_collective_test(early));
    OK(ucc_collective_finalize(early));
}

BARE_SCENARIO(context_closes_during_a_call)
{
    open_world(NULL);
    if (rank == 0) {
        ucc_coll_req_h request = start(call_of(UCC_COLL_TYPE_BARRIER), world);
        close_world();
        EXPECT(finish(request), UCC_ERR_NO_MESSAGE);
    }
    meet();
    if (rank != 0)
        close_world();
}

static int frees;

static ucc_status_t start_as_told(void *mine, void *all, size_t bytes, void *status, void **request)
{
    (void)mine, (void)all, (void)bytes, (void)request;
    return *(ucc_status_t *)status;
}

static ucc_status_t fail_test(void *request)
{
    (void)request;
    return UCC_ERR_NO_RESOURCE;
}

static ucc_status_t count_free(void *request)
{
    (void)request;
    frees++;
    return UCC_OK;
}

SCENARIO(failing_oob)
{
    ucc_status_t told = UCC_ERR_NO_MEMORY;
    ucc_oob_coll_t oob = {start_as_told, fail_test, count_free, &told, size, rank};
    ucc_context_params_t params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob};
    ucc_context_h other;
    EXPECT(ucc_context_create(lib, &params, NULL, &other), UCC_ERR_IO_ERROR);
    EXPECT(frees, 0);

    told = UCC_OK;
    ucc_team_params_t team_params = {.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oob};
    ucc_team_h team;
    OK(ucc_team_create_post(&context, 1, &team_params, &team));
    EXPECT(ucc_team_create_test(team), UCC_ERR_IO_ERROR);
    EXPECT(ucc_team_create_test(team), UCC_ERR_IO_ERROR);
    EXPECT(frees, 1);
    OK(ucc_team_destroy(team));

    params.oob.req_test = NULL;
    INVALID(ucc_context_create(lib, &params, NULL, &other));
    EXPECT(sum_over(world, 1), size);
}

static int entries_in(const char *path)
{
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

BARE_SCENARIO(contexts_come_and_go)
{
    int descriptors = entries_in("/proc/self/fd"), threads = entries_in("/proc/self/task");
    for (int round = 0; round < 5; round++) {
        open_world(NULL);
        EXPECT(sum_over(world, round), round * size);
        close_world();
        EXPECT(entries_in("/proc/self/fd"), descriptors);
        /* A thread that has been joined stays listed for a moment. */
        for (int tries = 0; tries < 500 && entries_in("/proc/self/task") > threads; tries++)
            usleep(10000);
        EXPECT(entries_in("/proc/self/task"), threads);
    }
}
