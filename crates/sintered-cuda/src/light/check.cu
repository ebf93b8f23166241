// The size and stride of each axis, the last first.
struct Axes { i64 rank, axes[32][2]; };

// Raises the first element of `x` at which `holds` is false.
KERNEL(256) check(const bool* holds, const T* x, bool* result, i64 len, const __grid_constant__ Axes shape,
                  ErrorFlag errors) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *result = true;
    FOR_EACH(i, len) {
        if (holds[i]) continue;
        i64 at = 0, rest = i;
        for (int axis = 0; axis < shape.rank; axis++) {
            const i64 size = shape.axes[axis][0], stride = shape.axes[axis][1];
            at += rest % size * stride;
            rest /= size;
        }
        errors.raise_value(i, widen(x[at]));
    }
}
