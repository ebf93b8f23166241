// A stable merge sort of the rows of a matrix of T. Each element finds its own place by counting those that come
// before it: first within a run that a block holds, and then, by binary search, among the runs that are merged.

// Unsigned keys in the order of the values. Zeros are equal, and NaN is the largest.
INLINE u32 key_of(f32 x) {
    const u32 bits = __float_as_uint(x == 0 ? 0 : x);
    return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
INLINE u64 key_of(f64 x) {
    const u64 bits = __double_as_longlong(x == 0 ? 0 : x);
    return x != x ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
}
INLINE u64 key_of(i64 x) { return x ^ 1ull << 63; }
INLINE u32 key_of(bool x) { return x; }
typedef decltype(key_of(Wide<T>())) Key;

// Sorted runs. Only the first `keep` of a run are stored, and the last pass stores no keys.
struct Runs {
    Key* keys;
    i64* ids;
    i64 pitch, keep;

    INLINE void put(i64 row, i64 start, i64 place, Key key, i64 id) const {
        if (place >= keep) return;
        if (keys) keys[row * pitch + start + place] = key;
        ids[row * pitch + start + place] = id;
    }
};

KERNEL(256) sort_runs(const T* x, Runs to, i64 rows, i64 len, i32 run, i32 descending) {
    __shared__ Key keys[256];
    const i64 per_row = (len + run - 1) / run, number = (i64)blockIdx.x * (blockDim.x / run) + threadIdx.x / run;
    const i64 row = number / per_row, start = number % per_row * run;
    const int own = threadIdx.x % run, count = min((i64)run, len - start);
    const bool live = threadIdx.x < blockDim.x / run * run && row < rows && own < count;
    Key key = 0;
    if (live) {
        key = key_of(widen(x[row * len + start + own]));
        keys[threadIdx.x] = key = descending ? ~key : key;
    }
    __syncthreads();
    if (!live) return;
    int place = 0;
    for (int other = 0; other < count; other++) {
        const Key other_key = keys[threadIdx.x - own + other];
        place += other_key < key || (other_key == key && other < own);
    }
    to.put(row, start, place, key, start + own);
}

KERNEL(256) merge_runs(Runs from, Runs to, i64 rows, i64 len, i64 run) {
    FOR_EACH(point, rows * len) {
        const i64 row = point / len, at = point - row * len, own = at / run * run, start = own - own % (run * WAYS);
        i64 place = at - own;
        if (place >= from.keep) continue;
        const Key key = from.keys[point];
        for (i64 other = start; other < min(len, start + run * WAYS); other += run) {
            if (other == own) continue;
            i64 low = 0, high = min(min(run, from.keep), len - other);
            while (low < high) {
                const i64 middle = (low + high) / 2;
                const Key other_key = from.keys[row * len + other + middle];
                if (other_key < key || (other_key == key && other < own)) low = middle + 1; else high = middle;
            }
            place += low;
        }
        to.put(row, start, place, key, from.ids[point]);
    }
}
