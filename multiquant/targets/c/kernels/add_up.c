/* needs: tensor divided walk */
/* A sum or a mean. `results` walks over the axes that stay, and `terms` over the others. */
typedef struct {
    tensor x, y;
    int32_t multiplier, shift, divisor;
    walk results, terms;
} add_up_step;

KERNEL void add_up(int8_t *arena, const add_up_step *s) {
    cursor outer = {{0}, {0}}, inner = {{0}, {0}};
    int32_t index = 0;
    do {
        int64_t total = 0;
        do total += load(arena, &s->x, outer.at[0] + inner.at[0]);
        while (advance(&s->terms, &inner));
        store(arena, &s->y, index++, divided(total * s->multiplier, (uint64_t)s->divisor << s->shift, s->y.is_binary));
    } while (advance(&s->results, &outer));
}
