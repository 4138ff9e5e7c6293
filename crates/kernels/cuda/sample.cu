// Picks a token from each row of logits, by the rules of the worker's own sampler. A block has one row.
//
// Nothing is sorted: `top_k` and `top_p` each come down to a least weight, which is found a bit at a time. Tokens that
// tie at that weight are all kept. Every sum has a fixed order, so the same logits give the same token.

#include "common.cuh"

constexpr u32 NONE = 0xffffffffu;

// The orders start with one of these for each row. Offsets are into the orders too.
struct Order {
    float temperature, top_p, min_p, uniform, repetition_penalty;
    u32 top_k;
    // A token that is only to be scored.
    u32 given;
    // NONE for no logprobs at all.
    u32 alternatives;
    u32 adjustments, adjustment_count;
    // A bit for each token that a grammar allows.
    u32 allowed, end_token;
};

struct Adjustment {
    u32 token, is_repeated;
    float bias, penalty;
};

// A result is the token, or NONE if the logits are not numbers; its logprob; and then each alternative with its own.
struct Sample {
    u32* results;
    const float* logits;
    // As large as the logits.
    float* scratch;
    const u32* orders;
    u32 first_row, vocabulary, result_words;
};

struct Candidate {
    float value;
    u32 token;
};

#define EACH_TOKEN _Pragma("unroll 4") for (u32 token = threadIdx.x; token < vocabulary; token += blockDim.x)

// The best of those that rank below `bound`. Ties go to the lower token.
DEVICE Candidate best_below(const float* values, u32 vocabulary, Candidate bound = {INFINITY, 0}) {
    Candidate own = {-INFINITY, 0};
    EACH_TOKEN {
        const float value = values[token];
        if (value > own.value && (value < bound.value || (value == bound.value && token > bound.token))) own = {value, token};
    }
    const float best = block_reduce<Max>(own.value);
    return {best, (u32)-block_reduce<Max>(own.value == best ? -(float)own.token : -INFINITY)};
}

// The count, or else the sum, of the weights that reach `least`.
template <bool IS_COUNT>
DEVICE float own_measure(const float* weights, u32 vocabulary, float least) {
    float measure = 0.0f;
    EACH_TOKEN measure += weights[token] >= least ? (IS_COUNT ? 1.0f : weights[token]) : 0.0f;
    return measure;
}

// The highest least weight that leaves `wanted`, and at least one token. Floats from 0 to 1 order as their bits do.
template <bool IS_COUNT>
DEVICE float threshold(const float* weights, u32 vocabulary, float wanted) {
    u32 bits = 0;
    for (u32 bit = 1u << 29; bit > 0; bit /= 2) {
        const float measure = block_reduce<Sum>(own_measure<IS_COUNT>(weights, vocabulary, __uint_as_float(bits | bit)));
        if (measure >= wanted && measure > 0.0f) bits |= bit;
    }
    return __uint_as_float(bits);
}

// The grammar, and then the bias and the penalties.
DEVICE void adjust(const Sample& a, const Order& order, const float* logits, float* adjusted) {
    const u32 vocabulary = a.vocabulary;
    float forbidden = -INFINITY;
    EACH_TOKEN {
        const bool is_allowed = order.allowed == NONE || (a.orders[order.allowed + token / 32] >> token % 32 & 1);
        adjusted[token] = is_allowed ? logits[token] : -INFINITY;
        forbidden = is_allowed ? forbidden : fmaxf(forbidden, logits[token]);
    }
    // Where the answer may end, a model that would rather say something forbidden is taken to have finished.
    forbidden = block_reduce<Max>(forbidden);
    if (threadIdx.x == 0 && order.end_token < vocabulary && adjusted[order.end_token] > -INFINITY) {
        adjusted[order.end_token] = fmaxf(adjusted[order.end_token], forbidden);
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < order.adjustment_count; at += blockDim.x) {
        const auto change = load<Adjustment>(a.orders + order.adjustments + at * (sizeof(Adjustment) / sizeof(u32)));
        float logit = adjusted[change.token] + change.bias;
        if (change.is_repeated) logit = logit > 0.0f ? logit / order.repetition_penalty : logit * order.repetition_penalty;
        adjusted[change.token] = logit - change.penalty;
    }
    __syncthreads();
}

// The weights are laid end to end by thread, and then by token. `values` may be `weights` itself.
DEVICE u32 draw(const Order& order, const float* values, float* weights, u32 vocabulary, Candidate best) {
    EACH_TOKEN {
        const float weight = expf((values[token] - best.value) / order.temperature);
        weights[token] = weight < order.min_p ? 0.0f : weight;
    }
    float least = order.top_k < vocabulary ? threshold<true>(weights, vocabulary, order.top_k) : 0.0f;
    if (order.top_p < 1.0f) {
        const float kept = block_reduce<Sum>(own_measure<false>(weights, vocabulary, least));
        least = fmaxf(least, threshold<false>(weights, vocabulary, kept * order.top_p));
    }

    float* masses = shared_floats() + WARP;
    masses[threadIdx.x] = own_measure<false>(weights, vocabulary, least);
    const float target = order.uniform * block_reduce<Sum>(masses[threadIdx.x]);
    // Rounding can leave the target past every sum, so each search settles for the last that has any weight.
    float before = 0.0f;
#pragma unroll 8
    for (u32 thread = 0; thread < threadIdx.x; thread++) before += masses[thread];
    const float owner = block_reduce<Max>(masses[threadIdx.x] > 0.0f && before <= target ? threadIdx.x : -1.0f);
    float drawn = -1.0f;
    if (threadIdx.x == owner) {
        EACH_TOKEN {
            if (weights[token] >= least && weights[token] > 0.0f && before <= target) {
                drawn = token;
                before += weights[token];
            }
        }
    }
    drawn = block_reduce<Max>(drawn);
    return drawn < 0.0f ? best.token : (u32)drawn;
}

KERNEL(sample, 1024, Sample) {
    const u32 vocabulary = a.vocabulary, row = a.first_row + blockIdx.x;
    const auto order = load<Order>(a.orders + row * (sizeof(Order) / sizeof(u32)));
    const float* logits = a.logits + (size_t)blockIdx.x * vocabulary;
    float* scratch = a.scratch + (size_t)blockIdx.x * vocabulary;
    u32* result = a.results + (size_t)row * a.result_words;

    float flaws = 0.0f;
    EACH_TOKEN flaws += isfinite(logits[token]) ? 0.0f : 1.0f;
    if (block_reduce<Sum>(flaws) > 0.0f) {
        if (threadIdx.x == 0) result[0] = NONE;
        return;
    }

    const Candidate likeliest = best_below(logits, vocabulary);
    u32 chosen = order.given;
    if (chosen == NONE) {
        const bool is_adjusted = order.allowed != NONE || order.adjustment_count > 0;
        if (is_adjusted) adjust(a, order, logits, scratch);
        const Candidate best = is_adjusted ? best_below(scratch, vocabulary) : likeliest;
        chosen = order.temperature == 0.0f ? best.token : draw(order, is_adjusted ? scratch : logits, scratch, vocabulary, best);
    }
    if (threadIdx.x == 0) result[0] = chosen;
    if (order.alternatives == NONE) return;

    float total = 0.0f;
    EACH_TOKEN total += expf(logits[token] - likeliest.value);
    const float log_total = logf(block_reduce<Sum>(total));
    const auto logprob = [&](float logit) { return __float_as_uint(logit - likeliest.value - log_total); };
    if (threadIdx.x == 0) result[1] = logprob(chosen < vocabulary ? logits[chosen] : -INFINITY);
    Candidate next = likeliest;
    for (u32 rank = 0; rank < order.alternatives; rank++) {
        if (rank > 0) next = best_below(logits, vocabulary, next);
        if (threadIdx.x == 0) {
            result[2 + 2 * rank] = next.token;
            result[3 + 2 * rank] = logprob(next.value);
        }
    }
}
