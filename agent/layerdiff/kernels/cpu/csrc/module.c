/* layerdiff.kernels.cpu._native; _native.pyi documents it. */
#include "binding.h"

#include <string.h>

static const Loops *supported[3];
static int supported_count;

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(supported_count);
    for (int i = 0; names && i < supported_count; i++) {
        PyObject *name = PyUnicode_FromString(supported[i]->name);
        if (name)
            PyList_SetItem(names, i, name);
        else
            Py_CLEAR(names);
    }
    return names;
}

static PyObject *use_instruction_set(PyObject *module, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (int i = 0; i < supported_count; i++)
        if (strcmp(name, supported[i]->name) == 0) return loops = supported[i], Py_NewRef(Py_None);
    return PyErr_Format(PyExc_ValueError, "this processor does not run %s", name);
}

static PyObject *summarize_pieces(PyObject *module, PyObject *args) {
    PyObject *object;
    long long piece;
    Tensor tensor;
    if (!PyArg_ParseTuple(args, "OL", &object, &piece)) return NULL;
    if (piece <= 0 || !read_tensor(object, &tensor))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    Job job = {PIECES, &tensor.view, (tensor.view.count - 1) / piece + 1, piece, 0, piece, NULL};
    PyObject *rows = PyByteArray_FromStringAndSize(NULL, job.rows * sizeof(Row));
    if (rows) job.results = PyByteArray_AsString(rows), run_job(&job);
    return rows;
}

static PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"use_instruction_set", use_instruction_set, METH_VARARGS, NULL},
    {"summarize_pieces", summarize_pieces, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "layerdiff.kernels.cpu._native", NULL, -1,
                                 functions};

/* The reference that this returns is never given up. */
static PyObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    return type && PyModule_AddType(module, (PyTypeObject *)type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
    supported_count = supported_loops(supported);
    loops = supported[0];
    prepare_keys();
    prepare_float8();
    PyObject *module = PyModule_Create(&definition);
    if (!module || !prepare_walker() || !(results_type = add_type(module, &results_spec)) ||
        !add_type(module, &walker_spec))
        Py_CLEAR(module);
    return module;
}
