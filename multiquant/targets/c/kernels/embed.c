/* needs: tensor weights shifted */
/* An index outside the table takes its nearest row. */
typedef struct {
    tensor x, y;
    int32_t count, rows, features;
    packed_weights table;
    constants multipliers, shifts;
} embed_step;

KERNEL void embed(int8_t *arena, const embed_step *s) {
    for (int32_t index = 0; index < s->count; index++) {
        const int32_t first = clamped(load(arena, &s->x, index), 0, s->rows - 1) * s->features;
        for (int32_t feature = 0; feature < s->features; feature++) {
            const int64_t code = weight_code(&s->table, first + feature) - item(&s->table.zero_points, feature);
            const int64_t y = shifted(code * item(&s->multipliers, feature), item(&s->shifts, feature), s->y.is_binary);
            store(arena, &s->y, index * s->features + feature, y);
        }
    }
}
