/* Element types, conversions and arithmetic. All of it is branch-free, so that loops which use it vectorise.
   No system header but stdint.h is included: parsing immintrin.h alone takes longer than compiling most kernels. */
#include <stdint.h>

typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef float f32;
typedef double f64;

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#define LANES (VECTOR_BYTES / 4)

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define SIMD _Pragma("omp simd")
#ifdef __clang__
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("unroll")
#else
#define NOINLINE __attribute__((noinline, noclone))
#define UNROLL _Pragma("GCC unroll 16")
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef f32 vector_f32 __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef f64 vector_f64 __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef i32 vector_i32 __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

int printf(const char *, ...);
int fflush(void *);

#define DEFINE_FLOAT(T, BITS)                                                                   \
    INLINE BITS bits_of_##T(T x) { return (union { T real; BITS bits; }){.real = x}.bits; }     \
    INLINE T T##_of_bits(BITS x) { return (union { T real; BITS bits; }){.bits = x}.real; }     \
    INLINE T max_number_##T(T a, T b) { return (a > b) | (b != b) ? a : b; }                    \
    INLINE T min_number_##T(T a, T b) { return (a < b) | (b != b) ? a : b; }                    \
    INLINE T max_or_nan_##T(T a, T b) { return (a > b) | (a != a) ? a : b; }                    \
    INLINE T min_or_nan_##T(T a, T b) { return (a < b) | (a != a) ? a : b; }
DEFINE_FLOAT(f32, u32)
DEFINE_FLOAT(f64, u64)

/* Division that never traps. An f64 quotient of 32-bit integers truncates exactly, and it vectorises. */
INLINE i32 divide_i32(i32 a, i32 b) { return (i32)((f64)a / (f64)(b ? b : 1)); }
INLINE u32 divide_u32(u32 a, u32 b) { return a / (b ? b : 1); }
INLINE i64 divide_i64(i64 a, i64 b) { return b == -1 ? -a : a / (b ? b : 1); }
INLINE u64 divide_u64(u64 a, u64 b) { return a / (b ? b : 1); }
INLINE u32 multiply_high_u32(u32 a, u32 b) { return (u64)a * b >> 32; }
INLINE u64 multiply_high_u64(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }

/* Narrow floats are held as f32. round_T gives the nearest value of T, and truncate_T the next towards zero;
   encode_T rounds and gives T's bits, and decode_T reads them. */
INLINE f32 decode_bf16(u16 bits) { return f32_of_bits((u32)bits << 16); }
INLINE f32 truncate_bf16(f32 x) { return x != x ? x : f32_of_bits(bits_of_f32(x) & 0xffff0000); }
INLINE f32 round_bf16(f32 x) {
    u32 bits = bits_of_f32(x);
    u32 rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return f32_of_bits(x != x ? 0x7fc00000 : rounded);
}
INLINE u16 encode_bf16(f32 x) { return bits_of_f32(round_bf16(x)) >> 16; }

INLINE f32 truncate_f32(f64 x) {
    f32 nearest = x;
    return f32_of_bits(bits_of_f32(nearest) - (__builtin_fabs(nearest) > __builtin_fabs(x)));
}

/* BITS is the storage type, of which FRACTION bits follow the point. Values above LARGEST become OVERFLOW.
   Magnitudes from the code SPECIAL up are infinity, if the type has one, and NaN. */
#define DEFINE_NARROW_FLOAT(T, BITS, FRACTION, BIAS, LARGEST, OVERFLOW, SPECIAL, HAS_INFINITY)            \
    /* Adding this to x pushes out of an f32 exactly the bits that T lacks. */                            \
    INLINE f32 shifter_##T(f32 x) {                                                                       \
        i32 exponent = bits_of_f32(x) & 0x7f800000;                                                       \
        exponent = MIN(MAX(exponent, (128 - BIAS) << 23), (129 + BIAS) << 23);                            \
        return f32_of_bits(exponent + ((23 - FRACTION) << 23));                                           \
    }                                                                                                     \
    INLINE f32 round_##T(f32 x) {                                                                         \
        f32 rounded = (__builtin_fabsf(x) + shifter_##T(x)) - shifter_##T(x);                             \
        return __builtin_copysignf(rounded > LARGEST ? OVERFLOW : rounded, x);                            \
    }                                                                                                     \
    INLINE f32 truncate_##T(f32 x) {                                                                      \
        f32 spacing = shifter_##T(x) * 0x1p-23f, size = __builtin_fabsf(x);                               \
        f32 cut = size > LARGEST ? LARGEST : __builtin_truncf(size / spacing) * spacing;                  \
        return __builtin_copysignf(size == __builtin_inff() ? OVERFLOW : cut, x);                         \
    }                                                                                                     \
    INLINE BITS encode_##T(f32 x) {                                                                       \
        const u32 sign = 1u << (8 * sizeof(BITS) - 1);                                                    \
        f32 size = __builtin_fabsf(round_##T(x)), smallest_normal = f32_of_bits((128 - BIAS) << 23);      \
        u32 normal = (bits_of_f32(size) - ((127 - BIAS) << 23)) >> (23 - FRACTION);                       \
        u32 subnormal = bits_of_f32(size + shifter_##T(0)) & 0x7fffff;                                    \
        u32 code = size < smallest_normal ? subnormal : MIN(normal, SPECIAL);                             \
        return (x != x ? sign - 1 : code) | (bits_of_f32(x) >> 31 ? sign : 0);                            \
    }                                                                                                     \
    INLINE f32 decode_##T(BITS bits) {                                                                    \
        const u32 sign = 1u << (8 * sizeof(BITS) - 1), code = bits & (sign - 1);                          \
        f32 normal = f32_of_bits((code << (23 - FRACTION)) + ((127 - BIAS) << 23));                       \
        f32 size = code >> FRACTION ? normal : (i32)code * (shifter_##T(0) * 0x1p-23f);                   \
        f32 special = HAS_INFINITY && code == SPECIAL ? __builtin_inff() : __builtin_nanf("");            \
        return bits & sign ? -(code >= SPECIAL ? special : size) : code >= SPECIAL ? special : size;      \
    }
DEFINE_NARROW_FLOAT(f16, u16, 10, 15, 65504.f, __builtin_inff(), 0x7c00, 1)
/* As on GPUs, conversions to 8-bit floats saturate. */
DEFINE_NARROW_FLOAT(f8E5M2, u8, 2, 15, 57344.f, 57344.f, 0x7c, 1)
DEFINE_NARROW_FLOAT(f8E4M3FN, u8, 3, 7, 448.f, 448.f, 0x7f, 0)
