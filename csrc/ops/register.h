// How an op makes itself known. GD_OP follows its function, and adds it to a list that belongs to
// the translation unit. A back end includes the ops' headers, and then hands that list to PyTorch.
//
// "op_headers.h" includes every header that lies directly in this folder. The build writes it.
// The ops in stacks/ need code of each back end, so a back end that has it includes them by name.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cassert>
#include <vector>

#include "math/core.h"

// `signature` is the op's schema without its name.
#define GD_OP(name, signature) \
  static const bool name##_is_listed = list_op({#name, #name signature, TORCH_BOX(&name)})

// Declares the type that check_ids takes, with what to say of an id out of range. It is a type
// because a device-side assert needs its text as a literal.
#define GD_ID_ERROR(Name, text)                                            \
  struct Name {                                                            \
    static constexpr const char* kText = text;                             \
    static GD_FN void assert_that(bool inside) { assert(inside && text); } \
  }

namespace groupdis {
namespace {

struct Op {
  const char* name;
  const char* schema;
  void (*boxed)(StableIValue*, uint64_t, uint64_t);
};

std::vector<Op> listed_ops;

inline bool list_op(const Op& op) {
  listed_ops.push_back(op);
  return true;
}

// A schema may be defined only once. A process loads exactly one CPU library, so that one does it.
template <class Library>
void define_ops(Library& library) {
  for (const Op& op : listed_ops) library.def(op.schema);
}

template <class Library>
void implement_ops(Library& library) {
  for (const Op& op : listed_ops) library.impl(op.name, op.boxed);
}

}  // namespace
}  // namespace groupdis
