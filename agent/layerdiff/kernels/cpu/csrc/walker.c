/* `Tape.enter` and `Tape.exit` for plain modules and plain CPU tensors, which is nearly every call.
 * Anything else goes back to Python; capture/trace/native_tape.py has the other half. */
#include "binding.h"

#include <string.h>
#include <structmember.h>

enum { KNOWN_VIEWS = 32 };

typedef struct {
    Dtype dtype;
    int dims;
    int64_t shape[MAX_DIMS], width;
    PyObject *row_view; /* None where the tensor needs more than a summary */
} KnownView;

typedef struct {
    PyObject_HEAD
    PyObject *stack, *log, *results, *firsts, *context, *current_context, *is_ignored, *item_slots;
    Py_ssize_t chunk_rows, views_seen;
    KnownView views[KNOWN_VIEWS];
} Walker;

static PyObject *slots_name, *is_plain_name, *first_slot, *no_slot;

static bool succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

static bool is_leaf(PyObject *value) {
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
           PyFloat_CheckExact(value) || PyUnicode_CheckExact(value);
}

/* NULL, with an exception set, if Python could not say. */
static KnownView *find_view(Walker *self, PyObject *object, const Tensor *tensor) {
    size_t shape_size = tensor->dims * sizeof(int64_t);
    for (Py_ssize_t i = 0; i < self->views_seen && i < KNOWN_VIEWS; i++) {
        KnownView *known = &self->views[i];
        if (known->dtype == tensor->view.dtype && known->dims == tensor->dims &&
            memcmp(known->shape, tensor->shape, shape_size) == 0)
            return known;
    }
    PyObject *row_view, *answer = PyObject_CallMethod((PyObject *)self, "_plain_view", "(O)", object);
    long long width;
    KnownView *known = NULL;
    if (answer && PyArg_ParseTuple(answer, "OL", &row_view, &width)) {
        known = &self->views[self->views_seen++ % KNOWN_VIEWS];
        Py_XDECREF(known->row_view);
        known->row_view = Py_NewRef(width > 0 && tensor->view.count % width == 0 ? row_view : Py_None);
        known->dtype = tensor->view.dtype, known->dims = tensor->dims, known->width = width;
        memcpy(known->shape, tensor->shape, shape_size);
    }
    Py_XDECREF(answer);
    return known;
}

/* The functions that read return false, with an exception set, only where Python would raise. */

static bool read_in_python(Walker *self, PyObject *slot, PyObject *value, int depth,
                           bool returned) {
    /* Python decides whether a pending exception is the host's. */
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    if (error && traceback) PyException_SetTraceback(error, traceback);
    bool fine = succeeded(PyObject_CallMethod((PyObject *)self, "_read_other", "OOiiO", slot, value,
                                              depth, returned, error ? error : Py_None));
    Py_XDECREF(kind), Py_XDECREF(error), Py_XDECREF(traceback);
    return fine;
}

static bool log_number(Walker *self, Py_ssize_t number) {
    PyObject *entry = PyLong_FromSsize_t(number);
    bool logged = entry && PyList_Append(self->log, entry) == 0;
    Py_XDECREF(entry);
    return logged;
}

static bool read_value(Walker *self, PyObject *slot, PyObject *value, int depth, bool returned) {
    Tensor tensor;
    KnownView *known;
    if (!is_exact_tensor(value) || !read_tensor(value, &tensor) ||
        !(known = find_view(self, value, &tensor)) || known->row_view == Py_None)
        return read_in_python(self, slot, value, depth, returned);
    Job job = {SUMMARIZE, &tensor.view, tensor.view.count / known->width, known->width,
               0,         known->width};
    Table *table = &((Results *)self->results)->rows;
    Py_ssize_t earlier = find_repeat(self->firsts, table, &job);
    Py_ssize_t first = earlier >= 0 ? earlier : append_results(table, &job);
    if (first < 0) return read_in_python(self, slot, value, depth, returned);
    if (PyList_Append(self->log, slot) < 0 || PyList_Append(self->log, known->row_view) < 0)
        return false;
    if (earlier >= 0) return log_number(self, earlier);
    return first <= self->chunk_rows ||
           succeeded(PyObject_CallMethod((PyObject *)self, "seal", NULL));
}

/* Python reorders a tuple that starts with a scalar, which may be a loss. It also reads float8
 * codes together with their scale. */
static bool keeps_order(PyObject *tuple, Py_ssize_t count) {
    Tensor tensor;
    if (count < 2 || is_leaf(PyTuple_GetItem(tuple, 1))) return true;
    return read_tensor(PyTuple_GetItem(tuple, 0), &tensor) && tensor.dims > 0 &&
           (tensor.view.dtype < E4M3FN || tensor.view.dtype > E5M2FNUZ);
}

static bool read_slot(Walker *self, PyObject *slot, PyObject *value, bool returned) {
    if (!PyTuple_CheckExact(value)) return read_value(self, slot, value, 0, returned);
    PyObject *slots = PyObject_CallFunctionObjArgs(self->item_slots, slot, NULL);
    Py_ssize_t count = PyTuple_Size(value);
    bool fine = true;
    if (!slots || count > PyTuple_Size(slots) || !keeps_order(value, count)) {
        fine = read_in_python(self, slot, value, 0, returned);
    } else {
        for (Py_ssize_t i = 0; fine && i < count; i++) {
            PyObject *item = PyTuple_GetItem(value, i), *inner = PyTuple_GetItem(slots, i);
            if (!is_leaf(item) && inner != Py_None)
                fine = read_value(self, inner, item, 1, returned);
        }
    }
    Py_XDECREF(slots);
    return fine;
}

static bool read_inputs(Walker *self, PyObject *info, PyObject *args, PyObject *kwargs) {
    PyObject *slots = PyObject_GetAttr(info, slots_name), *slot, *value;
    Py_ssize_t count = slots ? PyTuple_Size(slots) : -1, given = PyTuple_Size(args), place = 0;
    bool fine = count >= 0;
    for (Py_ssize_t i = 0; fine && i < count && i < given; i++) {
        slot = PyTuple_GetItem(slots, i), value = PyTuple_GetItem(args, i);
        if (!is_leaf(value) && PyUnicode_GetLength(slot) > 0)
            fine = read_slot(self, slot, value, false);
    }
    Py_XDECREF(slots);
    while (fine && PyDict_Next(kwargs, &place, &slot, &value)) {
        if (is_leaf(value)) continue;
        Py_INCREF(slot), Py_INCREF(value);
        PyObject *ignored = PyObject_CallFunctionObjArgs(self->is_ignored, slot, NULL);
        fine = ignored && (ignored == Py_True || read_slot(self, slot, value, false));
        Py_XDECREF(ignored);
        Py_DECREF(slot), Py_DECREF(value);
    }
    return fine;
}

static bool is_ready_for(Walker *self, PyObject *info) {
    PyObject *plain = PyObject_GetAttr(info, is_plain_name);
    if (!plain) PyErr_Clear();
    Py_XDECREF(plain);
    return plain == Py_True && self->stack && self->log && self->current_context &&
           self->is_ignored && self->item_slots && self->firsts && self->results &&
           (PyObject *)Py_TYPE(self->results) == results_type;
}

static PyObject *enter(Walker *self, PyObject *const *given, Py_ssize_t count) {
    if (count != 3 && count != 4) return PyErr_Format(PyExc_TypeError, "expected 3 or 4 arguments");
    PyObject *info = given[0], *args = given[1], *kwargs = given[2],
             *tags = count == 4 ? given[3] : Py_None;
    if (!PyTuple_CheckExact(args) || !PyDict_CheckExact(kwargs) || !is_ready_for(self, info))
        return PyObject_CallMethod((PyObject *)self, "_enter_other", "OOOO", info, args, kwargs,
                                   tags);
    if (PyList_Append(self->stack, info) < 0 || PyList_Append(self->log, info) < 0) return NULL;
    tags = tags == Py_None ? PyObject_CallNoArgs(self->current_context) : Py_NewRef(tags);
    bool fine = tags && (tags == self->context || PyList_Append(self->log, tags) == 0);
    Py_XDECREF(tags);
    return fine && read_inputs(self, info, args, kwargs) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *leave(Walker *self, PyObject *output) {
    Py_ssize_t depth = self->stack && PyList_Check(self->stack) ? PyList_Size(self->stack) : 0;
    bool is_tuple = PyTuple_CheckExact(output);
    if (!depth || !(is_tuple || is_exact_tensor(output)) ||
        !is_ready_for(self, PyList_GetItem(self->stack, depth - 1)))
        return PyObject_CallMethod((PyObject *)self, "_exit_other", "(O)", output);
    if (PyList_SetSlice(self->stack, depth - 1, depth, NULL) < 0 ||
        PyList_Append(self->log, Py_None) < 0)
        return NULL;
    return read_slot(self, is_tuple ? no_slot : first_slot, output, true) ? Py_NewRef(Py_None)
                                                                          : NULL;
}

/* No member leads back to the walker, so it needs no part in garbage collection. */
static void destroy(Walker *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject *members[] = {self->stack,      self->log,        self->results,         self->context,
                           self->is_ignored, self->item_slots, self->current_context, self->firsts};
    for (size_t i = 0; i < sizeof members / sizeof *members; i++) Py_XDECREF(members[i]);
    for (int i = 0; i < KNOWN_VIEWS; i++) Py_XDECREF(self->views[i].row_view);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

bool prepare_walker(void) {
    return (slots_name = PyUnicode_InternFromString("slots")) &&
           (is_plain_name = PyUnicode_InternFromString("is_plain")) &&
           (first_slot = PyUnicode_InternFromString("0")) &&
           (no_slot = PyUnicode_InternFromString(""));
}

static PyMemberDef members[] = {
    {"stack", T_OBJECT_EX, offsetof(Walker, stack)},
    {"context", T_OBJECT_EX, offsetof(Walker, context)},
    {"_log", T_OBJECT_EX, offsetof(Walker, log)},
    {"_results", T_OBJECT_EX, offsetof(Walker, results)},
    {"_firsts", T_OBJECT_EX, offsetof(Walker, firsts)},
    {"_current_context", T_OBJECT_EX, offsetof(Walker, current_context)},
    {"_is_ignored", T_OBJECT_EX, offsetof(Walker, is_ignored)},
    {"_item_slots", T_OBJECT_EX, offsetof(Walker, item_slots)},
    {"_chunk_rows", T_PYSSIZET, offsetof(Walker, chunk_rows)},
    {NULL},
};

static PyMethodDef methods[] = {
    {"enter", (PyCFunction)(void *)enter, METH_FASTCALL, NULL},
    {"exit", (PyCFunction)leave, METH_O, NULL},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, destroy},
    {Py_tp_members, members},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec walker_spec = {"layerdiff.kernels.cpu._native.Walker", sizeof(Walker), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
