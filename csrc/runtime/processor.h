#pragma once

#include <string>
#include <vector>

namespace braid {

// The modules that this processor can run, best first. Only the portable module may be asked.
std::vector<std::string> supported_instruction_sets();

bool is_amd();

// How far ahead to ask for each of this many streams from memory.
size_t prefetch_bytes(int num_streams);

}  // namespace braid
