/* needs: tensor divided walk */
/* a / b. Where b is 0, the result is the highest code, the lowest one or 0, by the sign of a. */
typedef struct {
    tensor a, b, y;
    int32_t multiplier, shift;
    walk places;
} quotient_step;

KERNEL void quotient(int8_t *arena, const quotient_step *s) {
    cursor c = {{0}, {0}};
    int32_t index = 0;
    do {
        const int64_t a = load(arena, &s->a, c.at[0]), b = load(arena, &s->b, c.at[1]);
        const uint64_t divisor = (uint64_t)(b < 0 ? -b : b ? b : 1) << s->shift;
        store(arena, &s->y, index++, a && !b ? a * INT32_MAX : divided((b < 0 ? -a : a) * s->multiplier, divisor, s->y.is_binary));
    } while (advance(&s->places, &c));
}
