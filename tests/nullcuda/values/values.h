// What dispatch.cpp and special.cpp share.
#pragma once
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <vector>

namespace nullcuda {

using Values = std::vector<c10::IValue>;

// Where a random operator's numbers begin, as a real kernel gets it from torch's CUDA generator.
struct Philox {
  uint64_t seed = 0, offset = 0;
  at::Generator generator() const;
};

// An operator that has no CPU kernel, or whose CPU kernel will not do.
struct Special {
  // From the arguments to the results, all on the CPU. Results that are left out keep whatever bytes they have.
  std::function<Values(const Values& arguments, Philox philox)> compute;
  // If given, this allocates the results in place of torch's CUDA host code.
  std::function<Values(const Values& arguments)> allocate;
};

const Special* special_for(const std::string& name);

}  // namespace nullcuda
