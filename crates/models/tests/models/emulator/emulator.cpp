// Runs a launch one block at a time, with a fiber for each thread. Only the kernels are built with the sanitizers.
//
// A warp runs as far as it can before the next one starts, and they take their turns backwards in every other block.
// So a kernel that lacks a barrier gets a wrong answer, and one whose threads part ways at a barrier is stopped.

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <map>
#include <string>

#include "device.hpp"

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, MOST_SHARED_BYTES = 48 << 10, STACK_BYTES = 128 << 10;

enum class State { AtShuffle, AtMma, AtBarrier, Done };

struct Fiber {
    void* place[5];
    State state;
    float values[4];
    unsigned words[6];
};

Fiber fibers[MOST_THREADS];
void* scheduler[5];
unsigned started, blocks_run;
const char* name;
const void* arguments;
Kernel kernel;
float* shared;
bool is_bf16;

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> all;
    return all;
}

void require(bool holds, const char* otherwise) {
    if (holds) return;
    fprintf(stderr, "kernel %s: %s\n", name, otherwise);
    abort();
}

// swapcontext would make a system call each time. `noipa` keeps callers from guessing which registers survive.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_to(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

Fiber& wait(State state) {
    Fiber& own = fibers[threadIdx.x];
    own.state = state;
    switch_to(own.place, scheduler);
    return own;
}

void live() {
    for (;;) {
        wait(State::Done);
        kernel.run(arguments);
    }
}

[[gnu::noipa]] void start_fiber(unsigned index) {
    static ucontext_t context;
    getcontext(&context);
    // Stacks that all started on a page boundary would compete for the same few lines of the CPU's cache.
    context.uc_stack = {mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0, STACK_BYTES - index % 64 * 64};
    makecontext(&context, live, 0);
    threadIdx.x = index;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void shuffle(Fiber* lanes) {
    for (unsigned lane = 0; lane < WARP; lane++) lanes[lane].values[1] = lanes[(lane ^ lanes[lane].words[0]) % WARP].values[0];
}

// With the operands where PTX's manual puts them for m16n8k16.
void multiply(Fiber* lanes) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (unsigned lane = 0; lane < WARP; lane++) {
        const unsigned g = lane / 4, t = lane % 4;
        const auto number = [&](unsigned at) { return widen(lanes[lane].words[at / 2] >> at % 2 * 16); };
        for (unsigned at = 0; at < 8; at++) a[g + at / 2 % 2 * 8][2 * t + at % 2 + at / 4 * 8] = number(at);
        for (unsigned at = 0; at < 4; at++) b[2 * t + at % 2 + at / 2 * 8][g] = number(8 + at);
    }
    for (unsigned row = 0; row < 16; row++) {
        for (unsigned depth = 0; depth < 16; depth++) {
            for (unsigned column = 0; column < 8; column++) product[row][column] += a[row][depth] * b[depth][column];
        }
    }
    for (unsigned lane = 0; lane < WARP; lane++) {
        for (unsigned at = 0; at < 4; at++) lanes[lane].values[at] = product[lane / 4 + at / 2 * 8][lane % 4 * 2 + at % 2];
    }
}

// Until it is done, or at a barrier.
State run_warp(unsigned first) {
    Fiber* lanes = fibers + first;
    for (;;) {
        for (unsigned lane = 0; lane < WARP; lane++) {
            threadIdx.x = first + lane;
            switch_to(scheduler, lanes[lane].place);
            require(lanes[lane].state == lanes[0].state, "the lanes of a warp have parted ways");
        }
        switch (lanes[0].state) {
            case State::AtShuffle: shuffle(lanes); break;
            case State::AtMma: multiply(lanes); break;
            default: return lanes[0].state;
        }
    }
}

void run_block(unsigned shared_bytes) {
    memset(shared, 0xff, shared_bytes);
    const unsigned warps = blockDim.x / WARP, is_backwards = blocks_run++ % 2;
    for (unsigned waiting = warps; waiting > 0;) {
        waiting = 0;
        for (unsigned warp = 0; warp < warps; warp++) {
            waiting += run_warp((is_backwards ? warps - 1 - warp : warp) * WARP) == State::AtBarrier;
        }
        require(waiting % warps == 0, "some warps ended while others wait at a barrier");
    }
}

unsigned short narrow(float value) {
    if (!is_bf16) return __builtin_bit_cast(unsigned short, (_Float16)value);
    const unsigned bits = __float_as_uint(value);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

bool add_kernel(const char* name, Kernel kernel) { return kernels().emplace(name, kernel).second; }

float* shared_floats() { return shared; }

void __syncthreads() { wait(State::AtBarrier); }

float shuffle_xor(float value, int lanes) {
    fibers[threadIdx.x].values[0] = value;
    fibers[threadIdx.x].words[0] = lanes;
    return wait(State::AtShuffle).values[1];
}

void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    const unsigned words[] = {a0, a1, a2, a3, b0, b1};
    memcpy(fibers[threadIdx.x].words, words, sizeof words);
    const Fiber& own = wait(State::AtMma);
    for (unsigned at = 0; at < 4; at++) c[at] += own.values[at];
}

float from_f16(unsigned bits) { return __builtin_bit_cast(_Float16, (unsigned short)bits); }

float widen(unsigned short bits) { return is_bf16 ? __uint_as_float((unsigned)bits << 16) : from_f16(bits); }

unsigned pack(float low, float high) { return narrow(low) | (unsigned)narrow(high) << 16; }

// It refuses what CUDA would. Only one thread may call it at a time.
extern "C" void launch(const char* wanted, const dim3* grid, unsigned threads, unsigned shared_bytes, const void* bytes, size_t size, bool bf16) {
    name = wanted;
    require(kernels().count(name), "there is no such kernel");
    kernel = kernels()[name], arguments = bytes, is_bf16 = bf16, blockDim = {threads, 1, 1};
    require(size == kernel.argument_bytes, "its arguments are not the size of its struct");
    require(threads > 0 && threads % WARP == 0 && threads <= kernel.most_threads, "it cannot have that many threads");
    require(grid->x && grid->y && grid->z && max(grid->y, grid->z) < 65536, "it cannot have that grid");
    require(shared_bytes <= MOST_SHARED_BYTES, "it cannot have that much shared memory");
    while (started < threads) start_fiber(started++);
    shared = static_cast<float*>(malloc(shared_bytes));
    for (blockIdx.z = 0; blockIdx.z < grid->z; blockIdx.z++) {
        for (blockIdx.y = 0; blockIdx.y < grid->y; blockIdx.y++) {
            for (blockIdx.x = 0; blockIdx.x < grid->x; blockIdx.x++) run_block(shared_bytes);
        }
    }
    free(shared);
}
