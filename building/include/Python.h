/* The part of CPython's stable ABI that cffi's binding uses. It stands in for Python's own headers
 * where they are not installed, and in builds for other platforms. */
#include <assert.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <malloc.h>
#define IMPORTED __declspec(dllimport) extern
#define PyMODINIT_FUNC __declspec(dllexport) PyObject *
#else
#define IMPORTED __attribute__((visibility("default"))) extern
#define PyMODINIT_FUNC __attribute__((visibility("default"))) PyObject *
#endif

typedef struct PyObject PyObject;
typedef struct PyThreadState PyThreadState;
typedef intptr_t Py_ssize_t;

/* extension.py reads the names of these, to link with Windows' python3.dll. */
IMPORTED PyObject _Py_NoneStruct;
IMPORTED int PyArg_UnpackTuple(PyObject *, const char *, Py_ssize_t, Py_ssize_t, ...);
IMPORTED PyObject *PyBool_FromLong(long);
IMPORTED PyObject *PyErr_Occurred(void);
IMPORTED void PyEval_RestoreThread(PyThreadState *);
IMPORTED PyThreadState *PyEval_SaveThread(void);
IMPORTED double PyFloat_AsDouble(PyObject *);
IMPORTED PyObject *PyFloat_FromDouble(double);
IMPORTED PyObject *PyImport_ImportModule(const char *);
IMPORTED PyObject *PyLong_FromLong(long);
IMPORTED PyObject *PyLong_FromLongLong(long long);
IMPORTED PyObject *PyLong_FromUnsignedLong(unsigned long);
IMPORTED PyObject *PyLong_FromUnsignedLongLong(unsigned long long);
IMPORTED PyObject *PyLong_FromVoidPtr(void *);
IMPORTED PyObject *PyObject_CallMethod(PyObject *, const char *, const char *, ...);
IMPORTED void PyObject_Free(void *);
IMPORTED void *PyObject_Malloc(size_t);
IMPORTED void Py_DecRef(PyObject *);
IMPORTED void Py_FatalError(const char *);
IMPORTED void Py_IncRef(PyObject *);

#define Py_None (&_Py_NoneStruct)
#define Py_INCREF Py_IncRef
#define Py_DECREF Py_DecRef
#define Py_XDECREF Py_DecRef

/* clang-format off */
#define Py_BEGIN_ALLOW_THREADS { PyThreadState *saved_thread = PyEval_SaveThread();
#define Py_END_ALLOW_THREADS PyEval_RestoreThread(saved_thread); }
/* clang-format on */
