/* needs: constants */
/* Resizing to the nearest pixel. `rows` and `columns` have the input for each output, and a pixel takes `run` bytes. */
typedef struct {
    int32_t from, to, run, batch, height, width, new_height, new_width;
    constants rows, columns;
} nearest_step;

KERNEL void nearest(int8_t *arena, const nearest_step *s) {
    int8_t *to = arena + s->to;
    for (int32_t image = 0; image < s->batch; image++) {
        for (int32_t row = 0; row < s->new_height; row++) {
            const int32_t start = (image * s->height + (int32_t)item(&s->rows, row)) * s->width;
            for (int32_t column = 0; column < s->new_width; column++, to += s->run)
                memcpy(to, arena + s->from + (start + (int32_t)item(&s->columns, column)) * s->run, (size_t)s->run);
        }
    }
}
