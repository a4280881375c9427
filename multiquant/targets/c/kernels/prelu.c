/* needs: tensor constants shifted walk */
/* A code times one of two multipliers, by its sign. The walk is over a, a again and the constants. */
typedef struct {
    tensor a, y;
    constants above, below, shift;
    walk places;
} prelu_step;

KERNEL void prelu(int8_t *arena, const prelu_step *s) {
    cursor c = {{0}, {0}};
    int32_t index = 0;
    do {
        const int64_t x = load(arena, &s->a, c.at[0]);
        store(arena, &s->y, index++, shifted(x * item(x > 0 ? &s->above : &s->below, c.at[2]), item(&s->shift, c.at[2]), s->y.is_binary));
    } while (advance(&s->places, &c));
}
