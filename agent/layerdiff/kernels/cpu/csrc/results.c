/* The growing tables that one pass's summaries are written to. */
#include "binding.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

PyObject *results_type;

/* A long prefill would take ten thousand page faults. NumPy does the same for its large arrays. */
static void ask_for_huge_pages(char *start, size_t size) {
#ifdef MADV_HUGEPAGE
    if (size < 4 << 20) return;
    size_t before = (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
    madvise(start - before, size + before, MADV_HUGEPAGE);
#endif
}

/* A large job writes without the interpreter lock, and the table must not move meanwhile. */
static void wait_for_writers(const Table *table) {
    while (table->writers) {
        Py_BEGIN_ALLOW_THREADS
        sched_yield();
        Py_END_ALLOW_THREADS
    }
}

static bool resize(Table *table, Py_ssize_t capacity) {
    if (!table->bytes && !(table->bytes = PyByteArray_FromStringAndSize(NULL, 0))) return false;
    if (capacity > PY_SSIZE_T_MAX / table->item_size) return PyErr_NoMemory(), false;
    if (PyByteArray_Resize(table->bytes, capacity * table->item_size) < 0) return false;
    table->items = PyByteArray_AsString(table->bytes), table->capacity = capacity;
    ask_for_huge_pages(table->items, capacity * table->item_size);
    return true;
}

static char *make_room(Table *table, Py_ssize_t count) {
    wait_for_writers(table);
    Py_ssize_t needed = table->count + count;
    if (needed > table->capacity && !resize(table, needed + needed / 2)) return NULL;
    return table->items + table->count * table->item_size;
}

Py_ssize_t append_results(Table *table, Job *job) {
    if (!(job->results = make_room(table, job->rows))) return -1;
    Py_ssize_t first = table->count;
    table->count += job->rows;
    table->writers++;
    run_job(job);
    table->writers--;
    return first;
}

static PyObject *add_job(Table *table, Job job, PyObject *const *args, Py_ssize_t count) {
    Tensor tensor;
    if (count != 2 && count != 4) return PyErr_Format(PyExc_TypeError, "expected 2 or 4 arguments");
    job.stop = job.width = PyLong_AsLongLong(args[1]);
    if (count == 4) job.start = PyLong_AsLongLong(args[2]), job.stop = PyLong_AsLongLong(args[3]);
    if (PyErr_Occurred()) return NULL;
    if (job.start < 0 || job.start >= job.stop || job.stop > job.width ||
        !read_tensor(args[0], &tensor) || tensor.view.count % job.width ||
        (job.kind == LOGITS && !is_narrow_float(tensor.view.dtype)))
        return PyErr_Occurred() ? NULL : PyLong_FromLong(-1);
    job.view = &tensor.view, job.rows = tensor.view.count / job.width;
    Py_ssize_t first = append_results(table, &job);
    return first < 0 ? NULL : PyLong_FromSsize_t(first);
}

static PyObject *add(Results *self, PyObject *const *args, Py_ssize_t count) {
    return add_job(&self->rows, (Job){.kind = SUMMARIZE}, args, count);
}

static PyObject *add_logits(Results *self, PyObject *const *args, Py_ssize_t count) {
    return add_job(&self->top, (Job){.kind = LOGITS}, args, count);
}

static PyObject *reserve(Table *table, PyObject *argument) {
    Py_ssize_t count = PyLong_AsSsize_t(argument);
    if (count < 0 || count > PY_SSIZE_T_MAX / 4 - table->count)
        return PyErr_Occurred() ? NULL
                                : PyErr_Format(PyExc_ValueError, "cannot reserve %zd", count);
    table->count += count;
    return PyLong_FromSsize_t(table->count - count);
}

static PyObject *reserve_rows(Results *self, PyObject *count) {
    return reserve(&self->rows, count);
}
static PyObject *reserve_top(Results *self, PyObject *count) { return reserve(&self->top, count); }

static PyObject *take(Results *self, PyObject *unused) {
    Table *tables[] = {&self->rows, &self->top};
    for (int i = 0; i < 2; i++) {
        wait_for_writers(tables[i]);
        if (!resize(tables[i], tables[i]->count)) return NULL;
    }
    return PyTuple_Pack(2, self->rows.bytes, self->top.bytes);
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Results *self = (Results *)PyType_GenericAlloc(type, 0);
    if (self) self->rows.item_size = sizeof(Row), self->top.item_size = sizeof(Top);
    return (PyObject *)self;
}

static void destroy(Results *self) {
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
    Py_XDECREF(self->rows.bytes);
    Py_XDECREF(self->top.bytes);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"add", (PyCFunction)(void *)add, METH_FASTCALL, NULL},
    {"add_logits", (PyCFunction)(void *)add_logits, METH_FASTCALL, NULL},
    {"reserve_rows", (PyCFunction)reserve_rows, METH_O, NULL},
    {"reserve_top", (PyCFunction)reserve_top, METH_O, NULL},
    {"take", (PyCFunction)take, METH_NOARGS, NULL},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, create},
    {Py_tp_dealloc, destroy},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec results_spec = {"layerdiff.kernels.cpu._native.Results", sizeof(Results), 0,
                            Py_TPFLAGS_DEFAULT, slots};
