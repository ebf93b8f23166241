// Adds what a map would store to the gradient of a sparse layer's table.
struct Callback {
    Sparse<f32> sparse;
    // Its stride is its width.
    Dense<f32> sums;

    // The first `n` lanes of `quad` are `gap` elements apart.
    INLINE void store(u64 at, u64 gap, int n, Quad<f32> quad) const {
        const u64 width = sums.stride;
        const bool is_one_vector = n == 4 && gap == 1 && (at | width) % 4 == 0;
        if (is_one_vector) return add_to_selected_rows(sparse, sums, at / width, at % width, quad.v);
#pragma unroll 1
        for (int j = 0; j < n; ++j, at += gap) {
            add_to_selected_rows(sparse, sums, at / width, at % width, {quad.v[0]});
            UNROLLED(i, 3) quad.v[i] = quad.v[i + 1];
        }
    }
};
