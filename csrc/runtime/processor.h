#pragma once

#include <string>
#include <vector>

namespace braid {

// The modules that this processor can run, best first. Only the portable module may be asked.
std::vector<std::string> supported_instruction_sets();

}  // namespace braid
