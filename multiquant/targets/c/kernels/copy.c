/* needs: walk */
/* Runs of bytes, from the walk's first place to its second. It transposes, slices, joins, pads, rolls and repeats. */
typedef struct {
    int32_t from, to, run;
    walk places;
} copy_step;

KERNEL void copy(int8_t *arena, const copy_step *step) {
    cursor c = {{0}, {0}};
    do {
        if (step->run == 1) arena[step->to + c.at[1]] = arena[step->from + c.at[0]];
        else memcpy(arena + step->to + c.at[1], arena + step->from + c.at[0], (size_t)step->run);
    } while (advance(&step->places, &c));
}
