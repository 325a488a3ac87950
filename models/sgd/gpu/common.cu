// Every kernel is a function of its thread's index alone. None uses shared memory, a barrier or an atomic operation,
// so the order of the threads cannot change a result, and a loop on the host can run the same source.
// Every argument and every field is 8 bytes wide, which is how `pack_values` in runtime.py packs them.

typedef long long Index;
typedef unsigned long long Word;

#define KERNEL extern "C" __global__ void
#define FUNCTION __device__ __forceinline__

// The index of a thread, from which coordinates are taken one by one, starting with the fastest.
struct Thread {
    unsigned index;

    FUNCTION Thread() : index(blockIdx.x * blockDim.x + threadIdx.x) {}

    FUNCTION int take_coordinate(Index extent) {
        unsigned coordinate = index % (unsigned)extent;
        index /= (unsigned)extent;
        return coordinate;
    }
};

FUNCTION Index min_index(Index left, Index right) { return left < right ? left : right; }
