/* cffi's binding includes this before Python.h, and needs nothing from it. */
