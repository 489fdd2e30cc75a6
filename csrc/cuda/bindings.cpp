#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "launch.h"

PYBIND11_MODULE(_cuda, module) {
  // A launch blocks while the device's queue is full, so other Python threads must be able to run.
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.attr("INTERFACE_VERSION") = haframe::kInterfaceVersion;
  module.def("build_info", &haframe::build_info);
  module.def("prepare_device", &haframe::prepare_device, without_gil);
  module.def("launch", &haframe::launch, without_gil);
}
