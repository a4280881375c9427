/* needs: tensor constants divided */
/* Along the middle axis of (outer, length, inner). `powers` has exp by the distance from the largest code, up to the first 0. */
typedef struct {
    tensor x, y;
    int32_t outer, length, inner, multiplier, shift, farthest;
    constants powers;
} softmax_step;

KERNEL void softmax(int8_t *arena, const softmax_step *s) {
    for (int32_t row = 0; row < s->outer; row++) {
        const int32_t end = (row + 1) * s->length * s->inner;
        for (int32_t first = row * s->length * s->inner, stop = first + s->inner; first < stop; first++) {
            int32_t best = load(arena, &s->x, first), index;
            uint64_t total = 0;
            for (index = first; index < end; index += s->inner) best = clamped(load(arena, &s->x, index), best, INT32_MAX);
            for (index = first; index < end; index += s->inner)
                total += (uint64_t)item(&s->powers, clamped(best - load(arena, &s->x, index), 0, s->farthest));
            for (index = first; index < end; index += s->inner) {
                const int64_t power = item(&s->powers, clamped(best - load(arena, &s->x, index), 0, s->farthest));
                store(arena, &s->y, index, divided(power * s->multiplier, total << s->shift, s->y.is_binary));
            }
        }
    }
}
