/* Finds llama.cpp's functions, and checks its structs against those of tap.h. */
#include "tap.h"

#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

Engine engine;
static pthread_mutex_t linking = PTHREAD_MUTEX_INITIALIZER;
static void *_Atomic linked; /* where the library that passed its checks is loaded */
static bool tried;

static void *base_of(const void *address) {
    Dl_info info;
    return address && dladdr(address, &info) ? info.dli_fbase : NULL;
}

/* Looks in a loaded library and in those that it needs. */
static void *defined_in(const char *library, const char *name) {
    void *handle = library && *library ? dlopen(library, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!handle) return NULL;
    void *found = dlsym(handle, name);
    dlclose(handle);
    return base_of(found) == base_of(&engine) ? NULL : found;
}

typedef struct {
    int skip;
    const char *name;
} Nth;

static int take_nth(struct dl_phdr_info *info, size_t size, void *data) {
    Nth *nth = data;
    nth->name = info->dlpi_name;
    return nth->skip-- == 0;
}

void *next_definition(const char *name, void *caller, void *_Atomic *cache) {
    void *found = *cache;
    if (found || (found = *cache = dlsym(RTLD_NEXT, name))) return found;
    /* The library was opened privately, as Python does. A process may hold several of those, so
     * the caller's own comes first, and nothing is cached. */
    Dl_info info;
    if (dladdr(caller, &info)) found = defined_in(info.dli_fname, name);
    for (int number = 0; !found; number++) {
        Nth nth = {number, NULL};
        if (!dl_iterate_phdr(take_nth, &nth)) {
            fprintf(stderr, "layerdiff: the program called %s, which no library defines.\n", name);
            abort();
        }
        found = defined_in(nth.name, name);
    }
    return found;
}

bool is_in_libllama(void *address) {
    Dl_info info;
    return dladdr(address, &info) && info.dli_fname && strstr(basename(info.dli_fname), "libllama");
}

/* Compares tensors that ggml makes with our struct. It follows no pointer that it has read. */
static bool tensors_match(void) {
    void *context = engine.ggml_init((InitParams){.size = 1 << 14});
    if (!context) return false;
    Tensor *a = engine.ggml_new_tensor_2d(context, TYPE_F16, 3, 5);
    Tensor *b = engine.ggml_new_tensor_2d(context, TYPE_F32, 3, 7);
    Tensor *product = engine.ggml_mul_mat(context, a, b), *view = engine.ggml_transpose(context, b);
    bool match = engine.ggml_tensor_overhead() >= sizeof(Tensor) &&
                 engine.ggml_get_name(a) == a->name && engine.ggml_get_data(a) == a->data &&
                 a->type == TYPE_F16 && b->type == TYPE_F32 && a->ne[0] == 3 && a->ne[1] == 5 &&
                 a->ne[2] == 1 && a->ne[3] == 1 && a->nb[0] == 2 && a->nb[1] == 6 &&
                 a->nb[3] == 30 && product->src[0] == a && product->src[1] == b &&
                 !product->src[2] && !product->view_src && view->view_src == b &&
                 !strcmp(engine.ggml_op_desc(product), "MUL_MAT") &&
                 !strcmp(engine.ggml_type_name(TYPE_I32), "i32");
    engine.ggml_free(context);
    return match;
}

static bool holds(void *allocation, size_t size) {
    size_t usable = malloc_usable_size(allocation);
    return usable >= size && usable < 2 * size;
}

static bool batches_match(void) {
    int32_t token = 0;
    Batch one = engine.llama_batch_get_one(&token, 7);
    if (one.n_tokens != 7 || one.token != &token || one.embd || one.pos || one.n_seq_id ||
        one.seq_id || one.logits)
        return false;
    /* The size of each array tells the fields apart. */
    Batch made = engine.llama_batch_init(256, 0, 1);
    bool match = made.token && !made.embd && made.pos && made.n_seq_id && made.seq_id &&
                 made.logits && holds(made.pos, 1024) && holds(made.n_seq_id, 1024) &&
                 holds(made.seq_id, 256 * sizeof(void *)) && holds(made.logits, 256);
    engine.llama_batch_free(made);
    return match;
}

static bool link_library(const char *library) {
#define LOOK_UP(result, name, ...)                     \
    if (!(engine.name = defined_in(library, #name))) { \
        refuse("this build lacks " #name);             \
        return false;                                  \
    }
    ENGINE_FUNCTIONS(LOOK_UP)
    if (!tensors_match()) return refuse("this build lays out ggml_tensor in an unknown way"), false;
    if (!batches_match()) return refuse("this build lays out llama_batch in an unknown way"), false;
    /* Keep the library loaded, since its functions' addresses are kept. */
    dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    prepare_kernel();
    return true;
}

bool link_engine(void *function) {
    Dl_info info;
    if (!channel() || !dladdr(function, &info)) return false;
    pthread_mutex_lock(&linking);
    if (!tried && link_library(info.dli_fname)) linked = info.dli_fbase;
    tried = true;
    pthread_mutex_unlock(&linking);
    if (linked && linked != info.dli_fbase) refuse("the program holds a second copy of it");
    return linked == info.dli_fbase;
}

bool is_linked(void) { return linked; }
