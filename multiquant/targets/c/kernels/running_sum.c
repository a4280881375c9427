/* needs: tensor shifted */
/* Along the middle axis of (outer, length, inner). */
typedef struct {
    tensor x, y;
    int32_t outer, length, inner, multiplier, shift;
} running_sum_step;

KERNEL void running_sum(int8_t *arena, const running_sum_step *s) {
    for (int32_t row = 0; row < s->outer * s->inner; row++) {
        int64_t total = 0;
        for (int32_t place = 0; place < s->length; place++) {
            const int32_t index = (row / s->inner * s->length + place) * s->inner + row % s->inner;
            total += load(arena, &s->x, index);
            store(arena, &s->y, index, shifted(total * s->multiplier, s->shift, s->y.is_binary));
        }
    }
}
