// The compiled kernels. They are dealt out to several translation units, which build in parallel.
#pragma once

namespace tilewright::hopper {

inline constexpr int kParts = 7;  ///< as in CMakeLists.txt

/// The kernel of tile `index` of kTiles, which must be `Part` modulo kParts.
template <int Part>
const void* kernel_in_part(int index);

}  // namespace tilewright::hopper
