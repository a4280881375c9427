/* needs: tensor window */
/* The part of a pool's window that lies in the image. */
typedef struct {
    int32_t start, rows, columns;
} overlap;

HELPER overlap overlap_of(const window *w, const pixel *at) {
    const int32_t top = clamped(at->top, 0, w->height), left = clamped(at->left, 0, w->width);
    overlap o;
    o.start = ((at->image * w->height + top) * w->width + left) * w->channels;
    o.rows = clamped(at->top + w->kernel_height, 0, w->height) - top;
    o.columns = clamped(at->left + w->kernel_width, 0, w->width) - left;
    return o;
}
