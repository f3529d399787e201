/* Summarizes a plan's taps as the scheduler computes them, and posts them as one event. */
#include "tap.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { COPY_BYTES = 1 << 18, WIDEST_ROUTER = 512, KEPT_BYTES = 4 << 20, WHOLE_BYTES = 128 << 20 };

/* What was read of one tap. */
typedef struct {
    int32_t rows, width, dtype, is_whole;
} Shape;

static void choose_loops(void) {
    const Loops *supported[3];
    supported_loops(supported);
    loops = supported[0];
    prepare_keys();
}

void prepare_kernel(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_loops);
}

/* The parent calls it through ctypes, for the fingerprints of weights. */
EXPORT void layerdiff_summarize(const char *data, Dtype dtype, int64_t count, Row *row) {
    View view;
    prepare_kernel();
    view_init(&view, data, dtype, 1, &count, &(int64_t){1});
    summarize_row(&view, 0, count, 0, row);
}

static void *extend(Reading *reading, Buffer *buffer, size_t size) {
    if (buffer->size + size > buffer->capacity || !buffer->data) {
        size_t capacity = 2 * buffer->capacity + size + 1;
        char *data = realloc(buffer->data, capacity);
        if (!data) return reading->failed = true, NULL;
        buffer->data = data, buffer->capacity = capacity;
    }
    buffer->size += size;
    return buffer->data + buffer->size - size;
}

static Dtype dtype_of(const Tensor *tensor) {
    switch (tensor->type) {
    case TYPE_F32: return FLOAT32;
    case TYPE_F16: return FLOAT16;
    case TYPE_BF16: return BFLOAT16;
    case TYPE_I32: return INT32;
    default: return DTYPES;
    }
}

/* The outer dimensions hold all tokens or, late in the graph, only those that need logits. */
static int64_t rows_in(const Reading *reading, const Tensor *tensor) {
    const int64_t *ne = tensor->ne, outer[] = {ne[1] * ne[2] * ne[3], ne[2] * ne[3], ne[3]};
    if (!tensor->src[0]) return ne[0] == reading->tokens && outer[0] == 1 ? ne[0] : 0;
    const int64_t counts[] = {reading->tokens, reading->outputs};
    for (int c = 0; c < 2; c++)
        for (int i = 0; i < 3 && ne[0] && outer[0]; i++)
            if (outer[i] == counts[c]) return counts[c];
    return 0;
}

/* Each head's even columns, then its odd ones: the order that the checkpoint has. */
static const char *in_checkpoint_order(const float *row, int64_t width, int heads, float *ordered) {
    int64_t size = width / heads, half = size / 2;
    for (int64_t start = 0; start < width; start += size)
        for (int64_t i = 0; i < half; i++) {
            ordered[start + i] = row[start + 2 * i];
            ordered[start + half + i] = row[start + 2 * i + 1];
        }
    return (const char *)ordered;
}

static void read_tap(Reading *reading, int number) {
    const Tap *tap = reading->plan->taps + number;
    const Tensor *tensor = tap->tensor;
    Dtype dtype = dtype_of(tensor);
    int64_t rows = rows_in(reading, tensor);
    if (!rows || dtype == DTYPES || !tensor->data || reading->failed) return;
    int64_t width = tensor->ne[0] * tensor->ne[1] * tensor->ne[2] * tensor->ne[3] / rows;
    size_t item = item_size(dtype), size = width * item, stride = size;
    if (!engine.ggml_is_contiguous(tensor)) {
        if (tensor->nb[0] != item || tensor->ne[0] != width || tensor->ne[1] != rows) return;
        stride = tensor->nb[1];
    }
    /* A router's scores show which choices were near ties. A narrow row is its own summary. */
    bool is_whole = tap->is_router && width > BUCKETS && width <= WIDEST_ROUTER;
    is_whole |= reading->wants[number] == WHOLE && reading->whole.size + rows * size <= WHOLE_BYTES;
    ((Shape *)reading->shapes.data)[number] = (Shape){rows, width, dtype, is_whole};

    /* Every back end is read through the same copy, in pieces that stay in the cache. */
    int64_t at_once = COPY_BYTES / stride + 1;
    bool is_interleaved = tap->heads > 0 && dtype == FLOAT32 && width % (2 * tap->heads) == 0;
    reading->copy.size = reading->ordered.size = 0;
    float *ordered = extend(reading, &reading->ordered, is_interleaved * size);
    char *copy = extend(reading, &reading->copy, at_once * stride);
    Row *row = extend(reading, &reading->rows, rows * sizeof(Row));
    Top *top = extend(reading, &reading->top, tap->is_logits * rows * sizeof(Top));
    char *whole = extend(reading, &reading->whole, is_whole * rows * size);
    for (int64_t r = 0; r < rows && !reading->failed; r++) {
        int64_t count = rows - r < at_once ? rows - r : at_once;
        if (r % at_once == 0)
            engine.ggml_backend_tensor_get(tensor, copy, r * stride, (count - 1) * stride + size);
        const char *values = copy + r % at_once * stride;
        if (is_interleaved)
            values = in_checkpoint_order((float *)values, width, tap->heads, ordered);
        View view;
        view_init(&view, values, dtype, 1, &width, &(int64_t){1});
        summarize_row(&view, 0, width, 0, row + r);
        if (tap->is_logits) summarize_logits(&view, 0, width, top + r);
        if (is_whole) memcpy(whole + r * size, values, size);
    }
}

static void read_ids(Reading *reading, const Tensor *tensor, int64_t count) {
    void *ids = extend(reading, &reading->ids, count * sizeof(int32_t));
    if (ids && count) engine.ggml_backend_tensor_get(tensor, ids, 0, count * sizeof(int32_t));
}

static int64_t count_ids(const Tensor *tensor) {
    return tensor && tensor->data && tensor->type == TYPE_I32 ? tensor->ne[0] : 0;
}

static void skip_unwanted(Reading *reading) {
    while (reading->next < reading->plan->tap_count && reading->wants[reading->next] == SKIP)
        reading->next++;
}

/* False if the rows are not wanted or cannot be kept. `end_reading` then posts only the ids. */
bool begin_reading(Reading *reading, const Plan *plan, uint64_t step) {
    Shared *shared = channel();
    reading->plan = plan, reading->step = step, reading->failed = false, reading->next = 0;
    reading->is_wanted = shared->unwanted[step % STEPS_AHEAD] != step + 1;
    reading->tokens = count_ids(plan->tokens), reading->outputs = count_ids(plan->outputs);
    reading->ids.size = reading->shapes.size = reading->rows.size = 0;
    reading->top.size = reading->whole.size = 0;
    read_ids(reading, plan->tokens, reading->tokens);
    read_ids(reading, plan->outputs, reading->outputs);
    if (!reading->is_wanted) return reading->failed = true, false;
    void *shapes = extend(reading, &reading->shapes, plan->tap_count * sizeof(Shape));
    if (!shapes || plan->tap_count > MOST_TAPS) return reading->failed = true, false;
    memset(shapes, 0, reading->shapes.size);

    memset(reading->wants, SUMMARY, plan->tap_count);
    if (shared->planned == plan->digest) memcpy(reading->wants, shared->wants, plan->tap_count);
    /* The parent may have begun to answer for another plan meanwhile. */
    if (shared->planned != plan->digest) memset(reading->wants, SUMMARY, plan->tap_count);
    size_t wanted = 0;
    for (int i = 0; i < plan->tap_count; i++) wanted += reading->wants[i] != SKIP;
    reading->failed |= !has_room_for_rows(wanted * reading->tokens * sizeof(Row));

    /* Inputs are read first, since the graph may reuse their memory. */
    for (; reading->next < plan->input_count; reading->next++)
        if (reading->wants[reading->next] != SKIP) read_tap(reading, reading->next);
    skip_unwanted(reading);
    return !reading->failed;
}

/* The scheduler's callback. The program's own is asked and called exactly as it would be alone. */
bool read_node(Tensor *tensor, bool ask, void *data) {
    Reading *reading = data;
    const Plan *plan = reading->plan;
    bool is_tap = reading->next < plan->tap_count && plan->taps[reading->next].tensor == tensor;
    if (ask) {
        reading->program_asked = reading->program && reading->program(tensor, true, reading->user);
        return reading->program_asked || is_tap;
    }
    bool goes_on = !reading->program_asked || reading->program(tensor, false, reading->user);
    if (is_tap) read_tap(reading, reading->next++), skip_unwanted(reading);
    return goes_on;
}

static void release(Buffer *buffer) { free(buffer->data), *buffer = (Buffer){0}; }

void end_reading(Reading *reading, const void *owner, bool computed) {
    Buffer *buffers[] = {&reading->ids, &reading->shapes, &reading->rows, &reading->top,
                         &reading->whole};
    Piece pieces[5];
    for (int i = 0; i < 5; i++) pieces[i] = (Piece){buffers[i]->data, buffers[i]->size};
    Event event = {
        .kind = ROWS,
        .owner = owner,
        .values = {reading->plan->digest, reading->tokens, reading->outputs, reading->step, true}};
    bool is_complete = computed && !reading->failed && reading->next == reading->plan->tap_count;
    if (!is_complete || !post(event, 5, pieces)) {
        /* The parent still needs the ids, to know which tokens the next micro-batch holds. */
        event.values[4] = false;
        if (post(event, 1, pieces) && !is_complete && reading->is_wanted) channel()->lost_passes++;
    }
    for (int i = 0; i < 5; i++)
        if (buffers[i]->capacity > KEPT_BYTES) release(buffers[i]);
}

void free_reading(Reading *reading) {
    release(&reading->ids), release(&reading->shapes), release(&reading->rows);
    release(&reading->top), release(&reading->whole), release(&reading->copy);
    release(&reading->ordered);
}
