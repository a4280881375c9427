/* needs: tensor divided */
/* Bilinear. Along an axis, output i lies at the input position (start + i * step) / unit. */
typedef struct {
    int32_t size, new_size, start, step, unit;
} resize_axis;

typedef struct {
    tensor x, y;
    int32_t batch, channels;
    resize_axis down, across;
    int32_t multiplier, shift;
} resize_step;

/* The input before a position, and the weight of the one after it. */
HELPER int32_t neighbour(const resize_axis *axis, int32_t index, int32_t *weight) {
    const int64_t position = axis->start + (int64_t)index * axis->step, before = position / axis->unit;
    *weight = position < 0 || before >= axis->size - 1 ? 0 : (int32_t)(position - before * axis->unit);
    return clamped((int32_t)before, 0, axis->size - 1);
}

KERNEL void resize(int8_t *arena, const resize_step *s) {
    const uint64_t divisor = (uint64_t)s->down.unit * (uint64_t)s->across.unit << s->shift;
    int32_t index = 0, lower, right;
    for (int32_t image = 0; image < s->batch; image++) {
        for (int32_t row = 0; row < s->down.new_size; row++) {
            const int32_t top = image * s->down.size + neighbour(&s->down, row, &lower);
            for (int32_t column = 0; column < s->across.new_size; column++) {
                const int32_t corner = (top * s->across.size + neighbour(&s->across, column, &right)) * s->channels;
                const int32_t below = lower ? s->across.size * s->channels : 0, beside = right ? s->channels : 0;
                const int64_t left = s->across.unit - right;
                for (int32_t at = corner; at < corner + s->channels; at++) {
                    const int64_t first = load(arena, &s->x, at) * left + (int64_t)load(arena, &s->x, at + beside) * right;
                    const int64_t second = load(arena, &s->x, at + below) * left + (int64_t)load(arena, &s->x, at + below + beside) * right;
                    const int64_t total = first * (s->down.unit - lower) + second * lower;
                    store(arena, &s->y, index++, divided(total * s->multiplier, divisor, s->y.is_binary));
                }
            }
        }
    }
}
