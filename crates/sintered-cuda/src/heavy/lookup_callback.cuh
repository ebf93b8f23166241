// Gives a map the result of a sparse product as it is computed. The map's arrays are visited in vectors along its rows.
struct Callback {
    Lookup<f32> lookup;

    INLINE Quad<f32> load(u64 at) const {
        const u64 row = at / (u64)lookup.strips.width;
        Quad<f32> quad;
        lookup.sum(row, at - row * lookup.strips.width, quad.v);
        return quad;
    }
};
