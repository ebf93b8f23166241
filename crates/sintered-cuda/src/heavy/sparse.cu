// The products with a sparse matrix.

KERNEL(256) sparse_matmul(const __grid_constant__ Lookup<T> lookup, T* result) {
    lookup.strips.visit(lookup.sparse.rows, [&](auto vec, i64 row, i64 column) {
        float sums[COUNT(vec)];
        lookup.sum(row, column, sums);
        write(result + row * lookup.strips.width + column, sums);
    });
}

// Adds to `sums` with atomics, so the order of the terms varies.
KERNEL(256) sparse_matmul_grad(Sparse<T> sparse, Dense<const T> gradient, Dense<float> sums, Strips strips,
                               ErrorFlag errors) {
    if (errors.is_set()) return;
    strips.visit(sparse.rows, [&](auto vec, i64 row, i64 column) {
        float g[COUNT(vec)];
        read(g, gradient.at(row, column));
        add_to_selected_rows(sparse, sums, row, column, g);
    });
}

// Adds the terms in the order of the entries. A warp owns 32 vectors of every `owners`th feature, a power of two, and
// reads all the ids to find its own.
KERNEL(256) ordered_sparse_matmul_grad(Sparse<T> sparse, Dense<const T> gradient, Dense<float> sums, Strips strips,
                                       u32 owners, ErrorFlag errors) {
    const i64 warp = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    const i64 first_column = warp / owners * 32 * strips.vector_width;
    if (errors.is_set() || first_column >= strips.width) return;
    const int lane = threadIdx.x % 32;
    const i64 column = first_column + lane * strips.vector_width;
    for (i64 first = 0; first < sparse.entries; first += 4 * 32) {
        u32 ids[4];
        UNROLLED(i, 4) ids[i] = first + 32 * i + lane < sparse.entries ? sparse.ids[first + 32 * i + lane] : ~0u;
        UNROLLED(i, 4) {
            const bool own = ids[i] < sparse.features && (ids[i] & (owners - 1)) == (warp & (owners - 1));
            const int own_row = own ? sparse.row_of(first + 32 * i + lane) : -1;
            for (u32 found = __ballot_sync(ALL_LANES, own_row >= 0); found; found &= found - 1) {
                const int finder = __ffs(found) - 1, row = __shfl_sync(ALL_LANES, own_row, finder);
                const u32 id = __shfl_sync(ALL_LANES, ids[i], finder);
                if (column < strips.width) with_vector_width(strips.vector_width, [&](auto vec) {
                    float g[COUNT(vec)], sum[COUNT(vec)];
                    read(g, gradient.at(row, column));
                    read(sum, sums.at(id, column));
                    UNROLLED(v, COUNT(vec)) sum[v] = fmaf(sparse.value(first + 32 * i + finder), g[v], sum[v]);
                    write(sums.at(id, column), sum);
                });
            }
        }
    }
}

// `strips.lanes` threads share each entry.
KERNEL(256) sparse_dots(Sparse<T> sparse, Dense<const T> gradient, Dense<const T> table, T* dots, Strips strips) {
    const i64 entry = (i64)blockIdx.x * (blockDim.x / strips.lanes) + threadIdx.x / strips.lanes;
    const u32 id = entry < sparse.entries ? sparse.ids[entry] : ~0u;
    const i64 row = id < sparse.features ? sparse.row_of(entry) : -1;
    float sum = 0;
    if (row >= 0) with_vector_width(strips.vector_width, [&](auto vec) {
        constexpr int V = COUNT(vec);
#pragma unroll 2
        for (i64 column = threadIdx.x % strips.lanes * V; column < strips.width; column += strips.lanes * V) {
            float g[V], weights[V];
            read(g, gradient.at(row, column));
            read(weights, table.at(id, column));
            UNROLLED(v, V) sum = fmaf(g[v], weights[v], sum);
        }
    });
    for (int distance = strips.lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (entry < sparse.entries && threadIdx.x % strips.lanes == 0) dots[entry] = narrow<T>(sum);
}
