// Compiled once per instruction set, each time into a library of its own, so that the linker cannot
// hand a function compiled for one set to a processor that lacks it.
#include "cpu/launch.h"
// The ops are written against whichever Launcher precedes them.
#include "op_headers.h"

STABLE_TORCH_LIBRARY_FRAGMENT(groupdis, library) { groupdis::define_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(groupdis, CPU, library) { groupdis::implement_ops(library); }
