/* needs: tensor walk */
/* The largest or the smallest code. `results` walks over the axes that stay, and `terms` over the others. */
typedef struct {
    tensor x, y;
    int32_t takes_larger;
    walk results, terms;
} extreme_step;

KERNEL void extreme(int8_t *arena, const extreme_step *s) {
    cursor outer = {{0}, {0}}, inner = {{0}, {0}};
    int32_t index = 0;
    do {
        int32_t best = load(arena, &s->x, outer.at[0]);
        while (advance(&s->terms, &inner)) {
            const int32_t x = load(arena, &s->x, outer.at[0] + inner.at[0]);
            best = (x > best) == s->takes_larger ? x : best;
        }
        store(arena, &s->y, index++, best);
    } while (advance(&s->results, &outer));
}
