// Kernels that go along a row. Each row has one block, or one line of blocks.

#include "common.cuh"

struct Gather {
    float* output;
    const Half* table;
    const u32* ids;
    u32 id_stride, width;
    float scale;
};

KERNEL(gather, 256, Gather) {
    const Half* source = a.table + (size_t)a.ids[blockIdx.x * a.id_stride] * a.width;
    for (u32 at = threadIdx.x; at < a.width; at += blockDim.x) {
        a.output[(size_t)blockIdx.x * a.width + at] = widen(source[at]) * a.scale;
    }
}

// sum += addend, after the addend's own norm if it has one; and the output is the norm of the new sum.
struct AddNorm {
    Half* output;
    float* sum;
    const float* weight;
    const float* addend;
    const float* addend_weight;
    u32 width;
    float epsilon, addend_epsilon;
};

DEVICE float inverse_rms(float own_squares, u32 width, float epsilon) {
    return rsqrtf(block_reduce<Sum>(own_squares) / width + epsilon);
}

KERNEL(add_norm, 1024, AddNorm) {
    const size_t row = (size_t)blockIdx.x * a.width;
    float addend_scale = 0.0f, squares = 0.0f;
    if (a.addend_weight) {
        for (u32 at = threadIdx.x; at < a.width; at += blockDim.x) addend_scale += a.addend[row + at] * a.addend[row + at];
        addend_scale = inverse_rms(addend_scale, a.width, a.addend_epsilon);
    }
    for (u32 at = threadIdx.x; at < a.width; at += blockDim.x) {
        float value = a.sum[row + at];
        if (a.addend) {
            value += a.addend[row + at] * (a.addend_weight ? addend_scale * a.addend_weight[at] : 1.0f);
            a.sum[row + at] = value;
        }
        squares += value * value;
    }
    const float scale = inverse_rms(squares, a.width, a.epsilon);
    for (u32 at = threadIdx.x; at < a.width; at += blockDim.x) a.output[row + at] = narrow(a.sum[row + at] * scale * a.weight[at]);
}

struct AddBias {
    float* output;
    const float* bias;
    u32 width;
};

KERNEL(add_bias, 256, AddBias) {
    const u32 at = blockIdx.y * blockDim.x + threadIdx.x;
    if (at < a.width) a.output[(size_t)blockIdx.x * a.width + at] += a.bias[at];
}

enum Activation : u32 { SILU, GELU, GELU_TANH };

// A gated input is twice as wide as the output: its first half is activated, and multiplies its second.
struct Activate {
    Half* output;
    const float* input;
    u32 width;
    Activation activation;
    u32 is_gated;
};

KERNEL(activate, 256, Activate) {
    const u32 at = blockIdx.y * blockDim.x + threadIdx.x;
    if (at >= a.width) return;
    const float* input = a.input + (size_t)blockIdx.x * a.width * (1 + a.is_gated);
    const float x = input[at];
    const float passed = a.activation == SILU   ? 1.0f / (1.0f + expf(-x))
                         : a.activation == GELU ? 0.5f * erfcf(-0.70710678f * x)
                                                : 0.5f + 0.5f * tanhf(0.79788456f * (x + 0.044715f * x * x * x));
    a.output[(size_t)blockIdx.x * a.width + at] = narrow(x * passed * (a.is_gated ? input[a.width + at] : 1.0f));
}

struct Copy {
    Half* output;
    const Half* input;
    u32 width;
};

KERNEL(copy_rows, 256, Copy) {
    const u32 at = blockIdx.y * blockDim.x + threadIdx.x;
    if (at < a.width) a.output[(size_t)blockIdx.x * a.width + at] = a.input[(size_t)blockIdx.x * a.width + at];
}
