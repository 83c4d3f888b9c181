// Compiled once per instruction set, each time into a library of its own, so that the linker cannot
// hand a function compiled for one set to a processor that lacks it.
#include "cpu/launch.h"
// The ops are written against whichever Launcher precedes them.
#include "ops/register.h"

STABLE_TORCH_LIBRARY_IMPL(groupdis, CPU, library) { groupdis::register_ops(library); }
