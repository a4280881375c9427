/* needs: tensor */
/* Along the middle axis of (outer, size, inner). An index outside it takes the nearest entry. */
/* The three strides lead to the index for a result. */
typedef struct {
    tensor x, indices, y;
    int32_t outer, size, inner, length, outer_stride, length_stride, inner_stride;
} pick_step;

KERNEL void pick(int8_t *arena, const pick_step *s) {
    for (int32_t row = 0, index = 0; row < s->outer; row++) {
        for (int32_t entry = 0; entry < s->length; entry++) {
            for (int32_t column = 0; column < s->inner; column++) {
                const int32_t at = row * s->outer_stride + entry * s->length_stride + column * s->inner_stride;
                const int32_t picked = clamped(load(arena, &s->indices, at), 0, s->size - 1);
                store(arena, &s->y, index++, load(arena, &s->x, (row * s->size + picked) * s->inner + column));
            }
        }
    }
}
