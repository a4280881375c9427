/* A convolution or a pool over (batch, height, width, channels). A dense layer has a kernel of 1 by 1. */
typedef struct {
    int32_t batch, height, width, channels;
    int32_t out_height, out_width, out_channels;
    int32_t kernel_height, kernel_width;
    int32_t stride_down, stride_across;
    int32_t dilation_down, dilation_across;
    int32_t pad_top, pad_left;
    int32_t groups;
} window;

/* An output pixel, and where its window starts in the input. */
typedef struct {
    int32_t image, row, column, top, left;
} pixel;

HELPER pixel first_pixel(const window *w) {
    pixel at = {0, 0, 0, 0, 0};
    at.top = -w->pad_top;
    at.left = -w->pad_left;
    return at;
}

HELPER void next_pixel(const window *w, pixel *at) {
    at->left += w->stride_across;
    if (++at->column < w->out_width) return;
    at->column = 0;
    at->left = -w->pad_left;
    at->top += w->stride_down;
    if (++at->row < w->out_height) return;
    at->row = 0;
    at->top = -w->pad_top;
    at->image++;
}

/* The index of the first channel under a tap of the window, or -1 in the padding. */
HELPER int32_t under_tap(const window *w, const pixel *at, int32_t down, int32_t across) {
    const int32_t y = at->top + down * w->dilation_down, x = at->left + across * w->dilation_across;
    if ((uint32_t)y >= (uint32_t)w->height || (uint32_t)x >= (uint32_t)w->width) return -1;
    return ((at->image * w->height + y) * w->width + x) * w->channels;
}
