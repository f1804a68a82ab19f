"""The macros that generated OpenCL C may start with."""

PRELUDE = """\
#define LOAD(space, type, lanes, address) vload##lanes(0, address)
#define STORE(space, type, lanes, x, address) vstore##lanes(x, 0, address)
#define CONVERT(type, x) convert_##type(x)
"""
# PoCL leaves built-in functions as calls, and a call spills every vector register. So where
# clang compiles for a processor, the common ones are spelled as language constructs.
PROCESSOR_PRELUDE = """\
#define UNALIGNED(type) struct __attribute__((packed, may_alias)) { type value; }
#define LOAD(space, type, lanes, address) ((space const UNALIGNED(type##lanes)*)(address))->value
#define STORE(space, type, lanes, x, address) ((space UNALIGNED(type##lanes)*)(address))->value = x
#define CONVERT(type, x) __builtin_convertvector(x, type)
""" + "".join(
    f"typedef {element} {element}_pairs{lanes} __attribute__((ext_vector_type({2 * lanes})));\n"
    for element in ("short", "ushort")
    for lanes in (4, 8, 16)
)
HALVES = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"
# Build options choose, since clang defines the macros of extensions that the device lacks.
DOT_PRODUCTS = """\
#if defined(ARM_DOT)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define DOT4_S8(total, a, b) (total + arm_dot(as_char4(a), as_char4(b)))
#define DOT4_U8(total, a, b) (total + (int)arm_dot(as_uchar4(a), as_uchar4(b)))
#elif defined(KHRONOS_DOT)
#define DOT4_S8(total, a, b) (total + dot_4x8packed_ss_int(as_uint(a), as_uint(b)))
#define DOT4_U8(total, a, b) (total + (int)dot_4x8packed_uu_uint(as_uint(a), as_uint(b)))
#else
#define PRODUCTS(a, b) (a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w)
#define DOT4_S8(total, a, b) (total + PRODUCTS(as_char4(a), as_char4(b)))
#define DOT4_U8(total, a, b) (total + PRODUCTS(as_uchar4(a), as_uchar4(b)))
#endif
"""
