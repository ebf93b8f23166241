// What the heavy kernels share: unrolled loops, and vectors of neighbouring elements that one instruction moves.

#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

// A number that a generic lambda can use at compile time.
template <int N> struct Count { static constexpr int value = N; };
#define COUNT(count) decltype(count)::value

template <class E, int N> struct alignas(N * sizeof(E)) Vector { E at[N]; };

template <int N, class E> INLINE void read(float (&to)[N], const E* from) {
    const Vector<E, N> vec = *(const Vector<E, N>*)from;
    UNROLLED(i, N) to[i] = widen(vec.at[i]);
}

template <int N, class E> INLINE void write(E* to, const float (&from)[N]) {
    Vector<E, N> vec;
    UNROLLED(i, N) vec.at[i] = narrow<E>(from[i]);
    *(Vector<E, N>*)to = vec;
}

// Calls `f` with the `Count` of elements in a vector, for aligned tensors with lines of `width`.
template <class F> INLINE void with_vector_width(i64 width, F f) {
    if (width % 4 == 0) f(Count<4>{});
    else f(Count<1>{});
}
