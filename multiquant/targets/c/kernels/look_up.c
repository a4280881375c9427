/* needs: tensor constants */
/* A function, as a table with the stored code for each code of the input. */
typedef struct {
    tensor x, y;
    int32_t count;
    constants table;
} look_up_step;

KERNEL void look_up(int8_t *arena, const look_up_step *step) {
    const look_up_step s = *step;
    for (int32_t index = 0; index < s.count; index++) {
        const int32_t place = clamped(load(arena, &s.x, index) + s.x.zero_point, s.x.low, s.x.high) - s.x.low;
        if (s.table.bytes == 1 && s.y.bytes == 1) arena[s.y.at + index] = ((const int8_t *)s.table.items)[place * s.table.step];
        else store(arena, &s.y, index, item(&step->table, place) - s.y.zero_point);
    }
}
