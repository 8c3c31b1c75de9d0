// The check of arguments that all kernels use.
#pragma once

#include <stdexcept>

namespace braid {

// Guards every size and index that comes from Python, where it raises ValueError. Never call it inside a pool task.
inline void require(bool holds, const char* rule) {
  if (!holds) [[unlikely]]
    throw std::invalid_argument(rule);
}

}  // namespace braid
