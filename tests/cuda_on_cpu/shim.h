// What a rendered CUDA kernel needs in order to compile for the CPU. Each definition follows the
// CUDA C++ Programming Guide or the CUDA Math API. driver.cpp runs the threads.

#pragma once

#define __global__
#define __device__
#define __forceinline__ static inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static  // one block runs at a time
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() shim_barrier(__LINE__)

struct Index { unsigned x; };

// A kernel as the driver sees it.
struct Kernel {
    void (*run)(void **parameters);
    int count;
    int sizes[256];
};

extern "C" {
extern Index threadIdx, blockIdx;
void shim_barrier(int line);
unsigned shim_exchange(unsigned value, int lane_mask);
void shim_misaligned();
}

#ifndef SHIM_DRIVER
extern "C" float exp2f(float), logf(float), sqrtf(float), rintf(float), fmaf(float, float, float);

// A GPU faults on a vector load that is not aligned to its size.
struct uint4 {
    unsigned x, y, z, w;
    uint4(const uint4 &from) : x(from.x), y(from.y), z(from.z), w(from.w) {
        if ((unsigned long)&from % 16) shim_misaligned();
    }
};

static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }

// The kernels always name all 32 lanes in the mask, and the driver checks that they all take part.
template <class T> static T __shfl_xor_sync(unsigned, T value, int lane_mask) {
    return __builtin_bit_cast(T, shim_exchange(__builtin_bit_cast(unsigned, value), lane_mask));
}

static inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

static inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selectors) {
    unsigned long bytes = (unsigned long)y << 32 | x;
    unsigned result = 0;
    for (int n = 0; n < 4; n++) result |= (bytes >> (selectors >> 4 * n & 7) * 8 & 0xff) << 8 * n;
    return result;
}

// The kernels define this with PTX's cvt.f32.f16, on a GPU only.
static inline float half_to_float(unsigned bits) {
    return __builtin_bit_cast(_Float16, (unsigned short)bits);
}

template <int...> struct Indices {};

template <class... Types, int... indices>
static void apply(void (*kernel)(Types...), void **parameters, Indices<indices...>) {
    kernel(*(Types *)parameters[indices]...);
}

template <int count, int... indices> struct Count : Count<count - 1, count - 1, indices...> {};
template <int... indices> struct Count<0, indices...> : Indices<indices...> {};

template <auto kernel, class... Types> constexpr Kernel describe(void (*)(Types...)) {
    auto run = [](void **parameters) { apply(kernel, parameters, Count<sizeof...(Types)>()); };
    return {run, sizeof...(Types), {sizeof(Types)...}};
}
#endif
