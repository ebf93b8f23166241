// Visits strided arrays a quad, or four elements, at a time. `nest.rs` is the host's side, and defines ARRAYS, RANK and
// HUGE.
#if HUGE
typedef u64 Index;
struct Extent {
    u64 size;
    INLINE u64 quotient(u64 x) const { return x / size; }
};
#else
typedef u32 Index;
typedef Divisor Extent;
#endif

// Nested loops, the innermost first.
struct Nest {
    Index count, rank;
    Extent extents[RANK];
    Index strides[RANK][ARRAYS];

    // Adds each array's offset of a point to `at`, and gives the point's place along the innermost loop.
    INLINE Index locate(Index point, Index* at) const {
        Index innermost = 0;
#pragma unroll
        for (int axis = 0; axis < RANK; axis++) {
            const bool last = axis + 1 >= rank;
            const Index rest = last ? 0 : extents[axis].quotient(point), place = point - rest * extents[axis].size;
#pragma unroll
            for (int i = 0; i < ARRAYS; i++) at[i] += place * strides[axis][i];
            if (axis == 0) innermost = place;
            if (last) break;
            point = rest;
        }
        return innermost;
    }
};

// How a line of `len` elements is cut into quads: lane `j` of quad `q` is element `q * pitch + j * gap`.
struct Quads {
    Index len, pitch, gap;

    INLINE int lanes(Index quad) const {
        const Index first = quad * pitch;
        return 1 + (first + gap < len) + (first + 2 * gap < len) + (first + 3 * gap < len);
    }
};

struct Strided {
    void* start;
    // Elements between the lanes of a quad, and whether a whole quad is one aligned vector.
    Index gap, packed;

    // Lanes from `n` on repeat the first, so computing with them is harmless.
    template <class T> INLINE Quad<T> load(Index at, int n) const {
        const T* first = (const T*)start + at;
        if (packed && n == 4) return *(const Quad<T>*)first;
        return {{first[0], first[n > 1 ? gap : 0], first[n > 2 ? 2 * gap : 0], first[n > 3 ? 3 * gap : 0]}};
    }

    template <class T> INLINE void store(Index at, int n, Quad<T> quad) const {
        T* first = (T*)start + at;
        if (packed && n == 4) {
            *(Quad<T>*)first = quad;
        } else {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                if (j < n) first[j * gap] = quad.v[j];
            }
        }
    }
};
