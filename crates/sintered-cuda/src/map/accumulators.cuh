// The running forms of the reductions. None is larger than 32 bytes.

template <class T> struct Sum {
    T total;
    INLINE void clear() { total = 0; }
    INLINE void add(T x, i64) { total += x; }
    INLINE void merge(const Sum& other) { total += other.total; }
    INLINE Wide<T> result(i64) const { return total; }
};

// Integers wrap.
template <> struct Sum<i64> {
    u64 total;
    INLINE void clear() { total = 0; }
    INLINE void add(i64 x, i64) { total += x; }
    INLINE void merge(const Sum& other) { total += other.total; }
    INLINE i64 result(i64) const { return total; }
};

template <class T> struct Mean : Sum<T> {
    INLINE T result(i64 terms) const { return this->total / (T)terms; }
};

// `A` is `f64` for floats, so that no partial product overflows early, and `u64` for integers.
template <class T, class A> struct Prod {
    A total;
    INLINE void clear() { total = 1; }
    INLINE void add(T x, i64) { total *= x; }
    INLINE void merge(const Prod& other) { total *= other.total; }
    INLINE T result(i64) const { return (T)total; }
};

// The shifted-data algorithm: it sums the distances from the first value seen, which is near the mean however large
// that is (Chan, Golub and LeVeque, 1983, "Algorithms for Computing the Sample Variance").
template <class T> struct Variance {
    f64 centre, sum, squares, count;
    INLINE void clear() { centre = sum = squares = count = 0; }
    INLINE void add(T x, i64) {
        if (count == 0) centre = x;
        const f64 distance = x - centre;
        sum += distance, squares += distance * distance, count += 1;
    }
    INLINE void merge(const Variance& other) {
        if (other.count == 0) return;
        if (count == 0) centre = other.centre;
        const f64 shift = other.centre - centre;
        squares += other.squares + shift * (2 * other.sum + other.count * shift);
        sum += other.sum + other.count * shift, count += other.count;
    }
    INLINE T result(i64) const { return (T)larger((squares - sum * (sum / count)) / count, 0.0); }
};

template <class T> INLINE T lowest() { return -INF; }
template <class T> INLINE T highest() { return INF; }
template <> INLINE i64 lowest<i64>() { return (i64)(1ull << 63); }
template <> INLINE i64 highest<i64>() { return (i64)(~0ull >> 1); }

template <class T, bool LARGEST> struct Extreme {
    T best;
    INLINE void clear() { best = LARGEST ? lowest<T>() : highest<T>(); }
    INLINE void add(T x, i64) { best = LARGEST ? larger(best, x) : smaller(best, x); }
    INLINE void merge(const Extreme& other) { add(other.best, 0); }
    INLINE T result(i64) const { return best; }
};

// The position of the first extreme. NaN wins.
template <class T, bool LARGEST> struct Search {
    T best;
    i64 place;
    INLINE void clear() { best = LARGEST ? lowest<T>() : highest<T>(), place = highest<i64>(); }
    INLINE void add(T x, i64 at) {
        const bool ties = x == best || (x != x && best != best);
        const bool wins = x != x || (LARGEST ? x > best : x < best);
        if (ties ? at < place : wins) best = x, place = at;
    }
    INLINE void merge(const Search& other) { add(other.best, other.place); }
    INLINE i64 result(i64) const { return place; }
};
