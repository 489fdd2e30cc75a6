// Every kernel that ships, under the name by which Python launches it.
#pragma once

#include <string>

#include "batch_kernels.cuh"
#include "loss_kernel.cuh"
#include "product_kernel.cuh"

namespace haframe {

// The number in a name is the rows that a block holds at once.
template <class T, class Visit>
void each_kernel_of(const std::string& type, Visit& visit) {
  visit("labels1_" + type, loss_kernel<T, 1, false>);
  visit("labels2_" + type, loss_kernel<T, 2, false>);
  visit("labels4_" + type, loss_kernel<T, 4, false>);
  visit("soft1_" + type, loss_kernel<T, 1, true>);
  visit("product1_" + type, product_kernel<T, 1>);
  visit("product2_" + type, product_kernel<T, 2>);
  visit("scale_" + type, scale_kernel<T>);
}

// Calls visit(name, kernel).
template <class Visit>
void each_kernel(Visit visit) {
  each_kernel_of<Float32>("float32", visit);
  each_kernel_of<BFloat16>("bfloat16", visit);
  each_kernel_of<Float16>("float16", visit);
  visit("top", top_kernel);
  visit("likeliest", likeliest_kernel);
  visit("divisor", divisor_kernel);
  visit("reduce", reduce_kernel);
}

}  // namespace haframe
