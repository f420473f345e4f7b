/* Elementary functions. The common ones are written out in f32, branch-free, to within a few units in the last place.
   The rest come from libm. */

#define PI 3.14159265358979323846
#define SQRT2 1.41421356237309504880
#define LIBM(name) __builtin_##name

#if defined(__GLIBC__) && defined(__x86_64__) && !defined(__clang__)
/* glibc has had vector versions of these since 2.22. */
#define HAS_VECTOR_VERSION __attribute__((simd("notinbranch"), const))
HAS_VECTOR_VERSION f32 sinf(f32);
HAS_VECTOR_VERSION f32 cosf(f32);
HAS_VECTOR_VERSION f32 powf(f32, f32);
HAS_VECTOR_VERSION f64 exp(f64);
HAS_VECTOR_VERSION f64 log(f64);
#endif

#define LN2 0.693147182f
#define LOG2_E 1.44269502f
/* Adding this rounds to an integer n, and leaves the exponent field of 2^(n-1) in the low bits. */
#define ROUNDER (0x1.8p23f + 126)

/* NaN passes through. */
INLINE f32 clamp_f32(f32 x, f32 low, f32 high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

/* e^r - 1 for |r| <= ln(2) / 2, by a least-squares fit. */
INLINE f32 small_expm1(f32 r) {
    f32 tail = 0.5f + r * (0.166665407f + r * (0.0416663519f + r * (0.00836681032f + r * 0.00139411868f)));
    return r + r * r * tail;
}

/* e^x is 2 * half_scale * (1 + excess). The scale is halved so that 2^128 fits. It is zero for results below
   2e-38, which spares masked-off lanes the slow subnormal numbers. */
typedef struct {
    f32 half_scale, excess;
} Exponential;

INLINE Exponential exponential(f32 x) {
    x = clamp_f32(x, -87.5f, 89.f);
    f32 rounded = x * LOG2_E + ROUNDER, n = rounded - ROUNDER;
    f32 r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2) in two parts, the first with an exact product */
    return (Exponential){f32_of_bits(bits_of_f32(rounded) << 23), small_expm1(r)};
}

INLINE f32 exp_f32(f32 x) {
    Exponential e = exponential(x);
    return (2 + 2 * e.excess) * e.half_scale;
}

INLINE f32 expm1_f32(f32 x) {
    Exponential e = exponential(x);
    return 2 * (e.half_scale * e.excess + (e.half_scale - 0.5f));
}

INLINE f32 exp2_f32(f32 x) {
    x = clamp_f32(x, -126.f, 128.f);
    f32 rounded = x + ROUNDER, n = rounded - ROUNDER;
    return (2 + 2 * small_expm1((x - n) * LN2)) * f32_of_bits(bits_of_f32(rounded) << 23);
}

INLINE f32 tanh_f32(f32 x) {
    f32 size = __builtin_fabsf(x), t = expm1_f32(2 * (size > 10 ? 10 : size));
    return __builtin_copysignf(t / (t + 2), x);
}

/* 1 - erf(a) is e^(-a * rate), with the rate fitted on [0, 4]. */
INLINE f32 erf_f32(f32 x) {
    f32 a = __builtin_fabsf(x);
    a = a > 4 ? 4 : a;
    f32 high = 2.06013066e-4f + a * (1.25154073e-3f + a * (-3.80930595e-4f + a * 4.06987184e-5f));
    f32 rate = 1.12837921f + a * (0.636616484f + a * (0.102814491f + a * (-0.0193219365f + a * high)));
    return __builtin_copysignf(expm1_f32(-a * rate), x);
}

/* With x = 2^n * m and m near 1, gives n * per_doubling + ln(m) * per_e. */
INLINE f32 logarithm(f32 x, f32 per_doubling, f32 per_e) {
    i32 subnormal = x < 0x1p-126f;
    i32 bits = bits_of_f32(x * (subnormal ? 0x1p24f : 1));
    i32 n = (bits - 0x3f3504f3) >> 23; /* the bits of sqrt(1/2) */
    f32 f = f32_of_bits(bits - ((u32)n << 23)) - 1;
    f32 s = f / (2 + f), z = s * s; /* ln(m) is 2 atanh(s), and 2s is f - sf */
    f32 log_m = f - s * (f - z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9)))));
    f32 result = (n - (subnormal ? 24 : 0)) * per_doubling + log_m * per_e;
    result = x < __builtin_inff() ? result : x;
    result = x == 0 ? -__builtin_inff() : result;
    return x < 0 ? __builtin_nanf("") : result;
}

INLINE f32 log_f32(f32 x) { return logarithm(x, LN2, 1); }
INLINE f32 log2_f32(f32 x) { return logarithm(x, 1, LOG2_E); }
INLINE f32 log10_f32(f32 x) { return logarithm(x, 0.301029996f, 0.434294482f); }

INLINE f32 log1p_f32(f32 x) {
    f32 sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return log_f32(sum) + (lost == lost ? lost : 0);
}

/* What libm lacks. These are rare, so they are plain and slow. */

static inline f64 scaled_erfc(f64 x) {
    if (x < 25) return __builtin_exp(x * x) * __builtin_erfc(x);
    f64 t = 0.5 / (x * x);
    return (1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t * (1 - 9 * t))))) / (x * __builtin_sqrt(PI));
}

/* Newton's method on ln(erfc), which is concave, so it converges from any start. */
static inline f64 inverse_erfc(f64 y) {
    if (y > 1) return -inverse_erfc(2 - y);
    if (y == 0) return __builtin_inf();
    f64 target = __builtin_log(y), x = __builtin_sqrt(-target);
    for (int step = 0; step < 7; step++) {
        f64 scaled = scaled_erfc(x);
        x += (__builtin_log(scaled) - x * x - target) * scaled * __builtin_sqrt(PI) / 2;
    }
    return x;
}

static inline f64 inverse_erf(f64 y) {
    if (!(__builtin_fabs(y) < 0.5)) return __builtin_copysign(inverse_erfc(1 - __builtin_fabs(y)), y);
    f64 x = 0;
    for (int step = 0; step < 6; step++) x -= (__builtin_erf(x) - y) * __builtin_exp(x * x) * __builtin_sqrt(PI) / 2;
    return x;
}

/* The modified Bessel function of order 0 or 1, by its power series. */
static inline f64 bessel_i(int order, f64 x) {
    f64 term = order ? x / 2 : 1, sum = term;
    for (int k = 1; __builtin_fabs(term) > 1e-17 * __builtin_fabs(sum); k++) {
        term *= x * x / (4.0 * k * (k + order));
        sum += term;
    }
    return sum;
}
