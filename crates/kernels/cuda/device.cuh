// All that the kernels take from CUDA beyond plain C++. The tests' emulator has its own of each.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define DEVICE __device__ __forceinline__
#define KERNEL(name, threads, Arguments) extern "C" __global__ __launch_bounds__(threads) void name(const Arguments a)

DEVICE float* shared_floats() {
    extern __shared__ float shared[];
    return shared;
}

DEVICE float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(0xffffffffu, value, lanes); }

DEVICE float from_f16(unsigned bits) { return __half2float(__ushort_as_half((unsigned short)bits)); }

// `pack` rounds two numbers into one word, the first in its low half. `mma` adds a 16 × 16 by 16 × 8 product to `c`,
// with the operands spread over the warp as PTX's m16n8k16 has them.
#if ALOFT_BF16

DEVICE float widen(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }

DEVICE unsigned pack(float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return __bfloat16_as_ushort(pair.x) | (unsigned)__bfloat16_as_ushort(pair.y) << 16;
}

DEVICE void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

#else

DEVICE float widen(unsigned short bits) { return from_f16(bits); }

DEVICE unsigned pack(float low, float high) {
    const __half2 pair = __floats2half2_rn(low, high);
    return __half_as_ushort(pair.x) | (unsigned)__half_as_ushort(pair.y) << 16;
}

// Turing's instruction is half as deep.
DEVICE void mma8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

DEVICE void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    mma8(c, a0, a1, b0);
    mma8(c, a2, a3, b1);
}

#endif
