/* needs: tensor */
typedef struct {
    tensor y;
    int32_t count, centred;
} fill_step;

KERNEL void fill(int8_t *arena, const fill_step *step) {
    for (int32_t index = 0; index < step->count; index++) store(arena, &step->y, index, step->centred);
}
