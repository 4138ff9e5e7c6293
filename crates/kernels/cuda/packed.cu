// Quantized matrices, in the very bytes that the CPU's kernels pack: see matmul/format.
//
// A strip is 32 rows, as a run of blocks of 32 inputs. A block lists each quad of inputs for all its rows, so one
// 16-byte read gives a lane quad `t` of rows 4g to 4g + 3, which is its part of two `mma` tiles.

#include "common.cuh"

constexpr u32 BLOCK = 32;
constexpr u32 QUAD_BYTES = 4 * BLOCK;
constexpr u32 PRODUCT_WARPS = 8;
// Blocks that a warp asks for before it uses the first.
constexpr u32 IN_FLIGHT = 4;

enum Encoding : u32 { Q4, Q5, Q4_HALVES, Q6_HALVES, Q8 };

DEVICE u32 word_of(uint4 words, u32 index) { return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w; }

// A lane's part of one block. With HALVES each half has a scale, and otherwise the block has a scale and an offset.
template <u32 BITS, bool HALVES>
struct Share {
    static constexpr u32 FACTORS = BITS == 8 ? 1 : 2;
    static constexpr u32 BYTES = BITS * QUAD_BYTES + FACTORS * BLOCK * sizeof(Half);

    // The quads of both halves at 8 bits. Otherwise the nibbles, and then a plane for each further bit.
    uint4 codes[BITS == 8 ? 2 : BITS - 3];
    uint2 factors[FACTORS];

    DEVICE static Share read(const u8* block, Lane lane) {
        Share share;
#pragma unroll
        for (u32 at = 0; at < sizeof(codes) / sizeof(uint4); at++) {
            const u32 quad = BITS == 8 ? 4 * at + lane.t : at == 0 ? lane.t : 3 + at;
            share.codes[at] = load<uint4>(block + quad * QUAD_BYTES + 16 * lane.g);
        }
#pragma unroll
        for (u32 at = 0; at < FACTORS; at++) share.factors[at] = load<uint2>(block + BITS * QUAD_BYTES + 64 * at + 8 * lane.g);
        return share;
    }

    DEVICE float factor(u32 which, u32 row) const {
        return from_f16((row < 2 ? factors[which].x : factors[which].y) >> 16 * (row % 2));
    }

    // Inputs 16 × half + 4t and the next three, of row 4g + row.
    DEVICE uint2 weights(u32 half, u32 row, u32 t) const {
        u32 quad = word_of(codes[BITS == 8 ? half : 0], row);
        if constexpr (BITS < 8) {
            quad = quad >> 4 * half & 0x0f0f0f0fu;
#pragma unroll
            for (u32 bit = 4; bit < BITS; bit++) quad |= (word_of(codes[bit - 3], row) >> (4 * half + t) & 0x01010101u) << bit;
        }
        const float scale = factor(HALVES ? half : 0, row);
        const float offset = HALVES || BITS == 8 ? -scale * (1 << (BITS - 1)) : factor(FACTORS - 1, row);
        // Put at the top of a mantissa, a code reads as 1 + code / 256. A conversion instruction is several times slower.
        const auto value = [&](u32 at) {
            return fmaf(__uint_as_float(0x3f800000u | (quad >> 8 * at & 0xffu) << 15), 256.0f * scale, offset - 256.0f * scale);
        };
        return {pack(value(0), value(1)), pack(value(2), value(3))};
    }
};

// Calls `run` with a Share of the encoding's type.
template <typename Run>
DEVICE void with_format(Encoding encoding, Run run) {
    switch (encoding) {
        case Q4: return run(Share<4, false>{});
        case Q5: return run(Share<5, false>{});
        case Q4_HALVES: return run(Share<4, true>{});
        case Q6_HALVES: return run(Share<6, true>{});
        case Q8: return run(Share<8, false>{});
    }
}

struct Product {
    float* output;
    const u8* weights;
    const Half* input;
    Encoding encoding;
    // `inputs` is a multiple of 4.
    u32 rows, inputs, tokens;
};

// A block for each strip. Its warps take the strip's blocks in turn, and then add up.
template <u32 TILES, typename Format>
DEVICE void multiply(const Product& a) {
    const Lane lane = own_lane();
    const u32 blocks = divide_up(a.inputs, BLOCK);
    const u8* strip = a.weights + (size_t)blockIdx.x * blocks * Format::BYTES;
    float sums[TILES][2][4] = {};
    for (u32 first = own_warp() * IN_FLIGHT; first < blocks; first += PRODUCT_WARPS * IN_FLIGHT) {
        Format shares[IN_FLIGHT];
#pragma unroll
        for (u32 at = 0; at < IN_FLIGHT; at++) shares[at] = Format::read(strip + min(first + at, blocks - 1) * Format::BYTES, lane);
#pragma unroll
        for (u32 step = 0; step < 2 * IN_FLIGHT; step++) {
            uint2 w[4];
#pragma unroll
            for (u32 row = 0; row < 4; row++) w[row] = shares[step / 2].weights(step % 2, row, lane.t);
            const u32 input = first * BLOCK + 16 * step + 4 * lane.t;
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
                const u32 token = 8 * tile + lane.g;
                const uint2 x = token < a.tokens && input < a.inputs ? load<uint2>(a.input + token * a.inputs + input) : uint2{};
                mma(sums[tile][0], w[0].x, w[1].x, w[0].y, w[1].y, x.x, x.y);
                mma(sums[tile][1], w[2].x, w[3].x, w[2].y, w[3].y, x.x, x.y);
            }
        }
    }

    // As [warp][token][row], one tile at a time.
    float* by_warp = shared_floats();
#pragma unroll
    for (u32 tile = 0; tile < TILES; tile++) {
#pragma unroll
        for (u32 at = 0; at < 8; at++) {
            by_warp[(own_warp() * 8 + 2 * lane.t + at % 2) * BLOCK + 4 * lane.g + at / 2] = sums[tile][at / 4][at % 4];
        }
        __syncthreads();
        const u32 token = 8 * tile + threadIdx.x / BLOCK, row = blockIdx.x * BLOCK + threadIdx.x % BLOCK;
        float sum = 0.0f;
#pragma unroll
        for (u32 warp = 0; warp < PRODUCT_WARPS; warp++) sum += by_warp[warp * 8 * BLOCK + threadIdx.x];
        if (token < a.tokens && row < a.rows) a.output[(size_t)token * a.rows + row] = sum;
        __syncthreads();
    }
}

#define PRODUCT(TOKENS)                                                                      \
    KERNEL(product_##TOKENS, PRODUCT_WARPS * WARP, Product) {                                \
        with_format(a.encoding, [&](auto format) { multiply<TOKENS / 8, decltype(format)>(a); }); \
    }

PRODUCT(8)
PRODUCT(16)
PRODUCT(32)
PRODUCT(64)

// Some rows as plain numbers, for cuBLAS to multiply by many tokens.
struct Unpack {
    Half* output;
    const u8* weights;
    Encoding encoding;
    u32 first_strip, rows, inputs;
};

// A warp for each block.
KERNEL(unpack, 256, Unpack) {
    const Lane lane = own_lane();
    const u32 blocks = divide_up(a.inputs, BLOCK), block = blockIdx.y * (blockDim.x / WARP) + own_warp();
    if (block >= blocks) return;
    with_format(a.encoding, [&](auto format) {
        const auto share = format.read(a.weights + ((size_t)(a.first_strip + blockIdx.x) * blocks + block) * format.BYTES, lane);
#pragma unroll
        for (u32 at = 0; at < 8; at++) {
            const u32 row = blockIdx.x * BLOCK + 4 * lane.g + at / 2, input = block * BLOCK + at % 2 * 16 + 4 * lane.t;
            if (row >= a.rows || input >= a.inputs) continue;
            const uint2 quad = share.weights(at % 2, at / 2, lane.t);
            Half* target = a.output + (size_t)row * a.inputs + input;
            if (a.inputs % 4 == 0) {
                *reinterpret_cast<uint2*>(target) = quad;
            } else {
                for (u32 one = 0; one < min(4u, a.inputs - input); one++) target[one] = (one < 2 ? quad.x : quad.y) >> 16 * (one % 2);
            }
        }
    });
}

struct GatherPacked {
    float* output;
    const u8* weights;
    const u32* ids;
    u32 id_stride, width;
    float scale;
    Encoding encoding;
};

// A block for each id, and a thread for each of its numbers.
KERNEL(gather_packed, 256, GatherPacked) {
    const u32 id = a.ids[blockIdx.x * a.id_stride], blocks = divide_up(a.width, BLOCK);
    with_format(a.encoding, [&](auto format) {
        for (u32 at = threadIdx.x; at < a.width; at += blockDim.x) {
            const Lane lane = {id % BLOCK / 4, at / 4 % 4};
            const auto share = format.read(a.weights + ((size_t)(id / BLOCK) * blocks + at / BLOCK) * format.BYTES, lane);
            const uint2 quad = share.weights(at % BLOCK / 16, id % 4, lane.t);
            a.output[(size_t)blockIdx.x * a.width + at] = widen((at % 4 < 2 ? quad.x : quad.y) >> 16 * (at % 2)) * a.scale;
        }
    });
}
