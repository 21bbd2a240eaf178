// The `_C` module: build facts, launch plans, the overlap rules and the meaning of CUDA's errors.
// Importing it registers the ops. PyTorch's headers hold their own copy of pybind11, so this file
// must not see them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "binding/runtime.h"
#include "common/cpu.h"
#include "common/cuda_errors.h"
#include "common/layout.h"
#include "common/variant.h"
#include "engines/backward/plan.h"
#include "engines/elementwise/plan.h"
#include "engines/row/plan.h"

namespace py = pybind11;
using namespace ditfuse;

namespace {

// Overlap depends on the size of an element, not on its type.
Layout make_layout(uintptr_t address, int element_size, const std::vector<int64_t>& sizes,
                   const std::vector<int64_t>& strides) {
  const DType dtype = element_size == 2   ? DType::kInt16
                      : element_size == 4 ? DType::kInt32
                                          : DType::kInt64;
  Axes axes;
  for (size_t i = 0; i < sizes.size(); ++i)
    axes.push_back({sizes[i], strides.at(i) * element_size});
  return Layout::of(reinterpret_cast<char*>(address), dtype, std::move(axes));
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  m.attr("version") = DITFUSE_VERSION;
  m.attr("cuda_version") = DITFUSE_CUDA_VERSION;
  m.attr("cuda_architectures") = DITFUSE_CUDA_ARCHITECTURES;
  m.attr("cpu_instructions") = cpu_has_avx2() ? "AVX2" : "baseline";

  py::class_<RowPlan>(m, "RowPlan")
      .def_readonly("threads_per_row", &RowPlan::threads_per_row)
      .def_readonly("vectors_per_thread", &RowPlan::vectors_per_thread)
      .def_readonly("group_size", &RowPlan::group_size)
      .def_readonly("elements_per_thread", &RowPlan::elements_per_thread);
  m.def("plan_row", &plan_row, py::arg("width"), py::arg("element_size"),
        py::arg("packable") = true, py::arg("dense") = true);

  m.def("plan_backward", &plan_backward, py::arg("width"), py::arg("element_size"),
        py::arg("packable") = true);

  py::class_<ElementwisePlan>(m, "ElementwisePlan")
      .def_readonly("segments", &ElementwisePlan::segments)
      .def_readonly("threads_per_row", &ElementwisePlan::threads_per_row)
      .def_readonly("rows_per_block", &ElementwisePlan::rows_per_block);
  m.def("plan_elementwise", &plan_elementwise, py::arg("width"), py::arg("elements_per_thread"));

  py::class_<Layout>(m, "Layout").def(py::init(&make_layout));
  m.def("may_overlap", &may_overlap);
  m.def("may_overlap_itself", &may_overlap_itself);

  m.def("launch_counts", &Variant::launch_counts);
  m.def("cuda_problem", [](int device) { return cuda_support(device).problem; });
  m.def("permanent_problem", [](int code, const std::string& text, const std::string& card,
                                const std::string& architecture, int toolkit_major) {
    return permanent_problem({code, text}, {card, architecture}, toolkit_major);
  });
  m.def("overlaps_launches", [](int device) { return cuda_support(device).overlaps_launches; });
}
