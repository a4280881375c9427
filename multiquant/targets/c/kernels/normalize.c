/* needs: tensor constants divided shifted walk */
/* A norm. `groups` walks over the groups and `terms` over the values of one, each through x and then the constants. */
/* With `averages`, `eps` is added to the variance, which is around the mean if `centres` is set and else around 0. */
/* Otherwise `eps` is the least sum of squares. */
typedef struct {
    tensor x, y;
    int32_t count, averages, centres;
    constants eps, multiplier, offset, shift;
    walk groups, terms;
} normalize_step;

/* A multiplier of 21 bits and a shift, whose quotient multiplier / 2^shift is 1 / sqrt(x), for 1 <= x < 2^62. */
HELPER int64_t reciprocal_root(uint64_t x, int32_t *shift) {
    uint64_t root = 0;
    for (*shift = 51; !(x >> 60); --*shift) x <<= 2;
    for (uint64_t bit = (uint64_t)1 << 30; bit; bit >>= 1) root += (root + bit) * (root + bit) <= x ? bit : 0;
    return (int64_t)(((uint64_t)1 << 51) / root);
}

KERNEL void normalize(int8_t *arena, const normalize_step *s) {
    const int64_t count = s->count, eps = item(&s->eps, 0), unit = s->averages ? 1 << 14 : 1 << 4;
    cursor outer = {{0}, {0}}, inner = {{0}, {0}};
    do {
        int64_t total = 0, squares = 0, mean = 0, variance;
        int32_t shift;
        do {
            const int64_t x = load(arena, &s->x, outer.at[0] + inner.at[0]);
            total += s->centres ? x : 0, squares += x * x;
        } while (advance(&s->terms, &inner));
        if (s->averages) {
            const int64_t centre = divided(total, (uint64_t)count, 0);
            const int64_t fraction = divided((total - count * centre) * unit, (uint64_t)count, 0);
            squares -= centre * (2 * total - count * centre);
            variance = squares / count * unit * unit + squares % count * unit * unit / count - fraction * fraction;
            variance = (variance < 0 ? 0 : variance) + eps;
            mean = centre * unit + fraction;
        } else {
            variance = squares * unit * unit < eps ? eps : squares * unit * unit;
        }
        const int64_t multiplier = reciprocal_root((uint64_t)variance, &shift), most = (int64_t)1 << 31;
        do {
            const int32_t index = outer.at[0] + inner.at[0], channel = outer.at[1] + inner.at[1];
            int64_t normal = shifted((load(arena, &s->x, index) * unit - mean) * multiplier, shift - 20, 0);
            normal = normal < -most ? -most : normal > most ? most : normal;
            normal = normal * item(&s->multiplier, channel) + item(&s->offset, channel);
            store(arena, &s->y, index, shifted(normal, item(&s->shift, channel), s->y.is_binary));
        } while (advance(&s->terms, &inner));
    } while (advance(&s->groups, &outer));
}
