/* needs: tensor constants divided walk */
/* `rows` walks over the rows and `terms` along one, each through x and then the mask. `unseen` is as for attention. */
typedef struct {
    tensor x, mask, y;
    int32_t unseen, multiplier, shift, farthest;
    constants powers;
    walk rows, terms;
} masked_softmax_step;

KERNEL void masked_softmax(int8_t *arena, const masked_softmax_step *s) {
    cursor row = {{0}, {0}}, term = {{0}, {0}};
    do {
        int32_t sees = 0, best = INT32_MIN;
        uint64_t total = 0;
        do sees |= load(arena, &s->mask, row.at[1] + term.at[1]);
        while (advance(&s->terms, &term));
        for (int32_t pass = 0; pass < 3; pass++) { /* the largest code, the sum of the powers, and the results */
            do {
                const int32_t index = row.at[0] + term.at[0], x = sees || s->unseen == 2 ? load(arena, &s->x, index) : 0;
                const int32_t counts = sees ? load(arena, &s->mask, row.at[1] + term.at[1]) : s->unseen;
                const int64_t power = pass && counts ? item(&s->powers, clamped(best - x, 0, s->farthest)) : 0;
                if (pass == 0 && counts && x > best) best = x;
                if (pass == 1) total += (uint64_t)power;
                if (pass == 2) store(arena, &s->y, index, divided(power * s->multiplier, (total ? total : 1) << s->shift, s->y.is_binary));
            } while (advance(&s->terms, &term));
        }
    } while (advance(&s->rows, &row));
}
