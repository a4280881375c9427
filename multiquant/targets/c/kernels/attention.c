/* needs: tensor constants divided shifted walk */
/* One query at a time, with its scores in `row`. `heads` walks through q, k and v, and `others` through bias and mask. */
/* `unseen` is for a query that sees no key: 0 gives it zeros, 1 even weights, and 2 those without the mask. */
typedef struct {
    tensor q, k, v, bias, mask, row, y;
    int32_t queries, keys, features, width, has_mask, causal, unseen;
    int32_t bias_down, bias_across, mask_down, mask_across;
    int32_t from_product, from_bias, score_shift, multiplier, shift, farthest;
    constants weights;
    walk heads, others;
} attention_step;

HELPER int32_t is_seen(const int8_t *arena, const attention_step *s, const cursor *other, int32_t query, int32_t key) {
    if (s->causal && key > query) return 0;
    return !s->has_mask || load(arena, &s->mask, other->at[1] + query * s->mask_down + key * s->mask_across);
}

KERNEL void attention(int8_t *arena, const attention_step *s) {
    const int32_t most = 1 << 22, hidden = -2 * most;
    cursor head = {{0}, {0}}, other = {{0}, {0}};
    int32_t index = 0, key;
    do {
        for (int32_t query = 0; query < s->queries; query++) {
            int32_t sees = 0, top = hidden;
            uint64_t total = 0;
            for (key = 0; key < s->keys; key++) sees |= is_seen(arena, s, &other, query, key);
            for (key = 0; key < s->keys; key++) {
                int64_t score = hidden;
                if (is_seen(arena, s, &other, query, key) || (!sees && s->unseen == 2)) {
                    const int32_t q = head.at[0] + query * s->features, k = head.at[1] + key * s->features;
                    score = 0;
                    for (int32_t i = 0; i < s->features; i++) score += (int64_t)load(arena, &s->q, q + i) * load(arena, &s->k, k + i);
                    score *= s->from_product;
                    if (s->from_bias)
                        score += (int64_t)s->from_bias * load(arena, &s->bias, other.at[0] + query * s->bias_down + key * s->bias_across);
                    score = shifted(score, s->score_shift, 0);
                    score = score < -most ? -most : score > most ? most : score;
                }
                top = score > top ? (int32_t)score : top;
                store(arena, &s->row, key, score);
            }
            top = sees || s->unseen ? top : 0;
            for (key = 0; key < s->keys; key++) {
                const int64_t weight = item(&s->weights, clamped(top - load(arena, &s->row, key), 0, s->farthest));
                store(arena, &s->row, key, weight), total += (uint64_t)weight;
            }
            for (int32_t column = 0; column < s->width; column++) {
                int64_t sum = 0;
                for (key = 0; key < s->keys; key++)
                    sum += (int64_t)load(arena, &s->row, key) * load(arena, &s->v, head.at[2] + key * s->width + column);
                store(arena, &s->y, index++, divided(sum * s->multiplier, (total ? total : 1) << s->shift, s->y.is_binary));
            }
        }
        advance(&s->others, &other);
    } while (advance(&s->heads, &head));
}
