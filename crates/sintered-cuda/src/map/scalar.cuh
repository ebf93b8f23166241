// The scalar functions that are more than one operator. Their reference forms are in `sintered-ir`.

// One element: in device memory or, if `at` is null, here.
struct Scalar { const void* at; u64 bits; };
template <class T> INLINE T from_bits(u64 bits) {
    union { u64 bits; T value; } both = {bits};
    return both.value;
}
template <class T> INLINE T read(const Scalar& x) { return x.at ? *(const T*)x.at : from_bits<T>(x.bits); }

template <class T> INLINE T larger(T a, T b) { return a >= b || a != a ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return a <= b || a != a ? a : b; }
template <class T> INLINE T power(T a, T b) { return b == 2 ? a * a : b == 3 ? a * a * a : pow(a, b); }

template <class T> INLINE T floor_remainder(T a, T b) {
    const T rest = fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE f64 floor_quotient(f64 a, f64 b) {
    const f64 rest = fmod(a, b);
    return b == 0 ? a / b : copysign(round((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0)), a / b);
}

INLINE i64 quotient(const ErrorFlag& errors, i64 a, i64 b) {
    if (b == 0) errors.raise(0, ErrorFlag::DIVISION, 0, 0);
    return b == 0 ? 0 : b == -1 ? (i64)(0 - (u64)a) : a / b;
}

INLINE i64 floor_quotient(const ErrorFlag& errors, i64 a, i64 b) {
    const i64 q = quotient(errors, a, b);
    return q - ((u64)q * b != (u64)a && (a < 0) != (b < 0));
}

INLINE i64 floor_remainder(const ErrorFlag& errors, i64 a, i64 b) { return a - (u64)floor_quotient(errors, a, b) * b; }

INLINE i64 integer_power(i64 base, i64 exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    u64 result = 1, square = base;
    for (u64 bits = exponent < 0 ? 0 - (u64)exponent : exponent; bits; bits >>= 1, square *= square) {
        if (bits & 1) result *= square;
    }
    return result;
}
