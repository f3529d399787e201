/* Most inputs are an earlier output. Hashing shows that at a third of a summary's cost, and no
 * rows are stored twice. It goes by content, never by address, so equal passes give equal logs. */
#include "binding.h"

/* Below both, a summary costs less than the search. */
enum { FEWEST_ELEMENTS = 4096, FEWEST_ROWS = 32 };

static bool has_equal_hashes(const Table *table, Py_ssize_t first, Job job) {
    uint64_t *hashes = PyMem_Malloc(job.rows * sizeof *hashes);
    bool equal = hashes && first + job.rows <= table->count && first + job.rows <= table->capacity;
    job.kind = HASHES, job.results = hashes;
    if (equal) run_job(&job);
    for (int64_t row = 0; equal && row < job.rows; row++)
        equal = hashes[row] == ((const Row *)table->items)[first + row].hash;
    PyMem_Free(hashes);
    return equal;
}

Py_ssize_t find_repeat(PyObject *firsts, const Table *table, const Job *job) {
    if (job->rows < 2 || (job->view->count < FEWEST_ELEMENTS && job->rows < FEWEST_ROWS)) return -1;
    /* The last row, because the first is often padding or the same opening token. */
    uint64_t last = hash_row(job->view, job->view->count - job->width, job->width);
    PyObject *key = Py_BuildValue("KLLi", (unsigned long long)last, (long long)job->rows,
                                  (long long)job->width, (int)job->view->dtype);
    PyObject *known = key ? PyDict_GetItemWithError(firsts, key) : NULL;
    Py_ssize_t first = known ? PyLong_AsSsize_t(known) : -1;
    if (first < 0 || !has_equal_hashes(table, first, *job)) {
        PyObject *next = key && !PyErr_Occurred() ? PyLong_FromSsize_t(table->count) : NULL;
        if (!next || PyDict_SetItem(firsts, key, next) < 0) PyErr_Clear();
        Py_XDECREF(next);
        first = -1;
    }
    Py_XDECREF(key);
    return first;
}
