/* Finds each use of a weight in a graph, with its input and its output. Those are what is read.
 *
 * A call ends after its bias, scale and LoRA term, as the module does in Hugging Face. No tap lies
 * inside a norm, whose two nodes the CPU back end fuses. */
#include "tap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_INPUTS = 8, RECENT_CALLS = 4 };

typedef struct {
    Plan *plan;
    Tensor **nodes;
    int at; /* the node being looked at */
    const Tensor *inputs[MOST_INPUTS];
    const Tensor *routed, *weighted; /* the latest experts' ids, and their outputs times scores */
    Call *experts;
} Walk;

static bool is_op(const Tensor *tensor, const char *op) {
    return tensor && !strcmp(engine.ggml_op_desc(tensor), op);
}

static bool is_leaf(const Tensor *tensor) { return tensor && !tensor->src[0]; }

static bool is_weight(const Tensor *tensor) {
    return is_leaf(tensor) && strstr(tensor->name, ".weight") && !strstr(tensor->name, ".lora_");
}

/* Inputs are numbered from 0 and nodes from MOST_INPUTS, until `number_taps` closes the gaps. */
static int place_of(Walk *walk, const Tensor *tensor) {
    while (is_op(tensor, "RESHAPE") && tensor->ne[0] == tensor->src[0]->ne[0])
        tensor = tensor->src[0];
    if (!is_leaf(tensor)) {
        for (int i = walk->at; i >= 0; i--)
            if (walk->nodes[i] == tensor) return MOST_INPUTS + i;
    } else if (tensor->type == TYPE_I32) {
        for (int i = 0; i < MOST_INPUTS; i++)
            if (!walk->inputs[i] || walk->inputs[i] == tensor) return walk->inputs[i] = tensor, i;
    }
    return -1;
}

static Call *add_call(Walk *walk, CallKind kind, const Tensor *named, const Tensor *input) {
    Call *call = walk->plan->calls + walk->plan->call_count++;
    *call = (Call){.kind = kind,
                   .input = input ? place_of(walk, input) : -1,
                   .output = MOST_INPUTS + walk->at,
                   .ids = -1,
                   .scores = -1};
    if (kind != ATTENTION) memcpy(call->name, named->name, strnlen(named->name, 63));
    strncpy(call->type, engine.ggml_type_name(named->type), sizeof call->type - 1);
    if (input) strncpy(call->input_op, engine.ggml_op_desc(input), sizeof call->input_op - 1);
    return call;
}

static bool is_of_module(const Tensor *tensor, const Call *call) {
    const char *dot = is_leaf(tensor) ? strrchr(tensor->name, '.') : NULL;
    return dot && !strncmp(tensor->name, call->name, dot + 1 - tensor->name);
}

static bool is_lora_term(const Tensor *tensor) {
    return is_op(tensor, "SCALE") && is_op(tensor->src[0], "MUL_MAT") &&
           strstr(tensor->src[0]->src[0]->name, ".lora_");
}

/* Move a recent call's output to this node, if the node applies more of that module's weights. */
static void extend_call(Walk *walk, const Tensor *node) {
    Plan *plan = walk->plan;
    for (int i = plan->call_count - 1; i >= 0 && i >= plan->call_count - RECENT_CALLS; i--) {
        Call *call = plan->calls + i;
        if (call->kind <= MATRIX && walk->nodes[call->output - MOST_INPUTS] == node->src[0] &&
            (is_of_module(node->src[1], call) || is_lora_term(node->src[1])))
            call->output = MOST_INPUTS + walk->at;
    }
}

/* A layer's experts are one call, which ends with the sum of their weighted outputs. */
static void follow_experts(Walk *walk, const Tensor *node, const char *op) {
    const Tensor *a = node->src[0], *b = node->src[1];
    if (!strcmp(op, "MUL_MAT_ID") && is_weight(a) && node->src[2] != walk->routed) {
        walk->routed = node->src[2], walk->weighted = NULL;
        walk->experts = add_call(walk, EXPERTS, a, b);
        walk->experts->ids = place_of(walk, walk->routed), walk->experts->output = -1;
    } else if (!walk->experts) {
        return;
    } else if (!strcmp(op, "MUL") && !strncmp(node->name, "ffn_moe_weighted", 16)) {
        walk->weighted = node, walk->experts->scores = place_of(walk, b);
    } else if (walk->weighted && ((!strcmp(op, "ADD") && b->view_src == walk->weighted) ||
                                  (!strcmp(op, "CONT") && a->view_src == walk->weighted))) {
        walk->experts->output = MOST_INPUTS + walk->at;
    }
}

static void look_at(Walk *walk, const Tensor *node) {
    Plan *plan = walk->plan;
    const Tensor *a = node->src[0], *b = node->src[1];
    const char *op = engine.ggml_op_desc(node);
    if (!strcmp(op, "MUL_MAT")) {
        if (is_weight(a))
            add_call(walk, MATRIX, a, b);
        else if (!is_leaf(a) && a->type != TYPE_F32)
            add_call(walk, ATTENTION, a, NULL)->output = -1;
    } else if (!strcmp(op, "FLASH_ATTN_EXT")) {
        for (int i = 1; i <= 2; i++) add_call(walk, ATTENTION, node->src[i], NULL)->output = -1;
    } else if (!strcmp(op, "GET_ROWS") && is_leaf(b)) {
        if (is_weight(a)) add_call(walk, LOOKUP, a, b);
        if (!strcmp(a->name, "token_embd.weight")) plan->tokens = b;
        if (!plan->outputs && !is_leaf(a->view_src ? a->view_src : a)) plan->outputs = b;
    } else if (!strcmp(op, "MUL") && is_weight(b) && (is_op(a, "RMS_NORM") || is_op(a, "NORM"))) {
        add_call(walk, NORM, b, a->src[0]);
    } else if (!strcmp(op, "MUL") || !strcmp(op, "ADD")) {
        extend_call(walk, node);
    }
    follow_experts(walk, node, op);
    /* A view of such a node has a name with a space in it. */
    if ((!strncmp(node->name, "l_out-", 6) && !strchr(node->name, ' ')) ||
        !strcmp(node->name, "result_output"))
        add_call(walk, RESULT, node, NULL);
}

static void number_taps(Walk *walk, int *taps, int places, Heads heads) {
    Plan *plan = walk->plan;
    for (Call *call = plan->calls; call < plan->calls + plan->call_count; call++) {
        int32_t *slots[] = {&call->input, &call->output, &call->ids, &call->scores};
        for (int i = 0; i < 4; i++)
            if (*slots[i] >= 0) taps[*slots[i]] = 1;
    }
    for (int place = 0; place < places; place++) {
        if (!taps[place]) continue;
        bool is_input = place < MOST_INPUTS;
        plan->input_count += is_input;
        plan->taps[taps[place] = plan->tap_count++] =
            (Tap){is_input ? walk->inputs[place] : walk->nodes[place - MOST_INPUTS]};
    }
    for (Call *call = plan->calls; call < plan->calls + plan->call_count; call++) {
        int32_t *slots[] = {&call->input, &call->output, &call->ids, &call->scores};
        for (int i = 0; i < 4; i++)
            if (*slots[i] >= 0) *slots[i] = taps[*slots[i]];
        if (call->output < 0) continue;
        plan->taps[call->output].is_logits |= !strcmp(call->name, "result_output");
        plan->taps[call->output].is_router |= strstr(call->name, "ffn_gate_inp.") != NULL;
        if (strstr(call->name, ".attn_q.")) plan->taps[call->output].heads = heads.q;
        if (strstr(call->name, ".attn_k.")) plan->taps[call->output].heads = heads.k;
    }
}

Heads interleaved_heads(void *model) {
    const char *listed = getenv("LAYERDIFF_INTERNAL_INTERLEAVED");
    char architecture[64] = "", key[128], q[16] = "", k[16] = "";
    engine.llama_model_meta_val_str(model, "general.architecture", architecture, 64);
    snprintf(key, sizeof key, " %s ", architecture);
    if (!listed || !strstr(listed, key)) return (Heads){0};
    snprintf(key, sizeof key, "%s.attention.head_count", architecture);
    engine.llama_model_meta_val_str(model, key, q, sizeof q);
    engine.llama_model_meta_val_str(model, strcat(key, "_kv"), k, sizeof k);
    return (Heads){atoi(q), atoi(*k ? k : q)};
}

/* Call it before the graph is split among back ends, which replaces inputs with copies. */
void make_plan(Plan *plan, void *graph, Heads heads) {
    free_plan(plan);
    int count = engine.ggml_graph_n_nodes(graph), places = MOST_INPUTS + count;
    int *taps = calloc(places, sizeof *taps);
    plan->calls = malloc(3 * count * sizeof(Call)), plan->taps = malloc(places * sizeof(Tap));
    if (taps && plan->calls && plan->taps) {
        Walk walk = {plan, engine.ggml_graph_nodes(graph)};
        for (; walk.at < count; walk.at++) look_at(&walk, walk.nodes[walk.at]);
        number_taps(&walk, taps, places, heads);
        plan->graph = graph;
        plan->digest = digest_of(plan->calls, plan->call_count * sizeof(Call), 1) >> 1;
    }
    free(taps);
}

void free_plan(Plan *plan) {
    free(plan->calls), free(plan->taps);
    *plan = (Plan){0};
}
