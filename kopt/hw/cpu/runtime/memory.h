/* Moves elements between tensors and blocks. Addresses are integers, and steps are in bytes. */

/* The arithmetic behind lowering/slopes.py. A steeper line counts as irregular, which rules out overflow here. */
#define STEEPEST ((i64)1 << 40)

INLINE u64 reach(i64 slope, int count) { return slope <= 0 ? 0 : (u64)MIN(slope, STEEPEST) * (count - 1); }

INLINE int stays_within(i64 start, u64 down, u64 up, i64 low, i64 high) {
    return ((down | up) < STEEPEST) & (down <= (u64)(start - low)) & (up <= (u64)(high - start));
}

INLINE int run_within(int length, i64 start, i64 slope, i64 low, i64 high) {
    u64 room = slope > 0 ? high - start : start - low, step = slope > 0 ? slope : -slope;
    if (step >= STEEPEST) return 1;
    return step * (length - 1) <= room ? length : room / step + 1;
}

/* What lowering/prefetch.py knows of one access. It starts as garbage, which a prefetch can bear. */
typedef struct {
    i64 latest, cursor, end;
} Stream;

/* Expects the access to move by as much again. One that stands still has nothing to fetch. */
INLINE void observe(Stream *stream, i64 address, i64 block_bytes) {
    i64 step = address - stream->latest;
    *stream = (Stream){address, address + step, address + step + MIN(step, block_bytes)};
}

/* Two lines a strip spread a block of floats over two passes. */
INLINE void prefetch(Stream *stream) {
    if (stream->cursor >= stream->end) return;
    __builtin_prefetch((char *)stream->cursor);
    __builtin_prefetch((char *)stream->cursor + 64);
    stream->cursor += 128;
}

/* Into the second cache, one page ahead: the processor's own prefetcher stops at the end of each. */
INLINE void prefetch_ahead(const void *strip, const int size) {
    UNROLL for (int byte = 0; byte < size; byte += 64) __builtin_prefetch((const char *)strip + 4096 + byte, 0, 2);
}

#define DEFINE_FILL(T)                                                  \
    static NOINLINE void fill_##T(T *block, T value, int count) {       \
        SIMD for (int i = 0; i < count; i++) block[i] = value;          \
    }
DEFINE_FILL(i8)
DEFINE_FILL(i16)
DEFINE_FILL(i32)
DEFINE_FILL(i64)
DEFINE_FILL(f32)
DEFINE_FILL(f64)

#if LANES == 16
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif LANES == 8
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#endif
#ifdef __clang__
#define INTERLEAVE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define INTERLEAVE(a, b, lanes) __builtin_shuffle(a, b, (vector_i32){lanes})
#endif

/* Transposes a square of LANES 32-bit elements a side: interleaving its two halves log2(LANES) times does that. */
static NOINLINE void transpose_square(char *to, i64 to_step, const char *from, i64 from_step) {
    vector_f32 rows[LANES], mixed[LANES];
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = *(vector_f32 *)(from + i * from_step);
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = INTERLEAVE(rows[i], rows[i + LANES / 2], LOW_HALVES);
            mixed[2 * i + 1] = INTERLEAVE(rows[i], rows[i + LANES / 2], HIGH_HALVES);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
    UNROLL for (int i = 0; i < LANES; i++) *(vector_f32 *)(to + i * to_step) = rows[i];
}

/* Not memcpy, whose string instructions are several times slower at a few kilobytes on some processors. */
INLINE void move_bytes(char *to, const char *from, i64 size) {
    if (size < VECTOR_BYTES) {
        __builtin_memcpy(to, from, size);
        return;
    }
    i64 last = size - VECTOR_BYTES;
    for (i64 i = 0; i < last; i += VECTOR_BYTES) *(vector_f32 *)(to + i) = *(vector_f32 *)(from + i);
    *(vector_f32 *)(to + last) = *(vector_f32 *)(from + last);
}

/* Each returns how many leading elements it has moved. */
#define MOVE_BYTES(to, from, count) (move_bytes((char *)(to), (const char *)(from), (count) * sizeof *(to)), count)
#define MOVE_NONE(to, from, count) 0
#ifdef __F16C__
typedef struct {
    u16 lanes[LANES];
} Halves;

INLINE int widen_halves(f32 *to, const u16 *from, int count) {
    int i = 0;
    for (vector_f32 wide; i + LANES <= count; i += LANES) {
        __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*(const Halves *)(from + i)));
        *(vector_f32 *)(to + i) = wide;
    }
    return i;
}

INLINE int narrow_halves(u16 *to, const f32 *from, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        __asm__("vcvtps2ph $0, %1, %0" : "=m"(*(Halves *)(to + i)) : "v"(*(const vector_f32 *)(from + i)));
    return i;
}
#else
#define widen_halves MOVE_NONE
#define narrow_halves MOVE_NONE
#endif

#define MASKED_OFF -1 /* in place of an address */

/* E is the element's name, M its type in memory, and T the type that it is computed in. */
#define DEFINE_ACCESS(E, M, T, DECODE, ENCODE, READ_BULK, WRITE_BULK)                                           \
    typedef M memory_##E;                                                                                       \
    INLINE T read_##E(i64 address) { return DECODE(*(M *)address); }                                            \
    INLINE void write_##E(i64 address, T value) { *(M *)address = ENCODE(value); }                              \
                                                                                                                \
    static NOINLINE void read_run_##E(T *block, i64 address, i64 step, int count) {                             \
        if (step == sizeof(M)) {                                                                                \
            int done = READ_BULK(block, (M *)address, count);                                                   \
            SIMD for (i64 i = done; i < count; i++) block[i] = DECODE(((M *)address)[i]);                       \
        } else if (step == 0) {                                                                                 \
            fill_##T(block, read_##E(address), count);                                                          \
        } else {                                                                                                \
            for (i64 i = 0; i < count; i++) block[i] = read_##E(address + i * step);                            \
        }                                                                                                       \
    }                                                                                                           \
    static NOINLINE void write_run_##E(const T *block, i64 address, i64 step, int count) {                      \
        if (step == sizeof(M)) {                                                                                \
            int done = WRITE_BULK((M *)address, block, count);                                                  \
            SIMD for (i64 i = done; i < count; i++) ((M *)address)[i] = ENCODE(block[i]);                       \
        } else {                                                                                                \
            for (i64 i = 0; i < count; i++) write_##E(address + i * step, block[i]);                            \
        }                                                                                                       \
    }                                                                                                           \
                                                                                                                \
    static NOINLINE void read_each_##E(T *block, const i64 *addresses, int count) {                             \
        for (i64 i = 0; i < count; i++)                                                                         \
            if (addresses[i] != MASKED_OFF) block[i] = read_##E(addresses[i]);                                  \
    }                                                                                                           \
    static NOINLINE void write_each_##E(const T *block, const i64 *addresses, int count) {                      \
        for (i64 i = 0; i < count; i++)                                                                         \
            if (addresses[i] != MASKED_OFF) write_##E(addresses[i], block[i]);                                  \
    }                                                                                                           \
                                                                                                                \
    INLINE int is_transposed_##E(i64 row_step, i64 step, int rows, int columns) {                               \
        return sizeof(M) == 4 && row_step == 4 && step != 4 && rows % LANES == 0 && columns % LANES == 0;       \
    }                                                                                                           \
    INLINE void read_tile_##E(T *block, i64 address, i64 row_step, i64 step, int rows, int columns) {           \
        if (is_transposed_##E(row_step, step, rows, columns)) {                                                 \
            for (i64 j = 0; j < columns; j += LANES)                                                            \
                for (i64 i = 0; i < rows; i += LANES)                                                           \
                    transpose_square((char *)(block + i * columns + j), 4 * columns,                            \
                                     (char *)(address + 4 * i + j * step), step);                               \
        } else {                                                                                                \
            for (i64 i = 0; i < rows; i++) read_run_##E(block + i * columns, address + i * row_step, step, columns); \
        }                                                                                                       \
    }                                                                                                           \
    INLINE void write_tile_##E(const T *block, i64 address, i64 row_step, i64 step, int rows, int columns) {    \
        if (is_transposed_##E(row_step, step, rows, columns)) {                                                 \
            for (i64 j = 0; j < columns; j += LANES)                                                            \
                for (i64 i = 0; i < rows; i += LANES)                                                           \
                    transpose_square((char *)(address + 4 * i + j * step), step,                                \
                                     (char *)(block + i * columns + j), 4 * columns);                           \
        } else {                                                                                                \
            for (i64 i = 0; i < rows; i++) write_run_##E(block + i * columns, address + i * row_step, step, columns); \
        }                                                                                                       \
    }                                                                                                           \
                                                                                                                \
    INLINE T acquire_##E(i64 address) {                                                                         \
        M seen;                                                                                                 \
        __atomic_load((M *)address, &seen, __ATOMIC_SEQ_CST);                                                   \
        return DECODE(seen);                                                                                    \
    }                                                                                                           \
    INLINE void release_##E(i64 address, T value) {                                                             \
        M wanted = ENCODE(value);                                                                               \
        __atomic_store((M *)address, &wanted, __ATOMIC_SEQ_CST);                                                \
    }                                                                                                           \
    /* Stores `next` if the element has the bits of `expected`. Returns what it held. */                        \
    INLINE T swap_##E(i64 address, T expected, T next) {                                                        \
        M seen = ENCODE(expected), wanted = ENCODE(next);                                                       \
        __atomic_compare_exchange((M *)address, &seen, &wanted, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);         \
        return DECODE(seen);                                                                                    \
    }

#define DEFINE_PLAIN_ACCESS(T) DEFINE_ACCESS(T, T, T, (T), (T), MOVE_BYTES, MOVE_BYTES)
DEFINE_PLAIN_ACCESS(i8)
DEFINE_PLAIN_ACCESS(i16)
DEFINE_PLAIN_ACCESS(i32)
DEFINE_PLAIN_ACCESS(i64)
DEFINE_PLAIN_ACCESS(f32)
DEFINE_PLAIN_ACCESS(f64)
DEFINE_ACCESS(i1, u8, i32, !!, (u8), MOVE_NONE, MOVE_NONE)
DEFINE_ACCESS(f16, u16, f32, decode_f16, encode_f16, widen_halves, narrow_halves)
DEFINE_ACCESS(bf16, u16, f32, decode_bf16, encode_bf16, MOVE_NONE, MOVE_NONE)
DEFINE_ACCESS(f8E5M2, u8, f32, decode_f8E5M2, encode_f8E5M2, MOVE_NONE, MOVE_NONE)
DEFINE_ACCESS(f8E4M3FN, u8, f32, decode_f8E4M3FN, encode_f8E4M3FN, MOVE_NONE, MOVE_NONE)

/* Sets `old` to an element, and the element to `updated`, an expression of `old`. A thread that is `alone` in its
   launch needs no locked instruction. */
#define UPDATE(E, address, old, updated, alone)                                                                 \
    if (alone) {                                                                                                \
        old = read_##E(address);                                                                                \
        write_##E(address, updated);                                                                            \
    } else {                                                                                                    \
        memory_##E *element = (memory_##E *)(address), seen, wanted;                                            \
        __atomic_load(element, &seen, __ATOMIC_RELAXED);                                                        \
        do {                                                                                                    \
            old = read_##E((i64)&seen);                                                                         \
            write_##E((i64)&wanted, updated);                                                                   \
        } while (!__atomic_compare_exchange(element, &seen, &wanted, 1, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));   \
    }
