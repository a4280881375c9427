/* needs: tensor constants shifted */
/* Along the middle axis of (outer, length, inner). `powers` has exp by the distance from the largest code, up to the first 0. */
typedef struct {
    tensor x, y;
    int32_t outer, length, inner, from_distance, from_log, shift, farthest;
    constants powers;
} log_softmax_step;

/* log2(x / 2^24) with 20 fractional bits. Each squaring of the leading bits gives one more. */
HELPER int64_t log_of_sum(uint64_t x) {
    int32_t highest = 24;
    while (x >> highest > 1) highest++;
    int64_t result = highest - 24;
    x = highest > 30 ? x >> (highest - 30) : x << (30 - highest);
    for (int32_t bit = 0; bit < 20; bit++) {
        x = x * x >> 30;
        result = 2 * result + (int64_t)(x >> 31);
        x >>= x >> 31;
    }
    return result;
}

KERNEL void log_softmax(int8_t *arena, const log_softmax_step *s) {
    for (int32_t row = 0; row < s->outer * s->inner; row++) {
        const int32_t first = row / s->inner * s->length * s->inner + row % s->inner, end = first + s->length * s->inner;
        int32_t best = load(arena, &s->x, first), index;
        uint64_t total = 0;
        for (index = first; index < end; index += s->inner) best = clamped(load(arena, &s->x, index), best, INT32_MAX);
        for (index = first; index < end; index += s->inner)
            total += (uint64_t)item(&s->powers, clamped(best - load(arena, &s->x, index), 0, s->farthest));
        const int64_t offset = log_of_sum(total) * s->from_log;
        for (index = first; index < end; index += s->inner)
            store(arena, &s->y, index, shifted((int64_t)(best - load(arena, &s->x, index)) * s->from_distance + offset, s->shift, s->y.is_binary));
    }
}
