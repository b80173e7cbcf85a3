/* Each way in which clients make teams. */
#include "harness.h"

static ucc_team_params_t mapped(ucc_ep_map_t map)
{
    return (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_EP_MAP, .ep_map = map};
}

/* Checks that the team has these ranks of the world, in order, and destroys it. */
static void expect_members(ucc_team_h team, const int *members, int count)
{
    int all[MAX_RANKS];
    ucc_coll_args_t args = call_of(UCC_COLL_TYPE_ALLGATHER);
    args.src.info = ints(&rank, 1);
    args.dst.info = ints(all, count);
    OK(run(args, team));
    CHECK(!memcmp(all, members, count * sizeof *all));
    OK(ucc_team_destroy(team));
}

static uint64_t look_up(uint64_t index, void *members)
{
    return ((int *)members)[index];
}

SCENARIO(teams_from_maps)
{
    int narrow[] = {2, 0, 3, 1};
    uint64_t wide[] = {2, 0, 3, 1};
    expect_members(make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, 4, .array = {narrow, 4}})), narrow, 4);
    expect_members(make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, 4, .array = {wide, 8}})), narrow, 4);
    expect_members(make_team(mapped((ucc_ep_map_t){UCC_EP_MAP_CB, 4, .cb = {look_up, narrow}})), narrow, 4);

    uint64_t listed = UCC_TEAM_PARAM_FIELD_EP_LIST | UCC_TEAM_PARAM_FIELD_TEAM_SIZE;
    expect_members(make_team((ucc_team_params_t){listed, .ep_list = wide, .team_size = 4}), narrow, 4);
    expect_members(make_team((ucc_team_params_t){.mask = 0}), (int[]){0, 1, 2, 3}, 4);

    /* Two disjoint teams share an id. */
    int last = 2 + rank % 2;
    ucc_team_params_t params = mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, 2, .strided = {last, -2}});
    params.mask |= UCC_TEAM_PARAM_FIELD_ID | UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE;
    params.ep = rank != last;
    expect_members(make_team(params), (int[]){last, last - 2}, 2);
}

/* The root only sends, so it runs many teams ahead of the others. */
SCENARIO(team_ids_are_reused)
{
    for (int round = 0; round < 300; round++) {
        ucc_team_h team = make_team((ucc_team_params_t){UCC_TEAM_PARAM_FIELD_ID, .id = 3});
        int number = rank == 0 ? round : -1;
        ucc_coll_args_t args = call_of(UCC_COLL_TYPE_BCAST);
        args.src.info = ints(&number, 1);
        args.root = 0;
        OK(run(args, team));
        EXPECT(number, round);
        OK(ucc_team_destroy(team));
    }
    EXPECT(sum_over(world, 1), size);
}

static void open_lone_context(void)
{
    OK(ucc_init(&(ucc_lib_params_t){.mask = 0}, NULL, &lib));
    OK(ucc_context_create(lib, &(ucc_context_params_t){.mask = 0}, NULL, &context));
}

BARE_SCENARIO(teams_with_an_oob_alone)
{
    open_lone_context();
    ucc_team_params_t params;
    scramble(&params, sizeof params);
    params.mask = UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_FLAGS;
    params.oob = world_oob();
    params.flags = UCC_TEAM_FLAG_COLL_WORK_BUFFER;
    world = make_team(params);

    /* A call goes on while another team is being made. */
    int number = 1;
    ucc_coll_req_h request = start(sum_of(&number, 1), world);
    expect_members(make_team(params), (int[]){0, 1, 2}, 3);
    OK(finish(request));
    EXPECT(number, size);
    close_world();
}

BARE_SCENARIO(team_of_one_without_any_oob)
{
    open_lone_context();
    world = make_team((ucc_team_params_t){.mask = 0});
    EXPECT(sum_over(world, 5), 5);
    close_world();
}

SCENARIO(teams_from_a_parent)
{
    ucc_team_h team;
    ucc_status_t status;
    OK(ucc_team_create_from_parent(100 - rank, rank != 1, world, &team));
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS) {}
    OK(status);
    if (rank == 1) {
        INVALID(run(call_of(UCC_COLL_TYPE_BARRIER), team));
        OK(ucc_team_destroy(team));
    } else {
        expect_members(team, size == 4 ? (int[]){3, 2, 0} : (int[]){0}, size - 1);
    }

    /* One that is given up at once still takes its part in the parent's call. */
    OK(ucc_team_create_from_parent(rank, true, world, &team));
    OK(ucc_team_destroy(team));
    EXPECT(sum_over(world, 1), size);
}

SCENARIO(bad_teams)
{
    ucc_team_params_t bad[] = {
        mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = 0}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = 3}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_FULL, .ep_num = -1}),
        mapped((ucc_ep_map_t){9, .ep_num = 2}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, 2, .strided = {rank, 0}}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, 1, .strided = {1 - rank, 1}}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, 2, .array = {(int[]){0, 1}, 3}}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, 2, .array = {NULL, 4}}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_CB, 2, .cb = {NULL, NULL}}),
        {.mask = UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE, .ep = 5},
        {.mask = UCC_TEAM_PARAM_FIELD_EP_LIST},
        {.mask = UCC_TEAM_PARAM_FIELD_OOB},
        {UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_TEAM_SIZE, .oob = world_oob(), .team_size = 3},
        {UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_EP_MAP, .oob = world_oob(), .ep_map.ep_num = 4},
        {UCC_TEAM_PARAM_FIELD_EP_MAP | UCC_TEAM_PARAM_FIELD_TEAM_SIZE, .team_size = 1,
         .ep_map = {UCC_EP_MAP_FULL, .ep_num = 2}},
    };
    ucc_team_h team;
    for (size_t index = 0; index < sizeof bad / sizeof *bad; index++)
        INVALID(ucc_team_create_post(&context, 1, &bad[index], &team));

    /* A rank that is refused may try again, and still meets the others. */
    ucc_team_params_t named = {UCC_TEAM_PARAM_FIELD_EP, .ep = 20};
    if (rank == 1)
        UNSUPPORTED(ucc_team_create_post(&context, 1, &named, &team));
    named.ep = rank;
    expect_members(make_team(named), (int[]){0, 1}, 2);

    ucc_team_params_t params = {.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = world_oob()};
    UNSUPPORTED(ucc_team_create_post((ucc_context_h[]){context, context}, 2, &params, &team));
    OK(ucc_team_create_post(&context, 1, &params, &team));
    INVALID(run(call_of(UCC_COLL_TYPE_BARRIER), team));
    while (ucc_team_create_test(team) == UCC_INPROGRESS) {}
    expect_members(team, (int[]){0, 1}, 2);
}
