from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

# Optional, so that a server without a compiler can install everything but the batch planner.
merge = Pybind11Extension("ctx_engine.planning._merge", ["csrc/merge.cpp"], cxx_std=17, optional=True)
setup(ext_modules=[merge])
