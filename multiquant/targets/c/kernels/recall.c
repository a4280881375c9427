/* needs: tensor constants */
/* A constant tensor, from flash into the arena. `codes` are less their zero point. */
typedef struct {
    tensor y;
    int32_t count;
    constants codes;
} recall_step;

KERNEL void recall(int8_t *arena, const recall_step *s) {
    for (int32_t index = 0; index < s->count; index++) store(arena, &s->y, index, item(&s->codes, index));
}
