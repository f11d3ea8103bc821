"""A small C++ extension, and three ways to build it."""

IGNORED = "*.so\n__pycache__/\n.pytest_cache/\n*.lock\n"
TEST = "test_ext.py::test_value"
SUITE = {"test_ext.py": "def test_value():\n    import ext\n    assert ext.value() == 1\n"}

MAKE = {
    "Makefile": "ext.so: ext.o\n\t$(CXX) -shared -o $@ $<\n"
    "ext.o: ext.cpp\n"
    "\t$(CXX) -fPIC -I`python3 -c 'import sysconfig; print(sysconfig.get_path(\"include\"))'` -c $<\n"
}
SETUPTOOLS = {
    "setup.py": """
        from setuptools import Extension, setup
        setup(name="ext", py_modules=[], ext_modules=[Extension("ext", ["ext.cpp"])])
    """
}
SCIKIT_BUILD = {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.18)
        project(ext CXX)
        find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
        python_add_library(ext MODULE ext.cpp WITH_SOABI)
        install(TARGETS ext DESTINATION .)
    """,
    "pyproject.toml": """
        build-system = { requires = ["scikit-build-core"], build-backend = "scikit_build_core.build" }
        project = { name = "ext", version = "1" }
        tool.kernlane.build = "pip install -e ."
    """,
}


def returning(value, before=""):
    return {
        "ext.cpp": f"""
            #include <Python.h>
            {before}
            static PyObject *value(PyObject *, PyObject *) {{ return PyLong_FromLong({value}); }}
            static PyMethodDef methods[] = {{{{"value", value, METH_NOARGS, nullptr}}, {{}}}};
            static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "ext", nullptr, -1, methods}};
            PyMODINIT_FUNC PyInit_ext() {{ return PyModule_Create(&module); }}
        """
    }
