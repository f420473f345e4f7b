/* C += A B, for blocks whose sizes are known when they are compiled. C is dense; A and B have any strides.

   B is packed a narrow panel at a time. Each tile of C, a few rows of one panel, is then summed in registers. */

#if VECTOR_BYTES == 64 || defined(__aarch64__) /* 32 vector registers */
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
#define TILE_ROWS 6

/* Asks for strips first..end of a matrix. The rows of a large one lie too far apart for the processor to foresee. */
INLINE void prefetch_strips(const void *matrix, i64 step, i64 strip_bytes, i64 first, i64 end) {
    for (i64 strip = first; strip < end; strip++)
        for (i64 byte = 0; byte < strip_bytes; byte += 64)
            __builtin_prefetch((const char *)matrix + strip * step + byte, 0, 2);
}

#define DEFINE_DOT(NAME, T, M, N, K)                                                                            \
    enum {                                                                                                      \
        NAME##_lanes = VECTOR_BYTES / sizeof(T),                                                                \
        NAME##_vectors = MAX(1, MIN(TILE_VECTORS, N / NAME##_lanes)),                                           \
        NAME##_width = MIN(N, NAME##_vectors * NAME##_lanes),                                                   \
    };                                                                                                          \
                                                                                                                \
    INLINE void NAME##_tile(T *c, const T *a, i64 a_row, const T *panel, const int rows) {                      \
        vector_##T sums[TILE_ROWS][NAME##_vectors];                                                             \
        UNROLL for (int i = 0; i < rows; i++)                                                                   \
            UNROLL for (int v = 0; v < NAME##_vectors; v++) sums[i][v] = (vector_##T){0};                       \
        for (i64 k = 0; k < K; k++) {                                                                           \
            const vector_##T *b = (const vector_##T *)(panel + k * NAME##_width);                               \
            UNROLL for (int i = 0; i < rows; i++)                                                               \
                UNROLL for (int v = 0; v < NAME##_vectors; v++) sums[i][v] += a[i * a_row + k] * b[v];          \
        }                                                                                                       \
        UNROLL for (int i = 0; i < rows; i++)                                                                   \
            UNROLL for (int v = 0; v < NAME##_vectors; v++) ((vector_##T *)(c + i * N))[v] += sums[i][v];       \
    }                                                                                                           \
                                                                                                                \
    static NOINLINE void NAME(T *c, const T *a, i64 a_row, i64 a_column, const T *b, i64 b_row, i64 b_column,   \
                              T *packed_a, T *panel) {                                                          \
        if (N < NAME##_lanes) {                                                                                 \
            for (i64 i = 0; i < M; i++)                                                                         \
                for (i64 k = 0; k < K; k++)                                                                     \
                    for (i64 j = 0; j < N; j++)                                                                 \
                        c[i * N + j] += a[i * a_row + k * a_column] * b[k * b_row + j * b_column];              \
            return;                                                                                             \
        }                                                                                                       \
        if (a_column != 1) {                                                                                    \
            read_tile_##T(packed_a, (i64)a, a_row * sizeof(T), a_column * sizeof(T), M, K);                     \
            a = packed_a;                                                                                       \
            a_row = K;                                                                                          \
        }                                                                                                       \
        for (i64 j = 0; j < N; j += NAME##_width) {                                                             \
            if (b_column == 1) {                                                                                \
                for (i64 k = 0; k < K; k++)                                                                     \
                    UNROLL for (int v = 0; v < NAME##_vectors; v++)                                             \
                        ((vector_##T *)(panel + k * NAME##_width))[v] = ((vector_##T *)(b + k * b_row + j))[v]; \
            } else {                                                                                            \
                read_tile_##T(panel, (i64)(b + j * b_column), b_row * sizeof(T), b_column * sizeof(T), K,       \
                              NAME##_width);                                                                    \
            }                                                                                                   \
            /* After the last panel, a loop over K most likely comes back for the block below. */               \
            const T *next = j + NAME##_width < N ? b + (j + NAME##_width) * b_column : b + K * b_row;           \
            i64 strips = b_column == 1 ? K : NAME##_width, strip_bytes = K * NAME##_width / strips * sizeof(T); \
            i64 i = 0;                                                                                          \
            for (; i + TILE_ROWS <= M; i += TILE_ROWS) {                                                        \
                prefetch_strips(next, MAX(b_row, b_column) * sizeof(T), strip_bytes, i * strips / M,            \
                                (i + TILE_ROWS) * strips / M);                                                  \
                if (j == 0) prefetch_strips(a, a_row * sizeof(T), K * sizeof(T), i + TILE_ROWS, i + 2 * TILE_ROWS);\
                NAME##_tile(c + i * N + j, a + i * a_row, a_row, panel, TILE_ROWS);                             \
            }                                                                                                   \
            if (M % TILE_ROWS) NAME##_tile(c + i * N + j, a + i * a_row, a_row, panel, M % TILE_ROWS);          \
        }                                                                                                       \
    }
