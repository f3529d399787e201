/* Reads strided memory in logical order. */
#include <math.h>
#include <string.h>

#include "kernel.h"

float float8_values[E8M0FNU - E4M3FN + 1][256];

static void tabulate_float8(Dtype dtype, int mantissa_bits, int bias) {
    float *values = float8_values[dtype - E4M3FN];
    for (int code = 0; code < 128; code++) {
        int exponent = code >> mantissa_bits, mantissa = code & ((1 << mantissa_bits) - 1);
        if (exponent) mantissa += 1 << mantissa_bits;
        values[code] = ldexpf((float)mantissa, (exponent ? exponent : 1) - bias - mantissa_bits);
        if (dtype == E5M2 && code >= 0x7C) values[code] = code == 0x7C ? INFINITY : NAN;
        if (dtype == E4M3FN && code == 0x7F) values[code] = NAN;
        values[128 + code] = -values[code];
    }
    if (dtype == E4M3FNUZ || dtype == E5M2FNUZ) values[128] = NAN;
}

void prepare_float8(void) {
    tabulate_float8(E4M3FN, 3, 7);
    tabulate_float8(E4M3FNUZ, 3, 8);
    tabulate_float8(E5M2, 2, 15);
    tabulate_float8(E5M2FNUZ, 2, 16);
    for (uint32_t code = 0; code < 256; code++) {
        uint32_t bits = code == 255 ? CANONICAL_NAN : code ? code << 23 : 1u << 22;
        memcpy(&float8_values[E8M0FNU - E4M3FN][code], &bits, sizeof bits);
    }
}

bool view_init(View *view, const char *data, Dtype dtype, int dims, const int64_t *sizes,
               const int64_t *strides) {
    int last = -1;
    view->data = data, view->dtype = dtype, view->count = 1;
    for (int dim = dims - 1; dim >= 0; dim--) {
        view->count *= sizes[dim];
        if (sizes[dim] == 1) continue;
        if (last >= 0 && strides[dim] == view->strides[last] * view->sizes[last]) {
            view->sizes[last] *= sizes[dim];
            continue;
        }
        if (++last == MAX_DIMS) return false;
        view->sizes[last] = sizes[dim], view->strides[last] = strides[dim];
    }
    if (last < 0) last = 0, view->sizes[0] = view->strides[0] = 1;
    view->dims = last + 1;
    return true;
}

#define GATHER(bytes)                                                                             \
    case bytes:                                                                                   \
        for (int i = 0; i < count; i++) memcpy(to + i * bytes, from + i * stride * bytes, bytes); \
        break

static void gather(char *to, const char *from, int count, int64_t stride, int size) {
    if (stride == 1) {
        memcpy(to, from, (size_t)count * size);
        return;
    }
    switch (size) {
        GATHER(1);
        GATHER(2);
        GATHER(4);
        GATHER(8);
    }
}

const void *view_read(const View *view, int64_t offset, int count, void *scratch) {
    int size = item_size(view->dtype);
    if (view->dims == 1 && view->strides[0] == 1) return view->data + offset * size;
    for (int done = 0; done < count;) {
        int64_t rest = offset + done, place = 0,
                left_in_run = view->sizes[0] - rest % view->sizes[0];
        for (int dim = 0; dim < view->dims; rest /= view->sizes[dim++])
            place += rest % view->sizes[dim] * view->strides[dim];
        const char *from = view->data + place * size;
        int run = left_in_run < count - done ? (int)left_in_run : count - done;
        if (run == count && view->strides[0] == 1) return from;
        gather((char *)scratch + done * size, from, run, view->strides[0], size);
        done += run;
    }
    return scratch;
}
