// Gathering and scattering elements of type T. A kernel's arrays have the shape of the index, and one that is
// indexed has stride 0 along the indexed axis.
struct Params {
    Strided arrays[ARRAYS];
    Quads quads;
    Nest kept;
    ErrorFlag errors;
    // The size of the indexed axis, and its true stride.
    i64 limit, stride;
};

// Declares `at` and `n` for the quad `point`.
#define LOCATE \
    Index at[ARRAYS] = {}; \
    const int n = params.quads.lanes(params.kept.locate(point, at));
// The offset of lane `j` in array `i`.
#define LANE(i) (at[i] + j * params.arrays[i].gap)

#ifdef GATHER
// The arrays are the index, the source and the contiguous result.
KERNEL(256) gather(const __grid_constant__ Params params) {
    FOR_EACH(point, params.kept.count) {
        LOCATE
        const Quad<i64> index = params.arrays[0].load<i64>(at[0], n);
        const T* x = (const T*)params.arrays[1].start;
        Quad<T> y = {};
        // As in an embedding, the four lanes may share their index, and then one vector load reads them all.
        const bool shares_index = params.arrays[0].gap == 0;
        const bool is_one_vector = params.arrays[1].packed && params.stride % 4 == 0 && n == 4;
        if (shares_index && is_one_vector) {
            if (params.errors.check_index(at[2], index.v[0], params.limit)) {
                y = *(const Quad<T>*)(x + at[1] + index.v[0] * params.stride);
            }
        } else {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                if (j < n && params.errors.check_index(LANE(2), index.v[j], params.limit)) {
                    y.v[j] = x[LANE(1) + index.v[j] * params.stride];
                }
            }
        }
        params.arrays[2].store(at[2], n, y);
    }
}
#endif

#ifdef CHECK_INDICES
// The arrays are the index, and offsets that count it in logical order.
KERNEL(256) check_indices(const __grid_constant__ Params params) {
    FOR_EACH(point, params.kept.count) {
        LOCATE
        const T* index = (const T*)params.arrays[0].start;
        for (int j = 0; j < n; j++) params.errors.check_index(LANE(1), index[LANE(0)], params.limit);
    }
}
#endif

#ifdef SCATTER_ADD
// The arrays are the index, the values and the result.
KERNEL(256) scatter_add(const __grid_constant__ Params params) {
    if (params.errors.is_set()) return;
    FOR_EACH(point, params.kept.count) {
        LOCATE
        const Quad<i64> index = params.arrays[0].load<i64>(at[0], n);
        const Quad<T> values = params.arrays[1].load<T>(at[1], n);
#pragma unroll
        for (int j = 0; j < 4; j++) {
            if (j < n && (u64)index.v[j] < params.limit) {
                atomicAdd((T*)params.arrays[2].start + LANE(2) + index.v[j] * params.stride, values.v[j]);
            }
        }
    }
}
#endif

#ifdef SCATTER_SORTED
// `order` sorts each row of the index, or is null if a row is one element. One thread does all that falls on an
// element, in order. The arrays are the row of the index, the place in its order, the values and the result.
KERNEL(256) scatter_sorted(const __grid_constant__ Params params, const i64* order, i64 len, i64 value_stride,
                           i32 adds) {
    if (params.errors.is_set()) return;
    FOR_EACH(point, params.kept.count) {
        LOCATE
        for (int j = 0; j < n; j++) {
            const i64* row = (const i64*)params.arrays[0].start + LANE(0);
            const auto source = [&](i64 place) { return order ? order[LANE(0) + place] : 0; };
            const T* values = (const T*)params.arrays[2].start + LANE(2);
            i64 place = LANE(1);
            const i64 index = row[source(place)], neighbour = adds ? place - 1 : place + 1;
            // Among equal indices, the first thread adds them all, or the last one writes.
            if ((u64)index >= params.limit) continue;
            if ((u64)neighbour < len && row[source(neighbour)] == index) continue;
            T* target = (T*)params.arrays[3].start + LANE(3) + index * params.stride;
            if (adds) {
                Wide<T> total = widen(*target);
                for (; place < len && row[source(place)] == index; place++) {
                    total = total + widen(values[source(place) * value_stride]);
                }
                *target = narrow<T>(total);
            } else {
                *target = values[source(place) * value_stride];
            }
        }
    }
}
#endif
