/* The C interface of ucc-rs: the same functions, layouts and constants as UCC 1.8.
 *
 * Generated from the Rust sources by: UCC_TEST_BLESS=1 cargo test -p ucc-capi header_is_current
 *
 * A client makes a library, a context and a team. For each collective it calls ucc_collective_init
 * and ucc_collective_post, then ucc_context_progress until ucc_collective_test no longer gives
 * UCC_INPROGRESS, and last ucc_collective_finalize.
 */
#ifndef UCC_H_
#define UCC_H_

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define UCC_BIT(index) (1ul << (index))
#define UCC_MASK(bits) (UCC_BIT(bits) - 1)
#define UCC_VERSION(major, minor) \
    ((major) << UCC_VERSION_MAJOR_SHIFT | (minor) << UCC_VERSION_MINOR_SHIFT)
#define UCC_API_VERSION UCC_VERSION(UCC_API_MAJOR, UCC_API_MINOR)
#define UCC_PREDEFINED_DT(index) ((ucc_datatype_t)(index) << UCC_DATATYPE_SHIFT)

#ifdef __cplusplus
extern "C" {
#endif

/* The major version of the interface. */
#define UCC_API_MAJOR 1

/* The minor version of the interface. */
#define UCC_API_MINOR 8
#define UCC_VERSION_MAJOR_SHIFT 24
#define UCC_VERSION_MINOR_SHIFT 16

/* The release of UCC whose interface this is. */
#define UCC_VERSION_STRING "1.8.0"

/* How a call or a request stands. Errors are negative, and the log names their cause. */
typedef enum ucc_status {
    UCC_OK = 0,
    UCC_INPROGRESS = 1,
    /* The request has not been posted yet. */
    UCC_OPERATION_INITIALIZED = 2,
    /* The call is well formed, but cannot be served. The team is still usable. */
    UCC_ERR_NOT_SUPPORTED = -1,
    UCC_ERR_NOT_IMPLEMENTED = -2,
    /* An argument or a setting is wrong, or the ranks disagree about one. */
    UCC_ERR_INVALID_PARAM = -3,
    UCC_ERR_NO_MEMORY = -4,
    UCC_ERR_NO_RESOURCE = -5,
    /* The team was aborted, or the library has a bug. */
    UCC_ERR_NO_MESSAGE = -6,
    UCC_ERR_NOT_FOUND = -7,
    UCC_ERR_TIMED_OUT = -8,
    /* A rank has gone, or a transport has failed. */
    UCC_ERR_IO_ERROR = -9,
    UCC_ERR_LAST = -100,
} ucc_status_t;

typedef struct ucc_dt_generic ucc_dt_generic_t;

/* The library, with its settings. */
typedef struct ucc_lib_info *ucc_lib_h;

/* Settings for a library. */
typedef struct ucc_lib_config *ucc_lib_config_h;

/* One rank's connections to other ranks. */
typedef struct ucc_context *ucc_context_h;

/* Settings for a context. */
typedef struct ucc_context_config *ucc_context_config_h;

/* Ranks that call collectives together. */
typedef struct ucc_team *ucc_team_h;

/* An execution engine: a CUDA stream or a thread that collectives are ordered with. */
typedef struct ucc_ee *ucc_ee_h;
typedef struct ucc_mem_handle *ucc_mem_h;
typedef void *ucc_mem_map_mem_h;
typedef void *ucc_p2p_conn_t;
typedef void *ucc_context_addr_h;
typedef size_t ucc_context_addr_len_t;

/* A number of elements. */
typedef uint64_t ucc_count_t;

/* A displacement, in elements. */
typedef uint64_t ucc_aint_t;

/* A tag. */
typedef uint16_t ucc_coll_id_t;

/* A UCC_DT constant, or the result of ucc_dt_create_generic. */
typedef uint64_t ucc_datatype_t;

#define UCC_DT_INT8 ((ucc_datatype_t)(0))
#define UCC_DT_INT16 ((ucc_datatype_t)(1 << 3))
#define UCC_DT_INT32 ((ucc_datatype_t)(2 << 3))
#define UCC_DT_INT64 ((ucc_datatype_t)(3 << 3))
#define UCC_DT_INT128 ((ucc_datatype_t)(4 << 3))
#define UCC_DT_UINT8 ((ucc_datatype_t)(5 << 3))
#define UCC_DT_UINT16 ((ucc_datatype_t)(6 << 3))
#define UCC_DT_UINT32 ((ucc_datatype_t)(7 << 3))
#define UCC_DT_UINT64 ((ucc_datatype_t)(8 << 3))
#define UCC_DT_UINT128 ((ucc_datatype_t)(9 << 3))
#define UCC_DT_FLOAT16 ((ucc_datatype_t)(10 << 3))
#define UCC_DT_FLOAT32 ((ucc_datatype_t)(11 << 3))
#define UCC_DT_FLOAT64 ((ucc_datatype_t)(12 << 3))
#define UCC_DT_BFLOAT16 ((ucc_datatype_t)(13 << 3))
#define UCC_DT_FLOAT128 ((ucc_datatype_t)(14 << 3))
#define UCC_DT_FLOAT32_COMPLEX ((ucc_datatype_t)(15 << 3))
#define UCC_DT_FLOAT64_COMPLEX ((ucc_datatype_t)(16 << 3))
#define UCC_DT_FLOAT128_COMPLEX ((ucc_datatype_t)(17 << 3))

/* The number of predefined datatypes. */
#define UCC_DT_PREDEFINED_LAST 18

/* The low bits of a datatype tell its class. */
typedef enum ucc_dt_type {
    UCC_DATATYPE_PREDEFINED = 0,
    UCC_DATATYPE_GENERIC = 1,
    UCC_DATATYPE_SHIFT = 3,
    UCC_DATATYPE_CLASS_MASK = 7,
} ucc_dt_type_t;

typedef enum ucc_generic_dt_ops_field {
    UCC_GENERIC_DT_OPS_FIELD_FLAGS = 1 << 0,
} ucc_generic_dt_ops_field;

typedef enum ucc_generic_dt_ops_flags {
    /* Elements are contig_size bytes, with no gaps. Collectives refuse any other type. */
    UCC_GENERIC_DT_OPS_FLAG_CONTIG = 1 << 0,
    /* The type has a reduction of its own, which takes the place of a call's op. */
    UCC_GENERIC_DT_OPS_FLAG_REDUCE = 1 << 1,
} ucc_generic_dt_ops_flags_t;

/* Asks a reduction for dst[i] = src1[i] op src2[i]. dst may be one of the inputs. */
typedef struct ucc_reduce_cb_params {
    uint64_t mask;
    void *src1;
    void *src2;
    void *dst;
    /* The vectors at src2. This library always passes one. */
    size_t n_vectors;
    /* The elements in each vector. */
    size_t count;
    /* The bytes from one vector at src2 to the next. */
    size_t stride;
    ucc_dt_generic_t *dt;
    void *cb_ctx;
} ucc_reduce_cb_params_t;

/* An associative and commutative reduction of host memory. It must not call the library. */
typedef struct ucc_generic_dt_reduce {
    ucc_status_t (*cb)(const ucc_reduce_cb_params_t *params);
    void *cb_ctx;
} ucc_generic_dt_reduce_t;

/* A datatype of the caller's. The packing functions are never called. */
typedef struct ucc_generic_dt_ops {
    uint64_t mask;
    uint64_t flags;
    size_t contig_size;
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    size_t (*packed_size)(void *state);
    size_t (*pack)(void *state, size_t offset, void *to, size_t room);
    ucc_status_t (*unpack)(void *state, size_t offset, const void *from, size_t bytes);
    void (*finish)(void *state);
    ucc_generic_dt_reduce_t reduce;
} ucc_generic_dt_ops_t;

/* What to print: the values, a title, each setting's help. No setting is hidden. */
typedef enum ucc_config_print_flags {
    UCC_CONFIG_PRINT_CONFIG = 1 << 0,
    UCC_CONFIG_PRINT_HEADER = 1 << 1,
    UCC_CONFIG_PRINT_DOC = 1 << 2,
    UCC_CONFIG_PRINT_HIDDEN = 1 << 3,
} ucc_config_print_flags_t;

/* Which threads call the library. It is thread-safe in every mode. */
typedef enum ucc_thread_mode {
    UCC_THREAD_SINGLE = 0,
    UCC_THREAD_FUNNELED = 1,
    UCC_THREAD_MULTIPLE = 2,
} ucc_thread_mode_t;

/* Calls never synchronise more than they must. Asking for UCC_SYNC_COLLECTIVES logs a warning. */
typedef enum ucc_coll_sync_type {
    UCC_NO_SYNC_COLLECTIVES = 0,
    UCC_SYNC_COLLECTIVES = 1,
} ucc_coll_sync_type_t;

typedef enum ucc_lib_params_field {
    UCC_LIB_PARAM_FIELD_THREAD_MODE = 1 << 0,
    UCC_LIB_PARAM_FIELD_COLL_TYPES = 1 << 1,
    UCC_LIB_PARAM_FIELD_REDUCTION_TYPES = 1 << 2,
    UCC_LIB_PARAM_FIELD_SYNC_TYPE = 1 << 3,
} ucc_lib_params_field;

typedef enum ucc_lib_attr_field {
    UCC_LIB_ATTR_FIELD_THREAD_MODE = 1 << 0,
    UCC_LIB_ATTR_FIELD_COLL_TYPES = 1 << 1,
    UCC_LIB_ATTR_FIELD_REDUCTION_TYPES = 1 << 2,
    UCC_LIB_ATTR_FIELD_SYNC_TYPE = 1 << 3,
} ucc_lib_attr_field;

/* What a client asks of the library. As in every struct, the mask names the fields that are set. */
typedef struct ucc_lib_params {
    uint64_t mask;
    ucc_thread_mode_t thread_mode;
    /* Bits of ucc_coll_type_t. */
    uint64_t coll_types;
    /* One bit for each ucc_reduction_op_t. */
    uint64_t reduction_types;
    ucc_coll_sync_type_t sync_type;
} ucc_lib_params_t;

/* What the library offers. As in all attributes, the caller's mask names the fields to fill. */
typedef struct ucc_lib_attr {
    uint64_t mask;
    ucc_thread_mode_t thread_mode;
    /* Bits of ucc_coll_type_t. */
    uint64_t coll_types;
    /* One bit for each ucc_reduction_op_t. */
    uint64_t reduction_types;
    ucc_coll_sync_type_t sync_type;
} ucc_lib_attr_t;

/* Either kind of context serves any number of teams. */
typedef enum ucc_context_type {
    UCC_CONTEXT_EXCLUSIVE = 0,
    UCC_CONTEXT_SHARED = 1,
} ucc_context_type_t;

typedef enum ucc_context_params_field {
    UCC_CONTEXT_PARAM_FIELD_TYPE = 1 << 0,
    UCC_CONTEXT_PARAM_FIELD_SYNC_TYPE = 1 << 1,
    UCC_CONTEXT_PARAM_FIELD_OOB = 1 << 2,
    UCC_CONTEXT_PARAM_FIELD_ID = 1 << 3,
    UCC_CONTEXT_PARAM_FIELD_MEM_PARAMS = 1 << 4,
} ucc_context_params_field;

typedef enum ucc_context_attr_field {
    UCC_CONTEXT_ATTR_FIELD_TYPE = 1 << 0,
    UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE = 1 << 1,
    UCC_CONTEXT_ATTR_FIELD_CTX_ADDR = 1 << 2,
    UCC_CONTEXT_ATTR_FIELD_CTX_ADDR_LEN = 1 << 3,
    UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE = 1 << 4,
} ucc_context_attr_field;

/* The client's own allgather, over which ranks first find each other. One exchange runs at a
 * time, on the caller's thread, and only while a context or a team is being made. */
typedef struct ucc_oob_coll {
    /* Starts to gather size bytes from each rank. Both buffers stay valid until req_free. */
    ucc_status_t (*allgather)(void *mine, void *all, size_t size, void *coll_info, void **request);
    /* Returns UCC_INPROGRESS until the exchange has ended. */
    ucc_status_t (*req_test)(void *request);
    /* Is called once for each exchange. */
    ucc_status_t (*req_free)(void *request);
    void *coll_info;
    /* The number of ranks. */
    uint32_t n_oob_eps;
    /* This rank. */
    uint32_t oob_ep;
} ucc_oob_coll_t;

typedef ucc_oob_coll_t ucc_context_oob_coll_t;
typedef ucc_oob_coll_t ucc_team_oob_coll_t;

/* A range of memory. */
typedef struct ucc_mem_map {
    void *address;
    size_t len;
} ucc_mem_map_t;

/* Memory to register in advance. It is accepted and not needed. */
typedef struct ucc_mem_map_params {
    ucc_mem_map_t *segments;
    uint64_t n_segments;
} ucc_mem_map_params_t;

/* How to make a context. */
typedef struct ucc_context_params {
    uint64_t mask;
    ucc_context_type_t type;
    ucc_coll_sync_type_t sync_type;
    /* Without it, each team of more than one rank needs its own. */
    ucc_context_oob_coll_t oob;
    uint64_t ctx_id;
    ucc_mem_map_params_t mem_params;
} ucc_context_params_t;

/* Facts about a context. */
typedef struct ucc_context_attr {
    uint64_t mask;
    ucc_context_type_t type;
    ucc_coll_sync_type_t sync_type;
    /* Bytes that tell this context from every other. */
    ucc_context_addr_h ctx_addr;
    ucc_context_addr_len_t ctx_addr_len;
    /* A size for clients that allocate a work buffer. The library never uses one. */
    uint64_t global_work_buffer_size;
} ucc_context_attr_t;

typedef enum ucc_team_params_field {
    UCC_TEAM_PARAM_FIELD_ORDERING = 1 << 0,
    UCC_TEAM_PARAM_FIELD_OUTSTANDING_COLLS = 1 << 1,
    UCC_TEAM_PARAM_FIELD_EP = 1 << 2,
    UCC_TEAM_PARAM_FIELD_EP_LIST = 1 << 3,
    UCC_TEAM_PARAM_FIELD_EP_RANGE = 1 << 4,
    UCC_TEAM_PARAM_FIELD_TEAM_SIZE = 1 << 5,
    UCC_TEAM_PARAM_FIELD_SYNC_TYPE = 1 << 6,
    UCC_TEAM_PARAM_FIELD_OOB = 1 << 7,
    UCC_TEAM_PARAM_FIELD_P2P_CONN = 1 << 8,
    UCC_TEAM_PARAM_FIELD_MEM_PARAMS = 1 << 9,
    UCC_TEAM_PARAM_FIELD_EP_MAP = 1 << 10,
    UCC_TEAM_PARAM_FIELD_ID = 1 << 11,
    UCC_TEAM_PARAM_FIELD_FLAGS = 1 << 12,
} ucc_team_params_field;

typedef enum ucc_team_attr_field {
    UCC_TEAM_ATTR_FIELD_POST_ORDERING = 1 << 0,
    UCC_TEAM_ATTR_FIELD_OUTSTANDING_CALLS = 1 << 1,
    UCC_TEAM_ATTR_FIELD_EP = 1 << 2,
    UCC_TEAM_ATTR_FIELD_EP_RANGE = 1 << 3,
    UCC_TEAM_ATTR_FIELD_SYNC_TYPE = 1 << 4,
    UCC_TEAM_ATTR_FIELD_MEM_PARAMS = 1 << 5,
    UCC_TEAM_ATTR_FIELD_SIZE = 1 << 6,
    UCC_TEAM_ATTR_FIELD_EPS = 1 << 7,
} ucc_team_attr_field;

typedef enum ucc_team_flags {
    UCC_TEAM_FLAG_COLL_WORK_BUFFER = 1 << 0,
} ucc_team_flags;

/* In every mode, calls match by tag or else by the order of init, and post in any order. */
typedef enum ucc_post_ordering {
    UCC_COLLECTIVE_POST_ORDERED = 0,
    UCC_COLLECTIVE_POST_UNORDERED = 1,
    UCC_COLLECTIVE_INIT_ORDERED = 2,
    UCC_COLLECTIVE_INIT_UNORDERED = 3,
    UCC_COLLECTIVE_INIT_AND_POST_ORDERED = 4,
    UCC_COLLECTIVE_INIT_AND_POST_UNORDERED = 5,
} ucc_post_ordering_t;

/* Whether a team's endpoints are its ranks, 0 to size - 1. */
typedef enum ucc_ep_range_type {
    UCC_COLLECTIVE_EP_RANGE_CONTIG = 0,
    UCC_COLLECTIVE_EP_RANGE_NONCONTIG = 1,
} ucc_ep_range_type_t;

/* The forms of ucc_ep_map_t. In a full map, team and context ranks are equal. */
typedef enum ucc_ep_map_type {
    UCC_EP_MAP_FULL = 1,
    UCC_EP_MAP_STRIDED = 2,
    UCC_EP_MAP_ARRAY = 3,
    UCC_EP_MAP_CB = 4,
} ucc_ep_map_type_t;

/* A client's own connections. They are never used. */
typedef struct ucc_team_p2p_conn {
    int (*conn_info_lookup)(void *conn_ctx, uint64_t ep, ucc_p2p_conn_t **info, void *request);
    int (*conn_info_release)(ucc_p2p_conn_t *info);
    void *conn_ctx;
    ucc_status_t (*req_test)(void *request);
    ucc_status_t (*req_free)(void *request);
} ucc_team_p2p_conn_t;

/* Team rank i is context rank start + i * stride. */
typedef struct ucc_ep_map_strided {
    uint64_t start;
    int64_t stride;
} ucc_ep_map_strided;

/* Team rank i is context rank map[i]. */
typedef struct ucc_ep_map_array {
    void *map;
    /* 4 or 8. */
    size_t elem_size;
} ucc_ep_map_array;

/* Team rank i is context rank cb(i, cb_ctx). */
typedef struct ucc_ep_map_cb {
    uint64_t (*cb)(uint64_t ep, void *cb_ctx);
    void *cb_ctx;
} ucc_ep_map_cb;

/* The ranks of a context that make up a team. It is read during ucc_team_create_post only. */
typedef struct ucc_ep_map_t {
    ucc_ep_map_type_t type;
    /* The number of ranks. */
    uint64_t ep_num;
    union {
        struct ucc_ep_map_strided strided;
        struct ucc_ep_map_array array;
        struct ucc_ep_map_cb cb;
    };
} ucc_ep_map_t;

/* How to make a team. Its members come from the first of these that is set: oob, ep_map, ep_list
 * with team_size, team_size. With none of them, it has all ranks of the context. Their sizes must
 * agree. */
typedef struct ucc_team_params {
    uint64_t mask;
    uint64_t flags;
    ucc_post_ordering_t ordering;
    uint64_t outstanding_colls;
    /* This rank's endpoint, which must be its rank in the team. With an oob it is read only if
     * ep_range is contiguous. */
    uint64_t ep;
    /* Each member's rank in the context. */
    uint64_t *ep_list;
    ucc_ep_range_type_t ep_range;
    uint64_t team_size;
    ucc_coll_sync_type_t sync_type;
    ucc_team_oob_coll_t oob;
    ucc_team_p2p_conn_t p2p_conn;
    ucc_mem_map_params_t mem_params;
    ucc_ep_map_t ep_map;
    /* Tells apart teams that have the same members and no oob. It may be reused at once. */
    uint64_t id;
} ucc_team_params_t;

/* Facts about a team. */
typedef struct ucc_team_attr {
    uint64_t mask;
    ucc_post_ordering_t ordering;
    uint64_t outstanding_colls;
    /* This rank's position in the team. */
    uint64_t ep;
    ucc_ep_range_type_t ep_range;
    ucc_coll_sync_type_t sync_type;
    ucc_mem_map_params_t mem_params;
    uint32_t size;
    /* The numbers 0 to size - 1, in memory that the team owns. */
    uint64_t *eps;
} ucc_team_attr_t;

typedef enum ucc_mem_map_mode {
    UCC_MEM_MAP_MODE_EXPORT = 0,
    UCC_MEM_MAP_MODE_IMPORT = 1,
    UCC_MEM_MAP_MODE_EXPORT_OFFLOAD = 2,
    UCC_MEM_MAP_MODE_IMPORT_OFFLOAD = 3,
    UCC_MEM_MAP_MODE_LAST = 4,
} ucc_mem_map_mode_t;

/* The collectives. */
typedef enum ucc_coll_type {
    UCC_COLL_TYPE_ALLGATHER = 1 << 0,
    UCC_COLL_TYPE_ALLGATHERV = 1 << 1,
    UCC_COLL_TYPE_ALLREDUCE = 1 << 2,
    UCC_COLL_TYPE_ALLTOALL = 1 << 3,
    UCC_COLL_TYPE_ALLTOALLV = 1 << 4,
    UCC_COLL_TYPE_BARRIER = 1 << 5,
    UCC_COLL_TYPE_BCAST = 1 << 6,
    UCC_COLL_TYPE_FANIN = 1 << 7,
    UCC_COLL_TYPE_FANOUT = 1 << 8,
    UCC_COLL_TYPE_GATHER = 1 << 9,
    UCC_COLL_TYPE_GATHERV = 1 << 10,
    UCC_COLL_TYPE_REDUCE = 1 << 11,
    UCC_COLL_TYPE_REDUCE_SCATTER = 1 << 12,
    UCC_COLL_TYPE_REDUCE_SCATTERV = 1 << 13,
    UCC_COLL_TYPE_SCATTER = 1 << 14,
    UCC_COLL_TYPE_SCATTERV = 1 << 15,
    UCC_COLL_TYPE_LAST = UCC_COLL_TYPE_SCATTERV + 1,
} ucc_coll_type_t;

/* Where a buffer lives. ROCm memory is refused. */
typedef enum ucc_memory_type {
    UCC_MEMORY_TYPE_HOST = 0,
    UCC_MEMORY_TYPE_CUDA = 1,
    UCC_MEMORY_TYPE_CUDA_MANAGED = 2,
    UCC_MEMORY_TYPE_ROCM = 3,
    UCC_MEMORY_TYPE_ROCM_MANAGED = 4,
    UCC_MEMORY_TYPE_LAST = 5,
    /* The library finds out. */
    UCC_MEMORY_TYPE_UNKNOWN = UCC_MEMORY_TYPE_LAST,
} ucc_memory_type_t;

/* How a reduction combines elements. MAXLOC and MINLOC are refused. */
typedef enum ucc_reduction_op {
    UCC_OP_SUM = 0,
    UCC_OP_PROD = 1,
    UCC_OP_MAX = 2,
    UCC_OP_MIN = 3,
    UCC_OP_LAND = 4,
    UCC_OP_LOR = 5,
    UCC_OP_LXOR = 6,
    UCC_OP_BAND = 7,
    UCC_OP_BOR = 8,
    UCC_OP_BXOR = 9,
    UCC_OP_MAXLOC = 10,
    UCC_OP_MINLOC = 11,
    UCC_OP_AVG = 12,
    UCC_OP_LAST = 13,
} ucc_reduction_op_t;

/* A call's flags. Those without a comment have no effect. */
typedef enum ucc_coll_args_flags {
    /* dst holds the input too, and src is not read. At a scatter's root, dst is not read. */
    UCC_COLL_ARGS_FLAG_IN_PLACE = 1 << 0,
    /* The request will be posted many times. Here, any request may be. */
    UCC_COLL_ARGS_FLAG_PERSISTENT = 1 << 1,
    /* Each of counts has 64 bits, not 32. */
    UCC_COLL_ARGS_FLAG_COUNT_64BIT = 1 << 2,
    /* Each of displacements has 64 bits, not 32. */
    UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT = 1 << 3,
    UCC_COLL_ARGS_FLAG_CONTIG_SRC_BUFFER = 1 << 4,
    UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER = 1 << 5,
    /* timeout is set. */
    UCC_COLL_ARGS_FLAG_TIMEOUT = 1 << 6,
    /* With a work buffer and the rule alltoallv:@onesided, displacement i of an alltoallv's dst
     * is where this rank's block lands in the dst of rank i. */
    UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS = 1 << 7,
    UCC_COLL_ARGS_FLAG_SRC_MEMH_GLOBAL = 1 << 8,
    UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL = 1 << 9,
} ucc_coll_args_flags_t;

/* More flags, which never change a result. */
typedef enum ucc_coll_args_hints {
    UCC_COLL_ARGS_HINT_OPTIMIZE_OVERLAP_CPU = 1 << 24,
    UCC_COLL_ARGS_HINT_OPTIMIZE_OVERLAP_GPU = 1 << 25,
    /* The caller only polls until the end. */
    UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY = 1 << 26,
    UCC_COLL_ARGS_HINT_CONTIG_SRC_BUFFER = UCC_COLL_ARGS_FLAG_CONTIG_SRC_BUFFER,
    UCC_COLL_ARGS_HINT_CONTIG_DST_BUFFER = UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER,
} ucc_coll_args_hints_t;

/* Either way, an error at run time fails the team on every rank. */
typedef enum ucc_error_type {
    UCC_ERR_TYPE_LOCAL = 0,
    UCC_ERR_TYPE_GLOBAL = 1,
} ucc_error_type_t;

typedef enum ucc_coll_args_field {
    UCC_COLL_ARGS_FIELD_FLAGS = 1 << 0,
    UCC_COLL_ARGS_FIELD_TAG = 1 << 1,
    UCC_COLL_ARGS_FIELD_CB = 1 << 2,
    UCC_COLL_ARGS_FIELD_GLOBAL_WORK_BUFFER = 1 << 3,
    UCC_COLL_ARGS_FIELD_ACTIVE_SET = 1 << 4,
    UCC_COLL_ARGS_FIELD_MEM_MAP_SRC_MEMH = 1 << 5,
    UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH = 1 << 6,
} ucc_coll_args_field;

/* The public start of a request. */
typedef struct ucc_coll_req {
    ucc_status_t status;
} ucc_coll_req_t;

/* A collective that is ready, running or done. */
typedef ucc_coll_req_t *ucc_coll_req_h;

/* Is called once for each successful post, after the status is set, perhaps inside the post. It
 * may finalize the request or post it again. */
typedef struct ucc_coll_callback {
    void (*cb)(void *data, ucc_status_t status);
    void *data;
} ucc_coll_callback_t;

/* A buffer with one count. */
typedef struct ucc_coll_buffer_info {
    void *buffer;
    /* The elements of all its blocks together. */
    ucc_count_t count;
    ucc_datatype_t datatype;
    ucc_memory_type_t mem_type;
} ucc_coll_buffer_info_t;

/* A buffer with a block for each rank. Both arrays are copied at init, and hold 32-bit numbers
 * unless a flag says otherwise. */
typedef struct ucc_coll_buffer_info_v {
    /* It may be NULL if the displacements are addresses. */
    void *buffer;
    ucc_count_t *counts;
    /* reduce_scatterv does not read them. */
    ucc_aint_t *displacements;
    ucc_datatype_t datatype;
    ucc_memory_type_t mem_type;
} ucc_coll_buffer_info_v_t;

/* One side of a call. info_v is for both sides of alltoallv, the source of scatterv, and the
 * destination of allgatherv, gatherv and reduce_scatterv. */
typedef union ucc_coll_side {
    ucc_coll_buffer_info_t info;
    ucc_coll_buffer_info_v_t info_v;
} ucc_coll_side_t;

/* The team ranks start + i * stride, for i below size, which alone call a bcast. With two of
 * them it is a send and a receive. Those with equal tags match in the order of posting. */
typedef struct ucc_active_set {
    uint64_t start;
    int64_t stride;
    uint64_t size;
} ucc_active_set_t;

/* Handles of mapped memory. They are never read. */
typedef union ucc_coll_memh {
    ucc_mem_map_mem_h local_memh;
    ucc_mem_map_mem_h *global_memh;
} ucc_coll_memh_t;

/* One rank's arguments for a collective. A field that the rank does not use is never read. */
typedef struct ucc_coll_args {
    uint64_t mask;
    ucc_coll_type_t coll_type;
    /* The input, and a bcast's only buffer. */
    ucc_coll_side_t src;
    /* The output. */
    ucc_coll_side_t dst;
    ucc_reduction_op_t op;
    /* Bits of ucc_coll_args_flags_t and ucc_coll_args_hints_t. */
    uint64_t flags;
    /* A rank of the team, also with an active set. */
    uint64_t root;
    ucc_error_type_t error_type;
    /* Matches the call with its peers by this number, not by the order of the team's calls. */
    ucc_coll_id_t tag;
    void *global_work_buffer;
    ucc_coll_callback_t cb;
    /* The seconds after each post at which the call fails with UCC_ERR_TIMED_OUT. On a CPU thread's
     * engine they count from the event. */
    double timeout;
    ucc_active_set_t active_set;
    ucc_coll_memh_t src_memh;
    ucc_coll_memh_t dst_memh;
} ucc_coll_args_t;

/* What an event tells. Those without a comment are never sent. */
typedef enum ucc_event_type {
    /* From the library: a triggered collective has been posted. */
    UCC_EVENT_COLLECTIVE_POST = 1 << 0,
    UCC_EVENT_COLLECTIVE_COMPLETE = 1 << 1,
    /* From the caller: a collective's input is ready. */
    UCC_EVENT_COMPUTE_COMPLETE = 1 << 2,
    UCC_EVENT_OVERFLOW = 1 << 3,
} ucc_event_type_t;

/* The kinds of execution engine. ROCm streams are refused. */
typedef enum ucc_ee_type {
    UCC_EE_FIRST = 0,
    UCC_EE_CUDA_STREAM = 0,
    UCC_EE_CPU_THREAD = 1,
    UCC_EE_ROCM_STREAM = 2,
    UCC_EE_LAST = 3,
    UCC_EE_UNKNOWN = UCC_EE_LAST,
} ucc_ee_type_t;

/* An event of an execution engine. */
typedef struct ucc_event {
    ucc_event_type_t ev_type;
    void *ev_context;
    size_t ev_context_size;
    /* The request that it is about. */
    ucc_coll_req_h req;
} ucc_ev_t;

/* How to make an execution engine. */
typedef struct ucc_ee_params {
    ucc_ee_type_t ee_type;
    /* For a CUDA stream, the cudaStream_t itself. */
    void *ee_context;
    size_t ee_context_size;
} ucc_ee_params_t;

/* Describes any status, in text that lives for ever. */
const char *ucc_status_string(ucc_status_t status);

/* Reads the UCC_ variables and the configuration file. With the prefix "APP", APP_UCC_X overrides
 * UCC_X. filename, if that file exists, takes the place of UCC_CONFIG_FILE. Both may be NULL. */
ucc_status_t ucc_lib_config_read(const char *env_prefix, const char *filename,
        ucc_lib_config_h *config);

/* Sets a value, by its name without "UCC_". An unknown name gives UCC_ERR_NOT_FOUND. */
ucc_status_t ucc_lib_config_modify(ucc_lib_config_h config, const char *name, const char *value);

/* Prints the settings in the form of a configuration file. */
void ucc_lib_config_print(ucc_lib_config_h config, FILE *stream, const char *title,
        ucc_config_print_flags_t print_flags);

/* Frees the settings. A library that was made from them has its own copy. */
void ucc_lib_config_release(ucc_lib_config_h config);

/* Sets a value. With the component "tl/ucp", the name "TUNE" means UCC_TL_UCP_TUNE; with NULL it
 * means UCC_TUNE. An unknown name gives UCC_ERR_NOT_FOUND. */
ucc_status_t ucc_context_config_modify(ucc_context_config_h config, const char *component,
        const char *name, const char *value);

/* Prints the settings in the form of a configuration file. */
void ucc_context_config_print(ucc_context_config_h config, FILE *stream, const char *title,
        ucc_config_print_flags_t print_flags);

/* Frees the settings. A context that was made from them has its own copy. */
void ucc_context_config_release(ucc_context_config_h config);

/* Reads the settings again for a context, with the library's prefix and modified values. filename,
 * if that file exists, takes the place of the library's. */
ucc_status_t ucc_context_config_read(ucc_lib_h lib, const char *filename,
        ucc_context_config_h *config);

/* Gives the release of UCC whose interface this is. */
void ucc_get_version(unsigned *major, unsigned *minor, unsigned *release);

/* Gives UCC_VERSION_STRING, as the library was built. */
const char *ucc_get_version_string(void);

/* Does the work of ucc_init, for a client that was built for this version of the interface. */
ucc_status_t ucc_init_version(unsigned api_major, unsigned api_minor,
        const ucc_lib_params_t *params, ucc_lib_config_h config, ucc_lib_h *lib);

/* Fills the attributes that attr's mask names. */
ucc_status_t ucc_lib_get_attr(ucc_lib_h lib, ucc_lib_attr_t *attr);

/* Frees a library. Its contexts do not depend on it. */
ucc_status_t ucc_finalize(ucc_lib_h lib);

/* Makes a context. With an OOB, all its ranks call this, and it waits for them. A NULL config
 * stands for the library's settings. */
ucc_status_t ucc_context_create(ucc_lib_h lib, const ucc_context_params_t *params,
        ucc_context_config_h config, ucc_context_h *context);

/* Moves the context's requests on, and returns at once if none is running. A collective's error
 * goes to its request, never to this function's result. */
ucc_status_t ucc_context_progress(ucc_context_h context);

/* Fills the attributes that attr's mask names. */
ucc_status_t ucc_context_get_attr(ucc_context_h context, ucc_context_attr_t *attr);

/* Closes a context without waiting for other ranks. Requests that still run get a second to end,
 * and then fail. Its remaining teams and requests can only be freed. A callback may not call it. */
ucc_status_t ucc_context_destroy(ucc_context_h context);

/* Exports one segment as a handle of memh_size bytes, or imports a copy of such bytes at *memh.
 * Collectives accept the handles, and are as fast without them. */
ucc_status_t ucc_mem_map(ucc_context_h context, ucc_mem_map_mode_t mode,
        const ucc_mem_map_params_t *params, size_t *memh_size, ucc_mem_map_mem_h *memh);

/* Frees an exported handle, and sets *memh to NULL. The memory of an imported one stays the caller's. */
ucc_status_t ucc_mem_unmap(ucc_mem_map_mem_h *memh);

/* Starts to make a team on one context; num_contexts must be 1. Without an OOB in params, it
 * sends no message, and teams that have the same members and id match in the order of making. */
ucc_status_t ucc_team_create_post(ucc_context_h *contexts, uint32_t num_contexts,
        const ucc_team_params_t *params, ucc_team_h *team);

/* Starts to make a team of those ranks of parent that pass a non-zero included, ordered by my_ep.
 * It counts as one of the parent's collectives. Every rank gets a handle to test and destroy. */
ucc_status_t ucc_team_create_from_parent(uint64_t my_ep, uint32_t included, ucc_team_h parent,
        ucc_team_h *team);

/* Goes on making a team, and returns UCC_INPROGRESS until that has ended. A team that failed
 * must still be destroyed. */
ucc_status_t ucc_team_create_test(ucc_team_h team);

/* Fills the attributes that attr's mask names. */
ucc_status_t ucc_team_get_attr(ucc_team_h team, ucc_team_attr_t *attr);

/* Frees a team at once, without waiting for other ranks; its requests stay valid. It frees the
 * team also when it returns an error, which means that the ranks disagreed in their last calls. */
ucc_status_t ucc_team_destroy(ucc_team_h team);

/* Makes a datatype of the caller's. ops is copied, and context is not used. */
ucc_status_t ucc_dt_create_generic(const ucc_generic_dt_ops_t *ops, void *context,
        ucc_datatype_t *datatype);

/* Frees a generic datatype; requests that use it stay valid. A predefined one is left alone. */
void ucc_dt_destroy(ucc_datatype_t datatype);

/* Checks a call and makes its request. All ranks of a team init their untagged calls in the same
 * order. args and its arrays may go afterwards; the buffers are used from post to completion. */
ucc_status_t ucc_collective_init(ucc_coll_args_t *args, ucc_coll_req_h *request, ucc_team_h team);

/* Starts a request, or starts it again after it has ended. Ranks may post in different orders. */
ucc_status_t ucc_collective_post(ucc_coll_req_h request);

/* Makes a request and posts it. After an error there is no request to finalize. */
ucc_status_t ucc_collective_init_and_post(ucc_coll_args_t *args, ucc_coll_req_h *request,
        ucc_team_h team);

/* Frees a request. One that is in progress is refused, and goes on. */
ucc_status_t ucc_collective_finalize(ucc_coll_req_h request);

/* Makes an execution engine for a team's requests. A CUDA stream must outlive its engine. */
ucc_status_t ucc_ee_create(ucc_team_h team, const ucc_ee_params_t *params, ucc_ee_h *ee);

/* Posts event's req in the engine's order; its ev_type is UCC_EVENT_COMPUTE_COMPLETE. A CUDA stream
 * runs the collective after its earlier work and before its later work. On a CPU thread, it waits
 * for one ucc_ee_set_event. The engine reports the post as an event: on a stream, before this returns. */
ucc_status_t ucc_collective_triggered_post(ucc_ee_h ee, ucc_ev_t *event);

/* Gives a CPU thread's engine a UCC_EVENT_COMPUTE_COMPLETE, which posts the request that has
 * waited longest, or else the next to come. The event stays the caller's. */
ucc_status_t ucc_ee_set_event(ucc_ee_h ee, ucc_ev_t *event);

/* Takes the engine's oldest event, or returns UCC_ERR_NOT_FOUND. ucc_ee_ack_event frees it. */
ucc_status_t ucc_ee_get_event(ucc_ee_h ee, ucc_ev_t **event);

/* Frees an event that ucc_ee_get_event gave. */
ucc_status_t ucc_ee_ack_event(ucc_ee_h ee, ucc_ev_t *event);

/* Waits for the engine's oldest event, and moves it into event. It needs no acknowledgement. */
ucc_status_t ucc_ee_wait(ucc_ee_h ee, ucc_ev_t *event);

/* Frees an execution engine. Requests that still wait for an event end with an error. */
ucc_status_t ucc_ee_destroy(ucc_ee_h ee);

/* Makes a library. A NULL config stands for the environment's settings. */
static inline ucc_status_t ucc_init(const ucc_lib_params_t *params, ucc_lib_config_h config,
        ucc_lib_h *lib)
{
    return ucc_init_version(UCC_API_MAJOR, UCC_API_MINOR, params, config, lib);
}

/* Gives a request's status, and makes no progress. Once it has ended, its output is visible. */
static inline ucc_status_t ucc_collective_test(ucc_coll_req_h request)
{
    return request ? (ucc_status_t)__atomic_load_n(&request->status, __ATOMIC_ACQUIRE)
                   : UCC_ERR_INVALID_PARAM;
}

#ifdef __cplusplus
}
#endif
#endif
