/* needs: tensor walk */
/* a where the mask is true, and b elsewhere. The walk is over the mask, a and b. */
typedef struct {
    tensor mask, a, b, y;
    walk places;
} either_step;

KERNEL void either(int8_t *arena, const either_step *s) {
    cursor c = {{0}, {0}};
    int32_t index = 0;
    do store(arena, &s->y, index++, load(arena, &s->mask, c.at[0]) ? load(arena, &s->a, c.at[1]) : load(arena, &s->b, c.at[2]));
    while (advance(&s->places, &c));
}
