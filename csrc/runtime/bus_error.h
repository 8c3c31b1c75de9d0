// A last word for a process whose mapped file has shrunk under it.
#pragma once

namespace braid {

// Makes a bus error print its likely cause to standard error, before it takes its usual course. It may be called often.
void explain_bus_errors();

}  // namespace braid
