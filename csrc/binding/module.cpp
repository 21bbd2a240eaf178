// The `_C` module: build facts and launch plans. Importing it registers the ops.
// PyTorch's headers hold their own copy of pybind11, so this file must not see them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "binding/runtime.h"
#include "common/cpu.h"
#include "common/variant.h"
#include "map/plan.h"
#include "row/plan.h"

namespace py = pybind11;
using namespace ditfuse;

PYBIND11_MODULE(_C, m) {
  m.attr("version") = DITFUSE_VERSION;
  m.attr("cuda_version") = DITFUSE_CUDA_VERSION;
  m.attr("cuda_architectures") = DITFUSE_CUDA_ARCHITECTURES;
  m.attr("cpu_instructions") = cpu_has_avx2() ? "AVX2" : "baseline";

  py::class_<RowPlan>(m, "RowPlan")
      .def_readonly("lanes", &RowPlan::lanes)
      .def_readonly("packs", &RowPlan::packs);
  m.def("plan_row", &plan_row, py::arg("width"), py::arg("element_size"),
        py::arg("packable") = true);

  py::class_<MapPlan>(m, "MapPlan")
      .def_readonly("segments", &MapPlan::segments)
      .def_readonly("lanes", &MapPlan::lanes);
  m.def("plan_map", &plan_map, py::arg("width"), py::arg("elements_per_thread"));

  m.def("launch_counts", &Variant::launch_counts);
  m.def("cuda_problem", [](int device) { return cuda_support(device).problem; });
}
