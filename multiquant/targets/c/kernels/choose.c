/* needs: tensor walk */
/* The larger or the smaller of two codes. */
typedef struct {
    tensor a, b, y;
    int32_t takes_larger;
    walk places;
} choose_step;

KERNEL void choose(int8_t *arena, const choose_step *s) {
    cursor c = {{0}, {0}};
    int32_t index = 0;
    do {
        const int32_t a = load(arena, &s->a, c.at[0]), b = load(arena, &s->b, c.at[1]);
        store(arena, &s->y, index++, (a > b) == s->takes_larger ? a : b);
    } while (advance(&s->places, &c));
}
