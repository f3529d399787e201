/* Finds a torch tensor's memory: through DLPack's C exchange API, or else through its attributes.
 */
#include "binding.h"

/* These two mirror the binary layout of DLPack 1.x. */
typedef struct {
    char *data;
    int32_t device_type, device_id, dims;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    uint32_t major, minor;
    void *previous, *allocate, *export_owned, *import_owned;
    int (*describe)(void *object, DLTensor *out);
} DLExchange;

enum { DL_CPU = 1, DL_PINNED = 3 };

static int (*describe)(void *object, DLTensor *out);
static PyObject *tensor_type, *parameter_type, *dtype_codes;
static PyObject *is_neg, *data_ptr, *stride, *storage_offset; /* unbound methods */
static PyObject *is_cpu_name, *dtype_name, *shape_name;

static bool keep(PyObject **slot, PyObject *value) {
    Py_XDECREF(*slot);
    return (*slot = value) != NULL;
}

PyObject *configure(PyObject *module, PyObject *args) {
    PyObject *tensor, *parameter, *codes, *capsule;
    unsigned long long parallel_for_address;
    if (!PyArg_ParseTuple(args, "OOO!OK", &tensor, &parameter, &PyDict_Type, &codes, &capsule,
                          &parallel_for_address))
        return NULL;
    if (!keep(&is_neg, PyObject_GetAttrString(tensor, "is_neg")) ||
        !keep(&data_ptr, PyObject_GetAttrString(tensor, "data_ptr")) ||
        !keep(&stride, PyObject_GetAttrString(tensor, "stride")) ||
        !keep(&storage_offset, PyObject_GetAttrString(tensor, "storage_offset")) ||
        !keep(&is_cpu_name, PyUnicode_InternFromString("is_cpu")) ||
        !keep(&dtype_name, PyUnicode_InternFromString("dtype")) ||
        !keep(&shape_name, PyUnicode_InternFromString("shape")))
        return NULL;
    keep(&dtype_codes, Py_NewRef(codes));
    keep(&tensor_type, Py_NewRef(tensor));
    keep(&parameter_type, Py_NewRef(parameter));
    parallel_for = (void *)(uintptr_t)parallel_for_address;
    describe = NULL;
    if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        const DLExchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        if (exchange->major == 1) describe = exchange->describe;
    }
    return PyBool_FromLong(describe != NULL);
}

/* The helpers below take over a new reference, which may be NULL after an error. */

static bool is(PyObject *value, PyObject *expected) {
    Py_XDECREF(value);
    return value == expected;
}

static int64_t integer(PyObject *value) {
    int64_t result = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return result;
}

static int integers(PyObject *tuple, int64_t *values) {
    Py_ssize_t count = tuple ? PyTuple_Size(tuple) : -1;
    if (count > MAX_DIMS) count = -1;
    for (Py_ssize_t i = 0; i < count; i++)
        if ((values[i] = PyLong_AsLongLong(PyTuple_GetItem(tuple, i))) < 0) count = -1;
    Py_XDECREF(tuple);
    return (int)count;
}

static PyObject *call(PyObject *method, PyObject *object) {
    return PyObject_CallFunctionObjArgs(method, object, NULL);
}

static Dtype dlpack_dtype(int code, int bits) {
    switch (code) {
    case 0:
        return bits == 8    ? INT8
               : bits == 16 ? INT16
               : bits == 32 ? INT32
               : bits == 64 ? INT64
                            : DTYPES;
    case 1:
        return bits == 8    ? UINT8
               : bits == 16 ? UINT16
               : bits == 32 ? UINT32
               : bits == 64 ? UINT64
                            : DTYPES;
    case 2: return bits == 32 ? FLOAT32 : bits == 16 ? FLOAT16 : bits == 64 ? FLOAT64 : DTYPES;
    case 4: return bits == 16 ? BFLOAT16 : DTYPES;
    case 6: return bits == 8 ? BOOL : DTYPES;
    default: return code >= 10 && code <= 14 && bits == 8 ? (Dtype)(E4M3FN + code - 10) : DTYPES;
    }
}

static bool read_through_dlpack(PyObject *object, Tensor *tensor) {
    DLTensor found;
    if (describe(object, &found) != 0) return false;
    Dtype dtype = dlpack_dtype(found.code, found.bits);
    if ((found.device_type != DL_CPU && found.device_type != DL_PINNED) || dtype == DTYPES ||
        found.lanes != 1 || found.dims > MAX_DIMS || !found.data || (found.dims && !found.strides))
        return false;
    tensor->dims = found.dims;
    for (int dim = 0; dim < found.dims; dim++) tensor->shape[dim] = found.shape[dim];
    return view_init(&tensor->view, found.data + found.byte_offset, dtype, found.dims, found.shape,
                     found.strides);
}

static bool read_through_attributes(PyObject *object, Tensor *tensor) {
    int64_t strides[MAX_DIMS], address;
    if (!is(PyObject_GetAttr(object, is_cpu_name), Py_True)) return false;
    PyObject *dtype = PyObject_GetAttr(object, dtype_name);
    PyObject *code = dtype ? PyDict_GetItem(dtype_codes, dtype) : NULL;
    Py_XDECREF(dtype);
    return code && (address = integer(call(data_ptr, object))) > 0 &&
           (tensor->dims = integers(PyObject_GetAttr(object, shape_name), tensor->shape)) >= 0 &&
           integers(call(stride, object), strides) == tensor->dims &&
           view_init(&tensor->view, (const char *)(uintptr_t)address, (Dtype)PyLong_AsLong(code),
                     tensor->dims, tensor->shape, strides);
}

/* A view of a freed storage has its offset for an address. Real memory rarely lies that low. */
static bool was_freed(PyObject *object, const View *view) {
    uint64_t address = (uintptr_t)view->data;
    if (address >> 40) return false;
    int64_t offset = integer(call(storage_offset, object));
    return offset < 0 || (uint64_t)offset * item_size(view->dtype) == address;
}

bool is_exact_tensor(PyObject *object) { return (PyObject *)Py_TYPE(object) == tensor_type; }

bool read_tensor(PyObject *object, Tensor *tensor) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != tensor_type && type != parameter_type) return false;
    if ((describe ? read_through_dlpack : read_through_attributes)(object, tensor) &&
        tensor->view.count && !was_freed(object, &tensor->view) &&
        is(call(is_neg, object), Py_False))
        return true;
    /* A torch mode runs Python code here, where the host's signal handler may have raised. */
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_Restore(kind, error, traceback);
    if (!traceback) PyErr_Clear();
    return false;
}
