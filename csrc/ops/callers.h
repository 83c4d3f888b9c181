// The ops that index by ids. A list, because a device-side assert needs its text as a literal.
#pragma once

#define GD_CALLERS(X)                                                   \
  X(kGroupMean, "groupdis.group_mean: group id out of range")           \
  X(kSamplePool, "groupdis.sample_pool: group id out of range")         \
  X(kPoolGaussians, "groupdis.pool_gaussians: group id out of range")   \
  X(kCompareFellows, "groupdis.compare_fellows: group id out of range") \
  X(kGatherImages, "groupdis.gather_images: index out of range")

namespace groupdis {

#define GD_NAME(name, text) name,
enum class Caller { GD_CALLERS(GD_NAME) };
#undef GD_NAME

inline const char* describe(Caller caller) {
#define GD_TEXT(name, text) text,
  constexpr const char* kTexts[] = {GD_CALLERS(GD_TEXT)};
#undef GD_TEXT
  return kTexts[int(caller)];
}

}  // namespace groupdis
