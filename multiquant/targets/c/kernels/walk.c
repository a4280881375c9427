/* Nested loops over up to three tensors at once. `axes` has, from the innermost, each axis's size and three strides. */
typedef struct {
    const int32_t *axes;
    int32_t rank;
} walk;

typedef struct {
    int32_t at[3], counters[MOST_AXES];
} cursor;

/* Returns 0 after the last position, when the cursor is at the first again. */
HELPER int advance(const walk *w, cursor *c) {
    for (int32_t axis = 0; axis < w->rank; axis++) {
        const int32_t *const sizes = w->axes + 4 * axis;
        const int goes_on = ++c->counters[axis] < sizes[0];
        const int32_t steps = goes_on ? 1 : 1 - sizes[0];
        c->at[0] += steps * sizes[1], c->at[1] += steps * sizes[2], c->at[2] += steps * sizes[3];
        if (goes_on) return 1;
        c->counters[axis] = 0;
    }
    return 0;
}
