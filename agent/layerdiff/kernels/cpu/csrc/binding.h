/* What the Python-facing files share. They use the limited API and nothing of torch's. */
#ifndef LAYERDIFF_BINDING_H
#define LAYERDIFF_BINDING_H

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include "kernel.h"

/* tensor.c */

typedef struct {
    View view;
    int dims;
    int64_t shape[MAX_DIMS];
} Tensor;

PyObject *configure(PyObject *module, PyObject *args);
bool is_exact_tensor(PyObject *object);
/* True for a plain, real CPU tensor that has values. Otherwise false, with an exception set only
 * if Python code raised it. */
bool read_tensor(PyObject *object, Tensor *tensor);

/* jobs.c */

typedef struct {
    enum { SUMMARIZE, LOGITS, PIECES, HASHES } kind;
    const View *view;
    int64_t rows, width, start, stop; /* columns start to stop of [rows, width] */
    void *results;
} Job;

typedef void (*Task)(int64_t begin, int64_t end, void *job);
extern int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Task task, void *job);

/* A large job runs without the interpreter lock, on torch's threads where those are offered. */
void run_job(Job *job);

/* results.c */

typedef struct {
    PyObject *bytes; /* a bytearray with room for `capacity` items */
    char *items;
    Py_ssize_t item_size, count, capacity, writers;
} Table;

typedef struct {
    PyObject_HEAD
    Table rows, top;
} Results;

extern PyType_Spec results_spec;
extern PyObject *results_type;
/* Runs the job into the table. Returns the index of its first result, or -1 with an exception. */
Py_ssize_t append_results(Table *table, Job *job);

/* repeats.c */

/* Where the table has this job's rows already, or -1. `firsts` is a dict that only this uses. */
Py_ssize_t find_repeat(PyObject *firsts, const Table *table, const Job *job);

/* walker.c */

extern PyType_Spec walker_spec;
bool prepare_walker(void);

#endif
