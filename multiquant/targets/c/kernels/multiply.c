/* needs: tensor shifted walk */
typedef struct {
    tensor a, b, y;
    int32_t multiplier, shift;
    walk places;
} multiply_step;

KERNEL void multiply(int8_t *arena, const multiply_step *s) {
    cursor c = {{0}, {0}};
    int32_t index = 0;
    do {
        const int64_t product = (int64_t)load(arena, &s->a, c.at[0]) * load(arena, &s->b, c.at[1]);
        store(arena, &s->y, index++, shifted(product * s->multiplier, s->shift, s->y.is_binary));
    } while (advance(&s->places, &c));
}
