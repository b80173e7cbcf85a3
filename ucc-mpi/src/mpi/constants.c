/* MPI's constants. Many are macros with casts, which bindings cannot express. */
#include <mpi.h>
#include <stdint.h>

/* Each family has one ABI, and a symbol that no other MPI exports. */
#if defined OPEN_MPI
#define FAMILY "Open MPI"
#define FAMILY_SYMBOL "ompi_mpi_comm_world"
/* Its handles are addresses in libmpi, which this library does not link. */
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, global) find(library, #global)
#elif defined MPICH
#define FAMILY "MPICH and Intel MPI"
#define FAMILY_SYMBOL "MPIR_Dup_fn"
#else
#error "libucc_mpi.so needs Open MPI, or an MPI with the ABI of MPICH"
#endif

const char *const ucc_mpi_family = FAMILY, *const ucc_mpi_family_symbol = FAMILY_SYMBOL;

/* Gives `visit` each constant, and for a datatype the class that decides its reductions. */
void ucc_mpi_constants(void *(*find)(const void *library, const char *symbol), const void *library,
                       void (*visit)(void *list, const char *class, const char *name, intptr_t value), void *list)
{
    const char *class = "";
    (void)find, (void)library;
#define ADD(name) visit(list, class, #name, (intptr_t)(MPI_##name));
    ADD(COMM_WORLD) ADD(COMM_SELF) ADD(COMM_NULL) ADD(DATATYPE_NULL) ADD(INFO_NULL) ADD(ERRORS_RETURN)
    ADD(IN_PLACE) ADD(UNDEFINED) ADD(MAX_PORT_NAME)
    ADD(SUM) ADD(PROD) ADD(MAX) ADD(MIN) ADD(LAND) ADD(LOR) ADD(LXOR) ADD(BAND) ADD(BOR) ADD(BXOR)
    ADD(MAXLOC) ADD(MINLOC) ADD(REPLACE) ADD(NO_OP) ADD(OP_NULL)
    ADD(COMBINER_NAMED) ADD(COMBINER_F90_INTEGER) ADD(COMBINER_F90_REAL) ADD(COMBINER_F90_COMPLEX)
    ADD(COMBINER_DUP) ADD(COMBINER_RESIZED) ADD(COMBINER_CONTIGUOUS) ADD(COMBINER_VECTOR)
    ADD(COMBINER_HVECTOR) ADD(COMBINER_SUBARRAY)

    class = "text";
    ADD(CHAR) ADD(WCHAR) ADD(CHARACTER) ADD(PACKED)
    class = "byte";
    ADD(BYTE)
    class = "bool";
    ADD(C_BOOL) ADD(CXX_BOOL)
    class = "logical";
    ADD(LOGICAL)
    class = "unsigned";
    ADD(UNSIGNED_CHAR) ADD(UNSIGNED_SHORT) ADD(UNSIGNED) ADD(UNSIGNED_LONG) ADD(UNSIGNED_LONG_LONG)
    ADD(UINT8_T) ADD(UINT16_T) ADD(UINT32_T) ADD(UINT64_T)
    class = "signed and int";
    ADD(SHORT_INT) ADD(2INT) ADD(LONG_INT) ADD(2INTEGER)
    class = "real and int";
    ADD(FLOAT_INT) ADD(DOUBLE_INT) ADD(LONG_DOUBLE_INT)
    class = "two reals";
    ADD(2REAL) ADD(2DOUBLE_PRECISION)
    /* The Fortran types of a given size are optional. */
    class = "signed";
    ADD(SIGNED_CHAR) ADD(SHORT) ADD(INT) ADD(LONG) ADD(LONG_LONG) ADD(INTEGER) ADD(AINT) ADD(OFFSET) ADD(COUNT)
    ADD(INT8_T) ADD(INT16_T) ADD(INT32_T) ADD(INT64_T)
#ifdef MPI_INTEGER8
    ADD(INTEGER1) ADD(INTEGER2) ADD(INTEGER4) ADD(INTEGER8)
#endif
    class = "real";
    ADD(FLOAT) ADD(DOUBLE) ADD(LONG_DOUBLE) ADD(REAL) ADD(DOUBLE_PRECISION)
#ifdef MPI_REAL8
    ADD(REAL4) ADD(REAL8)
#endif
    class = "complex";
    ADD(C_FLOAT_COMPLEX) ADD(C_DOUBLE_COMPLEX) ADD(C_LONG_DOUBLE_COMPLEX) ADD(COMPLEX) ADD(DOUBLE_COMPLEX)
    ADD(CXX_FLOAT_COMPLEX) ADD(CXX_DOUBLE_COMPLEX) ADD(CXX_LONG_DOUBLE_COMPLEX)
#ifdef MPI_COMPLEX16
    ADD(COMPLEX8) ADD(COMPLEX16)
#endif
}
