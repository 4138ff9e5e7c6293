// What cuda/device.cuh gives the kernels, on a CPU.
#pragma once

#include <math.h>
#include <string.h>

#define EMULATED
#define DEVICE inline

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};
struct dim3 {
    unsigned x, y, z;
};

// Those of the thread that is running.
inline dim3 threadIdx, blockIdx, blockDim;

struct Kernel {
    void (*run)(const void* arguments);
    size_t argument_bytes;
    unsigned most_threads;
};

bool add_kernel(const char* name, Kernel kernel);

#define KERNEL(name, threads, Arguments)                                                             \
    static void name(const Arguments a);                                                             \
    static void start_##name(const void* bytes) {                                                    \
        Arguments arguments;                                                                         \
        memcpy(&arguments, bytes, sizeof arguments);                                                 \
        name(arguments);                                                                             \
    }                                                                                                \
    static const bool has_##name = add_kernel(#name, {start_##name, sizeof(Arguments), threads});    \
    static void name(const Arguments a)

float* shared_floats();
void __syncthreads();
float shuffle_xor(float value, int lanes);
void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1);

float from_f16(unsigned bits);
float widen(unsigned short bits);
unsigned pack(float low, float high);

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }
