// The Python module. It asks tensors for their addresses, and does not link against torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <utility>
#include <vector>

#include "calls.h"

namespace py = pybind11;
using namespace haframe;

namespace {

// Looked up once, when the module loads.
PyObject* data_ptr;
py::handle dtypes[4];  // in the order of DType

// A Python value, which converts to the type of the field that it is given for.
struct Value {
  py::handle object;

  Value operator[](size_t index) const {  // of a tuple
    PyObject* item = PyTuple_GetItem(object.ptr(), index);
    if (!item) throw py::error_already_set();
    return {item};
  }

  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  operator Number() const {
    return object.cast<Number>();
  }

  // A tensor, or None. A fake or wrapped tensor has no address.
  template <class Element>
  operator Element*() const {
    if (object.is_none()) return nullptr;
    const auto address = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(object.ptr(), data_ptr));
    if (!address) throw py::error_already_set();
    if (void* data = PyLong_AsVoidPtr(address.ptr())) return static_cast<Element*>(data);
    throw py::value_error("expected a tensor with data in memory");
  }

  operator const Plan*() const { return &object.cast<const Plan&>(); }
  operator Reduction() const { return Reduction(object.cast<int>()); }

  operator DType() const {
    for (int index = 0; index < 4; ++index) {
      if (object.is(dtypes[index])) return DType(index);
    }
    throw py::type_error("expected float32, bfloat16, float16 or float64");
  }

  operator Objective() const {
    const Value& field = *this;
    const double* term_weights = field[3];
    return {field[0], field[1], field[2], term_weights[0], term_weights[1], field[4], field[5], field[6]};
  }

  operator Affine() const {
    const Value matrix = (*this)[0];
    const py::object dtype = matrix.object.attr("dtype");
    return {Value{dtype}, matrix.size(0), matrix.size(1), matrix, (*this)[1]};
  }

  operator Links() const { return {(*this)[0], (*this)[1], (*this)[0].size(1)}; }

  int64_t size(int dim) const { return object.attr("shape")[py::int_(dim)].cast<int64_t>(); }
};

// A method whose arguments are the fields of the kernel's Call, in their order.
template <class Call, size_t... Field>
auto method(void (*Kernels::*kernel)(const Call&), std::index_sequence<Field...>) {
  return [kernel](const Kernels& kernels, const py::args& arguments) {
    if (arguments.size() != sizeof...(Field)) throw py::type_error("the arguments do not fit the kernel");
    const Call call{Value{arguments}[Field]...};
    const py::gil_scoped_release unlocked;
    (kernels.*kernel)(call);
  };
}

template <size_t Count>
constexpr std::make_index_sequence<Count> kFields{};

template <class T>
std::vector<T> values(const py::object& owner, const char* name) {
  const auto array = owner.attr(name).cast<py::array_t<T, py::array::c_style | py::array::forcecast>>();
  return {array.data(), array.data() + array.size()};
}

Plan make_plan(const py::object& tables, int32_t piece_size, bool is_shard) {
  const py::object nodes = tables.attr("nodes");
  const auto ints = values<int32_t>;
  const auto floats = [&](const char* name) { return values<double>(tables, name); };
  return Plan({ints(nodes, "parent"), ints(nodes, "begin"), ints(nodes, "end"), ints(nodes, "leaves"),
               floats("rho"), floats("theta"), floats("weight"), floats("leaf_weight"), ints(tables, "signs"),
               ints(tables, "positions"), is_shard ? std::vector<int32_t>() : ints(tables, "ancestor_spans"),
               tables.attr(is_shard ? "total_classes" : "num_classes").cast<int32_t>(), is_shard},
              piece_size);
}

// Those that this processor runs, the best first.
py::dict instruction_sets() {
  py::dict sets;
#ifdef HAFRAME_X86
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // these imply F16C
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets["avx512"] = avx512::kKernels;
  }
  if (avx2) sets["avx2"] = avx2::kKernels;
#endif
  sets["portable"] = portable::kKernels;
  return sets;
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  data_ptr = PyUnicode_InternFromString("data_ptr");
  py::handle* dtype = dtypes;
  for (const char* name : {"float32", "bfloat16", "float16", "float64"})
    *dtype++ = py::getattr(py::module_::import("torch"), name).release();

  module.attr("INTERFACE_VERSION") = 5;
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init(&make_plan))
      .def_readonly("parts", &Plan::parts);
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("tree_loss", method(&Kernels::tree_loss, kFields<14>))
      .def("shard_top", method(&Kernels::shard_top, kFields<11>))
      .def("tree_product", method(&Kernels::tree_product, kFields<7>))
      .def("dense_rows", method(&Kernels::dense_rows, kFields<14>))
      .def("scale_rows", method(&Kernels::scale_rows, kFields<8>))
      .def("gather", method(&Kernels::gather, kFields<6>))
      .def("scatter", method(&Kernels::scatter, kFields<4>))
      .def("add_product", method(&Kernels::add_product, kFields<5>))
      .def("gram", method(&Kernels::gram, kFields<4>))
      .def("draw", method(&Kernels::draw, kFields<16>))
      .def_readonly("panel_bytes", &Kernels::panel_bytes)
      .def_readonly("strip_rows", &Kernels::strip_rows)
      .def_readonly("tile_rows", &Kernels::tile_rows);
  module.attr("INSTRUCTION_SETS") = instruction_sets();
}
