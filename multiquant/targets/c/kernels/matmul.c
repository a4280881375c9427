/* needs: tensor shifted walk */
/* `stacks` walks over the pairs of matrices, which have the shapes (rows, inner) and (inner, columns). */
typedef struct {
    tensor a, b, y;
    int32_t rows, inner, columns, multiplier, shift;
    walk stacks;
} matmul_step;

KERNEL void matmul(int8_t *arena, const matmul_step *s) {
    cursor c = {{0}, {0}};
    int32_t index = 0;
    do {
        for (int32_t place = 0; place < s->rows * s->columns; place++) {
            const int32_t a = c.at[0] + place / s->columns * s->inner, b = c.at[1] + place % s->columns;
            int64_t total = 0;
            for (int32_t i = 0; i < s->inner; i++) total += (int64_t)load(arena, &s->a, a + i) * load(arena, &s->b, b + i * s->columns);
            store(arena, &s->y, index++, shifted(total * s->multiplier, s->shift, s->y.is_binary));
        }
    } while (advance(&s->stacks, &c));
}
