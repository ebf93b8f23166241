// One block of Philox 4x32-10, for a counter whose high half is zero (Salmon, Moraes, Dror and Shaw, 2011, "Parallel
// Random Numbers: As Easy as 1, 2, 3").
INLINE Quad<u32> philox(u64 key, u64 counter) {
    u32 k0 = (u32)key, k1 = key >> 32;
    Quad<u32> w = {{(u32)counter, (u32)(counter >> 32), 0, 0}};
#pragma unroll
    for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
        const u64 a = (u64)w.v[0] * 0xD2511F53, b = (u64)w.v[2] * 0xCD9E8D57;
        w = {{(u32)(b >> 32) ^ w.v[1] ^ k0, (u32)b, (u32)(a >> 32) ^ w.v[3] ^ k1, (u32)a}};
    }
    return w;
}

// The top 24 bits of a word, as a number in [0, 1).
INLINE f32 unit_interval(u32 word) { return (word >> 8) * (1.0f / (1 << 24)); }
