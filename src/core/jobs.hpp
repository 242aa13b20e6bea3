// A job is work with no cooperation between threads, written once for all back ends. It has count() and
// operator()(index).
#pragma once

#include <variant>

#include "kernels/jobs.hpp"

namespace tilewright {

/// The list's commas come before its entries, so its first place needs a filler.
template <class Filler, class... Jobs>
using VariantOfRest = std::variant<Jobs...>;

#define TW_ALTERNATIVE(name) , name
using Job = VariantOfRest<void TW_FOR_EACH_JOB(TW_ALTERNATIVE)>;
#undef TW_ALTERNATIVE

}  // namespace tilewright
