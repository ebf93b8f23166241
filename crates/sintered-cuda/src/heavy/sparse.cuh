// A sparse matrix, as `SparseMatrix` in `sintered-ir` describes it, and the sums of the table's rows that it selects.

template <class E> struct Sparse {
    const int* ids;
    // Null unless the rows are ragged, and unless the entries have values.
    const i64* offsets;
    const E* values;
    i64 rows, entries, per_row;
    u32 features;

    struct Span { i64 start, end; };

    // A row's entries. Offsets that are out of order or range give none.
    INLINE Span span(i64 row) const {
        if (!offsets) return {row * per_row, (row + 1) * per_row};
        const i64 start = offsets[row], end = offsets[row + 1];
        return 0 <= start && start <= end && end <= entries ? Span{start, end} : Span{0, 0};
    }

    // The row of an entry, or -1 for one before the first row or after the last.
    INLINE i64 row_of(i64 entry) const {
        if (!offsets) return (u64)entry / (u64)per_row;
        i64 low = -1, high = rows + 1;
        while (high - low > 1) {
            const i64 middle = (low + high) / 2;
            (offsets[middle] <= entry ? low : high) = middle;
        }
        return low < rows ? low : -1;
    }

    INLINE float value(i64 entry) const { return values ? widen(values[entry]) : 1.0f; }

    // Calls `f(ids, first)` for a row's entries, four at a time so that their loads overlap. Padding has ids beyond the
    // features.
    template <class F> INLINE void each_four(i64 row, F f) const {
        const Span own = span(row);
        for (i64 first = own.start; first < own.end; first += 4) {
            Vector<u32, 4> four;
            if (first + 4 <= own.end && (size_t)(ids + first) % 16 == 0) four = *(const Vector<u32, 4>*)(ids + first);
            else UNROLLED(i, 4) four.at[i] = first + i < own.end ? ids[first + i] : ~0u;
            UNROLLED(i, 3) if (four.at[i] >= features) four.at[i + 1] = ~0u;
            f(four.at, first);
            if (four.at[3] >= features) break;
        }
    }
};

// A dense matrix whose rows are contiguous.
template <class E> struct Dense {
    E* data;
    i64 stride;
    INLINE E* at(i64 row, i64 column) const { return data + row * stride + column; }
};

// How a grid covers `[rows, width]`: `lanes` neighbouring threads take a vector each of one row. All rows of one strip
// of columns come before the next strip, so that the table's strip stays in cache.
struct Strips {
    i64 width;
    // 4 if the width and every stride are multiples of it, and else 1.
    int vector_width;
    u32 lanes, blocks_down;

    // Calls `f(vec, row, column)`, if this thread has a place.
    template <class F> INLINE void visit(i64 rows, F f) const {
        const i64 row = (i64)(blockIdx.x % blocks_down) * (blockDim.x / lanes) + threadIdx.x / lanes;
        const i64 column = ((i64)(blockIdx.x / blocks_down) * lanes + threadIdx.x % lanes) * vector_width;
        if (row < rows && column < width) with_vector_width(vector_width, [&](auto vec) { f(vec, row, column); });
    }
};

template <class E> struct Lookup {
    Sparse<E> sparse;
    Dense<const E> table;
    const E* bias;
    Strips strips;

    template <int V> INLINE void sum(i64 row, i64 column, float (&sums)[V]) const {
        float vecs[4][V];
        UNROLLED(v, V) sums[v] = 0;
        if (bias) read(sums, bias + column);
        sparse.each_four(row, [&](const u32 (&ids)[4], i64 first) {
            UNROLLED(i, 4) if (ids[i] < sparse.features) read(vecs[i], table.at(ids[i], column));
            UNROLLED(i, 4) if (ids[i] < sparse.features) {
                const float value = sparse.value(first + i);
                UNROLLED(v, V) sums[v] = fmaf(value, vecs[i][v], sums[v]);
            }
        });
    }
};

template <int V> INLINE void add_atomically(float* to, const float (&vec)[V]) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201 && !defined(__CUDA_SIM__)
    if constexpr (V == 4) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(vec[0]), "f"(vec[1]), "f"(vec[2]),
            "f"(vec[3]));
    } else
#endif
    UNROLLED(v, V) atomicAdd(to + v, vec[v]);
}

// Adds a vector of a row's gradient to each row of `sums` that the row selects.
template <class E, int V>
INLINE void add_to_selected_rows(const Sparse<E>& sparse, Dense<float> sums, i64 row, i64 column, const float (&g)[V]) {
    // A gradient of zeros, as behind a ReLU, needs no atomics. With values it might still give NaN.
    bool adds_anything = sparse.values;
    UNROLLED(v, V) adds_anything |= g[v] != 0;
    if (adds_anything) sparse.each_four(row, [&](const u32 (&ids)[4], i64 first) {
        UNROLLED(i, 4) if (ids[i] < sparse.features) {
            float terms[V];
            UNROLLED(v, V) terms[v] = sparse.value(first + i) * g[v];
            add_atomically(sums.at(ids[i], column), terms);
        }
    });
}
