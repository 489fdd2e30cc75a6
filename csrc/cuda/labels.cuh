// What a row's target names, and what the mean divides by.
#pragma once

#undef NDEBUG  // a label out of range must trip its assertion in every build
#include <cassert>

#include "arguments.cuh"
#include "reductions.cuh"

namespace haframe {

HF_DEVICE bool counts(const Arguments& args, int64_t label) {
  return label != args.ignore_index && label >= 0 && label < args.label_count;
}

HF_DEVICE float weight_of(const Arguments& args, int64_t label) {
  return args.weight ? __ldg(args.weight + label) : 1.0f;
}

// `row` counts within this launch.
HF_DEVICE Label read_label(const Arguments& args, int row) {
  if (args.likeliest) return args.likeliest[row];
  Label found{{-1, -1}, 0, 0, 1};
  if (!args.labels) return found;
  if (args.parts) {
    enum Kind { kIgnored, kClass, kAncestor };
    const int64_t* triple = args.labels + 3 * int64_t{args.first_row + row};
    found.counted = triple[0] != kIgnored;
    if (!found.counted || triple[1] >= triple[2]) return found;
    found.span = {static_cast<int>(triple[1]), static_cast<int>(triple[2])};
    if (triple[0] == kClass) found.mass = weight_of(args, triple[1]);
    return found;
  }
  const int64_t label = args.labels[args.first_row + row];
  found.counted = counts(args, label);
  const bool label_is_in_range_or_ignored = found.counted || label == args.ignore_index;
  assert(label_is_in_range_or_ignored);
  if (!found.counted) return found;
  const float weight = weight_of(args, label);
  return {load_table(args.tables.spans + label), label < args.tables.classes ? weight : 0.0f,
          (1.0f - args.smoothing) * weight, 1};
}

// The whole block calls these three.
HF_DEVICE double count_divisor(const Arguments& args) {
  double sum = 0;
#pragma unroll 4
  for (int row = thread(); row < args.total_rows; row += threads()) {
    const int64_t label = args.labels[row];
    sum += counts(args, label) ? weight_of(args, label) : 0.0f;
  }
  return block_reduce(sum);
}

HF_DEVICE double divisor(const Arguments& args) {
  if (args.divisor == kCounted) return count_divisor(args);
  return args.divisor == kStored ? *args.stored_divisor : args.divisor == kRows ? args.total_rows : 1.0;
}

HF_DEVICE float mean_factor(const Arguments& args) {
  const float value = static_cast<float>(divisor(args));
  return value == 0 ? 0.0f : fast_reciprocal(value);
}

}  // namespace haframe
