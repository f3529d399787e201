/* A library that `layerdiff run` preloads into llama.cpp programs. It needs no llama.cpp header. */
#ifndef LAYERDIFF_TAP_H
#define LAYERDIFF_TAP_H

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stddef.h>

#include "../../../kernels/cpu/csrc/kernel.h"

#define EXPORT __attribute__((visibility("default")))

/* ---- linking.c: llama.cpp's functions and structs ---- */

/* `ggml_tensor`. No field is read until `link_engine` has checked the layout. */
typedef struct Tensor {
    int32_t type;
    void *buffer;
    int64_t ne[4];
    size_t nb[4];
    int32_t op, op_params[16], flags;
    struct Tensor *src[10], *view_src;
    size_t view_offs;
    void *data;
    char name[64];
} Tensor;

/* The GGUF format fixes these numbers. */
enum { TYPE_F32 = 0, TYPE_F16 = 1, TYPE_I32 = 26, TYPE_BF16 = 30 };

/* `llama_batch`. Structs that are passed by value have spare room, so that a build with a larger
 * one still gets all of it. */
typedef struct {
    int32_t n_tokens, *token;
    float *embd;
    int32_t *pos, *n_seq_id, **seq_id;
    int8_t *logits;
    char spare[72];
} Batch;

typedef struct {
    void *spare[32];
} ModelParams;

typedef bool (*Callback)(Tensor *tensor, bool ask, void *user);

#define ENGINE_FUNCTIONS(X)                                                    \
    X(void *, llama_get_memory, void *)                                        \
    X(void *, llama_get_model, void *)                                         \
    X(int32_t, llama_memory_seq_pos_max, void *, int32_t)                      \
    X(int32_t, llama_model_meta_val_str, void *, const char *, char *, size_t) \
    X(Batch, llama_batch_init, int32_t, int32_t, int32_t)                      \
    X(Batch, llama_batch_get_one, int32_t *, int32_t)                          \
    X(void, llama_batch_free, Batch)                                           \
    X(void *, ggml_init, InitParams)                                           \
    X(void, ggml_free, void *)                                                 \
    X(size_t, ggml_tensor_overhead, void)                                      \
    X(Tensor *, ggml_new_tensor_2d, void *, int, int64_t, int64_t)             \
    X(Tensor *, ggml_mul_mat, void *, Tensor *, Tensor *)                      \
    X(Tensor *, ggml_transpose, void *, Tensor *)                              \
    X(const char *, ggml_get_name, const Tensor *)                             \
    X(void *, ggml_get_data, const Tensor *)                                   \
    X(const char *, ggml_op_desc, const Tensor *)                              \
    X(const char *, ggml_type_name, int)                                       \
    X(bool, ggml_is_contiguous, const Tensor *)                                \
    X(int, ggml_graph_n_nodes, void *)                                         \
    X(Tensor **, ggml_graph_nodes, void *)                                     \
    X(void, ggml_backend_tensor_get, const Tensor *, void *, size_t, size_t)   \
    X(const char *, ggml_backend_name, void *)                                 \
    X(void *, ggml_backend_sched_get_tensor_backend, void *, Tensor *)         \
    X(void, ggml_backend_sched_set_eval_callback, void *, Callback, void *)

typedef struct {
    size_t size;
    void *memory;
    bool no_alloc;
} InitParams;

#define AS_FIELD(result, name, ...) result (*name)(__VA_ARGS__);
typedef struct {
    ENGINE_FUNCTIONS(AS_FIELD)
} Engine;
extern Engine engine;

/* The definition that the caller would have reached without this library. */
void *next_definition(const char *name, void *caller, void *_Atomic *cache);
/* Whether `function` belongs to a build whose functions and layouts are those declared here. */
bool link_engine(void *function);
bool is_linked(void);
bool is_in_libllama(void *address);

/* ---- channel.c: the ring that the `run` process reads. channel.py has the same layouts. ---- */

typedef enum {
    REFUSED,
    MODEL,
    ADAPTER,
    ADAPTERS,
    FREED,
    BATCH,
    PLAN,
    ROWS,
    REMOVED,
    COPIED,
    KEPT,
    MOVED,
    SAVED,
    RESTORED,
    LOADED,
} Kind;

enum { STEPS_AHEAD = 1024, SLOTS = 4096, MOST_TAPS = 8192 };
enum { SUMMARY, SKIP, WHOLE };

/* The start of the shared memory. The parent's answers only save work: with none, all is read. */
typedef struct {
    _Atomic uint64_t head, steps, lost_passes, lost_events;
    _Atomic uint64_t tail, samples, answered, keeps_whole, planned;
    _Atomic uint64_t unwanted[STEPS_AHEAD]; /* step + 1, at step % STEPS_AHEAD */
    _Atomic uint64_t unsampled[SLOTS];      /* the question that this answers, by slot */
    uint8_t wants[MOST_TAPS];               /* for the plan whose digest is `planned` */
} Shared;

typedef struct {
    const void *data;
    size_t size;
} Piece;

typedef struct {
    int64_t size, kind;
    const void *owner;
    int64_t values[5];
} Event;

/* NULL if the parent cannot be reached. The first call connects. */
Shared *channel(void);
bool parent_is_alive(void);
bool has_room_for_rows(size_t size);
/* Never waits for the parent. An event that does not fit is counted as lost. */
bool post(Event event, int count, const Piece *pieces);
void refuse(const char *reason);
/* Wake the parent, and wait at most so long for it to write `value`. */
void await(_Atomic uint64_t *word, uint64_t value, int microseconds);
uint64_t digest_of(const void *data, size_t size, uint64_t digest);

/* ---- plan.c: which nodes of a graph are read ---- */

typedef enum { LOOKUP, NORM, MATRIX, EXPERTS, RESULT, ATTENTION } CallKind;

/* One use of a weight. The four tensors are taps, or -1. */
typedef struct {
    char name[64], type[16], input_op[20];
    int32_t kind, input, output, ids, scores;
} Call;

typedef struct {
    const Tensor *tensor;
    bool is_logits, is_router;
    int heads; /* whose two halves are interleaved, or 0 */
} Tap;

typedef struct {
    void *graph;
    uint64_t digest;
    Call *calls;
    Tap *taps; /* the graph's inputs, then its nodes in order */
    int call_count, tap_count, input_count;
    const Tensor *tokens, *outputs; /* the ids; the rows that go on to the logits */
} Plan;

/* The numbers of q's and k's heads, or zeros where the model keeps the checkpoint's order. */
typedef struct {
    int q, k;
} Heads;

Heads interleaved_heads(void *model);
void make_plan(Plan *plan, void *graph, Heads heads);
void free_plan(Plan *plan);

/* ---- reading.c: one computation of a graph ---- */

typedef struct {
    char *data;
    size_t size, capacity;
} Buffer;

typedef struct {
    const Plan *plan;
    Callback program; /* the program's own callback */
    void *user;
    bool is_wanted, program_asked, failed;
    int next;
    int64_t step, tokens, outputs;
    uint8_t wants[MOST_TAPS];
    Buffer ids, shapes, rows, top, whole, copy, ordered;
} Reading;

void prepare_kernel(void);
bool begin_reading(Reading *reading, const Plan *plan, uint64_t step);
bool read_node(Tensor *tensor, bool ask, void *reading);
void end_reading(Reading *reading, const void *owner, bool computed);
void free_reading(Reading *reading);

#endif
