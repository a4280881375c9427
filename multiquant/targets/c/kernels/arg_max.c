/* needs: tensor */
/* The place of the first largest code, along the middle axis of (outer, length, inner). */
typedef struct {
    tensor x, y;
    int32_t outer, length, inner;
} arg_max_step;

KERNEL void arg_max(int8_t *arena, const arg_max_step *s) {
    for (int32_t index = 0; index < s->outer * s->inner; index++) {
        const int32_t first = index / s->inner * s->length * s->inner + index % s->inner;
        int32_t best = 0;
        for (int32_t place = 1; place < s->length; place++)
            if (load(arena, &s->x, first + place * s->inner) > load(arena, &s->x, first + best * s->inner)) best = place;
        store(arena, &s->y, index, best);
    }
}
