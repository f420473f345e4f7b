/* C += A B, for blocks whose sizes are known when they are compiled. C is dense; A and B have any strides.
   Only the first `rows` of A may be read, and the others count as zeros.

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

INLINE int is_zero(const u8 *bytes, i64 size) {
    typedef u64 Words __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
    u64 any = bytes[size - 1];
    if (any) return 0;
    Words seen = {0};
    i64 done = 0;
    for (; done + VECTOR_BYTES <= size; done += VECTOR_BYTES) seen |= *(const Words *)(bytes + done);
    for (; done < size; done++) any |= bytes[done];
    UNROLL for (int i = 0; i < VECTOR_BYTES / 8; i++) any |= seen[i];
    return !any;
}

/* A, with the elements of each row side by side. A masked block ends in zeros, which are neither read nor multiplied:
   after its `live` rows, one tile takes what is left from `rest`, with at least one row of zeros. */
typedef struct {
    const void *matrix, *rest;
    i64 step, live;
} Left;

/* `size` is a row's bytes. `dense` has room for all `rows`, and may be the matrix itself. */
static NOINLINE Left left_factor(const u8 *matrix, i64 step, i64 size, i64 live, i64 rows, u8 *dense) {
    while (live > 0 && is_zero(matrix + (live - 1) * step, size)) live--;
    i64 first = live - live % TILE_ROWS;
    for (i64 i = first; live < rows && i < MIN(rows, first + TILE_ROWS); i++) {
        if (i >= live) fill_i8((i8 *)dense + i * size, 0, size);
        else if (dense != matrix) move_bytes((char *)dense + i * size, (const char *)matrix + i * step, size);
    }
    return (Left){matrix, dense + first * size, step, live};
}

#define MULTIPLY_ADD(sum, a, b) sum += (a) * (b)

typedef struct {
    const void *matrix;
    i64 step, strip_bytes, strips;
} Ahead;

/* C += A B for one packed panel, with K elements of type T in a row of A. Meanwhile it fetches what is `Ahead`. */
#define DEFINE_PANEL(NAME, T, M, N, K, STEP)                                                                    \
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
                UNROLL for (int v = 0; v < NAME##_vectors; v++) STEP(sums[i][v], a[i * a_row + k], b[v]);       \
        }                                                                                                       \
        UNROLL for (int i = 0; i < rows; i++)                                                                   \
            UNROLL for (int v = 0; v < NAME##_vectors; v++) ((vector_##T *)(c + i * N))[v] += sums[i][v];       \
    }                                                                                                           \
                                                                                                                \
    INLINE void NAME##_panel(T *c, Left left, const T *panel, Ahead next, int is_first) {                       \
        const T *a = left.matrix;                                                                               \
        i64 a_row = left.step / (i64)sizeof(T), end = MIN(M, left.live + 1);                                    \
        i64 share = next.strips * TILE_ROWS / end + 1, fetched = 0;                                             \
        for (i64 i = 0; i < end; fetched += share) {                                                            \
            prefetch_strips(next.matrix, next.step, next.strip_bytes, fetched, MIN(fetched + share, next.strips));\
            if (is_first) prefetch_strips(a, left.step, K * sizeof(T), TILE_ROWS, 2 * TILE_ROWS);               \
            if (left.live < M && i == left.live - left.live % TILE_ROWS) a = left.rest, a_row = K;              \
            int height = M == 1 ? 1 : MIN(TILE_ROWS, (end - i + 1) / 2 * 2); /* M is a power of two */          \
            if (M >= TILE_ROWS && height == TILE_ROWS)                                                          \
                NAME##_tile(c + i * N, a, a_row, panel, TILE_ROWS);                                             \
            else if (M >= 4 && height == 4)                                                                     \
                NAME##_tile(c + i * N, a, a_row, panel, 4);                                                     \
            else                                                                                                \
                NAME##_tile(c + i * N, a, a_row, panel, MIN(M, 2));                                             \
            i += height, a += height * a_row;                                                                   \
            if (i >= end && i < M) { /* zeros add nothing, unless the panel holds an infinity or a NaN */       \
                int has_nan = 0;                                                                                \
                _Pragma("omp simd reduction(|:has_nan)") for (int j = 0; j < NAME##_width; j++)                 \
                    has_nan |= c[(i - 1) * N + j] != c[(i - 1) * N + j];                                        \
                if (has_nan) a -= a_row, a_row = 0, end = M;                                                    \
            }                                                                                                   \
        }                                                                                                       \
    }

/* After the last panel, a loop over K most likely comes back for the block below. Strides are in bytes. */
INLINE Ahead next_panel(const void *b, i64 row, i64 column, i64 size, i64 next, i64 width, i64 n, i64 k) {
    const char *start = (const char *)b + (next < n ? next * column : k * row);
    return column == size ? (Ahead){start, row, width * size, k} : (Ahead){start, column, k * size, width};
}

#define DEFINE_DOT(NAME, T, M, N, K)                                                                            \
    DEFINE_PANEL(NAME, T, M, N, K, MULTIPLY_ADD)                                                                \
                                                                                                                \
    static NOINLINE void NAME(T *c, i64 rows, const T *a, i64 a_row, i64 a_column, const T *b, i64 b_row,       \
                              i64 b_column, T *packed_a, T *panel) {                                            \
        const i64 size = sizeof(T);                                                                             \
        if (N < NAME##_lanes) {                                                                                 \
            for (i64 i = 0; i < M; i++)                                                                         \
                for (i64 k = 0; k < K; k++) {                                                                   \
                    T factor = i < rows ? a[i * a_row + k * a_column] : 0;                                      \
                    for (i64 j = 0; j < N; j++) c[i * N + j] += factor * b[k * b_row + j * b_column];           \
                }                                                                                               \
            return;                                                                                             \
        }                                                                                                       \
        if (a_column != 1) {                                                                                    \
            read_tile_##T(packed_a, (i64)a, a_row * size, a_column * size, rows, K);                            \
            a = packed_a;                                                                                       \
            a_row = K;                                                                                          \
        }                                                                                                       \
        Left left = left_factor((const u8 *)a, a_row * size, K * size, rows, M, (u8 *)packed_a);                \
        for (i64 j = 0; j < N; j += NAME##_width) {                                                             \
            if (b_column == 1) {                                                                                \
                for (i64 k = 0; k < K; k++)                                                                     \
                    UNROLL for (int v = 0; v < NAME##_vectors; v++)                                             \
                        ((vector_##T *)(panel + k * NAME##_width))[v] = ((vector_##T *)(b + k * b_row + j))[v]; \
            } else {                                                                                            \
                read_tile_##T(panel, (i64)(b + j * b_column), b_row * size, b_column * size, K, NAME##_width);  \
            }                                                                                                   \
            Ahead next = next_panel(b, b_row * size, b_column * size, size, j + NAME##_width, NAME##_width, N, K); \
            NAME##_panel(c + j, left, panel, next, j == 0);                                                     \
        }                                                                                                       \
    }

/* Factors in bf16 come as bits. Two neighbours along K make a pair, which moves like one f32. */
INLINE void pack_pairs(u32 *pairs, const u16 *b, i64 b_row, i64 b_column, const int depth, const int width) {
    if (b_row == 1) {
        read_tile_f32((f32 *)pairs, (i64)b, 4, 2 * b_column, depth / 2, width);
        return;
    }
    for (i64 k = 0; k < depth; k += 2, pairs += width) {
        const u16 *even = b + k * b_row, *odd = even + b_row;
        if (b_column == 1) {
            SIMD for (int j = 0; j < width; j++) pairs[j] = even[j] | (u32)odd[j] << 16;
        } else {
            for (int j = 0; j < width; j++) pairs[j] = even[j * b_column] | (u32)odd[j * b_column] << 16;
        }
    }
}

#if MULTIPLIES_PAIRS
#define MULTIPLY_ADD_PAIRS(sum, a, b) \
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"((vector_i32){0} + *(const i32 *)&(a)), "v"(b))
#define DEFINE_BF16_PANEL(NAME, M, N, K) DEFINE_PANEL(NAME, f32, M, N, K / 2, MULTIPLY_ADD_PAIRS)
#else
#define DEFINE_BF16_PANEL(NAME, M, N, K) DEFINE_PANEL(NAME, f32, M, N, K, MULTIPLY_ADD)
#endif

/* N is 16 or more, and K is even. */
#define DEFINE_BF16_DOT(NAME, M, N, K)                                                                          \
    DEFINE_BF16_PANEL(NAME, M, N, K)                                                                            \
                                                                                                                \
    static NOINLINE void NAME(f32 *c, i64 rows, const i16 *a, i64 a_row, i64 a_column, const i16 *b, i64 b_row, \
                              i64 b_column, f32 *packed_a, f32 *panel) {                                        \
        const void *matrix = packed_a;                                                                          \
        i64 size = MULTIPLIES_PAIRS ? 2 * K : 4 * K, step = size;                                               \
        if (!MULTIPLIES_PAIRS)                                                                                  \
            read_tile_bf16(packed_a, (i64)a, 2 * a_row, 2 * a_column, rows, K);                                 \
        else if (a_column != 1 || a_row % 2)                                                                    \
            read_tile_i16((i16 *)packed_a, (i64)a, 2 * a_row, 2 * a_column, rows, K);                           \
        else                                                                                                    \
            matrix = a, step = 2 * a_row;                                                                       \
        Left left = left_factor(matrix, step, size, rows, M, (u8 *)packed_a);                                   \
        u32 *pairs = (u32 *)panel + (MULTIPLIES_PAIRS ? 0 : K / 2 * NAME##_width);                              \
        for (i64 j = 0; j < N; j += NAME##_width) {                                                             \
            pack_pairs(pairs, (const u16 *)b + j * b_column, b_row, b_column, K, NAME##_width);                 \
            for (i64 k = 0; k < (MULTIPLIES_PAIRS ? 0 : K / 2); k++) /* widens them over their own place */     \
                SIMD for (int v = 0; v < NAME##_width; v++) {                                                   \
                    u32 pair = pairs[k * NAME##_width + v];                                                     \
                    panel[2 * k * NAME##_width + v] = f32_of_bits(pair << 16);                                  \
                    panel[(2 * k + 1) * NAME##_width + v] = f32_of_bits(pair & 0xffff0000);                     \
                }                                                                                               \
            Ahead next = next_panel(b, 2 * b_row, 2 * b_column, 2, j + NAME##_width, NAME##_width, N, K);       \
            NAME##_panel(c + j, left, panel, next, j == 0);                                                     \
        }                                                                                                       \
    }
