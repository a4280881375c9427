/* needs: tensor constants walk */
/* a * first against b * second + threshold. Bits 0, 1 and 2 of `truths` are the result for less, equal and greater. */
typedef struct {
    tensor a, b, y;
    int32_t first, second, truths;
    constants threshold;
    walk places;
} compare_step;

KERNEL void compare(int8_t *arena, const compare_step *s) {
    cursor c = {{0}, {0}};
    int32_t index = 0;
    do {
        const int64_t left = (int64_t)load(arena, &s->a, c.at[0]) * s->first;
        const int64_t right = (int64_t)load(arena, &s->b, c.at[1]) * s->second + item(&s->threshold, c.at[2]);
        store(arena, &s->y, index++, s->truths >> ((left >= right) + (left > right)) & 1);
    } while (advance(&s->places, &c));
}
