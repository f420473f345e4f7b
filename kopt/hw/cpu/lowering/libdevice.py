"""Mathematical functions, by their names in MLIR's math dialect and in CUDA's libdevice."""

from __future__ import annotations

import re

from kopt.hw.cpu.errors import UnsupportedOp

# In f32, runtime/functions.h has versions of these that vectorise.
_VECTORISED = frozenset({"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf"})
_LIBM = _VECTORISED | {
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("exp10", "pow", "sqrt", "cbrt", "hypot", "erfc", "lgamma", "tgamma", "j0", "j1", "jn", "y0", "y1", "yn"),
    *("floor", "ceil", "trunc", "round", "rint", "nearbyint", "llrint", "llround", "fmod", "remainder"),
    *("fabs", "fma", "fdim", "fmax", "fmin", "copysign", "nextafter", "ldexp", "scalbn", "logb", "ilogb"),
}
# {f} is libm's suffix for the operand's type.
_FLOAT_FORMULAS = {
    "rsqrt": "1 / __builtin_sqrt{f}({0})",
    "rcbrt": "1 / __builtin_cbrt{f}({0})",
    "rhypot": "1 / __builtin_hypot{f}({0}, {1})",
    "powi": "__builtin_pow{f}({0}, {1})",
    "sinpi": "__builtin_sin(PI * __builtin_remainder({0}, 2))",
    "cospi": "__builtin_cos(PI * __builtin_remainder({0}, 2))",
    "normcdf": "0.5 * __builtin_erfc(-{0} / SQRT2)",
    "normcdfinv": "-SQRT2 * inverse_erfc(2.0 * {0})",
    "erfinv": "inverse_erf({0})",
    "erfcinv": "inverse_erfc({0})",
    "erfcx": "scaled_erfc({0})",
    "cyl_bessel_i0": "bessel_i(0, {0})",
    "cyl_bessel_i1": "bessel_i(1, {0})",
    "saturate": "min_number_f32(max_number_f32({0}, 0), 1)",
    "isnan": "{0} != {0}",
    "isinf": "__builtin_fabs{f}({0}) == __builtin_inf{f}()",
    "isfinite": "__builtin_fabs{f}({0}) < __builtin_inf{f}()",
    "finite": "__builtin_fabs{f}({0}) < __builtin_inf{f}()",
    "signbit": "__builtin_copysign{f}(1, {0}) < 0",
    "fdivide": "{0} / {1}",
}
# Whole names, which carry no suffix for a type.
_FORMULAS = {
    **dict.fromkeys(("abs", "llabs"), "{0} < 0 ? -{0} : {0}"),
    **dict.fromkeys(("fadd_rn", "dadd_rn"), "{0} + {1}"),
    **dict.fromkeys(("fsub_rn", "dsub_rn"), "{0} - {1}"),
    **dict.fromkeys(("fmul_rn", "dmul_rn"), "{0} * {1}"),
    **dict.fromkeys(("fdiv_rn", "ddiv_rn"), "{0} / {1}"),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), "1 / {0}"),
    **dict.fromkeys(("int2float_rn", "int2double_rn", "ll2float_rn", "ll2double_rn", "double2float_rn"), "{0}"),
    "fsqrt_rn": "__builtin_sqrtf({0})",
    "dsqrt_rn": "__builtin_sqrt({0})",
    "frsqrt_rn": "1 / __builtin_sqrt({0})",
    "fmaf_rn": "__builtin_fmaf({0}, {1}, {2})",
    "fma_rn": "__builtin_fma({0}, {1}, {2})",
    "popc": "__builtin_popcount({0})",
    "popcll": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clz({0}) : 32",
    "clzll": "{0} ? __builtin_clzll({0}) : 64",
    "ffs": "__builtin_ffs({0})",
    "ffsll": "__builtin_ffsll({0})",
    "mulhi": "(i64){0} * {1} >> 32",
    "umulhi": "multiply_high_u32({0}, {1})",
    "umul64hi": "multiply_high_u64({0}, {1})",
    "float_as_int": "bits_of_f32({0})",
    "float_as_uint": "bits_of_f32({0})",
    "int_as_float": "f32_of_bits({0})",
    "uint_as_float": "f32_of_bits({0})",
    "double_as_longlong": "bits_of_f64({0})",
    "longlong_as_double": "f64_of_bits({0})",
}
_ROUNDINGS = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}


def function(name: str, kind: str, arity: int) -> str | None:
    """A template that applies a function to operands of the C type `kind`, or None if it is unknown."""
    suffix = "f" if kind == "f32" else ""
    arguments = ", ".join(f"{{{number}}}" for number in range(arity))
    if name in _VECTORISED and kind == "f32":
        return f"{name}_f32({arguments})"
    if name in _LIBM:
        return f"LIBM({name}{suffix})({arguments})"
    return _FLOAT_FORMULAS[name].replace("{f}", suffix) if name in _FLOAT_FORMULAS else None


def external(symbol: str, kind: str, arity: int) -> str:
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if name in _FORMULAS:
        return _FORMULAS[name]
    if to_integer := re.fullmatch(r"(?:float|double)2(?:int|ll)_(r[nzdu])", name):
        name = _ROUNDINGS[to_integer[1]]
    # The last letter may name the type, as in `expf` and `isnand`, or belong to the function, as in `erf`.
    template = function(name, kind, arity) or (name[-1:] in ("f", "d") and function(name[:-1], kind, arity))
    if not template:
        raise UnsupportedOp(f"libdevice.{name}")
    return template
