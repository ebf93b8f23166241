// Counting, and random numbers.

KERNEL(256) iota(i64* y, i64 len) {
    FOR_EACH(i, len) y[i] = i;
}

// A thread for each block of Philox, which is sixteen bytes of the result in every distribution.
enum Distribution { UNIFORM, NORMAL, BITS };
KERNEL(256) draw(const u64* key, u32* y, i64 words, u64 skip, i32 distribution) {
    FOR_EACH(i, (words + 3) / 4) {
        Quad<u32> block = philox(key[0], key[1] + skip + i);
        if (distribution != BITS) {
#pragma unroll
            for (int j = 0; j < 4; j += 2) {
                f32 a = unit_interval(block.v[j]), b = unit_interval(block.v[j + 1]);
                if (distribution == NORMAL) {
                    // The Box-Muller transform makes two normal numbers of two uniform ones.
                    const f32 radius = sqrtf(-2 * logf(1 - a));
                    a = radius * cospif(2 * b), b = radius * sinpif(2 * b);
                }
                block.v[j] = __float_as_uint(a), block.v[j + 1] = __float_as_uint(b);
            }
        }
        if (4 * i + 4 <= words) {
            ((Quad<u32>*)y)[i] = block;
        } else {
#pragma unroll
            for (int j = 0; j < 3; j++) {
                if (4 * i + j < words) y[4 * i + j] = block.v[j];
            }
        }
    }
}
