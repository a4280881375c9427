/* needs: tensor */
typedef struct {
    tensor x, y;
    int32_t count;
} clamp_step;

KERNEL void clamp(int8_t *arena, const clamp_step *step) {
    for (int32_t index = 0; index < step->count; index++) store(arena, &step->y, index, load(arena, &step->x, index));
}
