// LoRA's two thin products, for many adapters at once that each have only a few rows.

#include "common.cuh"

// `up × down` is added to some outputs of some rows.
struct Update {
    const Half* down;
    const Half* up;
    u32 first_row, rows, first_output, outputs;
    // `narrow_start` is where its rows start among the results of `low_rank_down`.
    u32 rank, narrow_start;
};

// They travel with the launch, which saves a copy from the host for each matrix.
constexpr u32 MOST_UPDATES = 64;

struct LowRankDown {
    float* output;
    const Half* input;
    u32 inputs, padding;
    Update updates[MOST_UPDATES];
};

// A block has one update, one of its rows and one row of its `down`.
KERNEL(low_rank_down, 256, LowRankDown) {
    const Update update = a.updates[blockIdx.z];
    if (blockIdx.y >= update.rows || blockIdx.x >= update.rank) return;
    const Half* input = a.input + (size_t)(update.first_row + blockIdx.y) * a.inputs;
    const Half* down = update.down + (size_t)blockIdx.x * a.inputs;
    float sum = 0.0f;
#pragma unroll 8
    for (u32 at = threadIdx.x; at < a.inputs; at += blockDim.x) sum += widen(input[at]) * widen(down[at]);
    sum = block_reduce<Sum>(sum);
    if (threadIdx.x == 0) a.output[update.narrow_start + blockIdx.y * update.rank + blockIdx.x] = sum;
}

struct LowRankUp {
    float* output;
    const float* narrow;
    u32 width, padding;
    Update updates[MOST_UPDATES];
};

// A thread has one update, one of its rows and one output.
KERNEL(low_rank_up, 256, LowRankUp) {
    const Update update = a.updates[blockIdx.z];
    const u32 output = blockIdx.x * blockDim.x + threadIdx.x;
    if (blockIdx.y >= update.rows || output >= update.outputs) return;
    const float* narrow = a.narrow + update.narrow_start + blockIdx.y * update.rank;
    const Half* up = update.up + (size_t)output * update.rank;
    float sum = 0.0f;
#pragma unroll 8
    for (u32 at = 0; at < update.rank; at++) sum += narrow[at] * widen(up[at]);
    a.output[(size_t)(update.first_row + blockIdx.y) * a.width + update.first_output + output] = sum;
}
