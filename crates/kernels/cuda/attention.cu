// Attention over pages, on tensor cores, with a running softmax. The cache's layout is in rope.cu.
//
// A warp takes a tile of 16 pairs of a token and a query head, all of one KV head, so a page is read once for the whole
// group. The order of the terms in a dot product is free, which lets each lane read its part of an operand as whole
// vectors, straight from the cache: nothing passes through shared memory.

#include "common.cuh"

constexpr u32 TILE = 16;
// A shorter split would cost more to combine than it saves.
constexpr u32 LEAST_SPLIT_PAGES = 2;
constexpr float LOG2_E = 1.44269504f;

// Pair `p` of a sequence is row `row + p / group`, and that KV head's query head `p % group`.
struct Tile {
    u32 row, first_pair, pairs;
};

struct Attention {
    Half* output;
    const Half* queries;
    const Half* cache;
    const u32* plan;
    // For each tile, KV head, pair and split: the sums, and then the largest score and the total weight.
    float* partials;
    // Where the tiles are in the plan, and how many.
    u32 tiles, tile_count;
    u32 heads, kv_heads, dim;
    // The positions that a query sees, ending with its own. 0 for its whole sequence.
    u32 reach;
    u32 splits;
    float scale;
};

struct Span {
    u32 from, to;
};

struct Pair {
    u32 row, head;
    Span visible;
};

DEVICE Tile tile_at(const Attention& a, u32 index) { return load<Tile>(a.plan + a.tiles + index * (sizeof(Tile) / sizeof(u32))); }
DEVICE Row row_at(const Attention& a, u32 index) { return load<Row>(a.plan + index * (sizeof(Row) / sizeof(u32))); }

// Past the tile's end it is the last one again.
DEVICE Pair pair_of(const Attention& a, Tile tile, u32 kv_head, u32 index) {
    const u32 group = a.heads / a.kv_heads, pair = min(tile.first_pair + index, tile.pairs - 1);
    const Row row = row_at(a, tile.row + pair / group);
    const u32 end = min(row.position + 1, row.length);
    const Span visible = a.reach == 0 ? Span{0, row.length} : Span{end - min(end, a.reach), end};
    return {tile.row + pair / group, kv_head * group + pair % group, visible};
}

DEVICE u32 pages_per_split(Span positions, u32 splits) {
    return max(LEAST_SPLIT_PAGES, divide_up(divide_up(positions.to, PAGE) - positions.from / PAGE, splits));
}

DEVICE float* partial_of(const Attention& a, u32 tile, u32 kv_head, u32 index, u32 split) {
    const size_t pair = ((size_t)tile * a.kv_heads + kv_head) * min(a.heads / a.kv_heads, TILE) + index;
    return a.partials + (pair * a.splits + split) * (a.dim + 2);
}

// Keeps the first `count` of the two numbers in a word. What lies past a sequence's end may not be a number.
DEVICE u32 keep(u32 word, int count) { return count >= 2 ? word : count == 1 ? word & 0xffffu : 0; }

// For heads of up to DIM, in multiples of 8. Arrays of two are for the lane's two pairs.
template <u32 DIM, bool IS_SPLIT>
DEVICE void attend(const Attention& a, u32 tile_index, u32 kv_head, u32 split) {
    const auto [g, t] = own_lane();
    const Tile tile = tile_at(a, tile_index);
    const Pair pairs[2] = {pair_of(a, tile, kv_head, g), pair_of(a, tile, kv_head, g + 8)};
    const Span all = {pair_of(a, tile, kv_head, 0).visible.from, pair_of(a, tile, kv_head, TILE - 1).visible.to};
    const u32 page_count = pages_per_split(all, IS_SPLIT ? a.splits : 1), first_page = all.from / PAGE + split * page_count;
    const u32 end_page = min(first_page + page_count, divide_up(all.to, PAGE));
    if (first_page >= end_page) return;

    uint4 queries[2][DIM / 32];
#pragma unroll
    for (u32 own = 0; own < 2; own++) {
        const Half* query = a.queries + ((size_t)pairs[own].row * a.heads + pairs[own].head) * a.dim;
#pragma unroll
        for (u32 part = 0; part < DIM / 32; part++) {
            queries[own][part] = 32 * part + 8 * t < a.dim ? load<uint4>(query + 32 * part + 8 * t) : uint4{};
        }
    }

    float sums[DIM / 8][4] = {}, largest[2] = {-1e30f, -1e30f}, totals[2] = {};
    const u32* pages = a.plan + row_at(a, tile.row).pages;
    for (u32 page = first_page; page < end_page; page++) {
        const Half* keys = a.cache + ((size_t)pages[page] * a.kv_heads + kv_head) * 2 * PAGE * a.dim;
        // The columns are dealt so that this lane gets the scores of four positions in a row, from here.
        const u32 position = page * PAGE + 4 * t;
        float scores[2][4] = {};
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const Half* key = keys + (g / 2 * 4 + half * 2 + g % 2) * a.dim;
#pragma unroll
            for (u32 part = 0; part < DIM / 32; part++) {
                const uint4 k = 32 * part + 8 * t < a.dim ? load<uint4>(key + 32 * part + 8 * t) : uint4{};
                const uint4 upper = queries[0][part], lower = queries[1][part];
                mma(scores[half], upper.x, lower.x, upper.y, lower.y, k.x, k.y);
                mma(scores[half], upper.z, lower.z, upper.w, lower.w, k.z, k.w);
            }
        }

        u32 weights[2][2];
        float decay[2];
#pragma unroll
        for (u32 own = 0; own < 2; own++) {
            float score[4], most = largest[own];
#pragma unroll
            for (u32 at = 0; at < 4; at++) {
                const bool is_seen = position + at >= pairs[own].visible.from && position + at < pairs[own].visible.to;
                score[at] = is_seen ? scores[at / 2][2 * own + at % 2] * (a.scale * LOG2_E) : -INFINITY;
                most = fmaxf(most, score[at]);
            }
            most = warp_reduce<Max, 4>(most);
            decay[own] = exp2f(largest[own] - most);
            largest[own] = most;
#pragma unroll
            for (u32 at = 0; at < 4; at++) score[at] = exp2f(score[at] - most);
            totals[own] = totals[own] * decay[own] + (score[0] + score[1]) + (score[2] + score[3]);
            weights[own][0] = pack(score[0], score[1]);
            weights[own][1] = pack(score[2], score[3]);
        }

        const int written = (int)all.to - (int)position;
#pragma unroll
        for (u32 part = 0; part < DIM / 8; part++) {
            const uint2 v = 8 * part < a.dim ? load<uint2>(keys + PAGE * (a.dim + 8 * part + g) + 4 * t) : uint2{};
#pragma unroll
            for (u32 at = 0; at < 4; at++) sums[part][at] *= decay[at / 2];
            mma(sums[part], weights[0][0], weights[1][0], weights[0][1], weights[1][1], keep(v.x, written), keep(v.y, written - 2));
        }
    }

#pragma unroll
    for (u32 own = 0; own < 2; own++) {
        const float total = warp_reduce<Sum, 4>(totals[own]);
        if (tile.first_pair + g + 8 * own >= tile.pairs) continue;
        float* partial = IS_SPLIT ? partial_of(a, tile_index, kv_head, g + 8 * own, split) : nullptr;
        Half* output = a.output + ((size_t)pairs[own].row * a.heads + pairs[own].head) * a.dim;
#pragma unroll
        for (u32 part = 0; part < DIM / 8; part++) {
            const float first = sums[part][2 * own], second = sums[part][2 * own + 1];
            if (8 * part >= a.dim) continue;
            if constexpr (IS_SPLIT) {
                *reinterpret_cast<float2*>(partial + 8 * part + 2 * t) = {first, second};
            } else {
                *reinterpret_cast<u32*>(output + 8 * part + 2 * t) = pack(first / total, second / total);
            }
        }
        if (IS_SPLIT && t == 0) *reinterpret_cast<float2*>(partial + a.dim) = {largest[own], total};
    }
}

// A prompt's block has four tiles in a row, which read the same pages. A lone token's has four splits of its context.
#define ATTENTION(DIM)                                                               \
    KERNEL(prefill_##DIM, 128, Attention) {                                          \
        const u32 tile = blockIdx.x * (blockDim.x / WARP) + own_warp();              \
        if (tile < a.tile_count) attend<DIM, false>(a, tile, blockIdx.y, 0);         \
    }                                                                                \
    KERNEL(decode_##DIM, 128, Attention) {                                           \
        attend<DIM, true>(a, blockIdx.x, blockIdx.y, blockIdx.z * (blockDim.x / WARP) + own_warp()); \
    }

ATTENTION(64)
ATTENTION(128)
ATTENTION(256)

// A block for each pair, and a thread for each dimension.
KERNEL(combine_splits, 256, Attention) {
    const Tile tile = tile_at(a, blockIdx.x);
    if (tile.first_pair + blockIdx.z >= tile.pairs || threadIdx.x >= a.dim) return;
    const Pair pair = pair_of(a, tile, blockIdx.y, blockIdx.z);
    const u32 pages = divide_up(pair.visible.to, PAGE) - pair.visible.from / PAGE;
    const u32 splits = divide_up(pages, pages_per_split(pair.visible, a.splits)), stride = a.dim + 2;
    const float* partials = partial_of(a, blockIdx.x, blockIdx.y, blockIdx.z, 0);

    float largest = -INFINITY, sum = 0.0f, total = 0.0f;
#pragma unroll 8
    for (u32 split = 0; split < splits; split++) largest = fmaxf(largest, partials[split * stride + a.dim]);
#pragma unroll 8
    for (u32 split = 0; split < splits; split++) {
        const float* partial = partials + split * stride;
        const float weight = exp2f(partial[a.dim] - largest);
        sum += weight * partial[threadIdx.x];
        total += weight * partial[a.dim + 1];
    }
    a.output[((size_t)pair.row * a.heads + pair.head) * a.dim + threadIdx.x] = narrow(splits > 0 ? sum / total : 0.0f);
}
