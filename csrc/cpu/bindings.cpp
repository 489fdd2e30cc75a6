// The Python module. It takes addresses and sizes, and does not link against torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "calls.h"
#include "shard_top.h"

namespace py = pybind11;
using namespace haframe;

namespace {

using Address = uintptr_t;
using InstructionSets = std::vector<std::pair<std::string, const Kernels*>>;

// Those that this processor runs, the best first.
InstructionSets find_instruction_sets() {
  InstructionSets sets;
#ifdef HAFRAME_X86
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // these imply F16C
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.emplace_back("avx512", &avx512::kKernels);
  }
  if (avx2) sets.emplace_back("avx2", &avx2::kKernels);
#endif
  sets.emplace_back("portable", &portable::kKernels);
  return sets;
}

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// A fake or wrapped tensor has no address.
template <class T = void>
T* required(Address address) {
  if (address == 0) throw py::value_error("expected a tensor with data in memory");
  return pointer<T>(address);
}

template <class T>
std::vector<T> values(const py::handle& source) {
  const auto array = source.cast<py::array_t<T, py::array::c_style | py::array::forcecast>>();
  return {array.data(), array.data() + array.size()};
}

Plan make_plan(const py::object& tables, int32_t piece_size, bool is_shard) {
  const py::object nodes = tables.attr("nodes");
  const auto ints = [&](const py::object& owner, const char* name) {
    return values<int32_t>(owner.attr(name));
  };
  const auto floats = [&](const char* name) { return values<double>(tables.attr(name)); };
  return Plan({ints(nodes, "parent"), ints(nodes, "begin"), ints(nodes, "end"), ints(nodes, "leaves"),
               floats("rho"), floats("theta"), floats("weight"), floats("leaf_weight"), ints(tables, "signs"),
               ints(tables, "positions"), is_shard ? std::vector<int32_t>() : ints(tables, "ancestor_spans"),
               tables.attr(is_shard ? "total_classes" : "num_classes").cast<int32_t>(), is_shard},
              piece_size);
}

// target, whether it is probabilities, weight, alpha and beta, smoothing, ignore_index, partial_labels
using ObjectiveArguments = std::tuple<Address, bool, Address, Address, double, int64_t, bool>;

Objective checked_objective(const ObjectiveArguments& arguments, int64_t rows, int64_t classes,
                            int64_t ancestors = 0) {
  const auto [target, soft, weight, factors, smoothing, ignore_index, partial_labels] = arguments;
  const int64_t* labels = soft ? nullptr : required<int64_t>(target);
  const int64_t count = classes + (partial_labels ? ancestors : 0);
  for (int64_t row = 0; labels && row < rows; ++row) {
    if (labels[row] != ignore_index && (labels[row] < 0 || labels[row] >= count)) {
      throw py::index_error("label " + std::to_string(labels[row]) + " is out of range: expected 0 to " +
                            std::to_string(count - 1));
    }
  }
  const double* alpha_beta = required<double>(factors);
  return {labels,          soft ? required(target) : nullptr,
          pointer(weight), alpha_beta[0],
          alpha_beta[1],   smoothing,
          ignore_index,    partial_labels};
}

void tree_loss(const Kernels& kernels, const Plan& plan, int dtype, int64_t rows, Address features,
               const ObjectiveArguments& objective, int reduction, Address loss, Address terms, Address grad,
               Address grad_scale, Address logits, int threads) {
  kernels.tree_loss({&plan, DType(dtype), rows, required(features),
                     checked_objective(objective, rows, plan.classes, plan.ancestor_spans.size() / 2),
                     Reduction(reduction), required(loss), required(terms), pointer(grad),
                     pointer<float>(grad_scale), pointer(logits), threads});
}

// Fills `output` with the summaries, or given coefficients, with the gradient.
void shard_pass(const Kernels& kernels, const Plan& plan, int dtype, int64_t rows, Address features,
                Address target, bool soft, Address weight, double smoothing,
                std::optional<Address> coefficients, Address output, int threads) {
  TreeLossCall call{&plan, DType(dtype), rows, required(features)};
  call.objective = {soft ? nullptr : required<int64_t>(target),
                    soft ? required(target) : nullptr,
                    pointer(weight),
                    0,
                    0,
                    smoothing};
  call.reduction = Reduction::kNone, call.threads = threads;
  if (coefficients) {
    call.coefficients = required<double>(*coefficients), call.grad = required(output);
  } else {
    call.summaries = required<double>(output);
  }
  kernels.tree_loss(call);
}

void shard_top(Address summaries, Address offsets, Address similarities, Address sizes, Address facts,
               Address term_weights, bool soft, int64_t parts, int64_t rows, Address losses,
               Address coefficients) {
  const double* alpha_beta = required<double>(term_weights);
  sharded::step({required<sharded::Summary>(summaries), required<double>(offsets),
                 required<double>(similarities), required<double>(sizes), required<sharded::RowFacts>(facts),
                 alpha_beta[0], alpha_beta[1], soft, parts, rows, required<double>(losses),
                 required<sharded::Coefficients>(coefficients)});
}

void tree_product(const Kernels& kernels, const Plan& plan, int dtype, int64_t rows, Address input,
                  Address output, bool transpose, int threads) {
  kernels.tree_product({&plan, DType(dtype), rows, required(input), required(output), transpose, threads});
}

void dense_rows(const Kernels& kernels, int dtype, int64_t rows, int64_t classes, int64_t dim, Address logits,
                Address features, const ObjectiveArguments& objective, Address cosine_targets, bool by_label,
                Address inv_norms, double factor, Address terms, Address grad, int threads) {
  kernels.dense_rows({DType(dtype), rows, classes, dim, required(logits), required(features),
                      checked_objective(objective, rows, classes), required(cosine_targets), by_label,
                      required(inv_norms), factor, required(terms), pointer(grad), threads});
}

void scale_rows(const Kernels& kernels, int dtype, int64_t rows, int64_t dim, Address input, Address output,
                Address factors, bool per_row, int threads) {
  kernels.scale_rows(
      {DType(dtype), rows, dim, required(input), required(output), required(factors), per_row, threads});
}

// dtype, rows, width, matrix, bias
using AffineArguments = std::tuple<int, int64_t, int64_t, Address, Address>;
// index, factors, how many for each row
using LinksArguments = std::tuple<Address, Address, int64_t>;

Affine affine(const AffineArguments& arguments) {
  const auto [dtype, rows, width, matrix, bias] = arguments;
  return {DType(dtype), rows, width, required(matrix), required(bias)};
}

Links links(const LinksArguments& arguments) {
  const auto [index, factors, each] = arguments;
  return {required<int64_t>(index), required(factors), each};
}

void gather(const Kernels& kernels, const AffineArguments& out, const AffineArguments& table,
            const LinksArguments& from, const AffineArguments& own, Address own_factors, int threads) {
  kernels.gather({affine(out), affine(table), links(from), affine(own), pointer(own_factors), threads});
}

void scatter(const Kernels& kernels, const AffineArguments& total, const AffineArguments& rows,
             const LinksArguments& to, int threads) {
  kernels.scatter({affine(total), affine(rows), links(to), threads});
}

void add_product(const Kernels& kernels, const AffineArguments& total, const AffineArguments& values,
                 Address panels, Address last_column, int threads) {
  kernels.add_product(
      {affine(total), affine(values), required<float>(panels), required<float>(last_column), threads});
}

void gram(const Kernels& kernels, const AffineArguments& values, Address sums, int64_t slices, int threads) {
  kernels.gram({affine(values), required<float>(sums), slices, threads});
}

// strata, rows, keys, begins, ends, inside, shifts, sums, picks
using StateArguments =
    std::tuple<int64_t, int64_t, Address, Address, Address, bool, Address, Address, Address>;

void draw(const Kernels& kernels, const AffineArguments& classes, int64_t first_place, int64_t first_row,
          int64_t packs, Address hidden, Address logits, const StateArguments& state, int threads) {
  const auto [strata, rows, keys, begins, ends, inside, shifts, sums, picks] = state;
  kernels.draw({affine(classes), first_place, first_row, packs, pointer(hidden), pointer(logits), strata,
                rows, required<int32_t>(keys), required<int32_t>(begins), required<int32_t>(ends), inside,
                required(shifts), required(sums), required<int32_t>(picks), threads});
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  const auto unlocked = py::call_guard<py::gil_scoped_release>();
  module.attr("INTERFACE_VERSION") = 4;
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init(&make_plan))
      .def_readonly("parts", &Plan::parts);
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("tree_loss", &tree_loss, unlocked)
      .def("shard_pass", &shard_pass, unlocked)
      .def("tree_product", &tree_product, unlocked)
      .def("dense_rows", &dense_rows, unlocked)
      .def("scale_rows", &scale_rows, unlocked)
      .def("gather", &gather, unlocked)
      .def("scatter", &scatter, unlocked)
      .def("add_product", &add_product, unlocked)
      .def("gram", &gram, unlocked)
      .def("draw", &draw, unlocked)
      .def_readonly("panel_bytes", &Kernels::panel_bytes)
      .def_readonly("strip_rows", &Kernels::strip_rows)
      .def_readonly("tile_rows", &Kernels::tile_rows);
  module.def("shard_top", &shard_top, unlocked);
  py::dict sets;
  for (const auto& [name, kernels] : find_instruction_sets()) sets[name.c_str()] = *kernels;
  module.attr("INSTRUCTION_SETS") = sets;
}
