/* needs: tensor constants shifted walk */
/* (a * first + b * second + offset) / 2^shift. The walk is over a, b and the constants. */
typedef struct {
    tensor a, b, y;
    constants first, second, offset, shift;
    walk places;
} affine_step;

KERNEL void affine(int8_t *arena, const affine_step *s) {
    cursor c = {{0}, {0}};
    int32_t index = 0;
    do {
        const int64_t total = load(arena, &s->a, c.at[0]) * item(&s->first, c.at[2]) +
                              load(arena, &s->b, c.at[1]) * item(&s->second, c.at[2]) + item(&s->offset, c.at[2]);
        store(arena, &s->y, index++, shifted(total, item(&s->shift, c.at[2]), s->y.is_binary));
    } while (advance(&s->places, &c));
}
