/* The functions that this library stands in front of. Each one calls the original, unchanged. */
#include "tap.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* The longest that the program waits for the parent: to learn whether a new request is sampled,
 * and once for each graph, to learn which tensors to keep whole. */
enum { SAMPLING_MICROSECONDS = 3000, PLANNING_MICROSECONDS = 5000000 };
enum { SEQUENCES = 256, PARTIAL_STATE = 1, STATE_EDGE = 1 << 14 };
enum { NEEDS_OUTPUT = 1, SAME_TOKEN = 2 }; /* SAME_TOKEN: another sequence of the entry before */

typedef struct {
    int32_t id, position, sequence, flags, slot;
} Entry;

typedef struct Context {
    struct Context *next;
    void *context, *scheduler;
    const void *owner; /* its cache, by which the `llama_memory_*` functions know it */
    int number;
    bool is_followed, warms_up, is_bidirectional;
    bool is_work, records; /* of the batch that is running */
    uint64_t posted_plan;
    Heads heads;
    Plan plan;
    Reading reading;
} Context;

static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;
static Context *contexts;
static _Atomic uint64_t questions;
static _Atomic uint64_t asked[SLOTS]; /* each sequence's latest question, or 0 for none */
static __thread Context *running;

#define ORIGINAL(name)          \
    static void *_Atomic cache; \
    __typeof__(name) *original = next_definition(#name, __builtin_return_address(0), &cache)

static const void *owner_of(void *context) {
    void *memory = engine.llama_get_memory(context);
    return memory ? memory : context;
}

static Context *find_context(void *context, void *function) {
    static int count;
    pthread_mutex_lock(&listing);
    Context *found = contexts;
    while (found && found->context != context) found = found->next;
    if (!found && (found = calloc(1, sizeof *found))) {
        found->next = contexts, found->context = context, found->number = count++;
        if ((found->is_followed = link_engine(function))) {
            found->owner = owner_of(context);
            found->heads = interleaved_heads(engine.llama_get_model(context));
        }
        contexts = found;
    }
    pthread_mutex_unlock(&listing);
    return found && found->is_followed && channel() ? found : NULL;
}

/* ---- Models and adapters ---- */

static void post_file(Kind kind, void *loaded, const char *path, void *function) {
    if (!loaded || !link_engine(function)) return;
    char architecture[64] = "";
    if (kind == MODEL)
        engine.llama_model_meta_val_str(loaded, "general.architecture", architecture, 63);
    /* A split model's other files lie beside the link, not beside its target. */
    char folder[PATH_MAX] = "", *here = *path == '/' ? NULL : realpath(".", folder);
    Piece pieces[] = {{architecture, strlen(architecture) + 1},
                      {folder, here ? strlen(folder) + 1 : 1},
                      {path, strlen(path)}};
    post((Event){.kind = kind, .owner = loaded}, 3, pieces);
}

EXPORT void *llama_model_load_from_file(const char *path, ModelParams params) {
    ORIGINAL(llama_model_load_from_file);
    void *model = original(path, params);
    post_file(MODEL, model, path, original);
    return model;
}

EXPORT void *llama_model_load_from_splits(const char **paths, size_t count, ModelParams params) {
    ORIGINAL(llama_model_load_from_splits);
    void *model = original(paths, count, params);
    if (model) post_file(MODEL, model, paths[0], original);
    return model;
}

EXPORT void *llama_adapter_lora_init(void *model, const char *path) {
    ORIGINAL(llama_adapter_lora_init);
    void *adapter = original(model, path);
    post_file(ADAPTER, adapter, path, original);
    return adapter;
}

static void post_adapters(void *context, bool replace, void **adapters, float *scales,
                          size_t count) {
    Piece pieces[] = {{adapters, count * sizeof *adapters}, {scales, count * sizeof *scales}};
    if (is_linked())
        post((Event){.kind = ADAPTERS, .owner = owner_of(context), .values = {replace, count}}, 2,
             pieces);
}

EXPORT int32_t llama_set_adapters_lora(void *context, void **adapters, size_t count,
                                       float *scales) {
    ORIGINAL(llama_set_adapters_lora);
    post_adapters(context, true, adapters, scales, count);
    return original(context, adapters, count, scales);
}

/* Older builds set adapters one at a time. */
EXPORT int32_t llama_set_adapter_lora(void *context, void *adapter, float scale) {
    ORIGINAL(llama_set_adapter_lora);
    post_adapters(context, false, &adapter, &scale, 1);
    return original(context, adapter, scale);
}

EXPORT int32_t llama_rm_adapter_lora(void *context, void *adapter) {
    ORIGINAL(llama_rm_adapter_lora);
    post_adapters(context, false, &adapter, &(float){0}, 1);
    return original(context, adapter);
}

EXPORT void llama_clear_adapter_lora(void *context) {
    ORIGINAL(llama_clear_adapter_lora);
    post_adapters(context, true, NULL, NULL, 0);
    original(context);
}

/* ---- Contexts and batches ---- */

EXPORT void llama_set_warmup(void *context, bool on) {
    ORIGINAL(llama_set_warmup);
    Context *own = find_context(context, original);
    if (own) own->warms_up = on;
    original(context, on);
}

EXPORT void llama_set_causal_attn(void *context, bool on) {
    ORIGINAL(llama_set_causal_attn);
    Context *own = find_context(context, original);
    if (own) own->is_bidirectional = !on;
    original(context, on);
}

EXPORT void llama_free(void *context) {
    ORIGINAL(llama_free);
    pthread_mutex_lock(&listing);
    Context **link = &contexts;
    while (*link && (*link)->context != context) link = &(*link)->next;
    Context *own = *link;
    if (own) *link = own->next;
    pthread_mutex_unlock(&listing);
    if (own && own->is_followed) post((Event){.kind = FREED, .owner = own->owner}, 0, NULL);
    if (own) free_plan(&own->plan), free_reading(&own->reading), free(own);
    original(context);
}

/* One entry for each token and sequence, with what llama.cpp assumes for arrays left null. */
static Entry *entries_of(const Context *own, const Batch *batch, int *count) {
    size_t total = 0;
    for (int i = 0; i < batch->n_tokens; i++)
        total +=
            batch->seq_id && batch->n_seq_id && batch->n_seq_id[i] > 1 ? batch->n_seq_id[i] : 1;
    Entry *entries = malloc(total * sizeof *entries), *entry = entries;
    int32_t next[SEQUENCES];
    memset(next, -1, sizeof next);
    for (int i = 0; entries && i < batch->n_tokens; i++) {
        int sequences = batch->seq_id && batch->n_seq_id ? batch->n_seq_id[i] : 1;
        for (int s = 0; s < sequences; s++, entry++) {
            int32_t sequence = batch->seq_id ? batch->seq_id[i][s] : 0;
            if (sequence < 0 || sequence >= SEQUENCES) return free(entries), NULL;
            if (!batch->pos && next[sequence] < 0)
                next[sequence] =
                    own->owner == own->context
                        ? 0
                        : engine.llama_memory_seq_pos_max((void *)own->owner, sequence) + 1;
            bool is_output = batch->logits ? batch->logits[i] : i == batch->n_tokens - 1;
            *entry = (Entry){batch->token ? batch->token[i] : -1,
                             batch->pos ? batch->pos[i] : next[sequence]++, sequence,
                             is_output * NEEDS_OUTPUT | (s > 0) * SAME_TOKEN,
                             (own->number * SEQUENCES + sequence) % SLOTS};
        }
    }
    *count = entry - entries;
    return entries;
}

/* The server feeds two zeros at its start, to see whether the cache can be trimmed. */
static bool is_trial(const Batch *batch) {
    return batch->n_tokens == 2 && batch->token && !batch->token[0] && !batch->token[1] &&
           !batch->pos;
}

/* Posts the batch's tokens, and returns whether its rows are wanted. */
static bool begin_batch(Context *own, const Batch *batch, bool encodes) {
    Shared *shared = channel();
    own->is_work = !own->warms_up && batch->n_tokens > 0 && !is_trial(batch);
    if (!own->is_work) return false;
    int count;
    Entry *entries = parent_is_alive() ? entries_of(own, batch, &count) : NULL;
    if (!entries) {
        shared->lost_events++;
        shared->lost_passes++;
        return false;
    }

    /* Ask about sampling wherever a request may begin. A parent that is behind is not awaited. */
    uint64_t question = 0, earlier = questions;
    for (int i = 0; shared->samples && i < count && !question; i++)
        if (!asked[entries[i].slot] || !entries[i].position || !(entries[i].flags & NEEDS_OUTPUT))
            question = ++questions;
    for (int i = 0; question && i < count; i++) asked[entries[i].slot] = question;
    bool both_ways = encodes || own->is_bidirectional || own->owner == own->context;
    bool is_behind = shared->answered < earlier;
    Event event = {.kind = BATCH,
                   .owner = own->owner,
                   .values = {(intptr_t)engine.llama_get_model(own->context), both_ways, question}};
    bool is_posted = post(event, 1, &(Piece){entries, count * sizeof *entries});
    if (question && is_posted && !is_behind)
        await(&shared->answered, question, SAMPLING_MICROSECONDS);

    bool is_sampled = !shared->samples;
    for (int i = 0; i < count; i++) {
        uint64_t latest = asked[entries[i].slot];
        is_sampled |= !latest || shared->unsampled[entries[i].slot] != latest;
    }
    free(entries);
    bool is_wanted = is_sampled && batch->token;
    shared->lost_passes += is_wanted && !is_posted;
    return is_wanted && is_posted;
}

static void restore_running(Context **outer) { running = *outer; }

static int32_t run_batch(int32_t (*original)(void *, Batch), void *context, Batch *batch,
                         bool encodes) {
    /* The cleanup also runs when a C++ exception passes through. */
    __attribute__((cleanup(restore_running))) Context *outer = running;
    running = find_context(context, original);
    if (running && running != outer) running->records = begin_batch(running, batch, encodes);
    return original(context, *batch);
}

EXPORT int32_t llama_decode(void *context, Batch batch) {
    ORIGINAL(llama_decode);
    return run_batch(original, context, &batch, false);
}

EXPORT int32_t llama_encode(void *context, Batch batch) {
    ORIGINAL(llama_encode);
    return run_batch(original, context, &batch, true);
}

/* ---- The scheduler, which runs one graph for each micro-batch ---- */

EXPORT void ggml_backend_sched_set_eval_callback(void *scheduler, Callback callback, void *user) {
    ORIGINAL(ggml_backend_sched_set_eval_callback);
    static _Atomic bool has_looked;
    if (running) {
        running->scheduler = scheduler;
        running->reading.program = callback, running->reading.user = user;
    } else if (!contexts && !has_looked && is_in_libllama(__builtin_return_address(0))) {
        has_looked = true;
        refuse("the program's batches bypass llama_decode, as with ctypes or llama_process");
    }
    original(scheduler, callback, user);
}

EXPORT bool ggml_backend_sched_alloc_graph(void *scheduler, void *graph) {
    ORIGINAL(ggml_backend_sched_alloc_graph);
    if (running && running->scheduler == scheduler)
        make_plan(&running->plan, graph, running->heads);
    return original(scheduler, graph);
}

static void post_plan(Context *own) {
    const Plan *plan = &own->plan;
    Tensor *last = (Tensor *)plan->taps[plan->tap_count - 1].tensor;
    void *backend = engine.ggml_backend_sched_get_tensor_backend(own->scheduler, last);
    const char *device = backend ? engine.ggml_backend_name(backend) : "";
    Piece pieces[] = {{plan->calls, plan->call_count * sizeof(Call)}, {device, strlen(device)}};
    Event event = {.kind = PLAN,
                   .owner = own->owner,
                   .values = {plan->digest, plan->call_count, plan->tap_count}};
    if (!post(event, 2, pieces)) return;
    own->posted_plan = plan->digest;
    if (channel()->keeps_whole) await(&channel()->planned, plan->digest, PLANNING_MICROSECONDS);
}

static void restore_callback(Context **own) {
    Reading *reading = &(*own)->reading;
    engine.ggml_backend_sched_set_eval_callback((*own)->scheduler, reading->program, reading->user);
}

EXPORT int ggml_backend_sched_graph_compute_async(void *scheduler, void *graph) {
    ORIGINAL(ggml_backend_sched_graph_compute_async);
    /* A graph that uses no weight, such as one that shifts the cache, is no pass. */
    bool is_planned = running && running->scheduler == scheduler && running->plan.graph == graph;
    if (!running || !running->is_work || (is_planned && !running->plan.tap_count))
        return original(scheduler, graph);
    uint64_t step = channel()->steps++;
    if (!running->records) return original(scheduler, graph);
    if (!is_planned || !running->plan.tokens) {
        refuse("the model's graph has a form that is not understood");
        return original(scheduler, graph);
    }
    __attribute__((cleanup(restore_callback))) Context *own = running;
    if (own->posted_plan != own->plan.digest) post_plan(own);
    if (begin_reading(&own->reading, &own->plan, step))
        engine.ggml_backend_sched_set_eval_callback(scheduler, read_node, &own->reading);
    int status = original(scheduler, graph);
    end_reading(&own->reading, own->owner, status == 0);
    return status;
}

/* ---- Changes to the cache, which decide what later tokens follow ---- */

static void post_change(Kind kind, const void *owner, int64_t a, int64_t b, int64_t c, int64_t d) {
    if (!is_linked() || running || !channel()) return;
    for (int slot = 0; channel()->samples && slot < SLOTS; slot++)
        atomic_store_explicit(&asked[slot], 0, memory_order_relaxed);
    post((Event){.kind = kind, .owner = owner, .values = {a, b, c, d}}, 0, NULL);
}

EXPORT void llama_memory_clear(void *memory, bool data) {
    ORIGINAL(llama_memory_clear);
    post_change(REMOVED, memory, -1, -1, -1, 0);
    original(memory, data);
}

EXPORT bool llama_memory_seq_rm(void *memory, int32_t sequence, int32_t start, int32_t stop) {
    ORIGINAL(llama_memory_seq_rm);
    bool removed = original(memory, sequence, start, stop);
    if (removed) post_change(REMOVED, memory, sequence, start, stop, 0);
    return removed;
}

EXPORT void llama_memory_seq_cp(void *memory, int32_t from, int32_t to, int32_t start,
                                int32_t stop) {
    ORIGINAL(llama_memory_seq_cp);
    post_change(COPIED, memory, from, start, stop, to);
    original(memory, from, to, start, stop);
}

EXPORT void llama_memory_seq_keep(void *memory, int32_t sequence) {
    ORIGINAL(llama_memory_seq_keep);
    post_change(KEPT, memory, sequence, 0, 0, 0);
    original(memory, sequence);
}

EXPORT void llama_memory_seq_add(void *memory, int32_t sequence, int32_t start, int32_t stop,
                                 int32_t by) {
    ORIGINAL(llama_memory_seq_add);
    if (by) post_change(MOVED, memory, sequence, start, stop, by);
    original(memory, sequence, start, stop, by);
}

EXPORT void llama_memory_seq_div(void *memory, int32_t sequence, int32_t start, int32_t stop,
                                 int by) {
    ORIGINAL(llama_memory_seq_div);
    if (by != 1) post_change(MOVED, memory, sequence, start, stop, 0);
    original(memory, sequence, start, stop, by);
}

/* A saved state is known again by its size, its two ends and words from all over it. */
static void post_state(Kind kind, void *context, int32_t sequence, const uint8_t *data,
                       size_t size) {
    if (!is_linked()) return;
    size_t edge = size < STATE_EDGE ? size : STATE_EDGE;
    uint64_t key = digest_of(data + size - edge, edge, digest_of(data, edge, size));
    for (size_t at = 0; at + 8 <= size; at += size / 4093 + 8) key = digest_of(data + at, 8, key);
    post_change(kind, owner_of(context), sequence, size ? key >> 1 : 0, 0, 0);
}

/* The plain functions call these where they exist. A partial state, which a server restores to go
 * back within one sequence, changes no token. Any other flag leaves the bytes meaningless. */
EXPORT size_t llama_state_seq_get_data_ext(void *context, uint8_t *data, size_t size,
                                           int32_t sequence, uint32_t flags) {
    ORIGINAL(llama_state_seq_get_data_ext);
    size_t written = original(context, data, size, sequence, flags);
    if (!flags) post_state(SAVED, context, sequence, data, written);
    return written;
}

EXPORT size_t llama_state_seq_set_data_ext(void *context, const uint8_t *data, size_t size,
                                           int32_t sequence, uint32_t flags) {
    ORIGINAL(llama_state_seq_set_data_ext);
    size_t read = original(context, data, size, sequence, flags);
    if (!(flags & PARTIAL_STATE)) post_state(RESTORED, context, sequence, data, flags ? 0 : read);
    return read;
}

EXPORT size_t llama_state_seq_get_data(void *context, uint8_t *data, size_t size,
                                       int32_t sequence) {
    ORIGINAL(llama_state_seq_get_data);
    size_t written = original(context, data, size, sequence);
    post_state(SAVED, context, sequence, data, written);
    return written;
}

EXPORT size_t llama_state_seq_set_data(void *context, const uint8_t *data, size_t size,
                                       int32_t sequence) {
    ORIGINAL(llama_state_seq_set_data);
    size_t read = original(context, data, size, sequence);
    post_state(RESTORED, context, sequence, data, read);
    return read;
}

/* After a whole state is restored, no sequence's tokens are known. */
EXPORT size_t llama_state_set_data(void *context, const uint8_t *data, size_t size) {
    ORIGINAL(llama_state_set_data);
    if (is_linked()) post_change(REMOVED, owner_of(context), -1, -1, -1, 0);
    return original(context, data, size);
}

/* A state file comes with its tokens. */
static void post_tokens(void *context, int32_t sequence, const int32_t *ids, size_t count) {
    if (!is_linked()) return;
    post_change(REMOVED, owner_of(context), sequence, -1, -1, 0);
    Event event = {
        .kind = LOADED, .owner = owner_of(context), .values = {sequence < 0 ? 0 : sequence}};
    post(event, 1, &(Piece){ids, ids ? count * sizeof *ids : 0});
}

EXPORT bool llama_state_load_file(void *context, const char *path, int32_t *ids, size_t room,
                                  size_t *count) {
    ORIGINAL(llama_state_load_file);
    bool loaded = original(context, path, ids, room, count);
    post_tokens(context, -1, ids, loaded ? *count : 0);
    return loaded;
}

EXPORT size_t llama_state_seq_load_file(void *context, const char *path, int32_t sequence,
                                        int32_t *ids, size_t room, size_t *count) {
    ORIGINAL(llama_state_seq_load_file);
    size_t read = original(context, path, sequence, ids, room, count);
    if (ids) post_tokens(context, sequence, ids, read ? *count : 0);
    return read;
}
